"""Loads PyNvVideoCodec, and turns its failures into a cause and a remedy."""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from ....errors import EngineError

VIDEO_CAPABILITY_ADVICE = "In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video."
_INSTALL_ADVICE = "Install the `nvidia` extra: pip install 'pynvvideocodec>=3.0,<4'"

# NVENCSTATUS values.
_NO_ENCODER_STATUSES = {1, 2}
_SESSION_CAP_STATUSES = {10, 21}
# The lower of the session caps that drivers impose on a machine with GeForce GPUs.
_MAX_SESSIONS_PER_MACHINE = 8


def load_pynvvideocodec() -> ModuleType:
    """Imports PyNvVideoCodec, which requires the NVIDIA driver and its video libraries."""
    if sys.version_info >= (3, 15) and importlib.util.find_spec("PyNvVideoCodec") is None:
        raise EngineError(
            "NVENC needs PyNvVideoCodec, which has no build for Python 3.15. Use Python 3.14 for "
            "NVENC. Everything else works here."
        )
    if not _can_load("libcuda.so.1"):
        raise EngineError(
            "No NVIDIA driver: libcuda.so.1 does not load. "
            "Install driver 530 or later, or start the container with --gpus."
        )
    for library in ("libnvidia-encode.so.1", "libnvcuvid.so.1"):
        if not _can_load(library):
            raise EngineError(
                f"The driver's video library {library} is missing. {VIDEO_CAPABILITY_ADVICE} "
                "On a host, install the driver's encode and decode packages."
            )
    try:
        version = importlib.metadata.version("pynvvideocodec")
    except importlib.metadata.PackageNotFoundError:
        raise EngineError(f"PyNvVideoCodec is not installed. {_INSTALL_ADVICE}") from None
    if not version.startswith("3."):
        raise EngineError(
            f"PyNvVideoCodec {version} is installed, but 3.x is needed. {_INSTALL_ADVICE}"
        )
    try:
        return importlib.import_module("PyNvVideoCodec")
    except (ImportError, RuntimeError) as error:
        raise EngineError(
            f"PyNvVideoCodec does not load: {_format_error(error)}. It needs driver 530 or later."
        ) from error


def get_device_ordinal(device: torch.device) -> int:
    """Returns the driver's ordinal for a CUDA device. Raises EngineError for any other device."""
    if device.type != "cuda":
        remedy = (
            "Move them to a CUDA device"
            if torch.cuda.is_available()
            else "Install a CUDA build of PyTorch that sees the GPU"
        )
        raise EngineError(f"NVENC takes tensors on a GPU, and these are on {device}. {remedy}.")
    return torch.cuda.current_device() if device.index is None else device.index


def compute_session_limit(device: torch.device) -> int:
    """Returns this rank's quota of the machine's encoder sessions. Only GeForce GPUs have a cap."""
    if "GeForce" not in torch.cuda.get_device_name(device):
        return sys.maxsize
    rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count()))
    return _MAX_SESSIONS_PER_MACHINE // max(1, rank_count)


@contextmanager
def restore_context_on_error(gpu: int) -> Iterator[None]:
    """Restores the current CUDA context if the block raises.

    If a session fails to open, PyNvVideoCodec leaves its temporary context current. PyTorch would
    continue in that context, where none of its streams exist.
    """
    cuda = ctypes.CDLL("libcuda.so.1")
    original, current, primary = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    cuda.cuCtxGetCurrent(ctypes.byref(original))
    try:
        yield
    except Exception:
        cuda.cuCtxGetCurrent(ctypes.byref(current))
        if current.value != original.value:
            cuda_device = ctypes.c_int()
            cuda.cuDeviceGet(ctypes.byref(cuda_device), gpu)
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(primary), cuda_device)
            if current.value not in (None, primary.value):
                cuda.cuCtxDestroy_v2(current)
            cuda.cuDevicePrimaryCtxRelease_v2(cuda_device)
            cuda.cuCtxSetCurrent(original)
        raise


def describe_session_error(error: Exception, codec: str) -> str:
    """Returns a message with the cause of a failure to open an encoder session, and the remedy."""
    match = re.search(r"(?:returned error|Error code :) (\d+)", str(error))
    status = int(match[1]) if match else None
    if status in _NO_ENCODER_STATUSES:
        advice = (
            "This GPU has no NVENC (A100, H100, H200, B200 and A30 have none): "
            'use codec="quant". If it should have one, give the container all of the '
            "host's GPUs, which drivers 570 and 580 need."
        )
    elif status in _SESSION_CAP_STATUSES:
        advice = (
            "The machine is at its NVENC session cap (8 or 12 on GeForce, over all GPUs), or the "
            "GPU is out of memory. Each rank needs one session: close other programs that encode "
            "(`nvidia-smi encodersessions` lists them), or run fewer ranks here."
        )
    else:
        advice = f'NVENC rejected {codec}. Try the other codec, or backend="software".'
    return f"{advice} Driver error: {_format_error(error)}"


def _can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split("===")[0].split())
