"""Unwraps the modules and names of torch.compile, Fabric and activation checkpointing."""

from torch import nn

from .private import get_required_attribute

_INNER_MODULE_ATTRIBUTES = ("_orig_mod", "_forward_module")


def get_inner_module(model: object) -> nn.Module | None:
    candidates = (getattr(model, name, None) for name in _INNER_MODULE_ATTRIBUTES)
    return next((module for module in candidates if module is not None), None)


def strip_compile_prefix(name: str) -> str:
    """Strip torch.compile's prefix, so that patterns and saved state work compiled or not."""
    return name.replace("_orig_mod.", "")


def strip_checkpoint_prefix(name: str) -> str:
    """Strip activation checkpointing's prefix, which the names in saved state still have."""
    return name.replace("_checkpoint_wrapped_module.", "")


def get_non_persistent_buffers(module: nn.Module) -> set[str]:
    return get_required_attribute(module, "_non_persistent_buffers_set")
