"""Scalar versions of the operations that `rules` uses. Their Triton versions have equal names."""

import math
import struct
from typing import Any

Number = Any
"""One number on a CPU, and a block of them on a GPU."""


def where(condition: Number, if_true: Number, if_false: Number) -> Number:
    return if_true if condition else if_false


def minimum(first: Number, second: Number) -> Number:
    return first if first < second else second


def maximum(first: Number, second: Number) -> Number:
    return first if first > second else second


def sqrt(value: Number) -> Number:
    return math.sqrt(value)


def log2(value: Number) -> Number:
    return math.log2(value)


def exp2(value: Number) -> Number:
    return 2.0**value


def round_to_nearest(value: Number) -> Number:
    return math.floor(value + 0.5)


def float_from_bits(bits: Number) -> Number:
    return struct.unpack("f", struct.pack("i", bits))[0]


def float_to_bits(value: Number) -> Number:
    return struct.unpack("i", struct.pack("f", value))[0]
