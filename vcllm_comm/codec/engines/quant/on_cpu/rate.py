"""Quantises levels, chooses each lane's rANS tables, estimates its size, and controls the rate."""

import math

import torch
from numpy import int32
from numpy import ndarray as Array

from .....kernels import columns as c
from .....kernels.batch import Analysis
from .....kernels.binding import bind_module
from .....kernels.cpu.jit import (
    Pointer,
    float_to_bits,
    get_pointer,
    jit_helper,
    jit_inline,
    jit_kernel,
    ops,
    rules,
)
from .....kernels.cpu.levels import (
    count_level_lanes,
    get_lane_span,
    has_pending_packets,
    quantise_lane,
    set_steps,
)
from .. import rate_control as shared_rate_control
from .. import tables
from ..lanes import LEVELS, SIDE, TRIAL_LEVELS, Lanes

rate_control = bind_module(
    shared_rate_control, jit_inline, ops=ops, estimate_next_target=rules.estimate_next_target
)


def scan_symbols(analysis: Analysis, lanes: Lanes, symbol_set: int) -> None:
    """Chooses each lane's rANS tables and escape width for `symbol_set`.

    LEVELS writes the final levels. The other sets add their cost to `lanes.packet_costs`.
    """
    if symbol_set != SIDE and not has_pending_packets(analysis):
        return
    batch, *encoded = analysis.encoded
    device_tables = tables.get_tables(batch.device)
    arrays = batch.lanes, batch.tiles, batch.packets, *encoded
    arrays += analysis.tile_statistics, analysis.rate_state, analysis.prediction_residuals
    arrays += (
        device_tables.thresholds,
        device_tables.shifts,
        device_tables.costs,
        lanes.choices,
        lanes.widths,
        lanes.packet_costs,
    )
    _scan_symbols(*(array.numpy() for array in arrays), symbol_set)


def update_rate_control(
    analysis: Analysis, lanes: Lanes, stage: int, curve: torch.Tensor, bias: float
) -> None:
    """Updates each packet's target bits, and sets the quantiser steps of pending packets."""
    arrays = analysis.encoded.batch.packets, analysis.rate_state, lanes.packet_costs
    _update_rate_control(*(array.numpy() for array in arrays), stage, bias)
    if has_pending_packets(analysis):
        set_steps(analysis, curve, rate_control.MAX_LOG_RMS)


@jit_helper
def _measure_magnitudes(symbols: Pointer, count: int) -> tuple[int32, int32]:
    """Returns the sum and the maximum of the symbols' magnitudes."""
    total = peak = int32(0)
    for i in range(count):
        magnitude = int32(abs(int32(symbols[i])))
        total, peak = int32(total + magnitude), max(peak, magnitude)
    return total, peak


@jit_inline
def _choose_table(thresholds: Array, mean: float) -> int:
    choice = 0
    for bit in range(tables.CHOICE_BITS - 1, -1, -1):
        choice += 1 << bit if thresholds[choice + (1 << bit) - 1] < mean else 0
    return choice


@jit_helper
def _compute_cost(symbols: Pointer, count: int, costs: Pointer, shift: int) -> tuple[int, int]:
    """Returns the cost of the symbols in the table, and the number that must be escaped."""
    total = escape_count = 0
    for i in range(count):
        index = ((symbols[i] + (1 << shift >> 1)) >> shift) + tables.ESCAPE
        cost = costs[index if 0 <= index < 256 else 0]
        total, escape_count = total + cost, escape_count + (cost < 0)
    return total + escape_count, escape_count


