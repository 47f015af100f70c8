"""Measures tiles, and copies them to fp16 with their residual added, reading each input once.

Later kernels read that *staged* copy. Each of its rows is scaled separately, and includes the
unclipped `Feedback.fraction` of its residual. That is wrong for the rare tile whose residual
exceeds its limit or is stale in some column, and too coarse for a tile with columns of very small
values. `restage_tiles` copies those tiles again.
"""

import torch
import triton
import triton.language as tl

from .. import columns
from ..batch import Analysis, Batch, Feedback, NoiseShaping, TileOffsets
from .jit import TWO_PROGRAMS_PER_SM, Block, c, float_to_bits, jit_kernel, rules
from .rows import (
    clamp_magnitude,
    get_factor_width,
    get_input_arguments,
    get_row_pointers,
    get_staged_pointers,
    load_aligned_field,
    load_block,
    load_floats,
    load_tile_field,
)

ROW_RMS, ROW_RESIDUAL_RMS, ROW_MIN, ROW_MAX, STAGED_EXPONENT = map(tl.constexpr, range(5))
"""A row's statistics. The row is staged in units of 2 ** STAGED_EXPONENT."""
LINE_STATISTICS_COLUMNS = tl.constexpr(5)

# A strip of whole rows stays in registers while it is measured and copied.
_STRIP_VALUES = tl.constexpr(columns.MAX_SIDE)
# Rows are staged as large as fp16 allows, which leaves the most range for small columns.
_STAGED_BITS, _STAGED_GAIN, _FP16_MAX = map(tl.constexpr, (13, 2.0**13, 65504.0))
_MAX_WEIGHTED_VALUE = tl.constexpr(1e15)


def measure_rows(
    batch: Batch,
    source: TileOffsets,
    feedback: Feedback | None,
    shaping: NoiseShaping,
    residual_mask: torch.Tensor,
    staging: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None,
) -> torch.Tensor:
    """Returns the rows' statistics, and fills their `residual_mask`.

    `staging` is the symbols, the samples, and the column energies. For each cell, the energies are
    a row without the residual and a row with it, as the upper 16 bits of fp32 values.
    """
    line_statistics = batch.allocate_table(batch.line_count, LINE_STATISTICS_COLUMNS.value)
    tensors, constants = get_input_arguments(source, feedback)
    residual_scale, feedback_fraction = (
        (float(feedback.scale), float(feedback.fraction)) if feedback else (1.0, 0.0)
    )
    _stage_tiles(
        batch.row_block_count, batch.row_blocks, batch.tiles, line_statistics, residual_mask,
        *(staging or (line_statistics,) * 3), *tensors, residual_scale, feedback_fraction,
        shaping.bits, shaping.min_scaled_length, *constants,
        get_factor_width(batch) if staging else 0,
    )  # fmt: skip
    return line_statistics


def restage_tiles(
    analysis: Analysis,
    source: TileOffsets,
    feedback: Feedback | None,
    gains: torch.Tensor,
    scales: torch.Tensor,
    samples: torch.Tensor,
) -> None:
    batch = analysis.encoded.batch
    tensors, constants = get_input_arguments(source, feedback)
    _restage_tiles(
        batch.row_block_count, batch.row_blocks, batch.tiles, analysis.tile_statistics,
        analysis.residual_mask, gains, scales, analysis.encoded.symbols, samples, *tensors,
        *constants, get_factor_width(batch),
    )  # fmt: skip


@triton.jit
def has_uniform_row_weights(column_count: Block, min_scaled_length: Block) -> Block:
    """Whether a block's column energies scale all its rows by one factor, not one per row."""
    return (column_count < min_scaled_length) & (column_count <= c.BLOCK_LINES)


@triton.jit
def get_energy_pointer(energies: Block, tiles: Block, tile: Block, first_row: Block) -> Block:
    """Returns a pointer to the column energies of the block at `first_row`, and their length."""
    length = tl.cdiv(load_tile_field(tiles, tile, c.COLUMN_COUNT), c.BLOCK_LINES) * c.BLOCK_LINES
    offset = (
        load_tile_field(tiles, tile, c.FIRST_CELL) * c.BLOCK_LINES
        + first_row // c.BLOCK_LINES * length
    )
    return energies + 2 * offset, length


@triton.jit
def _store_sample(
    samples: Block,
    tiles: Block,
    tile: Block,
    i: Block,
    j: Block,
    staged: Block,
    mask: Block,
    WIDTH: tl.constexpr,
) -> None:
    """Copies evenly spaced columns of `staged` to `samples`, the right operand of the sketch."""
    max_rank = load_tile_field(tiles, tile, c.MAX_RANK)
    spacing = load_tile_field(tiles, tile, c.COLUMN_COUNT) // tl.maximum(max_rank, 1)
    k, lines = j // spacing, load_tile_field(tiles, tile, c.ROW_LINE) + i[:, None]
    tl.store(samples + lines * WIDTH + k, staged, mask=mask & (k * spacing == j) & (k < max_rank))


