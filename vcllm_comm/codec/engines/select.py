"""Chooses codecs, and shares one of each per process, because encoder sessions are scarce."""

import atexit
import logging
import os
import threading
from typing import Any

import torch

from ...errors import EngineError
from .base import LevelCodec
from .probe import check_round_trip, compile_passes
from .registry import REGISTRY, CodecEntry

logger = logging.getLogger("vcllm_comm")

# The engines that `codec="auto"` considers, video first. NVDEC is faster at HEVC, and x264
# much faster than x265.
_GPU_PREFERENCE = ("nvenc hevc", "software quant")
_SOFTWARE_PREFERENCE = ("software h264", "software quant")

_lock = threading.Lock()
_open_codecs: dict[tuple[CodecEntry, torch.device], LevelCodec] = {}
_selected_codecs: dict[tuple[str, str, torch.device, int | None], LevelCodec] = {}
_inherited_codecs: list[LevelCodec] = []
_logged_messages: set[str] = set()


def list_candidates(backend: str, name: str, device: torch.device) -> list[CodecEntry]:
    """Return the registered codecs that these settings allow, best first."""
    is_gpu = device.type == "cuda"
    if backend == "auto":
        allowed = [entry for entry in REGISTRY if is_gpu or not entry.needs_gpu]
    else:
        allowed = [entry for entry in REGISTRY if entry.backend == backend]
    if name != "auto":
        return [entry for entry in allowed if entry.name == name]
    if backend not in ("auto", "software"):
        return allowed[:1]
    preferred = _GPU_PREFERENCE if is_gpu and backend == "auto" else _SOFTWARE_PREFERENCE
    return [entry for label in preferred for entry in allowed if str(entry) == label]


def select_codec(backend: str, name: str, device: torch.device, bits: float | None) -> LevelCodec:
    """Return a codec for `device` that has passed a round trip at about `bits` per value.

    With `bits=None`, only the decoder is checked, and no encoder session is opened.
    """
    # Nearby rates share one round trip, so that a sweep over `bits` does not repeat it each time.
    rounded_bits = None if bits is None else round(bits)
    key = backend, name, device, rounded_bits
    with _lock:
        if key not in _selected_codecs:
            _selected_codecs[key] = _open_first_working_codec(
                list_candidates(backend, name, device), device, bits
            )
        return _selected_codecs[key]


def find_working_codecs(
    backend: str, name: str, device: torch.device, bits: float
) -> tuple[dict[str, LevelCodec], str]:
    """Return each allowed codec that works by name, and the error messages of the others."""
    if name != "auto":
        return {name: select_codec(backend, name, device, bits)}, ""
    codecs = {}
    error_messages = []
    for entry in list_candidates(backend, name, device):
        try:
            codecs[entry.name] = select_codec(entry.backend, entry.name, device, bits)
        except EngineError as error:
            error_messages.append(str(error))
    if not codecs:
        raise EngineError(" ".join(dict.fromkeys(error_messages)))
    return codecs, " ".join(error_messages)


def close_codecs() -> None:
    """Free every session that `select_codec` opened."""
    with _lock:
        for codec in _open_codecs.values():
            codec.close()
        for cache in (_open_codecs, _selected_codecs, _logged_messages):
            cache.clear()
        compile_passes.cache_clear()
        atexit.unregister(close_codecs)


def _drop_inherited_sessions() -> None:
    """A forked child opens its own video codecs, and must not close its parent's."""
    global _lock
    _lock = threading.Lock()
    cache: dict[Any, LevelCodec]
    for cache in (_open_codecs, _selected_codecs):
        video_keys: list[Any] = [key for key, codec in cache.items() if codec.waits_for_host]
        _inherited_codecs.extend(cache.pop(key) for key in video_keys)


os.register_at_fork(after_in_child=_drop_inherited_sessions)


def _open_first_working_codec(
    entries: list[CodecEntry], device: torch.device, bits: float | None
) -> LevelCodec:
    if not entries:
        raise EngineError(f"This codec needs a GPU, and the tensors are on {device}.")
    error_messages: list[str] = []
    for entry in entries:
        try:
            codec = _open_verified_codec(entry, device, bits)
        except EngineError as error:
            error_messages.append(str(error))
            continue
        if error_messages:
            message = f"Using {entry} on {device} instead of {entries[0]}. {error_messages[0]}"
            _log_once(logging.WARNING, message)
        elif len(entries) > 1:
            _log_once(logging.INFO, f"Using {entry}, because it works on {device}.")
        return codec
    raise EngineError(" ".join(dict.fromkeys(error_messages)))


def _open_verified_codec(entry: CodecEntry, device: torch.device, bits: float | None) -> LevelCodec:
    if (entry, device) not in _open_codecs:
        codec = entry.open(device)
        if not _open_codecs:
            atexit.register(close_codecs)
        _open_codecs[entry, device] = codec
    codec = _open_codecs[entry, device]
    try:
        if bits is None:
            codec.require_decoder()
        else:
            check_round_trip(codec, bits)
    except EngineError:
        codec.close()
        raise
    return codec


def _log_once(level: int, message: str) -> None:
    if message not in _logged_messages:
        _logged_messages.add(message)
        logger.log(level, message)
