"""Allocates a packet's bits among its tiles, and rounds their prediction residuals to levels."""

import torch
import triton
import triton.language as tl

from ..batch import Analysis
from .jit import Block, c, count_blocks, jit_kernel, rules
from .rows import load_tile_field

_TILES, _LANES = tl.constexpr(256), tl.constexpr(8)
# The margin below 128 allows for rounding the levels, and the prediction residuals to fp16.
_MAX_INT8_LEVEL = tl.constexpr(126.0)


def set_steps(analysis: Analysis, curve: torch.Tensor, ceiling: float) -> None:
    """Sets each pending packet's quantiser steps so that `curve` predicts its TARGET_BITS.

    `ceiling` is log2 of the largest RMS that levels may have.
    """
    batch, headers, float_headers, _ = analysis.encoded
    tables = (
        batch.packets,
        headers,
        float_headers,
        analysis.tile_statistics,
        analysis.rate_state,
        curve,
    )
    _set_steps(batch.packet_count, *tables, float(ceiling))


def quantise_tiles(analysis: Analysis) -> None:
    """Rounds pending packets' prediction residuals to levels."""
    batch, *encoded = analysis.encoded
    _quantise_tiles(
        count_blocks(batch.lane_count, _LANES), batch.lanes, batch.tiles, *encoded,
        analysis.tile_statistics, analysis.rate_state, analysis.prediction_residuals,
        batch.lane_count,
    )  # fmt: skip


@triton.jit
def get_lane_span(
    lanes: Block, tiles: Block, headers: Block, float_headers: Block, lane: Block
) -> Block:
    """Returns each lane's symbol offset, symbol count and tile, and whether it holds levels."""
    lane_row = lanes + lane * c.LANE_COLUMNS
    tile, offset = tl.load(lane_row + c.TILE), tl.load(lane_row + c.OFFSET)
    holds_levels, header = tl.load(lane_row + c.HOLDS_LEVELS), headers + tile * c.HEADER_COLUMNS
    row_count, column_count = (
        tl.load(header + c.NONZERO_ROW_COUNT),
        tl.load(header + c.NONZERO_COLUMN_COUNT),
    )
    level_count = rules.count_levels(
        tl.load(float_headers + tile * c.FLOAT_HEADER_COLUMNS + c.STEP), row_count, column_count
    )
    line_count = load_tile_field(tiles, tile, c.ROW_COUNT) + load_tile_field(
        tiles, tile, c.COLUMN_COUNT
    )
    side_count = rules.count_side_symbols(
        line_count, tl.load(header + c.RANK), row_count, column_count
    )
    start = tl.load(tiles + tile * c.TILE_COLUMNS + c.SIDE_OFFSET + holds_levels) + offset
    length = rules.get_lane_length(tl.where(holds_levels != 0, level_count, side_count), offset)
    return start, length, tile, holds_levels != 0


@triton.jit
def get_byte_offset(lanes: Block, headers: Block, lane: Block, start: Block) -> Block:
    """Returns the byte offset of each lane's symbols, and 1 where they are int8."""
    lane_row = lanes + lane * c.LANE_COLUMNS
    is_int8 = tl.load(headers + tl.load(lane_row + c.TILE) * c.HEADER_COLUMNS + c.IS_INT8)
    is_int8 *= tl.load(lane_row + c.HOLDS_LEVELS)
    return (2 * start - is_int8 * tl.load(lane_row + c.OFFSET)) // 8 * 8, is_int8


@triton.jit
def compute_levels(prediction_residuals: Block, mask: Block, statistics: Block) -> Block:
    """Rounds prediction residuals, a row per lane. `statistics` points to each lane's tile's."""
    gain, rounding = (
        tl.load(statistics + c.GAIN)[:, None],
        tl.load(statistics + c.ROUNDING)[:, None],
    )
    values = tl.load(prediction_residuals, mask=mask, other=0.0).to(tl.float32)
    return (values * gain + tl.where(values < 0, -rounding, rounding)).to(tl.int32)


@triton.jit
def count_level_lanes(packets: Block, packet: Block) -> Block:
    packet_row = packets + packet * c.PACKET_COLUMNS
    return tl.load(packet_row + c.PACKET_COLUMNS + c.FIRST_LANE) - tl.load(
        packet_row + c.FIRST_LEVEL_LANE
    )


@triton.jit
def is_pending(rate_state: Block, packet: Block) -> Block:
    return tl.load(rate_state + packet * c.RATE_STATE_COLUMNS + c.IS_PENDING) != 0


@triton.jit
def _compute_level_log_rms(
    tile_statistics: Block, tile: Block, precision: Block, ceiling: Block
) -> Block:
    statistics = tile_statistics + tile * c.STATISTICS_COLUMNS
    max_log_rms = rules.compute_max_log_rms(
        tl.load(statistics + c.PREDICTION_RESIDUAL_RMS),
        tl.load(statistics + c.PREDICTION_RESIDUAL_PEAK),
        ceiling,
    )
    return tl.minimum(tl.load(statistics + c.LOG_RMS) + precision, max_log_rms)


@triton.jit
def _interpolate_curve(row: Block, log_rms: Block) -> Block:
    position = rules.get_curve_position(log_rms)
    index = position.to(tl.int32)
    below = tl.load(row + index)
    return below + (position - index) * (tl.load(row + index + 1) - below)


