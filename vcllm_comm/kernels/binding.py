"""Compiles a module of plain functions for one device, so that both devices share its source."""

import zlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("kernels/**/*.py"), *_PACKAGE.glob("codec/**/quant/**/*.py")])


def compute_source_digest(excluded_suffix: str) -> str:
    """Returns a hash of the kernels' source, except directories that end in `excluded_suffix`.

    Numba and Triton cache on disk, and neither detects a change to another module's constants.
    """
    sources = (
        path.read_bytes() for path in _SOURCES if not path.parent.name.endswith(excluded_suffix)
    )
    return f"{zlib.crc32(b''.join(sources)):08x}"


def bind_module(
    source: ModuleType,
    jit: Callable[[Any], Any],
    constant: Callable[[Any], Any] = lambda value: value,
    **replacements: Any,
) -> Any:
    """Returns a copy of `source` with `jit` applied to functions and `constant` to numbers.

    A global whose name is a key of `replacements` takes that value instead.
    """
    module = ModuleType(source.__name__)
    namespace = vars(module)
    for name, value in vars(source).items():
        if name in replacements:
            namespace[name] = replacements[name]
        elif isinstance(value, FunctionType):
            namespace[name] = jit(FunctionType(value.__code__, namespace, name))
        elif isinstance(value, int | float):
            namespace[name] = constant(value)
    return module
