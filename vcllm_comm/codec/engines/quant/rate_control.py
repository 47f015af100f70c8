"""Rate control: makes the levels just fit their packet. Numba and Triton both compile this file.

`target_bits` is the size that the rate curve predicts for the levels, and sets the quantiser steps.
`used_bits` is their resulting size, and `budget_bits` is what the packet can hold. `under_*` and
`over_*` record the latest trials below and above `goal_bits`, and are 0 if there is none.
"""

from ....kernels import scalars as ops
from ....kernels.columns import PACKET_HEADER_WORDS, TILE_HEADER_WORDS
from ....kernels.rules import MIN_SAMPLED_LANES, estimate_next_target
from ....kernels.scalars import Number
from .tables import COST_PER_BIT

START, TRIAL, LAST_TRIAL, RETRY = range(4)
"""The stages of `compute_next_state`. RETRY follows an encoding, and can request another."""

MAX_LOG_RMS = 10.0
"""log2 of the levels' maximum RMS. A GPU holds prediction residuals in fp16, which is no finer."""

_TOLERANCE = 0.006
# These bounds keep the initial `target_bits` between 0.25 and 3 times `goal_bits`.
_MIN_BIAS, _MAX_BIAS = -2.0, 0.75
# Levels that use less than this fraction of `budget_bits` are nearly all zeros.
_EMPTY_FRACTION = 0.06
_OVERFIT_CORRECTION = 0.72 * COST_PER_BIT


def count_fixed_words(tile_count: Number, lane_count: Number) -> Number:
    """Returns the number of 16-bit words in a packet before its first lane."""
    return 2 * (PACKET_HEADER_WORDS + TILE_HEADER_WORDS * tile_count) + lane_count


def _compute_margin(lane_count: Number) -> Number:
    """Returns a trial's error margin in bits: 2.5 standard deviations, plus rANS's overhead."""
    return (
        32
        + 3 * lane_count
        + ops.sqrt(lane_count) * ops.where(lane_count >= MIN_SAMPLED_LANES, 450.0, 16.0)
    )


def _clamp_bias(bias: Number) -> Number:
    return ops.maximum(ops.minimum(bias, _MAX_BIAS), _MIN_BIAS)


def _compute_secant_correction(
    target_bits: Number,
    used_bits: Number,
    goal_bits: Number,
    previous_target: Number,
    previous_used: Number,
) -> Number:
    """Returns an extra reduction of `target_bits`, after two trials that exceeded `goal_bits`.

    At low rates part of the cost does not fall with `target_bits`, so proportional steps alone
    converge slowly.
    """
    proportional_slope = target_bits / ops.maximum(used_bits, 1.0)
    slope = (previous_target - target_bits) / ops.maximum(previous_used - used_bits, 1.0)
    extra_slope = ops.maximum(ops.minimum(slope - proportional_slope, 2 * proportional_slope), 0.0)
    return ops.minimum(extra_slope * (used_bits - goal_bits), proportional_slope * goal_bits / 4)


def _compute_retry_target(
    budget_bits: Number,
    used_bits: Number,
    target_bits: Number,
    under_target: Number,
    under_used: Number,
    over_target: Number,
    over_used: Number,
) -> Number:
    """Returns `target_bits` after a full encoding: usually lower if the levels did not fit.

    Values of equal magnitude, such as signs, all round to zero at once as `target_bits` falls. For
    those it is better to overflow the packet, which loses only the last lanes. See
    `_compute_sent_fraction`.
    """
    new_target = target_bits * ops.maximum(
        0.99 - (1.5 * (used_bits - budget_bits) + 64) / ops.maximum(used_bits, 1.0), 0.0
    )
    is_flat = (over_used > 0) & (used_bits > 0.98 * over_used) & (used_bits > 1.1 * budget_bits)
    is_empty_if_lowered = (under_target > new_target) & (under_used < _EMPTY_FRACTION * budget_bits)
    # If a trial well below `target_bits` fitted, do not go below that trial's target.
    new_target = ops.where(
        under_target < 0.9 * target_bits, ops.maximum(new_target, under_target), new_target
    )
    new_target = ops.where(
        (used_bits <= budget_bits) | is_flat | is_empty_if_lowered, target_bits, new_target
    )
    return ops.where(
        (over_used > 0) & (used_bits < _EMPTY_FRACTION * budget_bits), over_target, new_target
    )


