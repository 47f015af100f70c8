"""Kernels over a batch of tiles: in Numba on a CPU, and in Triton on a GPU.

The `cpu` and `cuda` packages export the same functions, read the tables that `batch` builds, and
share the formulas in `rules`. No function synchronises with a GPU.

A *line* is a row or column of a tile. The *residual* is the error-feedback buffer, and the
*prediction residual* is what remains of a scaled tile after subtracting its low-rank prediction.
"""

import importlib
from functools import cache
from types import ModuleType

import torch

from ..errors import EngineError


def get_kernels(device: torch.device) -> ModuleType:
    return import_device_module(f"{__name__}.cpu", f"{__name__}.cuda", device)


@cache
def import_device_module(cpu_module: str, cuda_module: str, device: torch.device) -> ModuleType:
    """Imports the module for `device`. This is lazy because Numba and Triton are slow to import."""
    if device.type == "cpu":
        return importlib.import_module(cpu_module)
    try:
        return importlib.import_module(cuda_module)
    except ImportError as error:
        raise EngineError(
            f"Compressing on a GPU needs Triton, which cannot be imported: {error}. "
            "PyTorch's CUDA builds for Linux include Triton: reinstall one."
        ) from error
