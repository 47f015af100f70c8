"""`register`: one call for a model under DDP, FSDP2 or DeepSpeed."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import nn

from .compat import fsdp as compat_fsdp
from .ddp import wrapper
from .ddp.adapter import DdpAdapter
from .ddp.unwrapped import UnwrappedAdapter
from .deepspeed import activation
from .deepspeed.adapter import EngineAdapter
from .deepspeed.internals import is_engine
from .fsdp.adapter import FsdpAdapter
from .keywords import Settings, document_settings
from .methods import base, factory
from .methods.adapter import Adapter
from .methods.base import SyncMethod
from .parameters import require_module


@document_settings
def register(
    model: nn.Module,
    *,
    grad_scaler: torch.amp.GradScaler | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    **options: Unpack[Settings],
) -> SyncMethod:
    """Compress a model's gradients, or sync only every `local_steps`. Call it on every rank.

    Returns a `HookState` under DDP, a `ShardedState` under FSDP2, `engine.vcllm` under DeepSpeed,
    and with `local_steps` a `LocalState`. All have the same methods.

    Args:
        model: A DistributedDataParallel, `replicate()` or `fully_shard` model, compiled or not,
            or a DeepSpeed engine. With a `coordinator`, it may be a plain module.
        grad_scaler: Needed only if the script scales its loss without calling `scaler.scale`.
        optimizer: The optimizer whose steps `local_steps` counts. DeepSpeed needs none.
    """
    if not is_engine(model):
        return factory.create_sync_method(
            create_adapter(model, options), options, optimizer, grad_scaler
        )
    return activation.attach_to_engine(model, options)


def create_adapter(model: nn.Module, options: Mapping[str, Any] | None = None) -> Adapter:
    require_module(model)
    if is_engine(model):
        return EngineAdapter(model)
    # A DDP model may contain a sharded submodule, such as a frozen teacher, and is still DDP.
    is_fsdp2 = compat_fsdp.is_sharded(model) and wrapper.find_ddp(model) is None
    if is_fsdp2:
        return FsdpAdapter(model)
    may_be_plain = (options or {}).get("coordinator") or base.get_state(model)
    return (
        UnwrappedAdapter(model)
        if may_be_plain and not wrapper.find_ddp(model)
        else DdpAdapter(model)
    )


def get_state(model: nn.Module, options: Mapping[str, Any] | None = None) -> SyncMethod | None:
    """Return the `SyncMethod` registered on `model` through any entry point, or None."""
    return base.get_state(create_adapter(model, options).handle)
