"""FSDP2's private names."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ..errors import ConfigError
from . import private
from .ddp import is_in_backward
from .dtensor import get_local_shard
from .modules import strip_compile_prefix
from .patching import PatchSet, get_instance_patches
from .private import get_required_attribute

_PATCHES = PatchSet()


@dataclass(frozen=True)
class ParameterSpan:
    """A parameter's position in each rank's row of a reduce-scatter or all-gather buffer."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    shard_length: int
    """The number of values that the parameter has in each row, padding included."""
    shard_dim: int
    shard_shape: tuple[int, ...]
    """The shape of this rank's values in its row. It includes padding unless `shard_dim` is 0."""
    stacked_shape: tuple[int, ...]
    """The shape of all ranks' values, concatenated along dimension 0."""


class Meshes(NamedTuple):
    shard_group: dist.ProcessGroup | None
    replica_group: dist.ProcessGroup | None

    @property
    def is_hybrid(self) -> bool:
        """A mesh with one replica is plain FSDP."""
        return self.replica_group is not None and (
            self.replica_group.size() > 1 or self.shard_group is None
        )

    @property
    def ranks(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(dist.get_process_group_ranks(group)) if group else () for group in self)


class ParameterGroup:
    """The parameters of one `fully_shard` call, which share a reduce-scatter."""

    def __init__(self, module: Any, names: dict[tuple[nn.Module, str], str]) -> None:
        self._module = module
        self._group, *other_groups = _get_param_groups(module)
        if other_groups:
            raise ConfigError("A module is sharded over several meshes. Use one for all of it.")
        self.meshes = _get_meshes(self._group)
        self.device: torch.device = self._group.device
        parameters = self._group.fsdp_params
        shard_count = self.meshes.shard_group.size() if self.meshes.shard_group else 1
        self._span_by_parameter = {p: _create_span(p, names, shard_count) for p in parameters}
        self.spans = [*self._span_by_parameter.values()]
        self.dtypes = {dtype for p in parameters for dtype in _list_dtypes(p) if dtype is not None}
        """The dtypes in which weights may be gathered and gradients reduced."""
        self.active_spans: list[ParameterSpan] = []
        """The spans in the buffer being reduced, in its order. It omits unused parameters."""

    @property
    def is_patched(self) -> bool:
        return "_take_unsharded_grads_to_reduce" in vars(self._group)

    @property
    def divide_factor(self) -> float:
        return self._group.gradient_divide_factor

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter.sharded_param for parameter in self._group.fsdp_params]

    def get_gradients(self) -> dict[str, torch.Tensor]:
        """Return this rank's shards of the gradients, once their reductions have been queued."""
        self._group._wait_for_post_backward()
        pairs = zip(self.spans, (p.grad for p in self.parameters), strict=True)
        return {
            span.name: get_local_shard(gradient) for span, gradient in pairs if gradient is not None
        }

    def set_reduction(self, reduce_scatter: Any, all_reduce: Any = None) -> None:
        """Replace FSDP's reduce-scatter, and with `all_reduce` HSDP's all-reduce too."""
        self._module.set_custom_reduce_scatter(reduce_scatter)
        if all_reduce is not None:
            self._module.set_custom_all_reduce(all_reduce)

        # No public hook tells a collective which parameters are in its buffer.
        def take_and_record_gradients(take_gradients: Callable[[], Any]) -> Any:
            self.require_reduction(all_reduce or reduce_scatter)
            parameters, gradients = take_gradients()
            self.active_spans = [self._span_by_parameter[parameter] for parameter in parameters]
            return parameters, gradients

        get_instance_patches(self._group).wrap_method(
            self._group, "_take_unsharded_grads_to_reduce", take_and_record_gradients
        )

    def require_reduction(self, expected: Any = None) -> None:
        """Raise unless the reduction to compress is `expected`, or by default PyTorch's."""
        if call := _find_custom_reduction(self._group, self.meshes.is_hybrid, expected):
            raise ConfigError(
                f"The script has called {call} on the module of {self.spans[0].name}, and "
                "vcllm-comm must run that module's last reduction itself. Remove that call, or do "
                "not register the model. For replicas, give fully_shard a 2-D mesh (HSDP)."
            )

    def set_all_gather(self, all_gather: Any) -> None:
        self._module.set_custom_all_gather(all_gather)

    @property
    def original_reduce_scatter(self) -> Any:
        return self._group._reduce_scatter_comm

    @property
    def original_all_gather(self) -> Any:
        return self._group._all_gather_comm


