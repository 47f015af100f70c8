"""Reconstructs values from symbols, by unfused fp32 operations that round equally on any device."""

import torch
import triton
import triton.language as tl

from ..batch import Analysis, EncodedTiles, Feedback, TileOffsets
from .jit import TWO_PROGRAMS_PER_SM, Block, c, float_to_bits, jit_kernel, rules
from .rows import (
    clamp_magnitude,
    get_factor_width,
    get_input_arguments,
    get_row_pointers,
    load_aligned_field,
    load_cell,
    load_floats,
    load_tile_field,
)

_EXPANDED_LINES = tl.constexpr(256)
# Fusion is off to match the CPU's bits: a fused multiply-add rounds once, and the CPU twice.
_jit_unfused = jit_kernel(**TWO_PROGRAMS_PER_SM, enable_fp_fusion=False)


def expand_side_info(encoded: EncodedTiles) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns each line's index among the nonzero lines (or -1), its scale, and its factors."""
    batch, headers, _, symbols = encoded
    line_count, width = batch.line_count, get_factor_width(batch)
    out = (
        batch.allocate_table(line_count, 1, torch.int32),
        batch.allocate_table(line_count, 1),
        batch.allocate_table(line_count, width, torch.half),
    )
    _expand_side_info(2 * batch.tile_count, batch.tiles, headers, symbols, *out, width)
    return out


def finish_encoding(
    analysis: Analysis,
    source: TileOffsets,
    feedback: Feedback | None,
    overwrite_source: bool,
    packets: torch.Tensor,
) -> None:
    """Adds the encoding error to the residual, and writes the packets' fingerprints.

    This is a sender's last pass over the tiles. With `overwrite_source`, the decoded values are
    written to `source`.
    """
    batch, *encoded = analysis.encoded
    gain = 1 / feedback.scale if feedback else 1.0
    limit = torch.finfo(source.base.dtype).max
    error_limit = torch.finfo((feedback.residuals if feedback else source).base.dtype).max
    tensors, constants = get_input_arguments(source, feedback)
    _finish_encoding(
        batch.cell_count, batch.cells, batch.tiles, *encoded,
        *(analysis.expanded or expand_side_info(analysis.encoded)), batch.packets,
        packets.view(torch.int32), analysis.tile_statistics, analysis.residual_mask, *tensors, gain,
        limit, error_limit, int(overwrite_source), *constants, get_factor_width(batch),
    )  # fmt: skip


def reconstruct_tiles(
    encoded: EncodedTiles,
    target: TileOffsets,
    target_scale: float,
    weights: torch.Tensor,
    checksum_errors: torch.Tensor,
) -> None:
    """target = target_scale * target + the decoded values, in fp32, clamped to its dtype's range.

    With several `weights`, the batch holds one copy of the target's tiles from each sender, and
    their weighted sum is added. Fingerprints are added to `checksum_errors`.
    """
    batch = encoded.batch
    sender_count = weights.numel()
    _reconstruct_tiles(
        batch.cell_count // sender_count, batch.cells, batch.tiles, *encoded[1:],
        *expand_side_info(encoded), target.base, target.table, weights, checksum_errors,
        float(target_scale), torch.finfo(target.base.dtype).max, sender_count,
        batch.tile_count // sender_count, target.alignment, get_factor_width(batch),
    )  # fmt: skip


