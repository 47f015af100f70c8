"""Scales tiles, fits their low-rank predictions, and computes the prediction residuals."""

import torch
import triton.language as tl

from .. import columns
from ..batch import Analysis, Batch, Feedback, NoiseShaping, TileOffsets
from . import prediction, scaling
from .jit import Block, c, float_from_bits, float_to_bits, jit_kernel, rules
from .reconstruction import expand_side_info, get_level_offsets, predict_cell
from .rows import (
    get_factor_width,
    get_row_pointers,
    get_staged_pointers,
    load_aligned_field,
    load_block,
    load_cell,
    load_floats,
    load_tile_field,
)
from .staging import LINE_STATISTICS_COLUMNS, measure_rows, restage_tiles

_SKETCHED_ROWS = tl.constexpr(32)
# Energies are summed in fixed point, because the order of floating-point atomics varies.
_FIXED_POINT = tl.constexpr(2.0**36)


def analyse_tiles(
    batch: Batch, source: TileOffsets, feedback: Feedback | None, shaping: NoiseShaping
) -> Analysis:
    """Scales and predicts the tiles: all the encoding that comes before rate control."""
    analysis = Analysis.empty(batch, torch.float16)
    _, headers, float_headers, symbols = analysis.encoded
    tile_statistics = analysis.tile_statistics
    residual_mask = analysis.residual_mask
    tiles, tile_count = batch.tiles, batch.tile_count
    width = get_factor_width(batch)
    alignment = source.alignment
    bits, min_scaled_length, is_centred = (
        shaping.bits,
        shaping.min_scaled_length,
        shaping.is_centred,
    )
    residual_scale, feedback_fraction = (
        (float(feedback.scale), float(feedback.fraction)) if feedback else (1.0, 1.0)
    )
    gains, scales = (
        batch.allocate_table(batch.line_count, 1),
        batch.allocate_table(batch.line_count, 1),
    )
    factors = batch.allocate_table(batch.line_count, width)
    sums = batch.allocate_table(tile_count, 2, torch.int64)
    energies = batch.allocate_table(2 * batch.cell_count, columns.BLOCK_LINES, torch.int16)
    samples = batch.allocate_table(batch.line_count, width, torch.half)

    line_statistics = measure_rows(
        batch, source, feedback, shaping, residual_mask, (symbols, samples, energies)
    )
    scaling.scale_rows(
        tile_count, tiles, line_statistics, energies, headers, float_headers, symbols,
        tile_statistics, residual_mask, gains, scales, sums, residual_scale, feedback_fraction,
        bits, min_scaled_length,
    )  # fmt: skip
    restage_tiles(analysis, source, feedback, gains, scales, samples)
    _compute_sketch(
        batch.column_block_count, batch.column_blocks, tiles, symbols, gains, scales, samples,
        factors, line_statistics, alignment, width, is_centred,
    )  # fmt: skip
    scaling.scale_columns(
        tile_count,
        tiles,
        line_statistics,
        headers,
        symbols,
        tile_statistics,
        gains,
        scales,
        min_scaled_length,
        is_centred,
    )
    prediction.orthonormalise_sketch(tile_count, tiles, gains, factors, width)
    _project_rows(
        batch.row_block_count, batch.row_blocks, tiles, symbols, scales, factors, alignment, width
    )
    prediction.fit_prediction(
        tile_count,
        tiles,
        headers,
        float_headers,
        symbols,
        tile_statistics,
        gains,
        factors,
        bits,
        width,
    )

    nonzero_indices, _, integer_factors = expanded = expand_side_info(analysis.encoded)
    _subtract_prediction(
        batch.cell_count, batch.cells, tiles, headers, float_headers, symbols, tile_statistics,
        scales, nonzero_indices, integer_factors, analysis.prediction_residuals, sums, gains,
        source.base, source.table, alignment, width, feedback is not None,
    )  # fmt: skip
    _store_statistics(
        tile_count,
        headers,
        tile_statistics,
        sums,
        feedback_fraction,
        int(shaping.has_uniform_noise),
    )
    return analysis._replace(expanded=expanded)


