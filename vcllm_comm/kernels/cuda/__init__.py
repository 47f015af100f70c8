"""The GPU kernels. Each launch covers all of a batch's tiles, and none uses fp64."""

from .analysis import analyse
from .census import count, mark
from .checksum import add_checksums
from .feedback import measure, release
from .levels import quantise, set_steps
from .nibbles import pack_nibbles, unpack_nibbles
from .rebuild import deliver, settle
from .spans import copy_spans

__all__ = [
    "add_checksums",
    "analyse",
    "copy_spans",
    "count",
    "deliver",
    "mark",
    "measure",
    "pack_nibbles",
    "quantise",
    "release",
    "set_steps",
    "settle",
    "unpack_nibbles",
]
