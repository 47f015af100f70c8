"""Access to DeepSpeed's private names, also for `gradient_patches`. Each is checked at set-up."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..compat.patching import PatchSet, get_instance_patches
from ..compat.private import create_missing_name_error, get_required_attribute
from ..errors import ConfigError

if TYPE_CHECKING:
    from .backend import CompressedBackend

TESTED_RELEASES = ("0.19.6", "0.20.4")
ONE_BIT_OPTIMIZERS = {
    "onebitadam": ("adam", "OnebitAdam"),
    "zerooneadam": ("zoadam", "ZeroOneAdam"),
    "onebitlamb": ("lamb", "OnebitLamb"),
}

Engine = Any
Gradients = dict[nn.Parameter, torch.Tensor]


def import_submodule(name: str = "") -> Any:
    try:
        return importlib.import_module(f"deepspeed.{name}".rstrip("."))
    except ModuleNotFoundError as error:
        if error.name == "deepspeed":
            raise ConfigError(
                "DeepSpeed is not installed. Install vcllm-comm with its deepspeed extra."
            ) from error
        if (error.name or "").startswith("deepspeed."):
            raise create_missing_name_error("deepspeed", name) from error
        raise


def get_json_from_arguments(arguments: inspect.BoundArguments) -> dict[str, Any]:
    """Return the DeepSpeed config as a dict, from the arguments of the engine's constructor."""
    if "config_class" not in arguments.signature.parameters:
        raise create_missing_name_error("deepspeed", "DeepSpeedEngine(config_class=...)")
    return get_required_attribute(arguments.arguments["config_class"], "_param_dict")


