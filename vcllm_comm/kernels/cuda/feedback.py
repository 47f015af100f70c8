"""Clips a tile's residual relative to its gradient's RMS, and flushes it into the gradient."""

import torch
import triton
import triton.language as tl

from .. import columns
from ..batch import PLACEHOLDER_SHAPING, Batch, Feedback, NoiseShaping, TileOffsets
from .jit import Block, c, jit_kernel, rules
from .rows import (
    clamp_magnitude,
    get_input_arguments,
    get_row_pointers,
    load_aligned_field,
    load_cell,
    load_floats,
    load_tile_field,
)
from .staging import LINE_STATISTICS_COLUMNS, ROW_RESIDUAL_RMS, ROW_RMS, measure_rows


def measure_tiles(batch: Batch, source: TileOffsets) -> torch.Tensor:
    """Returns each tile's statistics, of which only PRESCALE and GRADIENT_RMS are meaningful."""
    return _measure_tiles(batch, source, None, PLACEHOLDER_SHAPING)[1]


def flush_residuals(
    batch: Batch, target: TileOffsets, feedback: Feedback, shaping: NoiseShaping
) -> torch.Tensor:
    """Adds residuals to nonzero gradient entries. Returns an int32 flag: 0 if none remains."""
    measurements = _measure_tiles(batch, target, feedback, shaping)
    tensors, (alignment, _) = get_input_arguments(target, feedback)
    has_remainder = torch.zeros(1, dtype=torch.int32, device=batch.device)
    limit = torch.finfo(target.base.dtype).max
    _flush_residuals(
        batch.cell_count,
        batch.cells,
        batch.tiles,
        *measurements,
        has_remainder,
        *tensors,
        limit,
        alignment,
    )
    return has_remainder


