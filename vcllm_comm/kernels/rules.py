"""The codec's elementwise formulas. Numba and Triton both compile this file.

A function here therefore has no branches or loops, and calls only `ops` and this file's helpers.
"""

from . import scalars as ops
from .columns import (
    CURVE_POINTS,
    CURVE_POINTS_PER_OCTAVE,
    CURVE_START,
    LANE_SYMBOLS,
    SAMPLED_SYMBOLS,
    WINDOW_SYMBOLS,
)
from .scalars import Number, float_from_bits, float_to_bits, round_to_nearest

FLOAT_MAX = 3.4028234663852886e38
TINY = 1e-37
MAX_EXPONENT = 126
MAX_CODE = 80
"""The maximum code of a line's scale. Each increment makes the scale 3 dB smaller."""
MAX_FACTOR = 2047
"""fp16 represents every integer up to this, so tensor cores multiply factors exactly."""
MAX_SHIFT = 10
MAX_LEVEL = 32000
RIDGE = 4e-6
"""Added to a Gram matrix's unit diagonal, to keep the matrix positive definite in fp32."""
MIN_SAMPLED_LANES = 128
"""Rate trials sample the levels only in packets with at least this many lanes of levels."""
BISECTION_COUNT, PRECISION_RANGE = 16, 44.0
CHECKSUM_SEED = 0x56434C4D

# A residual over this many times its limit is clipped to the limit. The residual of a steady
# gradient stays under that threshold.
_SPIKE_OVER_LIMIT = 2.5
# One line's gradient varies more from step to step than a whole tile's does.
_STALE_OVER_LIMIT = 4.0
# The residual can raise the energy that sets a line's or tile's scale by at most this factor.
_MAX_ENERGY_RATIO = 4.0
# The factors' quantiser step, in multiples of the prediction residual's RMS. The levels encode the
# factors' rounding error.
_FACTOR_STEP = 2.5
_MAX_FACTOR_FRACTION = 0.8
# The approximate cost in bits of a component's shift, and of a tile's header and first lanes.
_SHIFT_BITS, _TILE_BITS = 4.0, 256.0
# A column's centred energy is at least this fraction of its energy, so that a constant column does
# not dominate a centred tile after scaling.
_MIN_CENTRED_FRACTION = 1 / 4096
# Within these bounds, a 4-bit block's step, its inverse and its multiples are all normal floats.
_MIN_NIBBLE_STEP, _MAX_NIBBLE_PEAK = 4 << 7, 1e38


def clamp(value: Number, min_value: Number, max_value: Number) -> Number:
    return ops.minimum(ops.maximum(value, min_value), max_value)


def to_power_of_two(exponent: Number) -> Number:
    return float_from_bits((exponent + 127) << 23)


def get_exponent(magnitude: Number) -> Number:
    """Returns `frexp`'s exponent, clamped so that `to_power_of_two` accepts it and its negative."""
    return clamp((float_to_bits(magnitude) >> 23) - 126, -MAX_EXPONENT, MAX_EXPONENT)


def compute_residual_limit(bits: Number, row_count: Number, column_count: Number) -> Number:
    """Returns the limit on a tile's residual, as a multiple of its gradient's RMS.

    At low `bits` each entry is sent rarely, so a steady gradient accumulates a larger residual. A
    thin tile's levels get less than `bits` per value, because its line symbols use some of them.
    """
    level_bits = ops.maximum(bits - 2.0 / row_count - 2.0 / column_count, 0.35)
    return ops.maximum(10.0 / (level_bits * level_bits), 4.0)


def compute_clip_scale(
    gradient_rms: Number, residual_rms: Number, residual_scale: Number, limit: Number
) -> Number:
    """Returns the factor that clips a spike's residual, which would dominate later steps."""
    ratio = gradient_rms / ops.where(residual_rms > 0, residual_rms, 1.0) * (limit / residual_scale)
    return ops.where((residual_rms > 0) & (ratio * _SPIKE_OVER_LIMIT < 1), ratio, 1.0)


