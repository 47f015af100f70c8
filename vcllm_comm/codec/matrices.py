"""Finds the matrices in a gradient's shape, since scaling and prediction need the true rows."""

import math
from collections.abc import Sequence
from itertools import pairwise

from .tiling import MIN_COMPRESSED_VALUES, TILE_VALUES, Region, choose_matrix_width, split_span

# Stacked matrices with fewer values are not split apart: each would cost a tile header.
_MIN_STACKED_VALUES = 512
# A convolution's kernel is narrower than this, or odd and narrower than twice this.
_MIN_FEATURES = 32


def split_into_tiles(
    shape: Sequence[int], span: tuple[int, int] | None = None, tile_values: int = TILE_VALUES
) -> list[Region]:
    """Splits a tensor, or a `span` of it, into tiles in row-major order, each in one matrix."""
    start, end = span or (0, math.prod(shape))
    row_count, column_count = infer_matrix_shape(shape)
    size = row_count * column_count
    edges = [start, *range(start - start % size + size, end, size), end]
    return [
        tile
        for span_edges in pairwise(edges)
        for tile in split_span(*span_edges, column_count, tile_values)
    ]


def has_matrices(shape: Sequence[int]) -> bool:
    return sum(side > 1 for side in shape) > 1


def infer_matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Returns the (rows, columns) of each matrix in a tensor. The matrices are consecutive."""
    size = math.prod(shape)
    sides = [side for side in shape if side != 1]
    if len(shape) == 1 and size >= MIN_COMPRESSED_VALUES:
        # Reshaping a long vector to a matrix lets the prediction remove its mean, and needs few
        # line symbols.
        width = choose_matrix_width(shape)
        return -(-size // width), width
    if len(sides) < 2:
        return 1, size
    if len(sides) > 2 and _is_large_stack(math.prod(sides[:-2]), *sides[-2:]):
        return sides[-2], sides[-1]
    for axis in range(len(sides) - 2, 0, -1):
        row_count, column_count = sides[axis], math.prod(sides[axis + 1 :])
        is_small_stack = 2 * math.prod(sides[:axis]) <= min(row_count, column_count)
        if is_small_stack and row_count * column_count >= _MIN_STACKED_VALUES:
            return row_count, column_count
    return sides[0], size // sides[0]


def _is_large_stack(matrix_count: int, row_count: int, column_count: int) -> bool:
    """Whether a shape is a stack of experts or their adapters, not one matrix with more axes.

    A convolution's last axis is its kernel. In (features, heads, head size), the first axis is
    about as long as the other two together.
    """
    is_kernel = column_count % 2 == 1 and column_count < 2 * _MIN_FEATURES
    max_matrix_count = (
        row_count * column_count if column_count >= _MIN_FEATURES else row_count
    ) // 4
    return (
        not is_kernel
        and matrix_count <= max_matrix_count
        and row_count * column_count >= _MIN_STACKED_VALUES
    )
