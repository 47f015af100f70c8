"""DistributedDataParallel's private names."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from . import private
from .patching import PATCH_SET_ATTRIBUTE, PatchSet, get_instance_patches
from .private import get_required_attribute

_PATCHES = PatchSet()

disable_dynamo = get_required_attribute(torch, "_disable_dynamo")
"""Keeps `torch.compile` out of a function that a compiled training loop reaches."""


def get_bucketed_parameters(model: DistributedDataParallel) -> set[nn.Parameter]:
    """Read DDP's buckets, since `requires_grad` may have changed after DDP filled them."""
    parameters, are_sparse = model._build_params_for_reducer()
    if any(are_sparse):
        # DDP cannot list its buckets if one is sparse.
        return set(parameters)
    buckets = model.reducer._get_zeros_like_grad_buckets()
    return {parameter for bucket in buckets for parameter in bucket.parameters()}


def get_replicate_ddp(model: nn.Module) -> DistributedDataParallel | None:
    """Return the DDP that `replicate()` builds lazily, if any. Building it is collective."""
    if (replicate_module := sys.modules.get("torch.distributed._composable.replicate")) is None:
        return None
    if not isinstance(model, get_required_attribute(replicate_module, "DDP")):
        return None
    state = replicate_module.replicate.state(model)
    private.require_names("replicate", state)
    if state._init_args or state._init_kwargs:
        state.lazy_init()
    return get_required_attribute(state, "_ddp")


def is_hook_registered(model: DistributedDataParallel, hook: object) -> bool:
    return any(registered is hook for registered, _ in model._comm_hooks)


def has_hook(model: DistributedDataParallel) -> bool:
    return bool(model._comm_hooks) or _has_logged_hook(model) or has_local_steps(model)


def _has_logged_hook(model: DistributedDataParallel) -> bool:
    """A C++ hook, such as the built-in fp16 one, shows only in DDP's logging data."""
    return bool(model._get_ddp_logging_data().get("comm_hook"))


def register_global_pre_forward(callback: Callable[[DistributedDataParallel], None]) -> None:
    """Call `callback(model)` before the forward pass of every DDP or `replicate()` model."""
    original_pre_forward = get_required_attribute(DistributedDataParallel, "_pre_forward")
    eager_callback = torch.compiler.disable(callback)

    # A plain function, since Dynamo traces DDP's forward pass.
    def pre_forward(model: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        eager_callback(model)
        return original_pre_forward(model, *args, **kwargs)

    _PATCHES.set_attribute(DistributedDataParallel, "_pre_forward", pre_forward)


def has_local_steps(model: DistributedDataParallel) -> bool:
    return "join_hook" in vars(model)


def set_reduction_group(
    model: DistributedDataParallel, group: Any, join_hook: Callable[..., Any]
) -> None:
    """Make DDP reduce within `group`. A copy of the model still reduces among all ranks."""
    model._update_process_group(group)
    # DDP reads this attribute, which only its own join hook would create.
    vars(model).update(_divide_by_initial_world_size=True)
    patches = get_instance_patches(model)
    patches.set_attribute(model, "join_hook", join_hook)
    patches.set_attribute(model, "__getstate__", partial(_get_copyable_state, model))


def restore_reduction_group(
    model: DistributedDataParallel, group: Any, raise_error: Callable[[], Any]
) -> None:
    """Restore `group`, so that the model can still evaluate. Backward calls `raise_error`."""
    model._update_process_group(group)
    if not model._comm_hooks:
        torch.distributed._register_comm_hook(model.reducer, None, lambda *_: raise_error())


def _get_copyable_state(model: DistributedDataParallel) -> dict[str, Any]:
    """Return `__getstate__` with the default group, since DDP cannot be copied with another."""
    model_copy = object.__new__(type(model))
    attributes = {
        name: value
        for name, value in vars(model).items()
        if name not in ("join_hook", "__getstate__", PATCH_SET_ATTRIBUTE)
    }
    vars(model_copy).update(attributes, process_group=torch.distributed.group.WORLD)
    return model_copy.__getstate__()


def has_delayed_parameters(model: DistributedDataParallel) -> bool:
    return bool(model._delay_all_reduce_params)


def is_skipping_unused_buckets(model: DistributedDataParallel) -> bool:
    return model.skip_all_reduce_unused_params


def has_python_reducer(model: DistributedDataParallel) -> bool:
    return model._use_python_reducer


def should_average_over_active_ranks(model: DistributedDataParallel) -> bool:
    """True under `join(divide_by_initial_world_size=False)`, where the hook must average."""
    return model._join_config.enable and not get_required_attribute(
        model, "_divide_by_initial_world_size"
    )


def is_in_backward() -> bool:
    """False on a rank that has run out of inputs, where `join` calls the hook."""
    return torch._C._current_graph_task_id() != -1


def queue_after_backward(callback: Callable[[], None]) -> None:
    """Queue `callback` from a callback, so that it runs after DDP has written the gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))