def find_json(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Like `get_json_from_arguments`, but never raise, since the job may have no `vcllm` block."""
    return getattr(arguments.get("config_class"), "_param_dict", None) or read_json(
        arguments.get("config")
    )


def read_json(config: object) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike) and Path(config).is_file():
        return importlib.import_module("hjson").loads(Path(config).read_text())
    return config if isinstance(config, Mapping) else {}


def get_engine_json(engine: Engine) -> dict[str, Any]:
    return get_required_attribute(get_required_attribute(engine, "_config"), "_param_dict")


def is_engine(model: object) -> bool:
    """The check does not import DeepSpeed, which is slow and may be absent."""
    return isinstance(model, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def predict_device(arguments: inspect.BoundArguments) -> torch.device:
    """Return the device that the engine will choose, given its constructor's arguments."""
    index = getattr(arguments.arguments["args"], "device_rank", os.environ.get("LOCAL_RANK", 0))
    return torch.device(import_submodule().get_accelerator().device_name(max(0, int(index))))


def get_full_shape(parameter: nn.Parameter) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def get_flat_groups(engine: Engine) -> list[tuple[list[nn.Parameter], torch.Tensor]]:
    """Return each group's parameters and the flat buffer that stores them. For ZeRO 1 and 2."""
    prefix = "bf16" if has_bf16_optimizer(engine) else "bit16"
    groups, buffers = (
        get_required_attribute(engine.optimizer, f"{prefix}_groups{suffix}")
        for suffix in ("", "_flat")
    )
    return list(zip(groups, buffers, strict=True))


def get_buffer_offset(buffer: torch.Tensor, parameter: nn.Parameter) -> int:
    return (parameter.data_ptr() - buffer.data_ptr()) // buffer.itemsize


def get_fp32_gradients(engine: Engine) -> Gradients:
    """Return the tensors in which the bf16 optimizer accumulates each parameter's gradient."""
    groups = zip(
        get_flat_groups(engine),
        get_required_attribute(engine.optimizer, "fp32_groups_gradients"),
        strict=True,
    )
    pairs = (pair for (group, _), views in groups for pair in zip(group, views, strict=True))
    return {parameter: view.view(parameter.shape) for parameter, view in pairs}


def get_master_weights(engine: Engine) -> dict[nn.Parameter, torch.Tensor]:
    """Return the optimizer's fp32 master copy of each 16-bit parameter. For ZeRO 0."""
    optimizer = engine.optimizer
    masters_by_parameter: dict[nn.Parameter, torch.Tensor] = {}
    if optimizer is engine.basic_optimizer:
        return {}
    for index, parameters in enumerate(get_required_attribute(optimizer, "fp16_groups")):
        if hasattr(optimizer, "fp32_groups_flat"):
            masters = optimizer.fp32_groups_flat[index].data.split([p.numel() for p in parameters])
        else:
            masters = get_required_attribute(optimizer, "fp32_groups")[index]
        masters_by_parameter |= {
            p: master.data.view(p.shape) for p, master in zip(parameters, masters, strict=True)
        }
    return masters_by_parameter


def create_loss_scale_reader(engine: Engine) -> Callable[[], float | None]:
    if not engine.fp16_enabled():
        return lambda: None
    optimizer = engine.optimizer
    get_loss_scale = get_required_attribute(engine, "_get_optimizer_loss_scale")
    return lambda: getattr(optimizer, "external_loss_scale", None) or get_loss_scale()


def wrap_step(engine: Engine, wrapper: Callable[[Callable[[], None]], None]) -> None:
    """Pass each optimizer step to `wrapper`, which must call it. Micro-batches do not count."""

    def run_step(take_step: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        wrapper(partial(take_step, *args, **kwargs))

    get_instance_patches(engine).wrap_method(engine, "_take_model_step", run_step)


def create_gather_patcher(engine: Engine) -> Callable[[Callable[[], None]], AbstractContextManager]:
    """Return a factory of contexts in which a given function replaces ZeRO 1 or 2's all-gather."""
    optimizer_module = import_submodule(
        type(engine.optimizer).__module__.removeprefix("deepspeed.")
    )
    get_required_attribute(optimizer_module, "all_gather_dp_groups")
    return lambda gather: PatchSet().set_attribute(
        optimizer_module, "all_gather_dp_groups", lambda *_, **__: gather()
    )


def create_one_bit_optimizer(
    optimizer_type: str,
    backend: "CompressedBackend",
    engine: Engine,
    parameters: Any,
    **options: Any,
) -> Any:
    """Build a 1-bit optimizer on `backend`, patched in since DeepSpeed has no backend registry."""
    module_name, class_name = ONE_BIT_OPTIMIZERS[optimizer_type]
    optimizer_class = get_required_attribute(
        import_submodule(f"runtime.fp16.onebit.{module_name}"), class_name
    )
    with PatchSet().set_attribute(
        import_submodule("runtime.comm.compressed"), "CompressedBackend", lambda mpu: backend
    ):
        return optimizer_class(parameters, engine, **options | {"comm_backend_name": "compressed"})


def has_bf16_optimizer(engine: Engine) -> bool:
    return isinstance(
        engine.optimizer,
        get_required_attribute(import_submodule("runtime.bf16_optimizer"), "BF16_Optimizer"),
    )


def get_reduction_group(engine: Engine) -> torch.distributed.ProcessGroup | None:
    """Return the process group in which to reduce gradients, or None for the default group.

    On NCCL it is DeepSpeed's own, since a second communicator could deadlock against that. On gloo
    it is the default, since DeepSpeed's clone of that group ignores the user's timeout.
    """
    if torch.distributed.get_backend() == "gloo":
        return None
    if engine.zero_optimization_stage() == 3:
        return get_required_attribute(next(engine.module.parameters()), "ds_process_group")
    return engine.seq_data_parallel_group


def get_expert_group_name(parameter: nn.Parameter) -> str:
    """Return the name of an MoE expert's process groups, or "" for a non-expert parameter."""
    return (
        ""
        if getattr(parameter, "allreduce", True)
        else get_required_attribute(parameter, "group_name")
    )


def get_expert_groups(
    engine: Engine, name: str
) -> tuple[torch.distributed.ProcessGroup, torch.distributed.ProcessGroup]:
    """Return the group of ranks with this rank's experts, and the group with the other experts."""
    replica_group = get_required_attribute(engine, "expert_data_parallel_group")[name]
    expert_parallel_group = get_required_attribute(engine, "expert_parallel_group")[name]
    return replica_group, expert_parallel_group
