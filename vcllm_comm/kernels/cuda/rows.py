"""Helpers that find a program's block of a tile, and read it."""

import torch
import triton
import triton.language as tl

from ..batch import Batch, Feedback, TileOffsets
from .jit import Block, c


def get_input_arguments(
    source: TileOffsets, feedback: Feedback | None
) -> tuple[tuple[torch.Tensor, ...], tuple[int, bool]]:
    """Returns the kernel arguments for the inputs: the tensors, then ALIGNMENT and HAS_RESIDUAL."""
    residuals = feedback.residuals if feedback else source
    tensors = source.base, source.table, residuals.base, residuals.table
    return tensors, (min(source.alignment, residuals.alignment), feedback is not None)


def get_factor_width(batch: Batch) -> int:
    """Returns the width of factor arrays: a power of two, at least 32 and `batch.max_rank`."""
    return max(32, 1 << (batch.max_rank - 1).bit_length())


@triton.jit
def load_block(blocks: Block) -> Block:
    """Returns the tile of this program's block of lines, and its first line."""
    block_row = blocks + 2 * tl.program_id(0)
    return tl.load(block_row), tl.load(block_row + 1) // c.BLOCK_LINES * c.BLOCK_LINES


@triton.jit
def load_cell(cells: Block, tiles: Block) -> Block:
    """Returns the tile of this program's cell, and its rows and columns."""
    tile, index = tl.load(cells + 2 * tl.program_id(0)), tl.load(cells + 2 * tl.program_id(0) + 1)
    cells_per_row = tl.cdiv(load_tile_field(tiles, tile, c.COLUMN_COUNT), c.BLOCK_LINES)
    lines = tl.arange(0, c.BLOCK_LINES)
    return (
        tile,
        index // cells_per_row * c.BLOCK_LINES + lines,
        index % cells_per_row * c.BLOCK_LINES + lines,
    )


@triton.jit
def load_tile_field(tiles: Block, tile: Block, COLUMN: tl.constexpr) -> Block:
    return tl.load(tiles + tile * c.TILE_COLUMNS + COLUMN)


@triton.jit
def load_aligned_field(
    tiles: Block, tile: Block, COLUMN: tl.constexpr, ALIGNMENT: tl.constexpr
) -> Block:
    """Loads a field that is a multiple of ALIGNMENT. The arithmetic lets the compiler prove it."""
    return load_tile_field(tiles, tile, COLUMN) // ALIGNMENT * ALIGNMENT


@triton.jit
def get_row_pointers(
    base: Block, tile_offsets: Block, tile: Block, rows: Block, ALIGNMENT: tl.constexpr
) -> Block:
    """Returns pointers to the starts of these `rows` of `tile`, as a column vector."""
    start, stride = (
        tl.load(tile_offsets + 2 * tile) // ALIGNMENT,
        tl.load(tile_offsets + 2 * tile + 1) // ALIGNMENT,
    )
    return base + (start + rows[:, None] * stride) * ALIGNMENT


@triton.jit
def get_staged_pointers(
    symbols: Block, tiles: Block, tile: Block, rows: Block, ALIGNMENT: tl.constexpr
) -> Block:
    """As `get_row_pointers`, for the tile's fp16 copy, which its levels later overwrite."""
    start = symbols.to(tl.pointer_type(tl.float16)) + load_aligned_field(
        tiles, tile, c.LEVEL_OFFSET, c.SEGMENT_SYMBOLS
    )
    return start + rows[:, None] * load_aligned_field(tiles, tile, c.COLUMN_COUNT, ALIGNMENT)


@triton.jit
def load_floats(pointers: Block, mask: Block) -> Block:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def clamp_magnitude(value: Block, limit: Block) -> Block:
    """Clamps to [-limit, limit]. A NaN passes through with its bits unchanged."""
    return tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))