@jit_kernel(num_warps=8)
def _expand_side_info(
    tiles: Block,
    headers: Block,
    symbols: Block,
    nonzero_indices: Block,
    scales: Block,
    factors: Block,
    WIDTH: tl.constexpr,
) -> None:
    """Decodes scales and factors. A tile has two programs: one for rows, and one for columns."""
    tile, axis = tl.program_id(0) // 2, tl.program_id(0) % 2
    descriptor, header = tiles + tile * c.TILE_COLUMNS, headers + tile * c.HEADER_COLUMNS
    count, line = tl.load(descriptor + c.ROW_COUNT + axis), tl.load(descriptor + c.ROW_LINE + axis)
    row_count, line_count = (
        tl.load(descriptor + c.ROW_COUNT),
        tl.load(descriptor + c.ROW_COUNT) + tl.load(descriptor + c.COLUMN_COUNT),
    )
    nonzero_row_count, nonzero_column_count = (
        tl.load(header + c.NONZERO_ROW_COUNT),
        tl.load(header + c.NONZERO_COLUMN_COUNT),
    )
    nonzero_count = tl.where(nonzero_row_count > 0, tl.load(header + c.NONZERO_ROW_COUNT + axis), 0)
    side_info, rank, k = (
        symbols + tl.load(descriptor + c.SIDE_OFFSET),
        tl.load(header + c.RANK),
        tl.arange(0, WIDTH),
    )
    shifts = tl.load(side_info + line_count + k, mask=(k < rank) & (axis == 0), other=0).to(
        tl.int32
    )
    weights = rules.to_power_of_two(rules.clamp(shifts, 0, rules.MAX_SHIFT))
    factor_offsets = (
        rules.get_factor_offset(line_count, rank, k, nonzero_row_count + nonzero_column_count)
        + axis * nonzero_row_count
    )
    padded_count, marked_count = tl.cdiv(count, c.BLOCK_LINES) * c.BLOCK_LINES, count * 0
    for first in range(0, padded_count, _EXPANDED_LINES):
        i = first + tl.arange(0, _EXPANDED_LINES)
        line_symbols = tl.load(side_info + axis * row_count + i, mask=i < count, other=0).to(
            tl.int32
        )
        is_marked = (i < count) & (
            (line_symbols != rules.get_zero_line_symbol(nonzero_count, count))
            | (nonzero_count == count)
        )
        indices = marked_count + tl.cumsum(is_marked.to(tl.int32), 0) - 1
        marked_count += tl.sum(is_marked.to(tl.int32))
        is_nonzero = is_marked & (indices < nonzero_count)
        line_scales = rules.decode_line_scale(
            rules.decode_line_symbol(line_symbols, nonzero_count, count)
        )
        tl.store(
            nonzero_indices + line + i, tl.where(is_nonzero, indices, -1), mask=i < padded_count
        )
        tl.store(scales + line + i, tl.where(is_nonzero, line_scales, 0.0), mask=i < padded_count)
        mask = (k[:, None] < rank) & is_nonzero[None, :]
        integer_factors = tl.load(
            side_info + factor_offsets[:, None] + indices[None, :], mask=mask, other=0
        )
        integer_factors = integer_factors.to(tl.float32) * weights[:, None]
        integer_factors = rules.clamp(integer_factors, -rules.MAX_FACTOR, rules.MAX_FACTOR)
        out = factors + (line + i[None, :]) * WIDTH + k[:, None]
        tl.store(out, integer_factors, mask=i[None, :] < padded_count)


