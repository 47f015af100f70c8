"""DistributedDataParallel."""

from .hook import HookState, hook

__all__ = ["HookState", "hook"]