@triton.jit
def search_steps(
    packets: Block,
    headers: Block,
    float_headers: Block,
    tile_statistics: Block,
    target_bits: Block,
    curve: Block,
    ceiling: Block,
    ALLOWS_INT8: tl.constexpr,
) -> None:
    """Bisects for the steps at which `curve` predicts `target_bits` for this program's packet."""
    packet = tl.program_id(0)
    begin = tl.load(packets + packet * c.PACKET_COLUMNS + c.FIRST_TILE)
    end = tl.load(packets + (packet + 1) * c.PACKET_COLUMNS + c.FIRST_TILE)
    max_log_rms = tl.full((), -200, tl.float32)
    for first in range(begin, end, _TILES):
        tile = tl.minimum(first + tl.arange(0, _TILES), end - 1)
        max_log_rms = tl.maximum(
            max_log_rms, tl.max(tl.load(tile_statistics + tile * c.STATISTICS_COLUMNS + c.LOG_RMS))
        )
    precision, stride = c.CURVE_START - max_log_rms, tl.full((), rules.PRECISION_RANGE, tl.float32)
    for _ in range(rules.BISECTION_COUNT):
        stride, bits = stride * 0.5, tl.zeros((_TILES,), tl.float32)
        for first in range(begin, end, _TILES):
            in_bounds = first + tl.arange(0, _TILES) < end
            tile = tl.minimum(first + tl.arange(0, _TILES), end - 1)
            header = headers + tile * c.HEADER_COLUMNS
            count = tl.load(header + c.NONZERO_ROW_COUNT) * tl.load(header + c.NONZERO_COLUMN_COUNT)
            rate = _interpolate_curve(
                curve, _compute_level_log_rms(tile_statistics, tile, precision + stride, ceiling)
            )
            bits += tl.where(in_bounds, rate * count, 0.0)
        precision += tl.where(tl.sum(bits) < target_bits, stride, 0.0)
    for first in range(begin, end, _TILES):
        in_bounds = first + tl.arange(0, _TILES) < end
        tile = tl.minimum(first + tl.arange(0, _TILES), end - 1)
        statistics, log_rms = (
            tile_statistics + tile * c.STATISTICS_COLUMNS,
            _compute_level_log_rms(tile_statistics, tile, precision, ceiling),
        )
        has_levels = _interpolate_curve(curve, log_rms) > 0
        rms = tl.maximum(tl.load(statistics + c.PREDICTION_RESIDUAL_RMS), rules.TINY)
        gain = tl.where(has_levels, tl.exp2(log_rms) / rms, 1.0)
        step = tl.where(has_levels, tl.load(statistics + c.TILE_SCALE) / gain, 0.0)
        tl.store(statistics + c.GAIN, gain, mask=in_bounds)
        tl.store(
            statistics + c.ROUNDING,
            _interpolate_curve(curve + c.CURVE_POINTS, log_rms),
            mask=in_bounds,
        )
        tl.store(float_headers + tile * c.FLOAT_HEADER_COLUMNS + c.STEP, step, mask=in_bounds)
        is_int8 = (
            tl.load(statistics + c.PREDICTION_RESIDUAL_PEAK) * gain < _MAX_INT8_LEVEL
        ) & ALLOWS_INT8
        tl.store(
            headers + tile * c.HEADER_COLUMNS + c.IS_INT8, is_int8.to(tl.int32), mask=in_bounds
        )


@jit_kernel()
def _set_steps(
    packets: Block,
    headers: Block,
    float_headers: Block,
    tile_statistics: Block,
    rate_state: Block,
    curve: Block,
    ceiling: float,
) -> None:
    if is_pending(rate_state, tl.program_id(0)):
        target_bits = tl.load(rate_state + tl.program_id(0) * c.RATE_STATE_COLUMNS + c.TARGET_BITS)
        search_steps(
            packets, headers, float_headers, tile_statistics, target_bits, curve, ceiling, False
        )


@jit_kernel()
def _quantise_tiles(
    lanes: Block,
    tiles: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    tile_statistics: Block,
    rate_state: Block,
    prediction_residuals: Block,
    lane_count: int,
) -> None:
    unclamped_lane = tl.program_id(0) * _LANES + tl.arange(0, _LANES)
    lane = tl.minimum(unclamped_lane, lane_count - 1)
    start, length, tile, holds_levels = get_lane_span(lanes, tiles, headers, float_headers, lane)
    is_selected = holds_levels & is_pending(rate_state, load_tile_field(tiles, tile, c.PACKET))
    length = tl.where(is_selected & (unclamped_lane < lane_count), length, 0)
    for first in range(0, tl.max(length), c.WINDOW_SYMBOLS):
        i = first + tl.arange(0, c.WINDOW_SYMBOLS)[None, :]
        # Round whole vectors: a lane is padded for them, and the extra levels are ignored.
        mask, offsets = i < (length[:, None] + 7) // 8 * 8, start[:, None] // 8 * 8 + i
        levels = compute_levels(
            prediction_residuals + offsets, mask, tile_statistics + tile * c.STATISTICS_COLUMNS
        )
        tl.store(symbols + offsets, levels, mask=mask)
