"""Finds a DDP model behind its wrappers, and lists the parameters that it trains."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..compat import ddp as compat_ddp
from ..compat import private
from ..compat.fsdp import has_fsdp1_module, is_sharded
from ..compat.modules import get_inner_module, strip_compile_prefix
from ..config import Config
from ..errors import ConfigError
from ..methods.base import get_state
from ..methods.replica import Replica
from ..parameters import check_model, find_sparse_parameters


class WrappedModel(NamedTuple):
    ddp: DistributedDataParallel
    module: nn.Module
    """The user's module. Under `replicate()`, `ddp.module` is only a list of parameters."""


def find_ddp(model: nn.Module) -> WrappedModel | None:
    """Return the DDP model inside any torch.compile or Fabric wrappers, or None."""
    if isinstance(model, DistributedDataParallel):
        return WrappedModel(model, model.module)
    if (inner := get_inner_module(model)) is not None:
        return find_ddp(inner)
    if (ddp := compat_ddp.get_replicate_ddp(model)) is not None:
        return WrappedModel(ddp, model)
    return None


def require_ddp(model: nn.Module) -> WrappedModel:
    if (wrapped := find_ddp(model)) is not None:
        private.require_names("DDP", wrapped.ddp)
        return wrapped
    if is_sharded(model):
        raise TypeError("FSDP2 takes no DDP hook. Call vcllm_comm.register(model) instead.")
    if has_fsdp1_module(model):
        raise TypeError(
            "FullyShardedDataParallel is not supported. Use FSDP2's fully_shard: in Accelerate "
            "and Trainer that is FSDP version 2, and in Lightning ModelParallelStrategy."
        )
    raise TypeError(
        f"The model is a {type(model).__name__}. Wrap it in DistributedDataParallel first, "
        "or shard it with fully_shard."
    )


def get_planned_parameters(model: WrappedModel) -> dict[str, nn.Parameter]:
    """Return the parameters that DDP reduces, except sparse and complex (uncompressed) ones."""
    planned = compat_ddp.get_bucketed_parameters(model.ddp) - set(
        find_sparse_parameters(model.module)
    )
    require_one_device(planned)
    named_parameters = model.module.named_parameters()
    return {
        strip_compile_prefix(name): p
        for name, p in named_parameters
        if p in planned and not p.is_complex()
    }


def create_replica(model: WrappedModel) -> Replica:
    reduced = compat_ddp.get_bucketed_parameters(model.ddp)
    named_parameters = model.module.named_parameters()
    trained = {strip_compile_prefix(name): p for name, p in named_parameters if p in reduced}
    return Replica(
        model.module,
        trained,
        ignored_names={*map(strip_compile_prefix, model.ddp.parameters_to_ignore)},
    )


def close_previous_state(module: nn.Module) -> None:
    """Close any state registered for `module` under an earlier DDP wrapper, to stop its syncs."""
    if previous_state := get_state(module):
        previous_state.close()


def require_one_device(parameters: Iterable[nn.Parameter]) -> None:
    if len({parameter.device for parameter in parameters}) > 1:
        raise ConfigError("The model spans several devices. Use one device for each rank.")


def check_options(model: WrappedModel, config: Config) -> None:
    check_model(model.module, config)
    if config.local_steps > 1:
        raise ConfigError(
            "A hook cannot take local_steps, since it never sees the optimizer. Call "
            "vcllm_comm.register(model, optimizer=optimizer, local_steps=...) instead."
        )
    if compat_ddp.has_local_steps(model.ddp):
        raise ConfigError("This model has local_steps already. Keep the state from the first call.")
    if config.weight_bits is not None:
        raise ConfigError("DDP sends no weights. Remove weight_bits, which is for ZeRO and FSDP2.")
    if compat_ddp.is_skipping_unused_buckets(model.ddp):
        raise ConfigError("The hook needs every bucket. Set skip_all_reduce_unused_params=False.")
    if compat_ddp.has_python_reducer(model.ddp):
        raise ConfigError(
            'The hook needs buckets. Set torch._dynamo.config.optimize_ddp to "ddp_optimizer".'
        )
