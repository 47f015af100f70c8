"""Views a tensor as a matrix, and splits that into tiles."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from ..kernels.columns import MAX_SIDE

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MIN_COMPRESSED_VALUES = 4096
"""Tensors with fewer values are not compressed separately: headers would cancel the saving."""
TILE_VALUES = 1 << 20

_MIN_SIDE = 8
_VECTOR_VALUES = 8
_LINE_MEMORY_COST = 16


@dataclass(frozen=True)
class Region:
    """A rectangle within a tensor that is viewed as rows of `stride` values."""

    start: int
    row_count: int
    column_count: int
    stride: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_count, self.column_count

    @property
    def size(self) -> int:
        return self.row_count * self.column_count

    @property
    def memory_cost(self) -> int:
        """The size for memory budgets. Thin regions count more: lines take GPU scratch."""
        return max(self.size, _LINE_MEMORY_COST * (self.row_count + self.column_count))

    def overlaps(self, other: "Region") -> bool:
        """Whether two regions of the same matrix share any value."""
        (top, left), (other_top, other_left) = (
            divmod(region.start, self.stride) for region in (self, other)
        )
        has_common_rows = top < other_top + other.row_count and other_top < top + self.row_count
        return (
            has_common_rows
            and left < other_left + other.column_count
            and other_left < left + self.column_count
        )

    def to_tile_spec(self, index: int) -> tuple[int, int, int, int, int]:
        """Returns this region's entry for `TileOffsetCache`, in the tensor at `index`."""
        return index, self.start, self.row_count, self.column_count, self.stride

    def get_view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a view of this region of a contiguous `tensor`."""
        values = tensor.view(-1)[self.start :]
        return values.as_strided(self.shape, (self.stride, 1))


def choose_matrix_width(shape: Sequence[int]) -> int:
    """Returns a row width for viewing a tensor as a matrix that is not thin.

    The tensor's original rows are preserved where possible.
    """
    size = math.prod(shape)
    height = 1
    for side in shape:
        height *= side
        if height >= _MIN_SIDE and size // height >= _MIN_SIDE:
            return size // height
    return 1 << (size.bit_length() // 2)


def split_into_tiles(shape: Sequence[int], tile_values: int = TILE_VALUES) -> list[Region]:
    """Splits a tensor into near-square tiles in row-major order.

    A partial last row is a separate tile.
    """
    return split_span(0, math.prod(shape), choose_matrix_width(shape), tile_values)


def split_span(start: int, end: int, width: int, tile_values: int = TILE_VALUES) -> list[Region]:
    """Like `split_into_tiles`, for values `start` to `end`. The first row may be partial too."""
    leading_count = min(-start % width, end - start)
    regions = _split_rows(start, 1, leading_count, width, tile_values)
    start += leading_count
    height, trailing_count = divmod(end - start, width)
    regions += _split_rows(start, height, width, width, tile_values)
    return regions + _split_rows(start + height * width, 1, trailing_count, width, tile_values)


def merge_regions(regions: Iterable[Region]) -> list[Region]:
    """Merges adjacent tiles of one matrix, listed in row-major order, into fewer rectangles."""
    merged: list[Region] = []
    for region in regions:
        while merged and (merged_region := _merge_pair(merged[-1], region)):
            region = merged_region
            merged.pop()
        merged.append(region)
    return merged


def lay_out_tiles(
    tile_shapes: Sequence[tuple[int, int]], size: int, width: int
) -> list[Region] | None:
    """Lays out tiles in row-major order. Returns None unless they cover exactly `size` values."""
    regions: list[Region] = []
    top = left = 0
    for row_count, column_count in tile_shapes:
        if left + column_count > width or (left and row_count != regions[-1].row_count):
            return None
        regions.append(Region(top * width + left, row_count, column_count, width))
        left += column_count
        if left == width:
            top, left = top + row_count, 0
    if top * width + left != size or (left and regions[-1].row_count != 1):
        return None
    return regions


def _split_rows(start: int, height: int, width: int, stride: int, tile_values: int) -> list[Region]:
    if not height or not width:
        return []
    # Tiles whose edges are aligned to _VECTOR_VALUES are faster on a GPU.
    alignment = _VECTOR_VALUES if width % _VECTOR_VALUES == 0 else 1
    row_splits, column_splits = math.ceil(height / MAX_SIDE), math.ceil(width / MAX_SIDE)
    while (
        math.ceil(height / row_splits) * math.ceil(width / alignment / column_splits) * alignment
        > tile_values
    ):
        if height / row_splits >= width / column_splits or column_splits * alignment >= width:
            row_splits += 1
        else:
            column_splits += 1
    return [
        Region(
            start + top * stride + left * alignment,
            bottom - top,
            (right - left) * alignment,
            stride,
        )
        for top, bottom in _split_evenly(height, row_splits)
        for left, right in _split_evenly(width // alignment, column_splits)
    ]


def _split_evenly(length: int, part_count: int) -> list[tuple[int, int]]:
    return list(pairwise(length * part // part_count for part in range(part_count + 1)))


def _merge_pair(first: Region, second: Region) -> Region | None:
    is_adjacent = (
        first.row_count == second.row_count and second.start == first.start + first.column_count
    )
    if is_adjacent and first.column_count + second.column_count <= first.stride:
        return replace(first, column_count=first.column_count + second.column_count)
    if (
        first.column_count == second.column_count
        and second.start == first.start + first.row_count * first.stride
    ):
        return replace(first, row_count=first.row_count + second.row_count)
    return None
