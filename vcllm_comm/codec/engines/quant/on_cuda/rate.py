"""Quantises levels, chooses each lane's rANS tables, estimates its size, and controls the rate."""

import torch
import triton
import triton.language as tl

from .....kernels.batch import Analysis
from .....kernels.binding import bind_module
from .....kernels.cuda.jit import Block, c, count_blocks, float_to_bits, jit_kernel, rules
from .....kernels.cuda.levels import (
    compute_levels,
    count_level_lanes,
    get_byte_offset,
    get_lane_span,
    is_pending,
    search_steps,
)
from .....kernels.cuda.rows import load_tile_field
from .. import rate_control as shared_rate_control
from .. import tables
from ..lanes import SIDE, TRIAL_LEVELS, Lanes

constants = bind_module(tables, lambda function: function, tl.constexpr)
rate_control = bind_module(
    shared_rate_control,
    triton.jit,
    tl.constexpr,
    ops=tl,
    Number=Block,
    estimate_next_target=rules.estimate_next_target,
)
SEGMENTS = tl.constexpr(c.LANE_SYMBOLS.value // c.SEGMENT_SYMBOLS.value)
_LANES = tl.constexpr(16)
_CHOICES = tl.constexpr(1 << tables.CHOICE_BITS)


def scan_symbols(analysis: Analysis, lanes: Lanes, symbol_set: int) -> None:
    """Chooses each lane's rANS tables and escape width for `symbol_set`.

    LEVELS writes the final levels. The other sets add their cost to `lanes.packet_costs`.
    """
    batch, *encoded = analysis.encoded
    device_tables = tables.get_tables(batch.device)
    _scan_symbols(
        count_blocks(batch.lane_count, _LANES), batch.lanes, batch.tiles, batch.packets, *encoded,
        analysis.tile_statistics, analysis.rate_state, analysis.prediction_residuals,
        device_tables.thresholds, device_tables.shifts, device_tables.costs, lanes.choices,
        lanes.widths, lanes.packet_costs, batch.lane_count, symbol_set == SIDE,
        symbol_set == TRIAL_LEVELS,
    )  # fmt: skip


def update_rate_control(
    analysis: Analysis, lanes: Lanes, stage: int, curve: torch.Tensor, bias: float
) -> None:
    """Updates each packet's target bits, and sets the quantiser steps of pending packets."""
    batch, headers, float_headers, _ = analysis.encoded
    _update_rate_control(
        batch.packet_count, batch.packets, headers, float_headers, analysis.tile_statistics,
        analysis.rate_state, lanes.packet_costs, curve, stage, bias,
    )  # fmt: skip


@triton.jit
def compute_table_index(symbols: Block, shifts: Block) -> Block:
    index = ((symbols + ((1 << shifts) >> 1)) >> shifts) + constants.ESCAPE
    return tl.where((index >= 0) & (index < 256), index, 0)


@triton.jit
def _load_chunk(
    symbols: Block,
    prediction_residuals: Block,
    statistics: Block,
    lane: Block,
    start: Block,
    first: Block,
    sample_count: Block,
    is_sampled: Block,
    IS_SIDE: tl.constexpr,
) -> Block:
    """Returns a segment of each lane's symbols. Lanes are padded, so whole vectors are read."""
    i = first + tl.arange(0, c.SEGMENT_SYMBOLS)[None, :]
    mask, starts = i < (sample_count[:, None] + 7) // 8 * 8, start[:, None] // 8 * 8
    if IS_SIDE:
        chunk_values = tl.load(symbols + starts + i, mask=mask, other=0).to(tl.int32)
    else:
        offsets = rules.get_sample_offset(lane[:, None], i, is_sampled[:, None])
        offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, 8)), (1, 8))
        chunk_values = compute_levels(prediction_residuals + starts + offsets, mask, statistics)
    return tl.where(i < sample_count[:, None], chunk_values, 0)


@triton.jit
def write_levels(
    symbols: Block, byte_offset: Block, is_int8: Block, i: Block, length: Block, levels: Block
) -> None:
    """Writes whole vectors of each lane's levels. See `get_byte_offset`."""
    mask, int8_symbols = i < (length[:, None] + 7) // 8 * 8, symbols.to(tl.pointer_type(tl.int8))
    tl.store(int8_symbols + byte_offset[:, None] + i, levels, mask=mask & (is_int8[:, None] != 0))
    tl.store(
        symbols + byte_offset[:, None] // 16 * 8 + i, levels, mask=mask & (is_int8[:, None] == 0)
    )


