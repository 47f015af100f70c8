"""Gradient compression for PyTorch through video codecs."""

import importlib
from types import ModuleType

# These are not in __all__, because a star import would shadow the real `deepspeed` package.
from . import deepspeed as deepspeed
from . import fsdp as fsdp
from .codec.tensor import compress, decompress
from .config import Config
from .ddp import HookState, hook
from .errors import ConfigError, EngineError, ExchangeError, PacketError, StateError
from .exchange.all_reduce import all_reduce
from .methods.base import SyncMethod
from .methods.local_steps.state import LocalState
from .registration import register
from .stats import LayerStats, Stats
from .weights.broadcasting import broadcast

fsdp.register = register

__version__ = "0.4.0"

__all__ = [
    "Config",
    "ConfigError",
    "EngineError",
    "ExchangeError",
    "HookState",
    "LayerStats",
    "LocalState",
    "PacketError",
    "StateError",
    "Stats",
    "SyncMethod",
    "all_reduce",
    "broadcast",
    "compress",
    "decompress",
    "hook",
    "register",
]


def __getattr__(name: str) -> ModuleType:
    """Imports these modules on first use, since they are slow to load or need other packages."""
    if name in ("accelerate", "hf", "lightning", "pipeline"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
