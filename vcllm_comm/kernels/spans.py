"""Describes a copy between rectangles of tensors and one flat buffer, for one kernel launch."""

from collections.abc import Sequence

import numpy as np
import torch

from .batch import split_into_chunks
from .columns import COPIED_VALUES


class Spans:
    """Index tables for rectangles of any size. `TileOffsets` locate them in the tensors."""

    def __init__(self, spans: Sequence[tuple[int, int, int]], device: torch.device) -> None:
        """Takes each rectangle as (offset in the buffer, rows, columns)."""
        self.host_table = table = np.array(spans, np.int64)
        chunks = split_into_chunks(table[:, 1] * table[:, 2], COPIED_VALUES)
        self.chunk_count = len(chunks)
        self.is_aligned = not (table[:, 0] % 8).any()
        # The copy is blocking, because any CUDA stream may read the tables later.
        self.table, self.chunks = (torch.from_numpy(array).to(device) for array in (table, chunks))
