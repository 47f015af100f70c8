"""FSDP2 and HSDP."""

from collections.abc import Callable
from typing import Any

from .state import ShardedState

register: Callable[..., Any]
"""The package sets this to `vcllm_comm.register`."""

__all__ = ["ShardedState", "register"]
