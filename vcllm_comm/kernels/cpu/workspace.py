"""Scratch arrays, which are reused for each of a batch's tiles in turn."""

import threading
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..batch import Batch
from .jit import jit_inline
from .matmul import BLOCK_COLUMNS, pad_column_count

STRIP_ROWS = 32
"""The number of rows that several loops process together, while those rows are in cache."""


class Workspace(NamedTuple):
    lines: Array
    """Vectors that hold a tile's row, or one value per line. Indexed by GRADIENT_ROW and so on."""
    codes: Array
    """For rows, then columns: each line's scale code, or its index among the nonzero lines."""
    factors: Array
    """Four matrices of lines by components."""
    square_matrices: Array
    """Three matrices of components by components, and one of per-component statistics."""
    values: Array
    """A scaled tile."""
    strip: Array


(
    GRADIENT_ROW, RESIDUAL_ROW, DECODED_ROW, TOTAL_ROW, ROW_RMS, ROW_RESIDUAL_RMS, ROW_SCALES,
    COLUMN_SCALES, GRADIENT_ENERGIES, RESIDUAL_MASK, COLUMN_SUMS,
) = range(11)  # fmt: skip


_thread_local = threading.local()


def get_workspace(batch: Batch, stores_tile: bool = False) -> Workspace:
    """Returns this thread's workspace, which is cached to avoid page faults in every batch."""
    length = batch.longest_side + 2 * BLOCK_COLUMNS
    width = batch.max_rank + BLOCK_COLUMNS
    required_sizes = (
        length,
        width,
        stores_tile * (int(batch.value_counts.max()) + 4 * BLOCK_COLUMNS * length),
    )
    cached_sizes = getattr(_thread_local, "sizes", (0, 0, 0))
    sizes = tuple(map(max, required_sizes, cached_sizes))
    if sizes != cached_sizes:
        length, width, value_count = _thread_local.sizes = sizes
        _thread_local.space = Workspace(
            _allocate_aligned(COLUMN_SUMS + 1, length),
            np.empty((2, length), np.int32),
            _allocate_aligned(4, length * width),
            _allocate_aligned(4, width * width),
            _allocate_aligned(1, value_count),
            _allocate_aligned(1, STRIP_ROWS * length),
        )
    return _thread_local.space


@jit_inline
def get_row_stride(column_count: int) -> int:
    """Pads a row to an odd number of cache lines, so a column does not map to one cache set."""
    return pad_column_count(column_count) | BLOCK_COLUMNS


def _allocate_aligned(row_count: int, column_count: int) -> Array:
    """Allocates an fp32 matrix whose rows start on cache lines, so no vector straddles two."""
    column_count += -column_count % BLOCK_COLUMNS
    memory = np.empty(row_count * column_count + BLOCK_COLUMNS, np.float32)
    start = -memory.ctypes.data // 4 % BLOCK_COLUMNS
    return memory[start : start + row_count * column_count].reshape(row_count, column_count)
