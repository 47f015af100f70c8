"""Finds the loss scaler of the running backward pass, and notifies states of skipped steps."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ...compat import amp
from ...compat.ddp import disable_dynamo, queue_after_backward
from ...compat.patching import PatchSet


class ScalerListener(Protocol):
    def skip_step(self, optimizer: torch.optim.Optimizer) -> None: ...

    def commit_step(self) -> None: ...


_PATCHES = PatchSet()
_patched_classes: weakref.WeakSet[type] = weakref.WeakSet()
_active_scalers: list[torch.amp.GradScaler] = []
_listeners: weakref.WeakKeyDictionary[torch.amp.GradScaler, weakref.WeakSet[ScalerListener]] = (
    weakref.WeakKeyDictionary()
)


def get_active_scaler() -> torch.amp.GradScaler | None:
    """Return the scaler whose scaled loss this backward pass started from, if any."""
    return _active_scalers[-1] if _active_scalers else None


def add_listener(scaler: torch.amp.GradScaler, listener: ScalerListener) -> None:
    """Notify `listener` of the outcome of the scaler's next step."""
    _patch_scaler_class(type(scaler))
    _listeners.setdefault(scaler, weakref.WeakSet()).add(listener)


@functools.cache
def install_patches() -> None:
    """Patch GradScaler and its subclasses: neither DDP nor FSDP passes the scale to a hook."""
    _patch_scaler_class(torch.amp.GradScaler)
    _PATCHES.set_attribute(
        torch.amp.GradScaler, "__init_subclass__", classmethod(_patch_scaler_class)
    )


def _patch_scaler_class(scaler_class: type) -> None:
    if scaler_class in _patched_classes:
        return
    _patched_classes.add(scaler_class)
    for name, callback in (
        ("scale", _handle_scale),
        ("step", _handle_step),
        ("update", _handle_update),
    ):
        if name in vars(scaler_class):
            method = _wrap_with_callback(callback, vars(scaler_class)[name])
            _PATCHES.set_attribute(scaler_class, name, method)
    subclasses: list[type] = scaler_class.__subclasses__()
    for subclass in subclasses:
        _patch_scaler_class(subclass)


def _wrap_with_callback(
    callback: Callable[..., None], method: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a plain function, since Dynamo traces a scaler's methods in a compiled loop."""
    untraced_callback = disable_dynamo(callback)

    @functools.wraps(method)
    def call_and_notify(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
        result = method(scaler, *args, **kwargs)
        if scaler.is_enabled():
            untraced_callback(scaler, result, *args, **kwargs)
        return result

    return call_and_notify


def _handle_scale(
    scaler: torch.amp.GradScaler, scaled: object, /, *_: object, **__: object
) -> None:
    def set_active_scaler(_: torch.Tensor) -> None:
        _active_scalers[:] = [scaler]
        queue_after_backward(_active_scalers.clear)

    losses = scaled if isinstance(scaled, list | tuple) else [scaled]
    for loss in losses:
        if isinstance(loss, torch.Tensor) and loss.requires_grad:
            loss.register_hook(set_active_scaler)


def _handle_step(
    scaler: torch.amp.GradScaler,
    _: object,
    /,
    optimizer: torch.optim.Optimizer,
    *__: object,
    **___: object,
) -> None:
    if _listeners.get(scaler) and amp.has_skipped_step(scaler, optimizer):
        for listener in _listeners[scaler]:
            listener.skip_step(optimizer)


def _handle_update(scaler: torch.amp.GradScaler, /, *_: object, **__: object) -> None:
    for listener in _listeners.pop(scaler, ()):
        listener.commit_step()