def is_stale(gradient_rms: Number, residual_rms: Number, limit: Number) -> Number:
    """Whether a line's residual comes from much larger gradients, and should be dropped."""
    return (gradient_rms > 0) & (residual_rms > _STALE_OVER_LIMIT * limit * gradient_rms)


def is_column_stale(
    gradient_energy: Number, energy: Number, feedback_fraction: Number, limit: Number
) -> Number:
    """As `is_stale`, from column energies without and with `feedback_fraction` of its residual."""
    return is_stale(feedback_fraction * ops.sqrt(gradient_energy), ops.sqrt(energy), limit)


def compute_scale_energy(gradient_energy: Number, energy: Number) -> Number:
    """Returns the energy that sets a line's scale. `gradient_energy` excludes the residual.

    The residual's contribution is capped. Otherwise the scale would grow with the residual, and a
    line inside the quantiser's dead zone would never leave it.
    """
    return ops.minimum(energy, _MAX_ENERGY_RATIO * gradient_energy)


def classify_non_finite(value: Number) -> Number:
    """Returns 1 for +inf, 2 for -inf and 3 for NaN, so that `a | b` is the code of their sum."""
    return ops.where(value < 0, 0, 1) + ops.where(value > 0, 0, 2)


def encode_line_scale(energy_fraction: Number) -> Number:
    """Returns the scale code of a line with `energy_fraction` of the largest line's energy."""
    return clamp(round_to_nearest(-ops.log2(ops.maximum(energy_fraction, TINY))), 0, MAX_CODE)


def decode_line_scale(code: Number) -> Number:
    """Returns 2 ** (-code / 2), by operations that round identically on every device."""
    return to_power_of_two(-(code >> 1)) * ops.where((code & 1) == 1, 0.7071067690849304, 1.0)


def get_zero_line_symbol(nonzero_count: Number, count: Number) -> Number:
    """Returns the symbol for an all-zero line: 0, the cheapest, or -1 if most lines are nonzero."""
    return ops.where(2 * nonzero_count > count, -1, 0)


def encode_line_symbol(
    code: Number, is_nonzero: Number, nonzero_count: Number, count: Number
) -> Number:
    """Returns a line's symbol. If any line is all zeros, codes skip `get_zero_line_symbol`."""
    zero_symbol = get_zero_line_symbol(nonzero_count, count)
    shift = ops.where(nonzero_count < count, ops.where(code >= 0, 1, 0) + zero_symbol, 0)
    return ops.where(is_nonzero, code + shift, zero_symbol)


def decode_line_symbol(symbol: Number, nonzero_count: Number, count: Number) -> Number:
    zero_symbol = get_zero_line_symbol(nonzero_count, count)
    shift = ops.where(nonzero_count < count, ops.where(symbol > zero_symbol, 1, 0) + zero_symbol, 0)
    return clamp(symbol - shift, -MAX_CODE, MAX_CODE)


def estimate_scale_bits(magnitude_sum: Number, count: Number) -> Number:
    """Overestimates the bits of `count` line symbols whose magnitudes sum to `magnitude_sum`."""
    return count * ops.log2(1.04 + 5.0 * magnitude_sum / count)


def compute_centred_energy(energy: Number, weighted_sum: Number, weight: Number) -> Number:
    """Returns a column's energy with its mean removed."""
    return ops.maximum(
        energy - weighted_sum / weight * weighted_sum, _MIN_CENTRED_FRACTION * energy
    )


def compute_dither(row: Number, component: Number) -> Number:
    """Returns noise under 1e-8 for the sampled columns, so that all-zero ones give a sketch too."""
    mixed = ((row * 1237 + component * 7919) & 0x7FFF) * ((row + component * 131 + 77) & 0x7FFF)
    return (((mixed >> 7) & 15) - 7.5) * 1e-9


