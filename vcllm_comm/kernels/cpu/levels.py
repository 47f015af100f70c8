"""Allocates a packet's bits among its tiles, and rounds their prediction residuals to levels."""

import math

import torch
from numpy import float32, int32
from numpy import ndarray as Array

from .. import columns as c
from ..batch import Analysis
from .jit import Pointer, get_pointer, jit_helper, jit_inline, jit_kernel, rules


def has_pending_packets(analysis: Analysis) -> bool:
    return any(analysis.rate_state.numpy()[:, c.IS_PENDING])


def set_steps(analysis: Analysis, curve: torch.Tensor, ceiling: float) -> None:
    """Sets each pending packet's quantiser steps so that `curve` predicts its TARGET_BITS.

    `ceiling` is log2 of the largest RMS that levels may have.
    """
    batch, headers, float_headers, _ = analysis.encoded
    arrays = (
        batch.packets,
        headers,
        float_headers,
        analysis.tile_statistics,
        analysis.rate_state,
        curve,
    )
    _set_steps(*(tensor.numpy() for tensor in arrays), float(ceiling))


def quantise_tiles(analysis: Analysis) -> None:
    """Rounds pending packets' prediction residuals to levels."""
    batch, *encoded = analysis.encoded
    tables = batch.lanes, batch.tiles, batch.packets, *encoded
    arrays = *tables, analysis.tile_statistics, analysis.rate_state, analysis.prediction_residuals
    _quantise_tiles(*(tensor.numpy() for tensor in arrays))


@jit_inline
def get_lane_span(
    lanes: Array, tiles: Array, headers: Array, float_headers: Array, lane: int
) -> tuple[int, int]:
    """Returns the offset of a lane's symbols, and their count."""
    tile, offset = lanes[lane, c.TILE], lanes[lane, c.OFFSET]
    row_count, column_count = (
        headers[tile, c.NONZERO_ROW_COUNT],
        headers[tile, c.NONZERO_COLUMN_COUNT],
    )
    if lanes[lane, c.HOLDS_LEVELS]:
        start, count = (
            tiles[tile, c.LEVEL_OFFSET],
            rules.count_levels(float_headers[tile, c.STEP], row_count, column_count),
        )
    else:
        line_count = tiles[tile, c.ROW_COUNT] + tiles[tile, c.COLUMN_COUNT]
        start, count = (
            tiles[tile, c.SIDE_OFFSET],
            rules.count_side_symbols(line_count, headers[tile, c.RANK], row_count, column_count),
        )
    return start + offset, rules.get_lane_length(count, offset)


@jit_inline
def count_level_lanes(packets: Array, packet: int) -> int:
    return packets[packet + 1, c.FIRST_LANE] - packets[packet, c.FIRST_LEVEL_LANE]


@jit_inline
def _compute_level_log_rms(
    tile_statistics: Array, tile: int, precision: float, ceiling: float
) -> float:
    max_log_rms = rules.compute_max_log_rms(
        tile_statistics[tile, c.PREDICTION_RESIDUAL_RMS],
        tile_statistics[tile, c.PREDICTION_RESIDUAL_PEAK],
        ceiling,
    )
    return min(tile_statistics[tile, c.LOG_RMS] + precision, max_log_rms)


@jit_inline
def _interpolate_curve(curve: Array, row: int, log_rms: float) -> float:
    position = rules.get_curve_position(log_rms)
    index = int(position)
    return curve[row, index] + (position - index) * (curve[row, index + 1] - curve[row, index])


@jit_kernel
def _set_steps(
    packets: Array,
    headers: Array,
    float_headers: Array,
    tile_statistics: Array,
    rate_state: Array,
    curve: Array,
    ceiling: float,
) -> None:
    for packet in range(len(rate_state)):
        if not rate_state[packet, c.IS_PENDING]:
            continue
        first, end = packets[packet, c.FIRST_TILE], packets[packet + 1, c.FIRST_TILE]
        max_log_rms = -200.0
        for tile in range(first, end):
            max_log_rms = max(max_log_rms, tile_statistics[tile, c.LOG_RMS])
        precision, stride = c.CURVE_START - max_log_rms, rules.PRECISION_RANGE
        for _ in range(rules.BISECTION_COUNT):
            stride, bits = stride / 2, 0.0
            for tile in range(first, end):
                rate = _interpolate_curve(
                    curve,
                    0,
                    _compute_level_log_rms(tile_statistics, tile, precision + stride, ceiling),
                )
                bits += (
                    rate
                    * headers[tile, c.NONZERO_ROW_COUNT]
                    * headers[tile, c.NONZERO_COLUMN_COUNT]
                )
            precision += stride if bits < rate_state[packet, c.TARGET_BITS] else 0
        for tile in range(first, end):
            log_rms = _compute_level_log_rms(tile_statistics, tile, precision, ceiling)
            has_levels = _interpolate_curve(curve, 0, log_rms) > 0
            gain = (
                2**log_rms / tile_statistics[tile, c.PREDICTION_RESIDUAL_RMS] if has_levels else 0.0
            )
            tile_statistics[tile, c.GAIN], tile_statistics[tile, c.ROUNDING] = (
                gain,
                _interpolate_curve(curve, 1, log_rms),
            )
            float_headers[tile, c.STEP] = (
                tile_statistics[tile, c.TILE_SCALE] / gain if has_levels else 0.0
            )


@jit_kernel
def _quantise_tiles(
    lanes: Array,
    tiles: Array,
    packets: Array,
    headers: Array,
    float_headers: Array,
    symbols: Array,
    tile_statistics: Array,
    rate_state: Array,
    prediction_residuals: Array,
) -> None:
    for packet in range(len(rate_state)):
        if not rate_state[packet, c.IS_PENDING]:
            continue
        for lane in range(packets[packet, c.FIRST_LEVEL_LANE], packets[packet + 1, c.FIRST_LANE]):
            start, length = get_lane_span(lanes, tiles, headers, float_headers, lane)
            statistics = get_pointer(tile_statistics, lanes[lane, c.TILE] * c.STATISTICS_COLUMNS)
            quantise_lane(
                get_pointer(prediction_residuals, start),
                statistics,
                lane,
                length,
                False,
                get_pointer(symbols, start),
            )


@jit_helper
def quantise_lane(
    prediction_residuals: Pointer,
    statistics: Pointer,
    lane: int,
    count: int,
    is_sampled: bool,
    out: Pointer,
) -> None:
    """Writes `count` of a lane's levels, which are a rate trial's sample if `is_sampled`."""
    gain, rounding = statistics[c.GAIN], statistics[c.ROUNDING]
    run_length = c.SAMPLED_SYMBOLS if is_sampled else c.LANE_SYMBOLS
    for first in range(0, count, run_length):
        values, levels = (
            get_pointer(prediction_residuals, rules.get_sample_offset(lane, first, is_sampled)),
            get_pointer(out, first),
        )
        for i in range(min(run_length, count - first)):
            levels[i] = int32(values[i] * gain + float32(math.copysign(rounding, values[i])))
