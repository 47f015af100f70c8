"""Chooses the scales of a tile's rows and columns. One program handles each tile.

`gains` are the factors from a line of the gradient to its scaled values, and `scales` are those
from a line of the staged copy.
"""

import triton
import triton.language as tl

from .feedback import init_tile_statistics, is_all_finite, load_row_statistic
from .jit import Block, c, float_from_bits, jit_kernel, rules
from .rows import load_tile_field
from .staging import (
    LINE_STATISTICS_COLUMNS,
    ROW_MAX,
    ROW_MIN,
    ROW_RESIDUAL_RMS,
    ROW_RMS,
    STAGED_EXPONENT,
    get_energy_pointer,
    has_uniform_row_weights,
)

ENERGY, WEIGHTED_SUM, GRADIENT_FRACTION = map(tl.constexpr, range(3))
"""A column's statistics. GRADIENT_FRACTION is the gradient's part of ENERGY, or 0 if all zeros."""
_NAN = tl.constexpr(0x7FC00000)
# A column under this fraction of the largest column's energy is close to underflow in fp16.
_MIN_STAGED_ENERGY = tl.constexpr(2.0**-36)


@triton.jit
def _create_line_mask(count: Block) -> Block:
    """Returns a mask of the lines that have entries in the padded per-line arrays."""
    return tl.arange(0, c.MAX_SIDE) < tl.cdiv(count, c.BLOCK_LINES) * c.BLOCK_LINES


@triton.jit
def _load_bfloat16(halves: Block, mask: Block) -> Block:
    return float_from_bits(tl.load(halves, mask=mask, other=0).to(tl.int32) << 16)


@triton.jit
def _write_codes(codes: Block, is_nonzero: Block, count: Block, symbols: Block) -> Block:
    """Writes the lines' symbols. Returns their base scale, and their cost."""
    i, nonzero_count = tl.arange(0, c.MAX_SIDE), tl.sum(is_nonzero.to(tl.int32))
    centre = (tl.sum(tl.where(is_nonzero, codes, 0)) + nonzero_count // 2) // tl.maximum(
        nonzero_count, 1
    )
    line_symbols = tl.where(
        i < count, rules.encode_line_symbol(codes - centre, is_nonzero, nonzero_count, count), 0
    )
    tl.store(symbols + i, line_symbols, mask=i < count)
    return rules.decode_line_scale(centre), rules.estimate_scale_bits(
        tl.sum(tl.abs(line_symbols)), count
    )