def compute_remaining_energy(predicted_energy: Number, value_count: Number, bits: Number) -> Number:
    """Returns the prediction residual's energy in a tile of RMS 1, with a floor set by `bits`."""
    return ops.maximum(
        value_count - predicted_energy, value_count * ops.exp2(-ops.minimum(2 * bits + 12, 18.0))
    )


def compute_factor_step(remaining_energy: Number, value_count: Number) -> Number:
    return _FACTOR_STEP * ops.sqrt(remaining_energy / value_count)


def estimate_component_bits(
    energy: Number, step: Number, row_count: Number, column_count: Number
) -> Number:
    """Returns the entropy of a component's factors as rounded Gaussians. 17.08 is 2 * pi * e."""
    energy_ratio = 17.08 * energy / (step * step)
    log_sum = row_count * ops.log2(1 + energy_ratio / row_count) + column_count * ops.log2(
        1 + energy_ratio / column_count
    )
    return _SHIFT_BITS + 0.5 * log_sum


def compute_factor_budget(
    bits: Number, row_count: Number, column_count: Number, scale_bits_used: Number
) -> Number:
    return _MAX_FACTOR_FRACTION * (bits * row_count * column_count - scale_bits_used - _TILE_BITS)


def estimate_saved_bits(
    rank: Number, remaining_energy: Number, cost: Number, row_count: Number, column_count: Number
) -> Number:
    """Returns the bits per value that a prediction saves on levels, less its factors' cost."""
    value_count = row_count * column_count
    step = compute_factor_step(remaining_energy, value_count)
    rounding_energy = rank * (row_count + column_count) * step * step / 12
    return 0.5 * ops.log2(value_count / (remaining_energy + rounding_energy)) - cost / value_count


def compute_factor_unit(largest_sum: Number, step: Number, peak: Number) -> Number:
    """Returns a unit that keeps factors under MAX_FACTOR, and sums of products under 2**24.

    Together these bounds make the product exact in fp32, whatever the order of summation.
    """
    return ops.maximum(largest_sum / 3.9e6, step * peak / 1024)


def compute_factor_shift(singular: Number, step: Number, unit: Number) -> Number:
    """Returns log2 of a component's weight."""
    return clamp(round_to_nearest(ops.log2(step * step / (singular * unit))), 0, MAX_SHIFT)


def compute_factor_gain(singular: Number, shift: Number, unit: Number) -> Number:
    return ops.sqrt(singular / (to_power_of_two(shift) * unit))


def get_factor_offset(
    line_count: Number, rank: Number, component: Number, nonzero_line_count: Number
) -> Number:
    """Returns the offset of a component's factors in the side information.

    The component with the least energy comes first, because the distribution of its symbols is
    closest to that of the scale symbols before it.
    """
    return line_count + rank + (rank - 1 - component) * nonzero_line_count


def count_side_symbols(
    line_count: Number, rank: Number, nonzero_row_count: Number, nonzero_column_count: Number
) -> Number:
    return ops.where(
        nonzero_row_count > 0, line_count + rank * (1 + nonzero_row_count + nonzero_column_count), 0
    )


def count_levels(step: Number, nonzero_row_count: Number, nonzero_column_count: Number) -> Number:
    return ops.where(step != 0, nonzero_row_count * nonzero_column_count, 0)


def get_lane_length(count: Number, offset: Number) -> Number:
    return clamp(count - offset, 0, LANE_SYMBOLS)


def is_sampled(length: Number, level_lane_count: Number) -> Number:
    """Whether a rate trial reads only a sample of a lane of `length` levels."""
    return (level_lane_count >= MIN_SAMPLED_LANES) & (length % WINDOW_SYMBOLS == 0)


