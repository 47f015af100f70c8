"""Reads and writes a tile's rows as fp32, whatever their stored dtype."""

import numpy as np
import torch
from numpy import float32, int32
from numpy import ndarray as Array

from ..batch import Feedback, TileOffsets
from .jit import (
    Pointer,
    as_half_pointer,
    float_from_bits,
    float_to_bits,
    jit_helper,
    jit_inline,
    to_float_pointer,
    to_half_pointer,
)

_FP32, _BF16, _FP16, ABSENT = range(4)
_DTYPE_CODES = {torch.float32: _FP32, torch.bfloat16: _BF16, torch.float16: _FP16}
_ADDRESS, _STRIDE, DTYPE = range(3)


def get_addresses(tile_offsets: TileOffsets) -> Array:
    """Returns each tile's address, row stride in bytes, and dtype code."""
    offsets, base = tile_offsets.table.numpy(), tile_offsets.base
    table = np.empty((len(offsets), 3), np.int64)
    table[:] = base.data_ptr(), 0, _DTYPE_CODES[base.dtype]
    table[:, :DTYPE] += offsets * base.itemsize
    return table


def get_residual_addresses(
    feedback: Feedback | None, tile_count: int
) -> tuple[Array, float, float]:
    """Returns the residuals' addresses, scale and fraction. No `feedback` gives ABSENT."""
    if feedback is None:
        return np.full((tile_count, 3), ABSENT), 1.0, 0.0
    return get_addresses(feedback.residuals), float(feedback.scale), float(feedback.fraction)


@jit_inline
def load_row(location: Pointer, row: int, count: int, scratch: Pointer) -> Pointer:
    """Returns a pointer to a row as fp32: the row itself, or a converted copy in `scratch`."""
    address = location[_ADDRESS] + row * location[_STRIDE]
    if location[DTYPE] == _FP32:
        return to_float_pointer(address)
    _convert_to_fp32(to_half_pointer(address), location[DTYPE], count, scratch)
    return scratch


@jit_inline
def get_output_row(location: Pointer, row: int, scratch: Pointer) -> Pointer:
    """As `load_row`, but skips the conversion, for a row that will be overwritten."""
    return (
        to_float_pointer(location[_ADDRESS] + row * location[_STRIDE])
        if location[DTYPE] == _FP32
        else scratch
    )


@jit_inline
def store_row(location: Pointer, row: int, count: int, values: Pointer) -> None:
    """Writes back a row from `load_row` or `get_output_row`. An fp32 row needs no copy."""
    if location[DTYPE] != _FP32:
        _convert_from_fp32(
            values,
            location[DTYPE],
            count,
            to_half_pointer(location[_ADDRESS] + row * location[_STRIDE]),
        )


@jit_inline
def round_row(location: Pointer, count: int, values: Pointer, scratch: Pointer) -> None:
    """Rounds fp32 values in place to the precision of the tile's dtype."""
    if location[DTYPE] != _FP32:
        _convert_from_fp32(values, location[DTYPE], count, as_half_pointer(scratch))
        _convert_to_fp32(as_half_pointer(scratch), location[DTYPE], count, values)


@jit_inline
def get_dtype_max(location: Pointer) -> float32:
    if location[DTYPE] == _FP16:
        return float32(65504)
    return float_from_bits(0x7F7F0000 if location[DTYPE] == _BF16 else 0x7F7FFFFF)


@jit_inline
def clamp_magnitude(value: float32, limit: float32) -> float32:
    """Clamps to [-limit, limit]. NaN stays NaN."""
    value = limit if value > limit else value
    return -limit if value < -limit else value


@jit_helper
def _convert_to_fp32(halves: Pointer, dtype_code: int, count: int, out: Pointer) -> None:
    if dtype_code == _BF16:
        for j in range(count):
            out[j] = float_from_bits(int32(halves[j]) << 16)
        return
    for j in range(count):
        magnitude = int32((halves[j] & 0x7FFF) << 13)
        # Multiplying rebiases the exponent, and normalises subnormal values too.
        bits = float_to_bits(float_from_bits(magnitude) * float32(2.0**112))
        bits = int32(magnitude | 0x7F800000) if magnitude >= 0x7C00 << 13 else bits
        out[j] = float_from_bits(bits | (halves[j] & 0x8000) << 16)


@jit_helper
def _convert_from_fp32(values: Pointer, dtype_code: int, count: int, halves: Pointer) -> None:
    """Converts fp32 to bf16 or fp16, rounding to nearest with ties to even."""
    if dtype_code == _BF16:
        for j in range(count):
            bits = float_to_bits(values[j])
            rounded = int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            halves[j] = rounded if values[j] == values[j] else 0x7FC0
        return
    for j in range(count):
        magnitude = abs(values[j])
        bits = float_to_bits(magnitude)
        normal = min(int32(bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13, 0x7C00)
        # Adding 0.5 rounds a subnormal: at 0.5, fp32's last bit is worth fp16's smallest value.
        subnormal = float_to_bits(magnitude + float32(0.5)) - 0x3F000000
        half = subnormal if magnitude < float32(2.0**-14) else normal
        sign = float_to_bits(values[j]) >> 16 & 0x8000
        halves[j] = (half if magnitude == magnitude else 0x7E00) | sign
