"""Scales tiles, fits their low-rank predictions, and computes the prediction residuals."""

import math

import torch
from numpy import float32
from numpy import ndarray as Array

from .. import columns as c
from ..batch import Analysis, Batch, Feedback, NoiseShaping, TileOffsets
from . import workspace as w
from .feedback import compute_energy, get_scratch_line, measure_tile
from .jit import Pointer, float_from_bits, float_to_bits, get_pointer, jit_helper, jit_kernel, rules
from .matmul import BLOCK_ROWS, multiply_matrices, pad_column_count
from .prediction import fit_prediction, get_factor_matrix
from .reconstruction import expand_side_info, predict_strip
from .rows import ABSENT, DTYPE, clamp_magnitude, get_addresses, get_residual_addresses, load_row

_ZERO_LINE = -1


def analyse_tiles(
    batch: Batch, source: TileOffsets, feedback: Feedback | None, shaping: NoiseShaping
) -> Analysis:
    """Scales and predicts the tiles: all the encoding that comes before rate control."""
    analysis = Analysis.empty(batch, torch.float32)
    outputs = analysis.tile_statistics, analysis.prediction_residuals, analysis.residual_mask
    arrays = (tensor.numpy() for tensor in (*analysis.encoded[1:], *outputs))
    residuals = get_residual_addresses(feedback, batch.tile_count)
    workspace = w.get_workspace(batch, stores_tile=True)
    _analyse_tiles(batch.host_tiles, get_addresses(source), *residuals, shaping, workspace, *arrays)
    return analysis


@jit_kernel
def _analyse_tiles(
    tiles: Array,
    sources: Array,
    residuals: Array,
    residual_scale: float,
    feedback_fraction: float,
    shaping: NoiseShaping,
    workspace: w.Workspace,
    headers: Array,
    float_headers: Array,
    symbols: Array,
    tile_statistics: Array,
    prediction_residuals: Array,
    residual_mask: Array,
) -> None:
    for tile in range(len(tiles)):
        descriptor, header = (
            get_pointer(tiles, tile * c.TILE_COLUMNS),
            get_pointer(headers, tile * c.HEADER_COLUMNS),
        )
        source, residual = get_pointer(sources, 3 * tile), get_pointer(residuals, 3 * tile)
        statistics, side_info = (
            get_pointer(tile_statistics, tile * c.STATISTICS_COLUMNS),
            get_pointer(symbols, descriptor[c.SIDE_OFFSET]),
        )
        row_count, column_count = descriptor[c.ROW_COUNT], descriptor[c.COLUMN_COUNT]
        for column in range(c.HEADER_COLUMNS):
            header[column] = 0
        row_mask, column_mask = (
            get_pointer(residual_mask, descriptor[c.ROW_LINE]),
            get_pointer(residual_mask, descriptor[c.COLUMN_LINE]),
        )
        for j in range(column_count):
            column_mask[j] = 1
        min_scaled_length = shaping.min_scaled_length
        is_constant, fill = measure_tile(
            descriptor,
            source,
            residual,
            residual_scale,
            feedback_fraction,
            shaping,
            workspace,
            statistics,
            row_mask,
        )
        float_headers[tile, c.STEP], float_headers[tile, c.FACTOR_UNIT] = (
            0,
            fill if is_constant else 0,
        )
        if not is_constant:
            centre = _scale_rows(
                descriptor,
                header,
                column_count >= min_scaled_length,
                workspace,
                statistics,
                side_info,
            )
            inputs = source, residual, row_mask, column_mask
            weight = _gather_rows(
                descriptor, header, inputs, shaping.is_centred, workspace, statistics
            )
            can_drop, limit = (
                row_count >= min_scaled_length,
                rules.compute_residual_limit(shaping.bits, row_count, column_count),
            )
            if (
                can_drop
                and feedback_fraction
                and _drop_stale_residuals(
                    column_count, feedback_fraction, limit, workspace, column_mask
                )
            ):
                weight = _gather_rows(
                    descriptor, header, inputs, shaping.is_centred, workspace, statistics
                )
            _scale_columns(
                descriptor,
                header,
                row_count >= min_scaled_length,
                weight,
                centre,
                workspace,
                statistics,
                side_info,
            )
            unit = 0.0
            if descriptor[c.MAX_RANK] and header[c.NONZERO_COLUMN_COUNT]:
                budget = rules.compute_factor_budget(
                    shaping.bits, row_count, column_count, statistics[c.SCALE_BITS]
                )
                unit = fit_prediction(
                    descriptor, header, shaping.bits, budget, workspace, side_info
                )
            float_headers[tile, c.FACTOR_UNIT] = unit * statistics[c.TILE_SCALE]
            if header[c.NONZERO_COLUMN_COUNT]:
                _subtract_prediction(
                    descriptor,
                    header,
                    side_info,
                    unit,
                    workspace,
                    statistics,
                    get_pointer(prediction_residuals, descriptor[c.LEVEL_OFFSET]),
                )
        feedback_ratio = rules.compute_feedback_ratio(
            statistics[c.RESIDUAL_RATIO], statistics[c.CLIP_SCALE], feedback_fraction
        )
        statistics[c.LOG_RMS] = rules.compute_log_rms(
            statistics[c.PREDICTION_RESIDUAL_RMS],
            statistics[c.TILE_SCALE],
            header[c.EXPONENT],
            feedback_ratio,
            shaping.has_uniform_noise,
        )


