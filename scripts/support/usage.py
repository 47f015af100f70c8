"""Measures this process's use of memory and other resources, from Linux's /proc."""

import ctypes
import gc
from pathlib import Path

_MMAP_THRESHOLD = -3


def read_memory_mb(field: str = "VmRSS") -> float:
    """Return `field` in MB: resident `VmRSS`, its peak `VmHWM`, or the address space `VmSize`."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024 / 1e6


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def disable_malloc_caching() -> None:
    """Stop glibc from keeping freed blocks, so that resident memory shows what is in use."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 17)


def measure_resources() -> dict[str, float]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return {
        "MB": round(read_memory_mb(), 1),
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "coders": sum(_is_video_coder(type(instance)) for instance in gc.get_objects()),
    }


def _is_video_coder(cls: type) -> bool:
    """Recognise a video coder's class by name, since importing its module needs PyAV."""
    return cls.__name__ in ("_Encoder", "_Decoder") and cls.__module__.endswith("video.software")