def _create_span(
    parameter: Any, names: dict[tuple[nn.Module, str], str], shard_count: int
) -> ParameterSpan:
    name = names[parameter._module_info.module, parameter._module_info.param_name]
    shape = tuple(parameter._orig_size)
    padded_shape = tuple(parameter.padded_sharded_param_size)
    # Along dimension 0 all padding follows the last value. Along any other it lies between them.
    if shard_dim := parameter.fsdp_placement.dim:
        shapes = padded_shape, (shard_count * padded_shape[0], *padded_shape[1:])
    else:
        shapes = tuple(parameter.sharded_size), shape
    dtype = parameter.sharded_param.dtype
    return ParameterSpan(name, shape, dtype, math.prod(padded_shape), shard_dim, *shapes)


def _list_dtypes(parameter: Any) -> list[torch.dtype | None]:
    policy = parameter.mp_policy
    stored_dtype = parameter.sharded_param.dtype
    return [policy.param_dtype, policy.reduce_dtype, stored_dtype, parameter.sharded_grad_dtype]


def _find_custom_reduction(group: Any, is_hybrid: bool, expected: Any = None) -> str:
    """Return the call by which the script replaced or extended the last reduction, or ""."""
    if is_hybrid:
        call, collective = "set_custom_all_reduce", group._all_reduce_comm
    elif group._all_reduce_hook is not None:
        # The hook would mix in other ranks' gradients before the means are checked and fixed.
        return "set_all_reduce_hook"
    else:
        call, collective = "set_custom_reduce_scatter", group._reduce_scatter_comm
    is_expected = collective is expected if expected else _is_pytorch_class(collective)
    return "" if is_expected else call


def _is_pytorch_class(collective: Any) -> bool:
    return type(collective).__module__.startswith("torch.")


def _get_param_groups(module: Any) -> list[Any]:
    return module._get_fsdp_state()._fsdp_param_groups


def is_sharded(model: object) -> bool:
    """Whether `fully_shard` was called on the model or on any part of it."""
    return _has_module_of_class(model, "FSDPModule")