@jit_helper
def _write_codes(codes: Pointer, count: int, out: Pointer, statistics: Pointer) -> tuple[int, int]:
    """Writes the lines' symbols. Returns the nonzero line count, and their base: the mean code."""
    nonzero_count = total = 0
    for i in range(count):
        if codes[i] != _ZERO_LINE:
            nonzero_count, total = nonzero_count + 1, total + codes[i]
    centre, magnitude_sum = (total + nonzero_count // 2) // max(nonzero_count, 1), 0
    for i in range(count):
        out[i] = rules.encode_line_symbol(
            codes[i] - centre, codes[i] != _ZERO_LINE, nonzero_count, count
        )
        magnitude_sum += abs(out[i])
    statistics[c.SCALE_BITS] += rules.estimate_scale_bits(magnitude_sum, count)
    return nonzero_count, centre


@jit_helper
def _scale_rows(
    descriptor: Pointer,
    header: Pointer,
    is_scaled: bool,
    workspace: w.Workspace,
    statistics: Pointer,
    out: Pointer,
) -> int:
    row_rms, residual_rms = (
        get_scratch_line(workspace, w.ROW_RMS),
        get_scratch_line(workspace, w.ROW_RESIDUAL_RMS),
    )
    energies, codes = get_scratch_line(workspace, w.TOTAL_ROW), get_pointer(workspace.codes, 0)
    prescale, peak = statistics[c.PRESCALE], rules.TINY
    for i in range(descriptor[c.ROW_COUNT]):
        feedback_rms = (
            min(residual_rms[i] * statistics[c.RESIDUAL_GAIN], rules.FLOAT_MAX) * prescale
        )
        gradient_energy = (row_rms[i] * prescale) ** 2
        energies[i] = (
            rules.compute_scale_energy(gradient_energy, gradient_energy + feedback_rms**2)
            if row_rms[i]
            else 0
        )
        peak = max(peak, energies[i])
    for i in range(descriptor[c.ROW_COUNT]):
        code = rules.encode_line_scale(energies[i] / peak) if is_scaled else 0
        codes[i] = code if row_rms[i] else _ZERO_LINE
    header[c.NONZERO_ROW_COUNT], centre = _write_codes(
        codes, descriptor[c.ROW_COUNT], out, statistics
    )
    header[c.EXPONENT] = 127 - (float_to_bits(prescale) >> 23)
    return centre


@jit_helper
def _gather_rows(
    descriptor: Pointer,
    header: Pointer,
    inputs: tuple[Pointer, Pointer, Pointer, Pointer],
    is_centred: bool,
    workspace: w.Workspace,
    statistics: Pointer,
) -> float:
    """Copies the nonzero rows, scaled and with the residual added, and sums the column energies.

    Also computes the sketch: the transposed tile times a sample of its columns. Returns the sum of
    the rows' squared gains if `is_centred`, and otherwise 0.
    """
    source, residuals, row_mask, column_mask = inputs
    column_count, max_rank = descriptor[c.COLUMN_COUNT], descriptor[c.MAX_RANK]
    stride, width = w.get_row_stride(column_count), pad_column_count(max_rank)
    energies, sums = (
        get_scratch_line(workspace, w.TOTAL_ROW),
        get_scratch_line(workspace, w.COLUMN_SUMS),
    )
    codes, sample, gradient_energies = (
        get_pointer(workspace.codes, 0),
        get_factor_matrix(workspace, 1),
        get_scratch_line(workspace, w.GRADIENT_ENERGIES),
    )
    prescale, limit = statistics[c.PRESCALE], float32(rules.FLOAT_MAX)
    for j in range(column_count):
        energies[j] = sums[j] = gradient_energies[j] = 0
    nonzero_count, weight = 0, 0.0
    for i in range(descriptor[c.ROW_COUNT]):
        if codes[i] == _ZERO_LINE:
            continue
        out, gain = (
            get_pointer(workspace.values, nonzero_count * stride),
            float32(rules.decode_line_scale(-codes[i])),
        )
        row = load_row(source, i, column_count, get_scratch_line(workspace, w.GRADIENT_ROW))
        residual, residual_gain = row, statistics[c.RESIDUAL_GAIN] * row_mask[i]
        if residuals[DTYPE] != ABSENT:
            residual = load_row(
                residuals, i, column_count, get_scratch_line(workspace, w.RESIDUAL_ROW)
            )
        for j in range(column_count):
            out[j] = value = (
                clamp_magnitude(row[j] + residual[j] * residual_gain * column_mask[j], limit)
                * prescale
                * gain
            )
            energies[j] += value * value
        for j in range(column_count):
            value = row[j] * prescale * gain
            gradient_energies[j] += value * value
        for j in range(column_count, pad_column_count(column_count)):
            out[j] = 0
        if is_centred:
            weight += float(gain * gain)
            for j in range(column_count):
                sums[j] += out[j] * gain
        sample_row, spacing = (
            get_pointer(sample, nonzero_count % w.STRIP_ROWS * width),
            column_count // max(max_rank, 1),
        )
        for k in range(width):
            sample_row[k] = out[k * spacing] + rules.compute_dither(i, k) if k < max_rank else 0
        nonzero_count += 1
        if max_rank and (
            nonzero_count % w.STRIP_ROWS == 0 or nonzero_count == header[c.NONZERO_ROW_COUNT]
        ):
            depth = (nonzero_count - 1) % w.STRIP_ROWS + 1
            strip = get_pointer(workspace.values, (nonzero_count - depth) * stride), 1, stride
            sketch = get_factor_matrix(workspace, 0), width
            multiply_matrices(
                sketch, strip, (sample, width), (column_count, width, depth), nonzero_count > depth
            )
    for j in range(nonzero_count * stride, (nonzero_count + BLOCK_ROWS) * stride):
        workspace.values[0, j] = 0
    return weight


@jit_helper
def _drop_stale_residuals(
    column_count: int,
    feedback_fraction: float,
    limit: float,
    workspace: w.Workspace,
    residual_mask: Pointer,
) -> bool:
    """Clears `residual_mask` for columns with a stale residual. Returns whether there are any."""
    energies, gradient_energies = (
        get_scratch_line(workspace, w.TOTAL_ROW),
        get_scratch_line(workspace, w.GRADIENT_ENERGIES),
    )
    has_stale = False
    for j in range(column_count):
        if rules.is_column_stale(gradient_energies[j], energies[j], feedback_fraction, limit):
            residual_mask[j], has_stale = 0, True
    return has_stale


@jit_helper
def _scale_columns(
    descriptor: Pointer,
    header: Pointer,
    is_scaled: bool,
    weight: float,
    row_centre: int,
    workspace: w.Workspace,
    statistics: Pointer,
    side_info: Pointer,
) -> None:
    """Chooses the columns' scales, and gains that bring the tile's RMS to 1 (0 if dropped)."""
    row_count, column_count = descriptor[c.ROW_COUNT], descriptor[c.COLUMN_COUNT]
    energies, scale_energies = (
        get_scratch_line(workspace, w.TOTAL_ROW),
        get_scratch_line(workspace, w.COLUMN_SUMS),
    )
    gains, codes = (
        get_scratch_line(workspace, w.COLUMN_SCALES),
        get_pointer(workspace.codes, workspace.codes.shape[1]),
    )
    peak, total, gradient_energies = (
        rules.TINY,
        0.0,
        get_scratch_line(workspace, w.GRADIENT_ENERGIES),
    )
    for j in range(column_count):
        energies[j] = energies[j] if gradient_energies[j] else 0
        scale_energies[j] = (
            rules.compute_centred_energy(energies[j], scale_energies[j], weight)
            if weight
            else energies[j]
        )
        scale_energies[j] = rules.compute_scale_energy(gradient_energies[j], scale_energies[j])
        peak = max(peak, scale_energies[j])
    for j in range(column_count):
        code = rules.encode_line_scale(scale_energies[j] / peak) if is_scaled else 0
        codes[j], gains[j] = (
            (code, rules.decode_line_scale(-code)) if gradient_energies[j] else (_ZERO_LINE, 0.0)
        )
        total += energies[j] * gains[j] * gains[j]
    nonzero_count, centre = _write_codes(
        codes, column_count, get_pointer(side_info, row_count), statistics
    )
    rms = math.sqrt(max(total / max(header[c.NONZERO_ROW_COUNT] * nonzero_count, 1), rules.TINY))
    for j in range(column_count):
        gains[j] /= rms
    header[c.NONZERO_COLUMN_COUNT] = nonzero_count
    statistics[c.TILE_SCALE] = rms * rules.decode_line_scale(row_centre + centre)


@jit_helper
def _subtract_prediction(
    descriptor: Pointer,
    header: Pointer,
    side_info: Pointer,
    unit: float,
    workspace: w.Workspace,
    statistics: Pointer,
    prediction_residuals: Pointer,
) -> None:
    row_count, column_count, nonzero_column_count = (
        header[c.NONZERO_ROW_COUNT],
        descriptor[c.COLUMN_COUNT],
        header[c.NONZERO_COLUMN_COUNT],
    )
    stride, gains = w.get_row_stride(column_count), get_scratch_line(workspace, w.COLUMN_SUMS)
    for j in range(column_count):
        gains[j] = get_scratch_line(workspace, w.COLUMN_SCALES)[j]
    expand_side_info(descriptor, header, side_info, workspace)
    energy, peak, float32_unit = 0.0, float_to_bits(0), float32(unit)
    for i in range(row_count):
        if i % w.STRIP_ROWS == 0:
            predict_strip(descriptor, header, i, workspace)
        row, predicted = (
            get_pointer(workspace.values, i * stride),
            get_pointer(workspace.strip, i % w.STRIP_ROWS * stride),
        )
        out = get_pointer(prediction_residuals, i * nonzero_column_count)
        if nonzero_column_count == column_count:
            for j in range(column_count):
                out[j] = row[j] * gains[j] - predicted[j] * float32_unit
        else:
            index = 0
            for j in range(column_count):
                if gains[j]:
                    out[index] = row[j] * gains[j] - predicted[j] * float32_unit
                    index += 1
        energy += compute_energy(out, nonzero_column_count)
        # Non-negative floats sort as their bits do, and a maximum of integers vectorises.
        for j in range(nonzero_column_count):
            peak = max(peak, float_to_bits(abs(out[j])))
    statistics[c.PREDICTION_RESIDUAL_RMS] = math.sqrt(energy / (row_count * nonzero_column_count))
    statistics[c.PREDICTION_RESIDUAL_PEAK] = float_from_bits(peak)
