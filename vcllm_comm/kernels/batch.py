"""Describes tiles of any shapes in tables, so that one kernel launch processes them all."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch

from . import columns as c
from .transfers import get_current_stream, upload_array

Shape = tuple[int, int]
Shapes = tuple[Shape, ...]


class Batch:
    """Index tables for the tiles of several packets.

    The tables depend only on the arguments, so all ranks build the same ones. `sizes` are the
    packets' sizes in bytes, in multiples of four. The packets are concatenated.
    """

    def __init__(
        self, shapes: Sequence[Shapes], sizes: Sequence[int], max_rank: int, device: torch.device
    ) -> None:
        self.shapes, self.sizes, self.device = shapes, sizes, device
        self.max_rank = max_rank
        self.size = sum(sizes)
        tile_counts = [len(packet_shapes) for packet_shapes in shapes]
        self.tile_count, self.packet_count = sum(tile_counts), len(tile_counts)
        row_counts, column_counts = np.array(
            [shape for packet_shapes in shapes for shape in packet_shapes], np.int64
        ).T
        self.value_counts = row_counts * column_counts
        self.longest_side = int(max(row_counts.max(), column_counts.max()))

        max_ranks, symbol_counts = _count_reserved_symbols(row_counts, column_counts, max_rank)
        line_counts = _round_up_counts(np.stack([row_counts, column_counts], 1), c.BLOCK_LINES)
        packet_indices = np.repeat(np.arange(len(tile_counts)), tile_counts)
        self.line_count, self.symbol_count = int(line_counts.sum()), int(symbol_counts.sum())
        cell_counts = (line_counts // c.BLOCK_LINES).prod(1)
        self.host_tiles = np.column_stack(
            [
                row_counts,
                column_counts,
                _compute_starts(line_counts),
                _compute_starts(symbol_counts),
                packet_indices,
                max_ranks,
                _compute_starts(cell_counts),
            ]
        ).astype(np.int32)

        # A packet's lanes of side information come before its lanes of levels.
        lanes: list[np.ndarray] = []
        first_lanes: list[int] = []
        first_tiles = [0, *accumulate(tile_counts)]
        for first, end in pairwise(first_tiles):
            for holds_levels in (0, 1):
                first_lanes.append(first_lanes[-1] + len(lanes[-1]) if lanes else 0)
                chunks = split_into_chunks(symbol_counts[first:end, holds_levels], c.LANE_SYMBOLS)
                chunks[:, 0] += first
                lanes.append(np.column_stack([chunks, np.full(len(chunks), holds_levels)]))
        self.lane_count = sum(map(len, lanes))
        first_lanes += [self.lane_count] * 2
        first_words = [start // 4 for start in (0, *accumulate(sizes))]
        self.host_packets = np.column_stack(
            [first_tiles, first_lanes[::2], first_lanes[1::2], first_words]
        )

        blocks = (
            split_into_chunks(row_counts, c.BLOCK_LINES),
            split_into_chunks(column_counts, c.BLOCK_LINES),
            split_into_chunks(cell_counts, 1),
        )
        self.row_block_count, self.column_block_count, self.cell_count = map(len, blocks)
        tables = (self.host_tiles, self.host_packets, np.concatenate(lanes), *blocks)
        # The copy is blocking, because any CUDA stream may read the tables later.
        self.tiles, self.packets, self.lanes, self.row_blocks, self.column_blocks, self.cells = (
            torch.from_numpy(table.astype(np.int32)).to(device) for table in tables
        )

    def count_fixed_bytes(self, packet: int, with_levels: bool) -> int:
        """Returns the bytes before a packet's first lane: header, tile headers and directory."""
        packet_row, next_row = self.host_packets[packet : packet + 2]
        end = next_row[c.FIRST_LANE] if with_levels else packet_row[c.FIRST_LEVEL_LANE]
        return _count_header_bytes(len(self.shapes[packet]), int(end - packet_row[c.FIRST_LANE]))

    def allocate_table(
        self, row_count: int, column_count: int, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        return torch.empty(row_count, column_count, dtype=dtype, device=self.device)


get_cached_batch = functools.lru_cache(maxsize=128)(Batch)


def count_max_fixed_bytes(shapes: Shapes, max_rank: int) -> int:
    """Returns the maximum number of bytes before the first lane in a packet of these `shapes`."""
    row_counts, column_counts = np.array(shapes, np.int64).T
    lane_counts = -(
        -_count_reserved_symbols(row_counts, column_counts, max_rank)[1] // c.LANE_SYMBOLS
    )
    return _count_header_bytes(len(shapes), int(lane_counts.sum()))


class TileOffsets(NamedTuple):
    """The tiles' memory locations: `table` has each tile's offset from `base` and row stride.

    Both are multiples of `alignment`. An `alignment` over 1 also divides every tile's width, which
    allows vector loads on a GPU.
    """

    base: torch.Tensor
    table: torch.Tensor
    alignment: int


class TileOffsetCache:
    """Builds `TileOffsets` for tiles of contiguous tensors, or of matrices with gaps between rows.

    No tile may cross such a gap. FSDP2 passes gradients in that layout, with a row for each rank.

    A new table is uploaded only if the tensors' relative addresses or layouts change, or the CUDA
    stream does. Each table is thus allocated, read and freed on one stream.
    """

    def __init__(self, tiles: Sequence[tuple[int, int, int, int, int]]) -> None:
        """Takes each tile as (tensor index, start, rows, columns, row stride)."""
        self._indices, self._starts, row_counts, column_counts, self._strides = np.array(
            tiles, np.int64
        ).T
        self._extents = (row_counts - 1) * self._strides + column_counts
        self._has_aligned_widths = not (np.concatenate([column_counts, self._strides]) % 8).any()
        self._cached: tuple[object, torch.Tensor, int] | None = None

    def get_offsets(self, tensors: Sequence[torch.Tensor]) -> TileOffsets:
        base = tensors[0]
        if base.data_ptr() % 16:
            # Triton would compile its kernels again for a base that is not aligned.
            base = base.as_strided((1,), (1,), 0)
        base_address = base.data_ptr()
        cached = self._cached
        byte_offsets = [tensor.data_ptr() - base_address for tensor in tensors]
        layouts = [
            (tensor.numel(), tensor.dtype, tensor.get_device(), tensor.stride())
            for tensor in tensors
        ]
        key = byte_offsets, layouts, get_current_stream(base)
        if cached is None or cached[0] != key:
            offsets = np.array(byte_offsets, np.int64)[self._indices] // base.itemsize
            offsets += self._compute_tile_offsets(tensors)
            alignment = 8 if self._has_aligned_widths and not (offsets % 8).any() else 1
            table = upload_array(np.stack([offsets, self._strides], 1), base.device)
            cached = self._cached = key, table, alignment
        return TileOffsets(base, *cached[1:])

    def _compute_tile_offsets(self, tensors: Sequence[torch.Tensor]) -> np.ndarray:
        """Returns each tile's offset in its tensor. Checks bounds, as kernels use raw addresses."""
        runs = np.array([*map(_get_run_layout, tensors)], np.int64)[self._indices]
        counts, lengths, strides = runs.T
        run, start = np.divmod(self._starts, np.maximum(lengths, 1))
        dtypes_and_devices = {(tensor.dtype, tensor.device) for tensor in tensors}
        if (
            len(dtypes_and_devices) > 1
            or ((run >= counts) | (start + self._extents > lengths)).any()
        ):
            raise ValueError(
                "The tensors of one packet must be contiguous, of one dtype and device, and of the "
                f"planned sizes. Their (dtype, device) pairs are {dtypes_and_devices}, "
                f"and their shapes are {[tuple(tensor.shape) for tensor in tensors]}."
            )
        return run * strides + start


def _get_run_layout(tensor: torch.Tensor) -> tuple[int, int, int]:
    """Returns the count, length and stride of a tensor's runs of consecutive values."""
    if tensor.is_contiguous():
        return 1, tensor.numel(), 0
    if tensor.dim() == 2 and tensor.stride(1) == 1:
        return tensor.shape[0], tensor.shape[1], tensor.stride(0)
    return 0, 0, 0


class Feedback(NamedTuple):
    """The error-feedback residuals of a batch's tiles."""

    residuals: TileOffsets
    scale: float
    """The factor that converts the residual to the gradient's units, such as the loss scale."""
    fraction: float
    """The fraction of the residual that is added to the gradient in this step."""


class NoiseShaping(NamedTuple):
    """The settings by which `analyse_tiles` scales tiles and clips their residuals."""

    bits: float
    min_scaled_length: int
    """Rows and columns with fewer values than this are not scaled individually.

    Their residual is never dropped as stale, since a line of small values may have to accumulate
    for many steps before it is sent.
    """
    has_uniform_noise: bool
    is_centred: bool


PLACEHOLDER_SHAPING = NoiseShaping(8.0, 0, False, False)
"""Settings for a kernel that runs without residuals, where they have no effect."""


class EncodedTiles(NamedTuple):
    """A batch's tiles as headers and symbols, from which a receiver reconstructs them."""

    batch: Batch
    headers: torch.Tensor
    float_headers: torch.Tensor
    symbols: torch.Tensor
    """int16. For each tile, its side information and then its levels."""

    @classmethod
    def empty(cls, batch: Batch) -> Self:
        headers = batch.allocate_table(batch.tile_count, c.HEADER_COLUMNS, torch.int32)
        if batch.device.type == "cpu":
            # glibc reuses NumPy's freed blocks, but PyTorch's aligned ones fragment its heap.
            symbols = torch.from_numpy(np.empty(batch.symbol_count, np.int16))
        else:
            symbols = torch.empty(batch.symbol_count, dtype=torch.int16, device=batch.device)
        return cls(
            batch, headers, batch.allocate_table(batch.tile_count, c.FLOAT_HEADER_COLUMNS), symbols
        )


class Analysis(NamedTuple):
    """A sender's tiles, scaled and predicted, before rate control rounds them to levels."""

    encoded: EncodedTiles
    tile_statistics: torch.Tensor
    prediction_residuals: torch.Tensor
    """Each tile's prediction residuals, at the offsets of its levels in `encoded.symbols`."""
    rate_state: torch.Tensor
    residual_mask: torch.Tensor
    """For each line, 0 if its residual is dropped, and otherwise 1."""
    expanded: tuple[torch.Tensor, ...] = ()
    """The decoded side information, cached on a GPU. Clear it after changing those symbols."""

    @classmethod
    def empty(cls, batch: Batch, dtype: torch.dtype) -> Self:
        return cls(
            EncodedTiles.empty(batch),
            batch.allocate_table(batch.tile_count, c.STATISTICS_COLUMNS),
            torch.empty(batch.symbol_count, dtype=dtype, device=batch.device),
            batch.allocate_table(batch.packet_count, c.RATE_STATE_COLUMNS),
            batch.allocate_table(batch.line_count, 1),
        )


def _count_reserved_symbols(
    row_counts: np.ndarray, column_counts: np.ndarray, max_rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each tile's maximum rank, and its reserved (side information, level) symbols."""
    ranks = np.minimum(max_rank, np.minimum(row_counts, column_counts) // 2)
    counts = np.stack(
        [
            row_counts + column_counts + ranks * (1 + row_counts + column_counts),
            row_counts * column_counts,
        ],
        1,
    )
    return ranks, _round_up_counts(counts, c.SEGMENT_SYMBOLS)


def _count_header_bytes(tile_count: int, lane_count: int) -> int:
    return 4 * (c.PACKET_HEADER_WORDS + c.TILE_HEADER_WORDS * tile_count) + 2 * lane_count


def _round_up_counts(counts: np.ndarray, multiple: int) -> np.ndarray:
    return -(-counts // multiple) * multiple


def _compute_starts(sizes: np.ndarray) -> np.ndarray:
    return sizes.cumsum().reshape(sizes.shape) - sizes


def split_into_chunks(lengths: np.ndarray, chunk_length: int) -> np.ndarray:
    """Splits `lengths` into chunks. Returns a row per chunk: (index in `lengths`, offset)."""
    counts = -(-lengths // chunk_length)
    indices = np.repeat(np.arange(len(counts)), counts)
    return np.stack(
        [indices, (np.arange(len(indices)) - _compute_starts(counts)[indices]) * chunk_length], 1
    )
