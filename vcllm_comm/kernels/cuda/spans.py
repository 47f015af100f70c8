"""Copies rectangles of tensors into a flat buffer, and back."""

import torch
import triton.language as tl

from ..batch import TileOffsets
from ..spans import Spans
from .jit import Block, c, jit_kernel

_HALVES = tl.constexpr(2048)


def copy_spans(
    spans: Spans, tile_offsets: TileOffsets, buffer: torch.Tensor, to_buffer: bool
) -> None:
    """Copies into `buffer` if `to_buffer` is set, and otherwise out of it. Accepts any dtype."""
    halves = tile_offsets.base.as_strided((1,), (1,)).view(torch.int16), buffer.view(torch.int16)
    alignment = tile_offsets.alignment if spans.is_aligned and not buffer.data_ptr() % 16 else 1
    _copy_spans(
        spans.chunk_count, spans.chunks, spans.table, tile_offsets.table, *halves,
        buffer.itemsize // 2, int(to_buffer), alignment,
    )  # fmt: skip


@jit_kernel()
def _copy_spans(
    chunks: Block,
    spans: Block,
    tile_offsets: Block,
    tensors: Block,
    buffer: Block,
    value_words: int,
    to_buffer: int,
    ALIGNMENT: tl.constexpr,
) -> None:
    """Copies 16-bit words, `value_words` per value. Offsets are in runs of ALIGNMENT words."""
    span, first = tl.load(chunks + 2 * tl.program_id(0)), tl.load(chunks + 2 * tl.program_id(0) + 1)
    start, stride = (
        tl.load(tile_offsets + 2 * span) // ALIGNMENT,
        tl.load(tile_offsets + 2 * span + 1) // ALIGNMENT,
    )
    offset, row_count = tl.load(spans + 3 * span) // ALIGNMENT, tl.load(spans + 3 * span + 1)
    width = (tl.load(spans + 3 * span + 2) // ALIGNMENT * value_words).to(tl.int32)
    begin = (first // ALIGNMENT * value_words).to(tl.int32)
    end = tl.minimum(
        begin + c.COPIED_VALUES // ALIGNMENT * value_words, row_count.to(tl.int32) * width
    )
    for run in range(begin, end, _HALVES // ALIGNMENT):
        i, j = run + tl.arange(0, _HALVES // ALIGNMENT)[:, None], tl.arange(0, ALIGNMENT)[None, :]
        strided = (
            tensors + ((start + i // width * stride) * value_words + i % width) * ALIGNMENT + j
        )
        packed = buffer + (offset * value_words + i) * ALIGNMENT + j
        if to_buffer != 0:
            tl.store(packed, tl.load(strided, mask=i < end), mask=i < end)
        else:
            tl.store(strided, tl.load(packed, mask=i < end), mask=i < end)