@triton.jit
def _add_residual(gradient: Block, residual: Block, residual_gain: Block) -> Block:
    return rules.clamp(gradient + residual * residual_gain, -rules.FLOAT_MAX, rules.FLOAT_MAX)


@triton.jit
def _compute_row_rms(values: Block, peaks: Block, count: Block) -> Block:
    """Returns each row's RMS. Scaling by its peak keeps the squares in fp32's range."""
    exponents = rules.get_exponent(peaks)
    scaled = values * rules.to_power_of_two(-exponents)[:, None]
    rms_values = tl.sqrt(tl.sum(scaled * scaled, 1) / count) * rules.to_power_of_two(exponents)
    return tl.where(
        peaks <= rules.FLOAT_MAX, clamp_magnitude(rms_values, rules.FLOAT_MAX), rms_values
    )


@triton.jit
def _stage_strips(
    tiles: Block,
    tile: Block,
    first_row: Block,
    line_statistics: Block,
    residual_mask: Block,
    symbols: Block,
    samples: Block,
    energies: Block,
    gradients: Block,
    gradient_offsets: Block,
    residuals: Block,
    residual_offsets: Block,
    residual_scale: Block,
    feedback_fraction: Block,
    bits: Block,
    min_scaled_length: Block,
    ALIGNMENT: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    """Measures and stages a block of rows, each of at most LENGTH values."""
    height: tl.constexpr = _STRIP_VALUES // LENGTH
    row_count, column_count = (
        load_tile_field(tiles, tile, c.ROW_COUNT),
        load_aligned_field(tiles, tile, c.COLUMN_COUNT, ALIGNMENT),
    )
    j, limit = tl.arange(0, LENGTH), rules.compute_residual_limit(bits, row_count, column_count)
    gradient_energies, total_energies = (
        tl.zeros((LENGTH,), tl.float32),
        tl.zeros((LENGTH,), tl.float32),
    )
    for first in range(first_row, tl.minimum(first_row + c.BLOCK_LINES, row_count), height):
        i = first + tl.arange(0, height)
        mask = (i[:, None] < row_count) & (j[None, :] < column_count)
        lines = load_tile_field(tiles, tile, c.ROW_LINE) + i
        gradient = load_floats(
            get_row_pointers(gradients, gradient_offsets, tile, i, ALIGNMENT) + j[None, :], mask
        )
        if HAS_RESIDUAL:
            residual = load_floats(
                get_row_pointers(residuals, residual_offsets, tile, i, ALIGNMENT) + j[None, :], mask
            )
        min_values = tl.min(tl.where(mask, gradient, rules.FLOAT_MAX), 1)
        max_values = tl.max(tl.where(mask, gradient, -rules.FLOAT_MAX), 1)
        peaks = tl.maximum(tl.maximum(max_values, -min_values), 0.0)
        row_rms, total = _compute_row_rms(gradient, peaks, column_count), gradient
        residual_rms, row_mask = tl.zeros((height,), tl.float32), tl.full((height,), 1, tl.float32)
        if HAS_RESIDUAL:
            residual_peaks = tl.max(tl.abs(residual), 1)
            residual_rms = _compute_row_rms(residual, residual_peaks, column_count)
            is_stale = rules.is_stale(row_rms, residual_rms * residual_scale, limit) & (
                column_count >= min_scaled_length
            )
            residual_rms = tl.where(is_stale, 0.0, residual_rms)
            row_mask = tl.where(is_stale, 0.0, 1.0)
            residual_gain = tl.where(
                row_rms > 0, row_mask * residual_scale * feedback_fraction, 0.0
            )
            total = _add_residual(gradient, residual, residual_gain[:, None])
            peaks = tl.minimum(peaks + residual_peaks * residual_gain, rules.FLOAT_MAX)
        exponents, out = (
            rules.get_exponent(peaks),
            line_statistics + lines * LINE_STATISTICS_COLUMNS,
        )
        tl.store(residual_mask + lines, row_mask)
        tl.store(out + ROW_RMS, row_rms)
        tl.store(out + ROW_RESIDUAL_RMS, residual_rms)
        tl.store(out + ROW_MIN, min_values)
        tl.store(out + ROW_MAX, max_values)
        if WIDTH > 0:
            tl.store(out + STAGED_EXPONENT, exponents - _STAGED_BITS)
            staged = (total * rules.to_power_of_two(-exponents)[:, None] * _STAGED_GAIN).to(
                tl.float16
            )
            tl.store(
                get_staged_pointers(symbols, tiles, tile, i, ALIGNMENT) + j[None, :],
                staged,
                mask=mask,
            )
            _store_sample(samples, tiles, tile, i, j[None, :], staged, mask, WIDTH)
            if height == c.BLOCK_LINES:
                row_rms = tl.where(
                    has_uniform_row_weights(column_count, min_scaled_length),
                    tl.max(row_rms),
                    row_rms,
                )
            weights = rules.to_power_of_two(-rules.get_exponent(row_rms))[:, None]
            gradient = gradient * weights
            total = rules.clamp(total * weights, -_MAX_WEIGHTED_VALUE, _MAX_WEIGHTED_VALUE)
            gradient_energies += tl.sum(gradient * gradient, 0)
            total_energies += tl.sum(total * total, 0)
    if WIDTH > 0:
        line_energies, length = get_energy_pointer(energies, tiles, tile, first_row)
        tl.store(line_energies + j, float_to_bits(gradient_energies) >> 16, mask=j < length)
        tl.store(line_energies + length + j, float_to_bits(total_energies) >> 16, mask=j < length)


@jit_kernel(**TWO_PROGRAMS_PER_SM)
def _stage_tiles(
    blocks: Block,
    tiles: Block,
    line_statistics: Block,
    residual_mask: Block,
    symbols: Block,
    samples: Block,
    energies: Block,
    gradients: Block,
    gradient_offsets: Block,
    residuals: Block,
    residual_offsets: Block,
    residual_scale: float,
    feedback_fraction: float,
    bits: float,
    min_scaled_length: int,
    ALIGNMENT: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With WIDTH 0, only measures. Rows are padded to 64, 512, 1,024, 2,048 or 4,096 values."""
    tile, first_row = load_block(blocks)
    column_count = load_tile_field(tiles, tile, c.COLUMN_COUNT)
    length_index = (
        (column_count > 64).to(tl.int32)
        + (column_count > 512)
        + (column_count > 1024)
        + (column_count > 2048)
    )
    for index in tl.static_range(5):
        if length_index == index:
            _stage_strips(
                tiles, tile, first_row, line_statistics, residual_mask, symbols, samples, energies,
                gradients, gradient_offsets, residuals, residual_offsets, residual_scale,
                feedback_fraction, bits, min_scaled_length, ALIGNMENT, HAS_RESIDUAL, WIDTH,
                64 << index + 2 * (index > 0),
            )  # fmt: skip


@jit_kernel(num_warps=8)
def _restage_tiles(
    blocks: Block,
    tiles: Block,
    tile_statistics: Block,
    residual_mask: Block,
    gains: Block,
    scales: Block,
    symbols: Block,
    samples: Block,
    gradients: Block,
    gradient_offsets: Block,
    residuals: Block,
    residual_offsets: Block,
    ALIGNMENT: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tile, first_row = load_block(blocks)
    statistics = tile_statistics + tile * c.STATISTICS_COLUMNS
    if tl.load(statistics + c.IS_RESTAGED) == 0:
        return
    i, column_count = (
        first_row + tl.arange(0, c.BLOCK_LINES),
        load_aligned_field(tiles, tile, c.COLUMN_COUNT, ALIGNMENT),
    )
    lines = load_tile_field(tiles, tile, c.ROW_LINE) + i[:, None]
    column_line = load_tile_field(tiles, tile, c.COLUMN_LINE)
    row_gains = tl.load(gains + lines)
    residual_gain = tl.load(statistics + c.RESIDUAL_GAIN) * tl.load(
        residual_mask + lines, mask=row_gains > 0, other=0.0
    )
    for first in range(0, column_count, c.BLOCK_LINES):
        j = first + tl.arange(0, c.BLOCK_LINES)[None, :]
        mask = (row_gains > 0) & (j < column_count)
        values = load_floats(
            get_row_pointers(gradients, gradient_offsets, tile, i, ALIGNMENT) + j, mask
        )
        if HAS_RESIDUAL:
            residual = load_floats(
                get_row_pointers(residuals, residual_offsets, tile, i, ALIGNMENT) + j, mask
            )
            values = _add_residual(
                values, residual, residual_gain * tl.load(residual_mask + column_line + j)
            )
        values = (
            values
            * tl.load(statistics + c.PRESCALE)
            * row_gains
            / tl.load(scales + column_line + j)
        )
        values = rules.clamp(values, -_FP16_MAX, _FP16_MAX)
        tl.store(get_staged_pointers(symbols, tiles, tile, i, ALIGNMENT) + j, values, mask=mask)
        _store_sample(samples, tiles, tile, i, j, values, mask, WIDTH)