def get_sample_length(length: Number, uses_sample: Number) -> Number:
    return ops.where(uses_sample, length // (WINDOW_SYMBOLS // SAMPLED_SYMBOLS), length)


def get_sample_offset(lane: Number, index: Number, uses_sample: Number) -> Number:
    """Returns the position in a lane of its `index`-th sampled level.

    Samples span the lane's rows, and shift from lane to lane so that every column is sampled.
    """
    shift = lane % (WINDOW_SYMBOLS // SAMPLED_SYMBOLS) * SAMPLED_SYMBOLS
    skipped_count = index // SAMPLED_SYMBOLS * (WINDOW_SYMBOLS - SAMPLED_SYMBOLS) + shift
    return index + ops.where(uses_sample, skipped_count, 0)


def compute_log_rms(
    rms: Number,
    tile_scale: Number,
    exponent: Number,
    feedback_ratio: Number,
    has_uniform_noise: Number,
) -> Number:
    """Returns a tile's LOG_RMS. `feedback_ratio` is from `compute_feedback_ratio`.

    Without uniform noise, the residual's contribution is capped as in `compute_scale_energy`.
    """
    energy = 1 + feedback_ratio * feedback_ratio
    relative = 0.5 * ops.log2(energy / compute_scale_energy(1.0, energy))
    absolute = ops.log2(ops.maximum(tile_scale, TINY)) + exponent
    log_rms = ops.log2(ops.maximum(rms, TINY)) + ops.where(has_uniform_noise, absolute, relative)
    return ops.where(rms > 0, log_rms, -1000.0)


def compute_feedback_ratio(
    residual_ratio: Number, clip_scale: Number, feedback_fraction: Number
) -> Number:
    """Returns the added residual's RMS over the gradient's. `residual_ratio` may be infinite."""
    return ops.minimum(residual_ratio, FLOAT_MAX) * clip_scale * feedback_fraction


def compute_max_log_rms(rms: Number, peak: Number, ceiling: Number) -> Number:
    """Returns the highest log2 RMS, up to `ceiling`, that keeps all levels within MAX_LEVEL."""
    rms_over_peak = ops.maximum(rms, TINY) / ops.maximum(peak, TINY)
    return ops.minimum(ceiling, ops.log2(MAX_LEVEL * rms_over_peak))


def get_curve_position(log_rms: Number) -> Number:
    return clamp((log_rms - CURVE_START) * CURVE_POINTS_PER_OCTAVE, 0.0, CURVE_POINTS - 1.001)


def estimate_next_target(
    goal_bits: Number,
    under_target: Number,
    under_used: Number,
    over_target: Number,
    over_used: Number,
) -> Number:
    """Returns the next TARGET_BITS, from the nearest trials under and over `goal_bits`.

    The target and used bits of a missing trial are zeros.
    """
    slope = (over_target - under_target) / ops.maximum(over_used - under_used, 1.0)
    extrapolated = under_target * ops.minimum(goal_bits / ops.maximum(under_used, 1.0), 8.0)
    interpolated = under_target + (goal_bits - under_used) * slope
    return ops.maximum(ops.where(over_used > 0, interpolated, extrapolated), 0.0)


def compute_checksum_term(word: Number, index: Number) -> Number:
    """Returns a word's checksum term, from int64 arguments: one-to-one, and zero for padding."""
    mixed = ((word & 0xFFFFFFFF) * ((2 * index + 1) * 40503 & 0x7FFFFFFF)) & 0xFFFFFFFF
    return ((mixed ^ (mixed >> 15)) * 0x2C1B3C6D) & 0xFFFFFFFF


def compute_nibble_step(peak: Number) -> Number:
    """Returns a 4-bit block's step, as bfloat16 bits. The block's largest value is 7 steps.

    The step has five significant bits, so each multiple is a bfloat16, and packing unpacked values
    is lossless. That makes a resumed run bit-identical.
    """
    bits = float_to_bits(ops.minimum(peak, _MAX_NIBBLE_PEAK) * (1 / 7))
    step = ((bits + (1 << 18)) >> 19) << 3
    return ops.where(step >= _MIN_NIBBLE_STEP, step, 0)


def to_nibble(steps: Number) -> Number:
    return round_to_nearest(clamp(steps, -7.0, 7.0)) + 8