@jit_kernel()
def _compute_sketch(
    blocks: Block,
    tiles: Block,
    symbols: Block,
    gains: Block,
    scales: Block,
    samples: Block,
    factors: Block,
    line_statistics: Block,
    ALIGNMENT: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_CENTRED: tl.constexpr,
) -> None:
    """Computes the columns' energies, and the sketch: the tile's transpose times its sample."""
    tile, first_column = load_block(blocks)
    j, k = first_column + tl.arange(0, c.BLOCK_LINES), tl.arange(0, WIDTH)[None, :]
    in_bounds = j[None, :] < load_aligned_field(tiles, tile, c.COLUMN_COUNT, ALIGNMENT)
    row_line = load_tile_field(tiles, tile, c.ROW_LINE)
    squares = tl.zeros((_SKETCHED_ROWS, c.BLOCK_LINES), tl.float32)
    sums, product = squares, tl.zeros((c.BLOCK_LINES, WIDTH), tl.float32)
    for first_row in range(0, load_tile_field(tiles, tile, c.ROW_COUNT), _SKETCHED_ROWS):
        i = first_row + tl.arange(0, _SKETCHED_ROWS)
        row_scales = tl.load(scales + row_line + i[:, None])
        staged = get_staged_pointers(symbols, tiles, tile, i, ALIGNMENT) + j[None, :]
        values = load_floats(staged, in_bounds & (row_scales > 0)) * row_scales
        squares += values * values
        if IS_CENTRED:
            sums += values * tl.load(gains + row_line + i[:, None])
        is_sampled = (row_scales > 0) & (k < load_tile_field(tiles, tile, c.MAX_RANK))
        sample = load_floats(samples + (row_line + i[:, None]) * WIDTH + k, is_sampled) * row_scales
        sample += tl.where(is_sampled, rules.compute_dither(i[:, None], k), 0.0)
        product = tl.dot(tl.trans(values), sample, product, input_precision="tf32")
    lines = load_tile_field(tiles, tile, c.COLUMN_LINE) + j
    column_scales, column_statistics = (
        tl.load(scales + lines),
        line_statistics + lines * LINE_STATISTICS_COLUMNS,
    )
    tl.store(factors + lines[:, None] * WIDTH + k, product * column_scales[:, None])
    tl.store(column_statistics + scaling.ENERGY, tl.sum(squares, 0) * column_scales * column_scales)
    if IS_CENTRED:
        tl.store(column_statistics + scaling.WEIGHTED_SUM, tl.sum(sums, 0) * column_scales)