@jit_kernel()
def _scan_symbols(
    lanes: Block,
    tiles: Block,
    packets: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    statistics: Block,
    rate_state: Block,
    prediction_residuals: Block,
    thresholds: Block,
    shifts: Block,
    costs: Block,
    choices: Block,
    widths: Block,
    packet_costs: Block,
    lane_count: int,
    IS_SIDE: tl.constexpr,
    IS_TRIAL: tl.constexpr,
) -> None:
    is_final: tl.constexpr = not IS_SIDE and not IS_TRIAL
    segment: tl.constexpr = c.SEGMENT_SYMBOLS if IS_SIDE else c.LANE_SYMBOLS
    raw_lane = tl.program_id(0) * _LANES + tl.arange(0, _LANES)
    lane = tl.minimum(raw_lane, lane_count - 1)
    start, length, tile, holds_levels = get_lane_span(lanes, tiles, headers, float_headers, lane)
    packet = load_tile_field(tiles, tile, c.PACKET)
    is_active = ~holds_levels if IS_SIDE else holds_levels & is_pending(rate_state, packet)
    is_active &= raw_lane < lane_count
    length = tl.where(is_active, length, 0)
    is_sampled = rules.is_sampled(length, count_level_lanes(packets, packet)) & IS_TRIAL
    sample_count, statistics_row = (
        rules.get_sample_length(length, is_sampled),
        statistics + tile * c.STATISTICS_COLUMNS,
    )
    byte_offset, is_int8 = get_byte_offset(lanes, headers, lane, start)
    max_count, i = tl.max(sample_count), tl.arange(0, c.SEGMENT_SYMBOLS)[None, :]
    cost = tl.zeros((_LANES, c.SEGMENT_SYMBOLS), tl.int32)
    escape_counts, peaks = cost, cost
    if is_final:
        fractions = tl.load(rate_state + packet * c.RATE_STATE_COLUMNS + c.SENT_FRACTION)
        step_bits = float_to_bits(tl.load(float_headers + tile * c.FLOAT_HEADER_COLUMNS + c.STEP))
    for first in range(0, max_count, segment):
        end, magnitudes = tl.minimum(first + segment, max_count), tl.zeros_like(cost)
        for chunk in range(first, end, c.SEGMENT_SYMBOLS):
            chunk_values = _load_chunk(
                symbols,
                prediction_residuals,
                statistics_row,
                lane,
                start,
                chunk,
                sample_count,
                is_sampled,
                IS_SIDE,
            )
            if is_final:
                is_sent = rate_control.is_sent(chunk + i, step_bits[:, None], fractions[:, None])
                chunk_values = tl.where(is_sent, chunk_values, 0)
                write_levels(symbols, byte_offset, is_int8, chunk + i, length, chunk_values)
            magnitudes, peaks = (
                magnitudes + tl.abs(chunk_values),
                tl.maximum(peaks, tl.abs(chunk_values)),
            )
        mean = tl.sum(magnitudes, 1) / rules.clamp(sample_count - first, 1, segment)
        bounds = tl.load(thresholds + tl.arange(0, _CHOICES))[None, :]
        choice = tl.sum((bounds < mean[:, None]).to(tl.int32), 1)
        tl.store(choices + lane * SEGMENTS + first // segment, choice, mask=first < sample_count)
        if not is_final:
            shift = tl.load(shifts + choice)
            for chunk in range(first, end, c.SEGMENT_SYMBOLS):
                chunk_values = _load_chunk(
                    symbols,
                    prediction_residuals,
                    statistics_row,
                    lane,
                    start,
                    chunk,
                    sample_count,
                    is_sampled,
                    IS_SIDE,
                )
                index, in_range = (
                    compute_table_index(chunk_values, shift[:, None]),
                    chunk + i < sample_count[:, None],
                )
                symbol_cost = tl.load(costs + 256 * choice[:, None] + index, mask=in_range, other=0)
                cost, escape_counts = (
                    cost + tl.maximum(symbol_cost, 0),
                    escape_counts + (symbol_cost < 0).to(tl.int32),
                )
    peak = tl.max(peaks, 1)
    width = tl.maximum(rules.get_exponent(peak.to(tl.float32)), 0) + 1
    tl.store(widths + lane, width, mask=is_active)
    if not is_final:
        escape_cost = (
            tl.sum(escape_counts, 1) * (constants.SLOT_BITS + width) * constants.COST_PER_BIT
        )
        total = rate_control.estimate_lane_cost(tl.sum(cost, 1) + escape_cost, sample_count, length)
        total += (
            constants.LANE_END_BITS + constants.CHOICE_BITS * tl.cdiv(length, segment)
        ) * constants.COST_PER_BIT
        column: tl.constexpr = constants.SIDE_COST if IS_SIDE else constants.LEVEL_COST
        add_by_packet(
            packet_costs + column, packet, tl.where(sample_count > 0, total.to(tl.int32), 0)
        )


@triton.jit
def add_by_packet(column: Block, packets: Block, amounts: Block) -> None:
    """Adds lanes' `amounts` to their packets' totals. Usually one packet, so one atomic add."""
    for packet in range(tl.min(packets), tl.max(packets) + 1):
        total = tl.sum(tl.where(packets == packet, amounts, 0)).to(tl.int64)
        tl.atomic_add(column + packet * constants.COST_COLUMNS, total, total != 0, sem="relaxed")


@jit_kernel()
def _update_rate_control(
    packets: Block,
    headers: Block,
    float_headers: Block,
    statistics: Block,
    rate_state: Block,
    packet_costs: Block,
    curve: Block,
    stage: int,
    bias: float,
) -> None:
    packet = tl.program_id(0)
    packet_row, row = (
        packets + packet * c.PACKET_COLUMNS,
        rate_state + packet * c.RATE_STATE_COLUMNS,
    )
    next_row, cost_row = (
        packet_row + c.PACKET_COLUMNS,
        packet_costs + packet * constants.COST_COLUMNS,
    )
    tile_count = tl.load(next_row + c.FIRST_TILE) - tl.load(packet_row + c.FIRST_TILE)
    lane_count = tl.load(next_row + c.FIRST_LANE) - tl.load(packet_row + c.FIRST_LANE)
    word_count = 2 * (tl.load(next_row + c.FIRST_WORD) - tl.load(packet_row + c.FIRST_WORD))
    # Count in whole bits, so that the RETRY stage's test of whether the levels fit is exact.
    side_bits = tl.load(cost_row + constants.SIDE_COST) // constants.COST_PER_BIT
    budget_bits = (
        16 * (word_count - rate_control.count_fixed_words(tile_count, lane_count)).to(tl.int64)
        - side_bits
    )
    written_bits = 16 * tl.load(cost_row + constants.WORD_COUNT) - side_bits
    estimated_bits = tl.load(cost_row + constants.LEVEL_COST) // constants.COST_PER_BIT
    (
        target_bits, stays_pending, under_target, under_used, over_target, over_used, new_bias,
        fraction,
    ) = rate_control.compute_next_state(
        stage, bias, budget_bits,
        tl.where(stage == rate_control.RETRY, written_bits, estimated_bits),
        count_level_lanes(packets, packet).to(tl.float32), tl.load(row + c.TARGET_BITS),
        tl.load(row + c.IS_PENDING), tl.load(row + c.UNDER_TARGET_BITS),
        tl.load(row + c.UNDER_USED_BITS), tl.load(row + c.OVER_TARGET_BITS),
        tl.load(row + c.OVER_USED_BITS),
    )  # fmt: skip
    tl.debug_barrier()
    tl.store(cost_row + constants.LEVEL_COST, 0)
    tl.store(row + c.TARGET_BITS, target_bits)
    tl.store(row + c.IS_PENDING, stays_pending)
    tl.store(row + c.UNDER_TARGET_BITS, under_target)
    tl.store(row + c.UNDER_USED_BITS, under_used)
    tl.store(row + c.OVER_TARGET_BITS, over_target)
    tl.store(row + c.OVER_USED_BITS, over_used)
    tl.store(row + c.BIAS, new_bias)
    tl.store(row + c.SENT_FRACTION, fraction)
    if stays_pending != 0:
        search_steps(
            packets,
            headers,
            float_headers,
            statistics,
            target_bits,
            curve,
            rate_control.MAX_LOG_RMS,
            True,
        )