def is_fsdp_module(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on `module` itself."""
    return isinstance(module, sys.modules["torch.distributed.fsdp"].FSDPModule)


def is_hybrid(model: nn.Module) -> bool:
    return get_meshes_and_device(find_sharded_modules(model))[0].is_hybrid


def has_fsdp1_module(model: object) -> bool:
    return _has_module_of_class(model, "FullyShardedDataParallel")


def _has_module_of_class(model: object, class_name: str) -> bool:
    """FSDP is slow to import, and a model that uses it has imported it already."""
    cls = getattr(sys.modules.get("torch.distributed.fsdp"), class_name, ())
    return isinstance(model, nn.Module) and any(
        isinstance(module, cls) for module in model.modules()
    )


def has_custom_collectives(model: nn.Module) -> bool:
    """Whether the script has replaced any of FSDP's collectives."""
    return any(
        _find_custom_reduction(group, _get_meshes(group).is_hybrid)
        or not _is_pytorch_class(group._reduce_scatter_comm)
        or not _is_pytorch_class(group._all_gather_comm)
        for module in find_sharded_modules(model)
        for group in _get_param_groups(module)
    )


def register_global_pre_forward(callback: Callable[[nn.Module], None]) -> None:
    """Call `callback(module)` before the forward pass of every FSDP2 root module."""
    cls = get_required_attribute(
        private.resolve_path("torch.distributed.fsdp._fully_shard._fsdp_state"), "FSDPState"
    )

    def root_pre_forward(
        original: Callable[..., Any], state: Any, module: nn.Module, *args: Any
    ) -> Any:
        if get_required_attribute(state, "_is_root") is not False:
            callback(module)
        return original(state, module, *args)

    _PATCHES.wrap_method(cls, "_root_pre_forward", root_pre_forward)


def find_sharded_modules(model: nn.Module) -> list[Any]:
    """Return one module for each `fully_shard` call, even if that call sharded several."""
    from torch.distributed.fsdp import FSDPModule

    private.require_names("FSDP2")
    modules_by_state = {
        module._get_fsdp_state(): module
        for module in model.modules()
        if isinstance(module, FSDPModule)
    }
    for state in modules_by_state:
        private.require_names("FSDP2 state", state, get_required_attribute(state, "_state_ctx"))
    param_groups = [
        group for module in modules_by_state.values() for group in _get_param_groups(module)
    ]
    for group in param_groups:
        private.require_names("FSDP2 group", group, *get_required_attribute(group, "fsdp_params"))
    if not param_groups:
        raise TypeError(
            "No parameter of the model is sharded. Call torch.distributed.fsdp.fully_shard first; "
            "the older FullyShardedDataParallel is not supported. For a DDP model, call "
            "vcllm_comm.register."
        )
    return list(modules_by_state.values())


def _get_meshes(group: Any) -> Meshes:
    def get_process_group(class_name: str, attribute: str) -> dist.ProcessGroup | None:
        cls = private.resolve_path(f"torch.distributed.fsdp._fully_shard._fsdp_common:{class_name}")
        return (
            get_required_attribute(group.mesh_info, attribute)
            if isinstance(group.mesh_info, cls)
            else None
        )

    return Meshes(
        get_process_group("FSDPMeshInfo", "shard_process_group"),
        get_process_group("DDPMeshInfo", "replicate_process_group"),
    )


def get_meshes_and_device(modules: list[Any]) -> tuple[Meshes, torch.device]:
    group = next(group for module in modules for group in _get_param_groups(module))
    return _get_meshes(group), group.device


def create_parameter_groups(model: nn.Module, modules: list[Any]) -> list[ParameterGroup]:
    names = {
        (module, name): strip_compile_prefix(f"{prefix}.{name}".removeprefix("."))
        for prefix, module in model.named_modules()
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)
    }
    return [ParameterGroup(module, names) for module in modules if _get_param_groups(module)]


def call_after_backward(
    modules: list[Any], on_reduced: Callable[[], None], on_deferred: Callable[[], object] = tuple
) -> None:
    """Call `on_reduced` once a backward pass has queued all of its reductions.

    Under manual finalization, which pipeline stages use, that is after `finalize_backward` and its
    wait. Each pass before it ends with `on_deferred`.
    """
    for module in modules:
        _wrap_finalization(module._get_fsdp_state(), on_reduced, on_deferred)


def _wrap_finalization(
    state: Any, on_reduced: Callable[[], None], on_deferred: Callable[[], object]
) -> None:
    """Every state is wrapped, since FSDP runs the final callback of whichever came first."""

    def run_final_callback(final_callback: Callable[[], None]) -> None:
        final_callback()
        if state._state_ctx.manual_backward_finalization_active:
            on_deferred()
        else:
            # A model with several roots has several final callbacks, and this must follow all.
            torch.autograd.Variable._execution_engine.queue_callback(on_reduced)

    def wait_for_reduction(
        original_wait: Callable[..., None], /, *args: Any, **kwargs: Any
    ) -> None:
        original_wait(*args, **kwargs)
        if not is_in_backward():
            on_reduced()

    patches = get_instance_patches(state)
    patches.wrap_method(state, "_root_post_backward_final_callback", run_final_callback)
    patches.wrap_method(state, "wait_for_gradient_reduction", wait_for_reduction)
