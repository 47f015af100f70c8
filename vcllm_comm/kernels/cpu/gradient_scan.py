"""Marks a gradient's nonzero entries, extracts non-finite ones, and counts isolated zeros."""

import numpy as np
import torch
from numpy import int32
from numpy import ndarray as Array

from .. import columns as c
from ..batch import TileOffsets
from ..gradient_scan import NonzeroBitmaps, Runs
from .jit import Pointer, float_to_bits, get_pointer, jit_helper, jit_inline, jit_kernel, rules
from .rows import get_addresses, load_row, store_row

_INFINITY_BITS = 0x7F800000


def mark_nonzeros(
    runs: Runs, tile_offsets: TileOffsets, bitmaps: NonzeroBitmaps, max_non_finite: int
) -> None:
    """Marks `runs` in `bitmaps`. Lists and zeroes up to `max_non_finite` non-finite entries."""
    arrays = (tensor.numpy() for tensor in bitmaps)
    _mark_nonzeros(
        runs.host_table,
        get_addresses(tile_offsets),
        *arrays,
        max_non_finite,
        np.empty(c.MAX_SIDE, np.float32),
    )


def count_isolated_zeros(
    runs: Runs, bitmaps: NonzeroBitmaps, masks: torch.Tensor | None
) -> torch.Tensor:
    """Returns a row of counts for each run, which must be a whole tensor."""
    counts = torch.zeros(len(runs.host_table), c.COUNT_COLUMNS, dtype=torch.int32, device="cpu")
    tensors = *bitmaps[:3], bitmaps.nonzero if masks is None else masks, counts
    _count_isolated_zeros(
        runs.host_table, *(tensor.numpy() for tensor in tensors), -(masks is not None)
    )
    return counts


@jit_helper
def _find_magnitude_range(values: Pointer, count: int) -> tuple[int32, int32]:
    """Returns the minimum and maximum magnitude as int32 bits, which keep order and vectorise."""
    min_bits, max_bits = int32(_INFINITY_BITS), int32(0)
    for j in range(count):
        magnitude = int32(float_to_bits(values[j]) & 0x7FFFFFFF)
        min_bits, max_bits = min(min_bits, magnitude), max(max_bits, magnitude)
    return min_bits, max_bits


@jit_inline
def _create_bit_mask(word: int, first: int, end: int) -> int32:
    """Returns a mask of the bits in word number `word` whose indices are in [`first`, `end`)."""
    return int32((1 << min(end - 32 * word, 32)) - (1 << max(first - 32 * word, 0)))


@jit_kernel
def _mark_nonzeros(
    runs: Array,
    locations: Array,
    layout: Array,
    nonzero: Array,
    line_flags: Array,
    non_finite_entries: Array,
    max_non_finite: int,
    scratch: Array,
) -> None:
    for run in range(len(runs)):
        layout_row, location = (
            get_pointer(layout, runs[run, 0] * c.LAYOUT_COLUMNS),
            get_pointer(locations, 3 * run),
        )
        words, width = get_pointer(nonzero, layout_row[c.FIRST_BITMAP_WORD]), layout_row[c.WIDTH]
        first, end = runs[run, 1], runs[run, 2]
        while first < end:
            row, column, offset = first // width, first % width, first - runs[run, 1]
            count = min(end - first, width - column, len(scratch))
            values = load_row(location, offset, count, get_pointer(scratch, 0))
            min_bits, max_bits = _find_magnitude_range(values, count)
            if max_bits:
                line_flags[layout_row[c.FIRST_ROW] + row] = 1
                flags = get_pointer(
                    line_flags,
                    layout_row[c.FIRST_COLUMN] + row // layout_row[c.HEIGHT] * width + column,
                )
                for j in range(count):
                    flags[j] |= values[j] != 0
                for word in range(first // 32, (first + count + 31) // 32):
                    bits, start = _create_bit_mask(word, first, first + count), 32 * word - first
                    for j in range(max(start, 0), min(start + 32, count) * (min_bits == 0)):
                        bits ^= int32((values[j] == 0) << (j - start))
                    words[word] |= bits
            if max_bits >= _INFINITY_BITS and non_finite_entries[0] < max_non_finite:
                for j in range(count):
                    if (
                        not abs(values[j]) <= rules.FLOAT_MAX
                        and non_finite_entries[0] < max_non_finite
                    ):
                        non_finite_entries[0] += 1
                        index = 32 * layout_row[c.FIRST_BITMAP_WORD] + first + j
                        non_finite_entries[non_finite_entries[0]], values[j] = (
                            4 * index + rules.classify_non_finite(values[j]),
                            0,
                        )
                store_row(location, offset, count, values)
            first += count


@jit_kernel
def _count_isolated_zeros(
    runs: Array,
    layout: Array,
    nonzero: Array,
    line_flags: Array,
    masks: Array,
    counts: Array,
    mask_filter: int,
) -> None:
    for run in range(len(runs)):
        layout_row, value_count = get_pointer(layout, runs[run, 0] * c.LAYOUT_COLUMNS), runs[run, 2]
        start, width = layout_row[c.FIRST_BITMAP_WORD], layout_row[c.WIDTH]
        words, mask_words, row_flags = (
            get_pointer(nonzero, start),
            get_pointer(masks, start),
            get_pointer(line_flags, layout_row[c.FIRST_ROW]),
        )
        for row in range((value_count + width - 1) // width):
            if not row_flags[row]:
                continue
            counts[run, c.HAS_NONZERO] = 1
            first, end = row * width, min(value_count, (row + 1) * width)
            flags = get_pointer(
                line_flags, layout_row[c.FIRST_COLUMN] + row // layout_row[c.HEIGHT] * width
            )
            for word in range(first // 32, (end + 31) // 32):
                mask = mask_words[word] & mask_filter
                counts[run, c.IS_UNMASKED] |= words[word] & mask != 0
                zeros = ~(words[word] | mask) & _create_bit_mask(word, first, end)
                if zeros:
                    for i in range(max(first, 32 * word), min(end, 32 * word + 32)):
                        counts[run, c.ISOLATED_ZEROS] += zeros >> (i - 32 * word) & flags[i - first]
