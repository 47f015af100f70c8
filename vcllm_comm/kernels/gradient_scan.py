"""Tables for the gradient scan: the kernels that find zeros and non-finite entries."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from . import columns as c
from .batch import split_into_chunks


class NonzeroBitmaps(NamedTuple):
    """The nonzero and non-finite entries of a rank's gradients in one step."""

    layout: torch.Tensor
    """int64. A row for each tensor, with the columns from FIRST_WORD_OF_BITS on."""
    nonzero: torch.Tensor
    """int32. A bit for each value. Each tensor's bits start at a word boundary."""
    line_flags: torch.Tensor
    """int8. For each row and column of each matrix, whether it has a nonzero value.

    On a GPU, `count_isolated_zeros` derives it from `nonzero`.
    """
    non_finite_entries: torch.Tensor
    """int64. A count, then for each non-finite entry: 4 * bit index + `classify_non_finite`."""

    @classmethod
    def zeros(
        cls,
        layout: Sequence[Sequence[int]],
        word_count: int,
        line_count: int,
        max_non_finite: int,
        device: torch.device,
    ) -> Self:
        counts_and_dtypes = (
            (word_count, torch.int32),
            (line_count, torch.int8),
            (1 + max_non_finite, torch.int64),
        )
        tensors = (
            torch.zeros(count, dtype=dtype, device=device) for count, dtype in counts_and_dtypes
        )
        return cls(torch.from_numpy(np.array(layout, np.int64)).to(device), *tensors)


class Runs:
    """Index tables for runs of consecutive values, split into one window per GPU program."""

    def __init__(self, runs: Sequence[tuple[int, int, int]], device: torch.device) -> None:
        """Takes each run as (its tensor's row in the layout, its first value, its end)."""
        self.host_table = table = np.array(runs, np.int64)
        window_starts = table[:, 1] // c.SCAN_VALUES * c.SCAN_VALUES
        windows = split_into_chunks(table[:, 2] - window_starts, c.SCAN_VALUES)
        windows[:, 1] += window_starts[windows[:, 0]]
        self.window_count = len(windows)
        # The copy is blocking, because any CUDA stream may read the tables later.
        self.table, self.windows = (
            torch.from_numpy(array).to(device) for array in (table, windows)
        )
