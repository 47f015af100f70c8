"""Marks a gradient's nonzero entries, extracts non-finite ones, and counts isolated zeros."""

import torch
import triton
import triton.language as tl

from .. import columns
from ..batch import TileOffsets
from ..gradient_scan import NonzeroBitmaps, Runs
from .jit import Block, c, jit_kernel, rules
from .rows import load_floats

_WORDS = tl.constexpr(columns.SCAN_VALUES // 32)


def mark_nonzeros(
    runs: Runs, tile_offsets: TileOffsets, bitmaps: NonzeroBitmaps, max_non_finite: int
) -> None:
    """Marks `runs` in `bitmaps`. Lists and zeroes up to `max_non_finite` non-finite entries."""
    _mark_nonzeros(
        runs.window_count,
        runs.windows,
        runs.table,
        tile_offsets.table,
        tile_offsets.base,
        bitmaps.layout,
        bitmaps.nonzero,
        bitmaps.non_finite_entries,
        max_non_finite,
    )


def count_isolated_zeros(
    runs: Runs, bitmaps: NonzeroBitmaps, masks: torch.Tensor | None
) -> torch.Tensor:
    """Returns a row of counts for each run, which must be a whole tensor."""
    counts = bitmaps.nonzero.new_zeros(len(runs.host_table), columns.COUNT_COLUMNS)
    _mark_lines(runs.window_count, runs.windows, runs.table, *bitmaps[:3])
    tensors = *bitmaps[:3], bitmaps.nonzero if masks is None else masks, counts
    _count_isolated_zeros(
        runs.window_count, runs.windows, runs.table, *tensors, int(masks is not None)
    )
    return counts


@triton.jit
def _load_window(windows: Block, runs: Block, layout: Block) -> Block:
    """Returns this program's run, its layout row, the window's first value, and the run's bounds.

    The bounds are relative to the window.
    """
    run, first = (
        tl.load(windows + 2 * tl.program_id(0)),
        tl.load(windows + 2 * tl.program_id(0) + 1),
    )
    begin = tl.maximum(tl.load(runs + 3 * run + 1) - first, 0).to(tl.int32)
    end = tl.minimum(tl.load(runs + 3 * run + 2) - first, c.SCAN_VALUES).to(tl.int32)
    return run, layout + tl.load(runs + 3 * run) * c.LAYOUT_COLUMNS, first, begin, end


@triton.jit
def _get_flag_pointers(layout_row: Block, line_flags: Block, first: Block, i: Block) -> Block:
    """Returns pointers to the flags of each value's row and column. Divisions are in 32 bits."""
    width, height = (
        tl.load(layout_row + c.WIDTH).to(tl.int32),
        tl.load(layout_row + c.HEIGHT).to(tl.int32),
    )
    row_offset = (first % width).to(tl.int32) + i
    row = (first // width).to(tl.int32) + row_offset // width
    column_flags = (
        line_flags
        + tl.load(layout_row + c.FIRST_COLUMN)
        + row // height * width
        + row_offset % width
    )
    return line_flags + tl.load(layout_row + c.FIRST_ROW) + row, column_flags


@jit_kernel(num_warps=8)
def _mark_nonzeros(
    windows: Block,
    runs: Block,
    tile_offsets: Block,
    gradients: Block,
    layout: Block,
    nonzero: Block,
    non_finite_entries: Block,
    max_non_finite: int,
) -> None:
    run, layout_row, first, begin, end = _load_window(windows, runs, layout)
    word, bit = tl.arange(0, _WORDS), tl.arange(0, 32)[None, :]
    i = 32 * word[:, None] + bit
    pointers = (
        gradients + (tl.load(tile_offsets + 2 * run) + first - tl.load(runs + 3 * run + 1)) + i
    )
    values = load_floats(pointers, (i >= begin) & (i < end))
    is_nonzero, first_word = values != 0, tl.load(layout_row + c.FIRST_BITMAP_WORD) + first // 32
    bits = tl.sum(is_nonzero.to(tl.int32) << bit, 1)
    tl.atomic_or(nonzero + first_word + word, bits, mask=bits != 0, sem="relaxed")

    is_non_finite = tl.where(tl.abs(values) <= rules.FLOAT_MAX, 0, 1)
    # The count is read first, or an all-NaN gradient would serialise atomics on one address.
    if (tl.max(is_non_finite) > 0) & (tl.load(non_finite_entries) < max_non_finite):
        slots = tl.atomic_add(non_finite_entries + 0 * i, 1, mask=is_non_finite > 0, sem="relaxed")
        fits = (is_non_finite > 0) & (slots < max_non_finite)
        entries = 4 * (32 * first_word + i) + rules.classify_non_finite(values)
        tl.store(non_finite_entries + 1 + slots, entries, mask=fits)
        tl.store(pointers, tl.zeros_like(values), mask=fits)


@jit_kernel(num_warps=2)
def _mark_lines(
    windows: Block, runs: Block, layout: Block, nonzero: Block, line_flags: Block
) -> None:
    """Flags the rows and columns that have a nonzero bit. A run must be a whole tensor.

    Stores to one address are serialised, so each program first merges a strip of _WORDS rows by 32
    columns. A store for each value took 94 ms for a billion of them on an H200.
    """
    run, layout_row, first, _, _ = _load_window(windows, runs, layout)
    value_count, words = (
        tl.load(runs + 3 * run + 2),
        nonzero + tl.load(layout_row + c.FIRST_BITMAP_WORD),
    )
    width, height = (
        tl.load(layout_row + c.WIDTH).to(tl.int32),
        tl.load(layout_row + c.HEIGHT).to(tl.int32),
    )
    strips_across, strips_down = tl.cdiv(width, 32), tl.cdiv(height, _WORDS)
    matrix_count = tl.cdiv(tl.cdiv(value_count, width).to(tl.int32), height)
    window, window_count = first // c.SCAN_VALUES, tl.cdiv(value_count, c.SCAN_VALUES)
    strip_count, bit = matrix_count * strips_down * strips_across, tl.arange(0, 32)
    for strip in range(window.to(tl.int32), strip_count, window_count.to(tl.int32)):
        band, first_column = strip // strips_across, strip % strips_across * 32
        matrix, i = band // strips_down, band % strips_down * _WORDS + tl.arange(0, _WORDS)
        rows = matrix * height + i
        start = rows.to(tl.int64) * width + first_column
        in_bounds, shift = (i < height) & (start < value_count), start % 32
        low = tl.load(words + start // 32, mask=in_bounds, other=0).to(tl.uint32)
        has_high = in_bounds & (shift > 0) & (start - shift + 32 < value_count)
        high = tl.load(words + start // 32 + 1, mask=has_high, other=0).to(tl.uint32)
        bits = (high.to(tl.int64) << 32 | low.to(tl.int64)) >> shift
        bits &= (tl.full((), 1, tl.int64) << tl.minimum(width - first_column, 32)) - 1
        tl.store(line_flags + tl.load(layout_row + c.FIRST_ROW) + rows, 1, mask=bits != 0)
        is_nonzero = tl.max(bits.to(tl.int32)[:, None] >> bit[None, :] & 1, 0) > 0
        column_flags = (
            line_flags + tl.load(layout_row + c.FIRST_COLUMN) + matrix * width + first_column
        )
        tl.store(column_flags + bit, 1, mask=is_nonzero)


@jit_kernel(num_warps=8)
def _count_isolated_zeros(
    windows: Block,
    runs: Block,
    layout: Block,
    nonzero: Block,
    line_flags: Block,
    masks: Block,
    counts: Block,
    has_masks: int,
) -> None:
    run, layout_row, first, _, end = _load_window(windows, runs, layout)
    word, bit = tl.arange(0, _WORDS), tl.arange(0, 32)[None, :]
    offsets, in_bounds = (
        tl.load(layout_row + c.FIRST_BITMAP_WORD) + first // 32 + word,
        32 * word < end,
    )
    bits = tl.load(nonzero + offsets, mask=in_bounds, other=0)
    mask = tl.load(masks + offsets, mask=in_bounds & (has_masks != 0), other=0)
    run_counts = counts + run * c.COUNT_COLUMNS
    tl.store(run_counts + c.HAS_NONZERO, 1, mask=tl.max((bits != 0).to(tl.int32)) > 0)
    tl.store(run_counts + c.IS_UNMASKED, 1, mask=tl.max((bits & mask != 0).to(tl.int32)) > 0)
    zeros = tl.where(in_bounds, ~(bits | mask), 0)
    if tl.max((zeros != 0).to(tl.int32)) > 0:
        i = 32 * word[:, None] + bit
        row_flags, column_flags = _get_flag_pointers(layout_row, line_flags, first, i)
        is_candidate = tl.load(
            row_flags, mask=(zeros[:, None] >> bit & 1 != 0) & (i < end), other=0
        )
        isolated_count = tl.sum(tl.load(column_flags, mask=is_candidate != 0, other=0).to(tl.int32))
        tl.atomic_add(
            run_counts + c.ISOLATED_ZEROS, isolated_count, mask=isolated_count > 0, sem="relaxed"
        )