@triton.jit
def predict_cell(factors: Block, lines: Block, column_lines: Block, WIDTH: tl.constexpr) -> Block:
    """Returns a cell of the prediction, as exact integers. See `rules.compute_factor_unit`."""
    left = tl.load(factors + lines[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    right = tl.load(factors + column_lines[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None])
    return tl.dot(left, right)


@triton.jit
def get_level_offsets(
    row_indices: Block, column_indices: Block, nonzero_column_count: Block
) -> Block:
    """Returns the offsets and mask of a block's levels, in a tile with dropped columns."""
    column_index = tl.load(column_indices)[None, :]
    return row_indices * nonzero_column_count + column_index, (row_indices >= 0) & (
        column_index >= 0
    )


@triton.jit
def _load_levels(
    start: Block,
    row_indices: Block,
    column_indices: Block,
    j: Block,
    nonzero_count: Block,
    column_count: Block,
) -> Block:
    if nonzero_count == column_count:
        in_bounds = (row_indices >= 0) & (j[None, :] < column_count)
        levels = load_floats(start + row_indices * column_count + j[None, :], in_bounds)
    else:
        offsets, is_nonzero = get_level_offsets(row_indices, column_indices, nonzero_count)
        levels = load_floats(start + offsets, is_nonzero)
    return levels


@triton.jit
def _decode_cell(
    tiles: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    nonzero_indices: Block,
    scales: Block,
    factors: Block,
    tile: Block,
    i: Block,
    j: Block,
    limit: Block,
    ALIGNMENT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Block:
    """Decodes rows `i` and columns `j` of `tile`. Entries outside the tile are zeros."""
    header, float_header = (
        headers + tile * c.HEADER_COLUMNS,
        float_headers + tile * c.FLOAT_HEADER_COLUMNS,
    )
    lines, column_count = (
        load_tile_field(tiles, tile, c.ROW_LINE) + i,
        load_aligned_field(tiles, tile, c.COLUMN_COUNT, ALIGNMENT),
    )
    column_lines = load_aligned_field(tiles, tile, c.COLUMN_LINE, c.BLOCK_LINES) + j
    step, unit = tl.load(float_header + c.STEP), tl.load(float_header + c.FACTOR_UNIT)
    row_indices = tl.where(step != 0, tl.load(nonzero_indices + lines[:, None]), -1)
    nonzero_count, start = (
        tl.load(header + c.NONZERO_COLUMN_COUNT),
        load_aligned_field(tiles, tile, c.LEVEL_OFFSET, c.SEGMENT_SYMBOLS),
    )
    if tl.load(header + c.IS_INT8) != 0:
        int8_levels = symbols.to(tl.pointer_type(tl.int8)) + 2 * start
        levels = _load_levels(
            int8_levels, row_indices, nonzero_indices + column_lines, j, nonzero_count, column_count
        )
    else:
        levels = _load_levels(
            symbols + start,
            row_indices,
            nonzero_indices + column_lines,
            j,
            nonzero_count,
            column_count,
        )
    values = predict_cell(factors, lines, column_lines, WIDTH) * unit
    values = (values + levels * step) * tl.load(scales + lines[:, None])
    values = values * tl.load(scales + column_lines)[None, :]
    values = values * rules.to_power_of_two(tl.load(header + c.EXPONENT))
    is_inside = (i[:, None] < load_tile_field(tiles, tile, c.ROW_COUNT)) & (
        j[None, :] < column_count
    )
    values = tl.where(
        tl.load(header + c.NONZERO_ROW_COUNT) > 0, values, tl.where(is_inside, unit, 0.0)
    )
    return clamp_magnitude(values, limit)


@_jit_unfused
def _finish_encoding(
    cells: Block,
    tiles: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    nonzero_indices: Block,
    scales: Block,
    factors: Block,
    packets: Block,
    words: Block,
    tile_statistics: Block,
    residual_mask: Block,
    gradients: Block,
    gradient_offsets: Block,
    residuals: Block,
    residual_offsets: Block,
    gain: float,
    limit: float,
    residual_limit: float,
    overwrite_source: int,
    ALIGNMENT: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tile, i, j = load_cell(cells, tiles)
    statistics, lines = (
        tile_statistics + tile * c.STATISTICS_COLUMNS,
        load_tile_field(tiles, tile, c.ROW_LINE) + i[:, None],
    )
    in_bounds = j[None, :] < load_aligned_field(tiles, tile, c.COLUMN_COUNT, ALIGNMENT)
    mask = (tl.load(nonzero_indices + lines) >= 0) & in_bounds
    gradient_pointers = (
        get_row_pointers(gradients, gradient_offsets, tile, i, ALIGNMENT) + j[None, :]
    )
    source_values = load_floats(gradient_pointers, mask)
    if HAS_RESIDUAL:
        residual_pointers = (
            get_row_pointers(residuals, residual_offsets, tile, i, ALIGNMENT) + j[None, :]
        )
        residual = load_floats(residual_pointers, mask)
    decoded = _decode_cell(
        tiles,
        headers,
        float_headers,
        symbols,
        nonzero_indices,
        scales,
        factors,
        tile,
        i,
        j,
        limit,
        ALIGNMENT,
        WIDTH,
    )
    encoding_error = tl.where(mask, source_values - decoded, 0.0)
    if HAS_RESIDUAL:
        clip_scale = tl.load(statistics + c.CLIP_SCALE) * tl.load(residual_mask + lines)
        column_mask = tl.load(
            residual_mask + load_aligned_field(tiles, tile, c.COLUMN_LINE, c.BLOCK_LINES) + j
        )
        total = encoding_error * gain + residual * clip_scale * column_mask[None, :]
        # A residual that would become non-finite keeps its old value.
        tl.store(
            residual_pointers, tl.where(tl.abs(total) <= residual_limit, total, residual), mask
        )
    if overwrite_source != 0:
        tl.store(
            gradient_pointers,
            decoded,
            mask=in_bounds & (i[:, None] < load_tile_field(tiles, tile, c.ROW_COUNT)),
        )
    packet = packets + load_tile_field(tiles, tile, c.PACKET) * c.PACKET_COLUMNS
    fingerprint = words + tl.load(packet + c.FIRST_WORD) + c.FINGERPRINT
    encoding_error *= tl.load(statistics + c.PRESCALE)
    tl.atomic_add(fingerprint, tl.sum(float_to_bits(decoded)), sem="relaxed")
    tl.atomic_add(
        statistics + c.ERROR_ENERGY, tl.sum(encoding_error * encoding_error), sem="relaxed"
    )


@_jit_unfused
def _reconstruct_tiles(
    cells: Block,
    tiles: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    nonzero_indices: Block,
    scales: Block,
    factors: Block,
    targets: Block,
    target_offsets: Block,
    weights: Block,
    checksum_errors: Block,
    target_scale: float,
    limit: float,
    sender_count: int,
    tile_count: int,
    ALIGNMENT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    target_tile, i, j = load_cell(cells, tiles)
    in_bounds = i[:, None] < load_tile_field(tiles, target_tile, c.ROW_COUNT)
    column_count = load_aligned_field(tiles, target_tile, c.COLUMN_COUNT, ALIGNMENT)
    target = get_row_pointers(targets, target_offsets, target_tile, i, ALIGNMENT) + j[None, :]
    target_values = load_floats(
        target,
        in_bounds
        & (j[None, :] < tl.where(target_scale != 0, column_count, 0) // ALIGNMENT * ALIGNMENT),
    )
    total = tl.zeros((c.BLOCK_LINES, c.BLOCK_LINES), tl.float32)
    for sender in range(sender_count):
        tile = target_tile + sender * tile_count
        decoded = _decode_cell(
            tiles,
            headers,
            float_headers,
            symbols,
            nonzero_indices,
            scales,
            factors,
            tile,
            i,
            j,
            limit,
            ALIGNMENT,
            WIDTH,
        )
        packet_errors = (
            checksum_errors + load_tile_field(tiles, tile, c.PACKET) * c.CHECKSUM_ERROR_COLUMNS
        )
        tl.atomic_add(packet_errors + c.FINGERPRINT, tl.sum(float_to_bits(decoded)), sem="relaxed")
        if (target_scale != 0) & (sender_count == 1):
            decoded = decoded.to(targets.dtype.element_ty).to(tl.float32)
        weighted = decoded * tl.load(weights + sender)
        total = tl.where(sender == 0, weighted, total + weighted)
    mean = tl.where(
        tl.abs(target_values) <= limit,
        clamp_magnitude(target_values * target_scale + total, limit),
        target_values,
    )
    tl.store(
        target,
        tl.where(target_scale != 0, mean, total),
        mask=in_bounds & (j[None, :] < column_count),
    )
