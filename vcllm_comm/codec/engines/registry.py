"""Lists every codec on each of its backends. A new one needs a package and a REGISTRY entry."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from .base import LevelCodec


class CodecEntry(NamedTuple):
    backend: str
    name: str
    codec_id: int
    """The codec's ID in packets, which must never change."""
    module: str
    """The module with `open_codec(name, device)`. Imported lazily: its packages may be absent."""
    needs_gpu: bool = False
    """True if `backend="auto"` should skip this codec for CPU tensors."""

    def __str__(self) -> str:
        return f"{self.backend} {self.name}"

    def open(self, device: torch.device) -> "LevelCodec":
        """Returns a new instance of the codec, without testing that it works."""
        return importlib.import_module(self.module, __package__).open_codec(self.name, device)


REGISTRY = (
    CodecEntry("nvenc", "hevc", 1, ".video.nvenc", needs_gpu=True),
    CodecEntry("nvenc", "h264", 0, ".video.nvenc", needs_gpu=True),
    CodecEntry("software", "h264", 0, ".video.software"),
    CodecEntry("software", "hevc", 1, ".video.software"),
    CodecEntry("software", "quant", 2, ".quant.codec"),
)
CODEC_IDS = {entry.name: entry.codec_id for entry in REGISTRY}
CODEC_NAMES = {entry.codec_id: entry.name for entry in REGISTRY}
BACKENDS = tuple(dict.fromkeys(entry.backend for entry in REGISTRY))