@triton.jit
def _classify_columns(
    tiles: Block,
    line_statistics: Block,
    energies: Block,
    residual_mask: Block,
    scales: Block,
    exponent: Block,
    clip_scale: Block,
    feedback_fraction: Block,
    bits: Block,
    min_scaled_length: Block,
) -> Block:
    """Finds the nonzero columns, and those with a stale residual. Returns whether to restage."""
    tile, j = tl.program_id(0), tl.arange(0, c.MAX_SIDE)
    row_count, column_count = (
        load_tile_field(tiles, tile, c.ROW_COUNT),
        load_tile_field(tiles, tile, c.COLUMN_COUNT),
    )
    gradient_energy, total_energy = (
        tl.zeros((c.MAX_SIDE,), tl.float32),
        tl.zeros((c.MAX_SIDE,), tl.float32),
    )
    for first_row in range(0, row_count, c.BLOCK_LINES):
        weight = tl.full((), 1, tl.float32)
        if has_uniform_row_weights(column_count, min_scaled_length):
            i = first_row + tl.arange(0, c.BLOCK_LINES)
            rms_values = (
                line_statistics
                + (load_tile_field(tiles, tile, c.ROW_LINE) + i) * LINE_STATISTICS_COLUMNS
                + ROW_RMS
            )
            exponent_gap = (
                rules.get_exponent(tl.max(tl.load(rms_values, mask=i < row_count, other=0.0)))
                - exponent
            )
            weight = rules.to_power_of_two(rules.clamp(2 * exponent_gap, -rules.MAX_EXPONENT, 0))
        line_energies, length = get_energy_pointer(energies, tiles, tile, first_row)
        gradient_energy += _load_bfloat16(line_energies + j, j < length) * weight
        total_energy += _load_bfloat16(line_energies + length + j, j < length) * weight
    total_energy = tl.where(
        clip_scale < 1,
        gradient_energy + clip_scale * clip_scale * tl.maximum(total_energy - gradient_energy, 0.0),
        total_energy,
    )
    is_nonzero, is_scaled = gradient_energy > 0, row_count >= min_scaled_length
    is_stale = rules.is_column_stale(
        gradient_energy,
        total_energy,
        feedback_fraction,
        rules.compute_residual_limit(bits, row_count, column_count),
    )
    is_stale &= is_scaled
    total_energy = tl.where(is_nonzero, tl.where(is_stale, gradient_energy, total_energy), 0.0)
    is_tiny = is_nonzero & is_scaled & (total_energy < tl.max(total_energy) * _MIN_STAGED_ENERGY)
    is_restaged = (clip_scale < 1) | (tl.max((is_stale | is_tiny).to(tl.int32)) > 0)

    lines, in_bounds = (
        load_tile_field(tiles, tile, c.COLUMN_LINE) + j,
        _create_line_mask(column_count),
    )
    rms_values = tl.sqrt(tl.maximum(total_energy, gradient_energy) / row_count)
    rms_values = rules.to_power_of_two(
        tl.maximum(rules.get_exponent(rms_values), -rules.MAX_CODE // 2)
    )
    gradient_fractions = rules.clamp(
        gradient_energy / tl.maximum(total_energy, rules.TINY), rules.TINY, 1.0
    )
    tl.store(residual_mask + lines, tl.where(is_stale, 0.0, 1.0), mask=in_bounds)
    tl.store(scales + lines, tl.where(is_restaged & is_nonzero, rms_values, 1.0), mask=in_bounds)
    tl.store(
        line_statistics + lines * LINE_STATISTICS_COLUMNS + GRADIENT_FRACTION,
        tl.where(is_nonzero, gradient_fractions, 0.0),
        in_bounds,
    )
    return is_restaged


@jit_kernel(num_warps=16)
def scale_rows(
    tiles: Block,
    line_statistics: Block,
    energies: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    tile_statistics: Block,
    residual_mask: Block,
    gains: Block,
    scales: Block,
    sums: Block,
    residual_scale: float,
    feedback_fraction: float,
    bits: float,
    min_scaled_length: int,
) -> None:
    tile, i = tl.program_id(0), tl.arange(0, c.MAX_SIDE)
    exponent, residual_ratio, clip_scale = init_tile_statistics(
        tiles, line_statistics, tile_statistics, residual_scale, feedback_fraction, bits
    )
    is_restaged = _classify_columns(
        tiles,
        line_statistics,
        energies,
        residual_mask,
        scales,
        exponent,
        clip_scale,
        feedback_fraction,
        bits,
        min_scaled_length,
    )
    row_rms, prescale = (
        load_row_statistic(tiles, line_statistics, tile, ROW_RMS, 0.0),
        rules.to_power_of_two(-exponent),
    )
    min_value = tl.min(load_row_statistic(tiles, line_statistics, tile, ROW_MIN, rules.FLOAT_MAX))
    max_value = tl.max(load_row_statistic(tiles, line_statistics, tile, ROW_MAX, -rules.FLOAT_MAX))
    is_finite = is_all_finite(row_rms)
    is_constant = (min_value == max_value) & (residual_ratio == 0) & (max_value != 0)
    is_nonzero = tl.where(is_constant, 0.0, tl.where(is_finite, row_rms, 0.0)) > 0
    fill = tl.where(is_constant, max_value, 0.0)
    fill = tl.where(is_finite, fill, float_from_bits(tile * 0 + _NAN))

    feedback_rms = load_row_statistic(tiles, line_statistics, tile, ROW_RESIDUAL_RMS, 0.0) * (
        clip_scale * residual_scale * feedback_fraction
    )
    feedback_rms = tl.where(is_nonzero, tl.minimum(feedback_rms, rules.FLOAT_MAX) * prescale, 0.0)
    row_rms = tl.where(is_nonzero, row_rms * prescale, 0.0)
    squares = rules.compute_scale_energy(
        row_rms * row_rms, row_rms * row_rms + feedback_rms * feedback_rms
    )
    codes = rules.encode_line_scale(squares / tl.maximum(tl.max(squares), rules.TINY))
    codes = tl.where(load_tile_field(tiles, tile, c.COLUMN_COUNT) >= min_scaled_length, codes, 0)
    row_count, lines = (
        load_tile_field(tiles, tile, c.ROW_COUNT),
        load_tile_field(tiles, tile, c.ROW_LINE) + i,
    )
    base_scale, cost = _write_codes(
        codes, is_nonzero, row_count, symbols + load_tile_field(tiles, tile, c.SIDE_OFFSET)
    )
    row_gains = rules.decode_line_scale(-codes)
    exponent_gaps = (
        load_row_statistic(tiles, line_statistics, tile, STAGED_EXPONENT, 0.0).to(tl.int32)
        - exponent
    )
    units = rules.to_power_of_two(
        rules.clamp(exponent_gaps, -rules.MAX_EXPONENT, rules.MAX_EXPONENT)
    )
    row_scales = tl.where(is_restaged, 1.0, units * row_gains)
    tl.store(gains + lines, tl.where(is_nonzero, row_gains, 0.0), mask=_create_line_mask(row_count))
    tl.store(
        scales + lines, tl.where(is_nonzero, row_scales, 0.0), mask=_create_line_mask(row_count)
    )

    statistics, header = (
        tile_statistics + tile * c.STATISTICS_COLUMNS,
        headers + tile * c.HEADER_COLUMNS,
    )
    tl.store(statistics + c.SCALE_BITS, cost)
    tl.store(statistics + c.TILE_SCALE, base_scale)
    tl.store(statistics + c.IS_RESTAGED, is_restaged.to(tl.float32))
    tl.store(header + c.NONZERO_ROW_COUNT, tl.sum(is_nonzero.to(tl.int32)))
    tl.store(header + c.EXPONENT, exponent)
    tl.store(header + c.IS_INT8, 0)
    tl.store(float_headers + tile * c.FLOAT_HEADER_COLUMNS + c.STEP, 0.0)
    tl.store(float_headers + tile * c.FLOAT_HEADER_COLUMNS + c.FACTOR_UNIT, fill)
    tl.store(sums + 2 * tile + tl.arange(0, 2), 0)


@jit_kernel(num_warps=8)
def scale_columns(
    tiles: Block,
    line_statistics: Block,
    headers: Block,
    symbols: Block,
    tile_statistics: Block,
    gains: Block,
    scales: Block,
    min_scaled_length: int,
    IS_CENTRED: tl.constexpr,
) -> None:
    """Chooses the columns' scales, and gains that bring the tile's RMS to 1."""
    tile, j = tl.program_id(0), tl.arange(0, c.MAX_SIDE)
    row_count, column_count = (
        load_tile_field(tiles, tile, c.ROW_COUNT),
        load_tile_field(tiles, tile, c.COLUMN_COUNT),
    )
    lines, header = (
        load_tile_field(tiles, tile, c.COLUMN_LINE) + j,
        headers + tile * c.HEADER_COLUMNS,
    )
    nonzero_row_count, statistics = (
        tl.load(header + c.NONZERO_ROW_COUNT),
        tile_statistics + tile * c.STATISTICS_COLUMNS,
    )
    row_base_scale, row_cost = (
        tl.load(statistics + c.TILE_SCALE),
        tl.load(statistics + c.SCALE_BITS),
    )
    column_statistics = line_statistics + lines * LINE_STATISTICS_COLUMNS
    gradient_fractions = tl.load(
        column_statistics + GRADIENT_FRACTION,
        mask=(j < column_count) & (nonzero_row_count > 0),
        other=0.0,
    )
    is_nonzero = gradient_fractions > 0
    energies = tl.load(column_statistics + ENERGY, mask=is_nonzero, other=0.0)
    staged_scales = tl.load(scales + lines, mask=is_nonzero, other=0.0)
    scale_energies = energies
    if IS_CENTRED:
        row_gains = tl.load(
            gains + load_tile_field(tiles, tile, c.ROW_LINE) + j, mask=j < row_count, other=0.0
        )
        sums = tl.load(column_statistics + WEIGHTED_SUM, mask=is_nonzero, other=0.0)
        scale_energies = rules.compute_centred_energy(
            energies, sums, tl.maximum(tl.sum(row_gains * row_gains), 1.0)
        )
    scale_energies = rules.compute_scale_energy(energies * gradient_fractions, scale_energies)
    codes = rules.encode_line_scale(scale_energies / tl.maximum(tl.max(scale_energies), rules.TINY))
    codes = tl.where(row_count >= min_scaled_length, codes, 0)
    nonzero_count, column_gains = tl.sum(is_nonzero.to(tl.int32)), rules.decode_line_scale(-codes)
    total = tl.sum(energies * column_gains * column_gains)
    rms = tl.sqrt(tl.maximum(total / tl.maximum(nonzero_row_count * nonzero_count, 1), rules.TINY))
    side_info = symbols + load_tile_field(tiles, tile, c.SIDE_OFFSET) + row_count
    column_base_scale, cost = _write_codes(codes, is_nonzero, column_count, side_info)
    column_gains = tl.where(is_nonzero, column_gains / rms, 0.0)
    tl.store(gains + lines, column_gains, mask=_create_line_mask(column_count))
    tl.store(scales + lines, staged_scales * column_gains, mask=_create_line_mask(column_count))
    tl.store(header + c.NONZERO_COLUMN_COUNT, nonzero_count)
    tl.store(statistics + c.TILE_SCALE, rms * row_base_scale * column_base_scale)
    tl.store(statistics + c.SCALE_BITS, row_cost + cost)