@jit_kernel(num_stages=2)
def _project_rows(
    blocks: Block,
    tiles: Block,
    symbols: Block,
    scales: Block,
    factors: Block,
    ALIGNMENT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Multiplies the scaled tile by the basis.

    The rank is chosen from the energy outside this projection, which can be 1e-5 of the tile's. So
    the product needs fp32's precision: in fp16 or plain TF32, the rank would be too low.
    """
    tile, first_row = load_block(blocks)
    i, k = first_row + tl.arange(0, c.BLOCK_LINES), tl.arange(0, WIDTH)[None, :]
    lines = load_tile_field(tiles, tile, c.ROW_LINE) + i[:, None]
    column_count = load_aligned_field(tiles, tile, c.COLUMN_COUNT, ALIGNMENT)
    column_line = load_aligned_field(tiles, tile, c.COLUMN_LINE, c.BLOCK_LINES)
    staged, row_scales = (
        get_staged_pointers(symbols, tiles, tile, i, ALIGNMENT),
        tl.load(scales + lines),
    )
    product = tl.zeros((c.BLOCK_LINES, WIDTH), tl.float32)
    for first in range(0, column_count, c.BLOCK_LINES):
        j = first + tl.arange(0, c.BLOCK_LINES)
        values = load_floats(staged + j[None, :], (row_scales > 0) & (j[None, :] < column_count))
        values = values * row_scales * tl.load(scales + column_line + j)[None, :]
        basis = tl.load(factors + (column_line + j[:, None]) * WIDTH + k)
        product = tl.dot(values, basis, product, input_precision="tf32x3")
    tl.store(factors + lines * WIDTH + k, product)


@jit_kernel()
def _subtract_prediction(
    cells: Block,
    tiles: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    tile_statistics: Block,
    scales: Block,
    nonzero_indices: Block,
    factors: Block,
    prediction_residuals: Block,
    sums: Block,
    gains: Block,
    gradients: Block,
    gradient_offsets: Block,
    ALIGNMENT: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
) -> None:
    """Writes a cell's prediction residuals, and accumulates their energy and peak in `sums`.

    Reads the staged copy only with HAS_RESIDUAL, where error feedback corrects its fp16 rounding.
    """
    tile, i, j = load_cell(cells, tiles)
    nonzero_column_count = tl.load(headers + tile * c.HEADER_COLUMNS + c.NONZERO_COLUMN_COUNT)
    if nonzero_column_count == 0:
        return
    lines, column_count = (
        load_tile_field(tiles, tile, c.ROW_LINE) + i,
        load_aligned_field(tiles, tile, c.COLUMN_COUNT, ALIGNMENT),
    )
    column_lines = load_aligned_field(tiles, tile, c.COLUMN_LINE, c.BLOCK_LINES) + j
    tile_scale = tl.maximum(
        tl.load(tile_statistics + tile * c.STATISTICS_COLUMNS + c.TILE_SCALE), rules.TINY
    )
    unit = tl.load(float_headers + tile * c.FLOAT_HEADER_COLUMNS + c.FACTOR_UNIT) / tile_scale
    row_indices = tl.load(nonzero_indices + lines[:, None])
    mask = (row_indices >= 0) & (j[None, :] < column_count)
    if HAS_RESIDUAL:
        values = load_floats(
            get_staged_pointers(symbols, tiles, tile, i, ALIGNMENT) + j[None, :], mask
        )
        line_gains = scales
    else:
        values = load_floats(
            get_row_pointers(gradients, gradient_offsets, tile, i, ALIGNMENT) + j[None, :], mask
        )
        values *= tl.load(tile_statistics + tile * c.STATISTICS_COLUMNS + c.PRESCALE)
        line_gains = gains
    values *= tl.load(line_gains + lines[:, None])
    values *= tl.load(line_gains + column_lines)[None, :]
    values -= predict_cell(factors, lines, column_lines, WIDTH) * unit
    out = prediction_residuals + load_aligned_field(tiles, tile, c.LEVEL_OFFSET, c.SEGMENT_SYMBOLS)
    if nonzero_column_count == column_count:
        tl.store(out + row_indices * column_count + j[None, :], values, mask=mask)
    else:
        offsets, is_nonzero = get_level_offsets(
            row_indices, nonzero_indices + column_lines, nonzero_column_count
        )
        tl.store(out + offsets, values, mask=is_nonzero)
    energy, peak = tl.sum(values * values), tl.max(tl.abs(values))
    tl.atomic_add(sums + 2 * tile, (energy * _FIXED_POINT).to(tl.int64), sem="relaxed")
    tl.atomic_max(sums + 2 * tile + 1, float_to_bits(peak).to(tl.int64), sem="relaxed")


@jit_kernel()
def _store_statistics(
    headers: Block,
    tile_statistics: Block,
    sums: Block,
    feedback_fraction: float,
    has_uniform_noise: int,
) -> None:
    """Stores the RMS and peak of a tile's prediction residuals, and its LOG_RMS."""
    tile = tl.program_id(0)
    header, statistics = (
        headers + tile * c.HEADER_COLUMNS,
        tile_statistics + tile * c.STATISTICS_COLUMNS,
    )
    count = tl.maximum(
        tl.load(header + c.NONZERO_ROW_COUNT) * tl.load(header + c.NONZERO_COLUMN_COUNT), 1
    )
    rms = tl.sqrt(tl.load(sums + 2 * tile).to(tl.float32) / _FIXED_POINT / count)
    tile_scale, exponent = tl.load(statistics + c.TILE_SCALE), tl.load(header + c.EXPONENT)
    tl.store(statistics + c.PREDICTION_RESIDUAL_RMS, rms)
    tl.store(
        statistics + c.PREDICTION_RESIDUAL_PEAK,
        float_from_bits(tl.load(sums + 2 * tile + 1).to(tl.int32)),
    )
    feedback_ratio = rules.compute_feedback_ratio(
        tl.load(statistics + c.RESIDUAL_RATIO),
        tl.load(statistics + c.CLIP_SCALE),
        feedback_fraction,
    )
    tl.store(
        statistics + c.LOG_RMS,
        rules.compute_log_rms(rms, tile_scale, exponent, feedback_ratio, has_uniform_noise != 0),
    )