@jit_kernel
def _scan_symbols(
    lanes: Array,
    tiles: Array,
    packets: Array,
    headers: Array,
    float_headers: Array,
    symbols: Array,
    statistics: Array,
    rate_state: Array,
    prediction_residuals: Array,
    thresholds: Array,
    shifts: Array,
    costs: Array,
    choices: Array,
    widths: Array,
    packet_costs: Array,
    symbol_set: int,
) -> None:
    is_side = symbol_set == SIDE
    segment = c.SEGMENT_SYMBOLS if is_side else c.LANE_SYMBOLS
    for packet in range(len(rate_state)):
        if not (is_side or rate_state[packet, c.IS_PENDING]):
            continue
        begin, end = packets[packet, c.FIRST_LANE], packets[packet, c.FIRST_LEVEL_LANE]
        if not is_side:
            begin, end = end, packets[packet + 1, c.FIRST_LANE]
        for lane in range(begin, end):
            start, length = get_lane_span(lanes, tiles, headers, float_headers, lane)
            is_sampled = rules.is_sampled(length, count_level_lanes(packets, packet))
            is_sampled &= symbol_set == TRIAL_LEVELS
            sample_count = rules.get_sample_length(length, is_sampled)
            statistics_row = get_pointer(statistics, lanes[lane, c.TILE] * c.STATISTICS_COLUMNS)
            if not is_side:
                quantise_lane(
                    get_pointer(prediction_residuals, start),
                    statistics_row,
                    lane,
                    sample_count,
                    is_sampled,
                    get_pointer(symbols, start),
                )
            if symbol_set == LEVELS and rate_state[packet, c.SENT_FRACTION] < 1:
                step_bits = float_to_bits(float_headers[lanes[lane, c.TILE], c.STEP])
                for i in range(sample_count):
                    symbols[start + i] *= rate_control.is_sent(
                        i, step_bits, rate_state[packet, c.SENT_FRACTION]
                    )
            cost = escape_count = peak = 0
            for first in range(0, sample_count, segment):
                run, count = get_pointer(symbols, start + first), min(segment, sample_count - first)
                total, run_peak = _measure_magnitudes(run, count)
                choices[lane, first // segment] = choice = _choose_table(thresholds, total / count)
                peak = max(peak, run_peak)
                if symbol_set != LEVELS:
                    run_cost, run_escape_count = _compute_cost(
                        run, count, get_pointer(costs, 256 * choice), shifts[choice]
                    )
                    cost, escape_count = cost + run_cost, escape_count + run_escape_count
            widths[lane, 0] = width = int(math.log2(peak + 0.5)) + 2 if peak else 1
            if sample_count:
                cost += escape_count * (tables.SLOT_BITS + width) * tables.COST_PER_BIT
                overhead_bits = tables.LANE_END_BITS + tables.CHOICE_BITS * -(-length // segment)
                total = (
                    rate_control.estimate_lane_cost(cost, sample_count, length)
                    + overhead_bits * tables.COST_PER_BIT
                )
                packet_costs[packet, tables.SIDE_COST if is_side else tables.LEVEL_COST] += int(
                    total
                )


@jit_kernel
def _update_rate_control(
    packets: Array, rate_state: Array, packet_costs: Array, stage: int, bias: float
) -> None:
    for packet in range(len(rate_state)):
        packet_row, next_row = packets[packet], packets[packet + 1]
        tile_count = next_row[c.FIRST_TILE] - packet_row[c.FIRST_TILE]
        lane_count = next_row[c.FIRST_LANE] - packet_row[c.FIRST_LANE]
        word_count = 2 * (next_row[c.FIRST_WORD] - packet_row[c.FIRST_WORD])
        # Count in whole bits, so that the RETRY stage's test of whether the levels fit is exact.
        side_bits, row = (
            packet_costs[packet, tables.SIDE_COST] // tables.COST_PER_BIT,
            rate_state[packet],
        )
        budget_bits = (
            16 * (word_count - rate_control.count_fixed_words(tile_count, lane_count)) - side_bits
        )
        used_bits = packet_costs[packet, tables.LEVEL_COST] // tables.COST_PER_BIT
        if stage == rate_control.RETRY:
            used_bits = 16 * packet_costs[packet, tables.WORD_COUNT] - side_bits
        packet_costs[packet, tables.LEVEL_COST] = 0
        row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7] = (
            rate_control.compute_next_state(
                stage, bias, budget_bits, used_bits, float(count_level_lanes(packets, packet)),
                row[0], row[1], row[2], row[3], row[4], row[5],
            )
        )  # fmt: skip
