"""The CPU kernels. Each finishes one tile, while it is in cache, before starting the next."""

from .analysis import analyse_tiles
from .checksum import add_checksums
from .feedback import flush_residuals, measure_tiles
from .gradient_scan import count_isolated_zeros, mark_nonzeros
from .levels import quantise_tiles, set_steps
from .nibbles import pack_nibbles, unpack_nibbles
from .reconstruction import finish_encoding, reconstruct_tiles
from .spans import copy_spans

__all__ = [
    "add_checksums",
    "analyse_tiles",
    "copy_spans",
    "count_isolated_zeros",
    "finish_encoding",
    "flush_residuals",
    "mark_nonzeros",
    "measure_tiles",
    "pack_nibbles",
    "quantise_tiles",
    "reconstruct_tiles",
    "set_steps",
    "unpack_nibbles",
]
