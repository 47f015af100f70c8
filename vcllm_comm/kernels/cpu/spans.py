"""Copies rectangles of tensors into a flat buffer, and back."""

import torch
from numpy import ndarray as Array

from ..batch import TileOffsets
from ..spans import Spans
from .jit import jit_kernel, to_half_pointer


def copy_spans(
    spans: Spans, tile_offsets: TileOffsets, buffer: torch.Tensor, to_buffer: bool
) -> None:
    """Copies into `buffer` if `to_buffer` is set, and otherwise out of it. Accepts any dtype."""
    addresses = tile_offsets.base.data_ptr(), buffer.data_ptr()
    _copy_spans(
        spans.host_table, tile_offsets.table.numpy(), *addresses, buffer.itemsize, to_buffer
    )


@jit_kernel
def _copy_spans(
    spans: Array, tile_offsets: Array, tensors: int, buffer: int, itemsize: int, to_buffer: bool
) -> None:
    for span in range(len(spans)):
        offset, row_count, column_count = spans[span, 0], spans[span, 1], spans[span, 2]
        for i in range(row_count):
            strided = to_half_pointer(
                tensors + (tile_offsets[span, 0] + i * tile_offsets[span, 1]) * itemsize
            )
            packed = to_half_pointer(buffer + (offset + i * column_count) * itemsize)
            target, source = (packed, strided) if to_buffer else (strided, packed)
            for j in range(column_count * itemsize // 2):
                target[j] = source[j]