def _compute_sent_fraction(budget_bits: Number, used_bits: Number, lane_count: Number) -> Number:
    """Returns the fraction of levels to send: 1, unless the packet overflows within two lanes.

    Sparse levels cost up to five times as much each, because their positions must be encoded.
    """
    return ops.where(
        (used_bits > budget_bits) & (2 * used_bits > budget_bits * lane_count),
        budget_bits / (5 * used_bits + 1),
        1.0,
    )


def is_sent(index: Number, step_bits: Number, fraction: Number) -> Number:
    """Selects `fraction` of a lane's levels. Hashing `step_bits` varies the subset per packet."""
    hashed = (index * 40503 + (step_bits >> 4 & 0xFFFFF) * 1237) & 0xFFFF
    return hashed < fraction * 65536


def compute_next_state(
    stage: Number,
    bias: Number,
    budget_bits: Number,
    used_bits: Number,
    lane_count: Number,
    target_bits: Number,
    is_pending: Number,
    under_target: Number,
    under_used: Number,
    over_target: Number,
    over_used: Number,
) -> Number:
    """Returns a packet's next row of `Analysis.rate_state`.

    The initial `target_bits` is corrected by `bias`, the final bias of an earlier packet in the
    series.
    """
    limit_bits = ops.maximum(budget_bits - _compute_margin(lane_count), 0.0)
    goal_bits = limit_bits * (1 - _TOLERANCE / 2)
    needs_trial = (is_pending != 0) & (
        (used_bits > limit_bits) | (used_bits < limit_bits * (1 - _TOLERANCE))
    )
    is_trial = (stage == TRIAL) | (stage == LAST_TRIAL)
    is_over, is_under = (
        is_trial & needs_trial & (used_bits > goal_bits),
        is_trial & needs_trial & (used_bits <= goal_bits),
    )
    correction = _compute_secant_correction(
        target_bits, used_bits, goal_bits, over_target, over_used
    )
    correction = ops.where(is_over & (under_target == 0), correction, 0.0)
    under_target = ops.where(stage == START, 0.0, ops.where(is_under, target_bits, under_target))
    under_used = ops.where(stage == START, 0.0, ops.where(is_under, used_bits, under_used))
    over_target = ops.where(stage == START, 0.0, ops.where(is_over, target_bits, over_target))
    over_used = ops.where(stage == START, 0.0, ops.where(is_over, used_bits, over_used))
    estimate = (
        estimate_next_target(goal_bits, under_target, under_used, over_target, over_used)
        - correction
    )
    trial_target = ops.where(needs_trial, estimate, target_bits)

    target_bits = ops.where(
        is_trial,
        trial_target,
        ops.where(stage == START, goal_bits * (1 - _clamp_bias(bias)), target_bits),
    )
    retry_target = _compute_retry_target(
        budget_bits, used_bits, target_bits, under_target, under_used, over_target, over_used
    )
    expected_bits = ops.where(
        retry_target == target_bits,
        used_bits,
        ops.where(retry_target > target_bits, over_used, 0.0),
    )
    fraction = ops.where(
        stage == RETRY,
        _compute_sent_fraction(ops.maximum(budget_bits, 0.0), expected_bits, lane_count),
        1.0,
    )
    should_retry = (stage == RETRY) & ((retry_target != target_bits) | (fraction < 1))
    target_bits = ops.where(should_retry, retry_target, target_bits)
    stays_pending = (
        (stage == START) | (stage == LAST_TRIAL) | ((stage == TRIAL) & needs_trial) | should_retry
    )
    new_bias = _clamp_bias(1 - target_bits / ops.maximum(goal_bits, 1.0))
    is_pending = ops.where(stays_pending, 1.0, 0.0)
    return (
        target_bits,
        is_pending,
        under_target,
        under_used,
        over_target,
        over_used,
        new_bias,
        fraction,
    )


def estimate_lane_cost(cost: Number, sample_count: Number, length: Number) -> Number:
    """Extrapolates a lane's cost from the `cost` of `sample_count` of its `length` symbols.

    A table chosen for a sample fits it better than the whole lane. _OVERFIT_CORRECTION compensates
    for that.
    """
    scale = length * 1.0 / ops.maximum(sample_count, 1)
    return cost * scale + _OVERFIT_CORRECTION * (scale - 1)