def _measure_tiles(
    batch: Batch, source: TileOffsets, feedback: Feedback | None, shaping: NoiseShaping
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the rows' statistics, the tiles' statistics and the rows' residual mask."""
    tile_statistics = batch.allocate_table(batch.tile_count, columns.STATISTICS_COLUMNS)
    residual_mask = batch.allocate_table(batch.line_count, 1)
    line_statistics = measure_rows(batch, source, feedback, shaping, residual_mask)
    residual_scale, feedback_fraction = (
        (float(feedback.scale), float(feedback.fraction)) if feedback else (1.0, 0.0)
    )
    _init_tile_statistics(
        batch.tile_count,
        batch.tiles,
        line_statistics,
        tile_statistics,
        residual_scale,
        feedback_fraction,
        shaping.bits,
    )
    return line_statistics, tile_statistics, residual_mask


@triton.jit
def load_row_statistic(
    tiles: Block, line_statistics: Block, tile: Block, STATISTIC: tl.constexpr, other: Block
) -> Block:
    """Loads STATISTIC for every row of `tile`, padded with `other`."""
    i = tl.arange(0, c.MAX_SIDE)
    pointers = (
        line_statistics
        + (load_tile_field(tiles, tile, c.ROW_LINE) + i) * LINE_STATISTICS_COLUMNS
        + STATISTIC
    )
    return tl.load(pointers, mask=i < load_tile_field(tiles, tile, c.ROW_COUNT), other=other)


@triton.jit
def is_all_finite(rms_values: Block) -> Block:
    return tl.min((rms_values <= rules.FLOAT_MAX).to(tl.int32)) > 0


@triton.jit
def _compute_tile_rms(rms_values: Block, count: Block) -> Block:
    """Returns the RMS of the rows' `rms_values`, as a mantissa and a power-of-two exponent."""
    exponent = rules.get_exponent(tl.max(rms_values))
    scaled = rms_values * rules.to_power_of_two(-exponent)
    return tl.sqrt(tl.sum(scaled * scaled) / count), exponent


@triton.jit
def init_tile_statistics(
    tiles: Block,
    line_statistics: Block,
    tile_statistics: Block,
    residual_scale: Block,
    feedback_fraction: Block,
    bits: Block,
) -> Block:
    """Initialises this program's tile's statistics, with the factor that clips its residual.

    Returns the tile's EXPONENT, RESIDUAL_RATIO and CLIP_SCALE.
    """
    tile = tl.program_id(0)
    row_count, row_rms = (
        load_tile_field(tiles, tile, c.ROW_COUNT),
        load_row_statistic(tiles, line_statistics, tile, ROW_RMS, 0.0),
    )
    row_rms = tl.where(is_all_finite(row_rms), row_rms, 0.0)
    row_residual_rms = tl.where(
        row_rms > 0, load_row_statistic(tiles, line_statistics, tile, ROW_RESIDUAL_RMS, 0.0), 0.0
    )
    mantissa, exponent = _compute_tile_rms(row_rms, row_count)
    residual_mantissa, residual_exponent = _compute_tile_rms(row_residual_rms, row_count)
    gradient_rms = mantissa * rules.to_power_of_two(exponent)
    residual_rms = residual_mantissa * rules.to_power_of_two(residual_exponent)
    limit = rules.compute_residual_limit(
        bits, row_count, load_tile_field(tiles, tile, c.COLUMN_COUNT)
    )
    clip_scale, statistics = (
        rules.compute_clip_scale(gradient_rms, residual_rms, residual_scale, limit),
        tile_statistics + tile * c.STATISTICS_COLUMNS,
    )
    residual_ratio = residual_rms / tl.where(gradient_rms > 0, gradient_rms, 1.0) * residual_scale
    tl.store(statistics + c.PRESCALE, rules.to_power_of_two(-exponent))
    tl.store(statistics + c.GRADIENT_RMS, mantissa)
    tl.store(statistics + c.RESIDUAL_RATIO, residual_ratio)
    tl.store(statistics + c.ERROR_ENERGY, 0.0)
    tl.store(statistics + c.CLIP_SCALE, clip_scale)
    tl.store(statistics + c.RESIDUAL_GAIN, clip_scale * residual_scale * feedback_fraction)
    return exponent, residual_ratio, clip_scale


@jit_kernel(num_warps=8)
def _init_tile_statistics(
    tiles: Block,
    line_statistics: Block,
    tile_statistics: Block,
    residual_scale: float,
    feedback_fraction: float,
    bits: float,
) -> None:
    init_tile_statistics(
        tiles, line_statistics, tile_statistics, residual_scale, feedback_fraction, bits
    )


@jit_kernel(num_warps=8)
def _flush_residuals(
    cells: Block,
    tiles: Block,
    line_statistics: Block,
    tile_statistics: Block,
    residual_mask: Block,
    has_remainder: Block,
    gradients: Block,
    gradient_offsets: Block,
    residuals: Block,
    residual_offsets: Block,
    limit: float,
    ALIGNMENT: tl.constexpr,
) -> None:
    tile, i, j = load_cell(cells, tiles)
    lines, in_bounds = (
        load_tile_field(tiles, tile, c.ROW_LINE) + i,
        i < load_tile_field(tiles, tile, c.ROW_COUNT),
    )
    row_statistics = line_statistics + lines * LINE_STATISTICS_COLUMNS
    row_mask = tl.load(residual_mask + lines, in_bounds, other=1.0)
    tile_rms = tl.load(tile_statistics + tile * c.STATISTICS_COLUMNS + c.GRADIENT_RMS)
    is_active = (
        tl.where(tile_rms > 0, tl.load(row_statistics + ROW_RMS, in_bounds, other=0.0), 0.0) > 0
    )
    has_residual = (tl.load(row_statistics + ROW_RESIDUAL_RMS, in_bounds, other=0.0) > 0) | (
        row_mask == 0
    )
    gradient_pointers = (
        get_row_pointers(gradients, gradient_offsets, tile, i, ALIGNMENT) + j[None, :]
    )
    residual_pointers = (
        get_row_pointers(residuals, residual_offsets, tile, i, ALIGNMENT) + j[None, :]
    )
    mask = (is_active & has_residual)[:, None] & (
        j[None, :] < load_aligned_field(tiles, tile, c.COLUMN_COUNT, ALIGNMENT)
    )
    values, residual = (
        load_floats(gradient_pointers, mask),
        load_floats(residual_pointers, mask) * row_mask[:, None],
    )
    total = clamp_magnitude(
        values
        + residual * tl.load(tile_statistics + tile * c.STATISTICS_COLUMNS + c.RESIDUAL_GAIN),
        limit,
    )
    new_residual = tl.where(values != 0, 0.0, residual)
    tl.store(gradient_pointers, tl.where(values != 0, total, values), mask=mask)
    tl.store(residual_pointers, new_residual, mask=mask)
    remainder_flag = tl.max(
        ((new_residual != 0) | (has_residual & ~is_active)[:, None]).to(tl.int32)
    )
    tl.atomic_max(has_remainder, remainder_flag, mask=remainder_flag > 0, sem="relaxed")
