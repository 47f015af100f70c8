"""Measures tiles and their residuals, and flushes the residuals into the gradient."""

import math

import numpy as np
import torch
from numpy import float32, float64
from numpy import ndarray as Array

from .. import columns as c
from ..batch import PLACEHOLDER_SHAPING, Batch, Feedback, NoiseShaping, TileOffsets
from . import workspace as w
from .jit import Pointer, get_pointer, jit_fastmath, jit_helper, jit_inline, jit_kernel, rules
from .rows import (
    ABSENT,
    DTYPE,
    clamp_magnitude,
    get_addresses,
    get_dtype_max,
    get_residual_addresses,
    load_row,
    store_row,
)


def measure_tiles(batch: Batch, source: TileOffsets) -> torch.Tensor:
    """Returns each tile's statistics, of which only PRESCALE and GRADIENT_RMS are meaningful."""
    tile_statistics = batch.allocate_table(batch.tile_count, c.STATISTICS_COLUMNS)
    residuals, _, _ = get_residual_addresses(None, batch.tile_count)
    _measure_tiles(
        batch.host_tiles,
        get_addresses(source),
        residuals,
        PLACEHOLDER_SHAPING,
        w.get_workspace(batch),
        tile_statistics.numpy(),
    )
    return tile_statistics


def flush_residuals(
    batch: Batch, target: TileOffsets, feedback: Feedback, shaping: NoiseShaping
) -> torch.Tensor:
    """Adds residuals to nonzero gradient entries. Returns an int32 flag: 0 if none remains."""
    residuals = get_residual_addresses(feedback, batch.tile_count)
    tile_statistics = np.empty(c.STATISTICS_COLUMNS, np.float32)
    workspace = w.get_workspace(batch)
    has_remainder = _flush_residuals(
        batch.host_tiles, get_addresses(target), *residuals, shaping, workspace, tile_statistics
    )
    return torch.tensor([has_remainder], dtype=torch.int32, device=batch.device)


@jit_fastmath
def compute_energy(values: Pointer, count: int) -> float:
    total = float32(0)
    for j in range(count):
        total += values[j] * values[j]
    if 1e-24 < total < 1e30:
        return float64(total)
    # The squares may have overflowed or underflowed in fp32, so sum them again in fp64.
    float64_total = 0.0
    for j in range(count):
        float64_total += float64(values[j]) * float64(values[j])
    return float64_total


@jit_inline
def get_scratch_line(workspace: w.Workspace, index: int) -> Pointer:
    return get_pointer(workspace.lines, index * workspace.lines.shape[1])


@jit_helper
def measure_tile(
    descriptor: Pointer,
    source: Pointer,
    residuals: Pointer,
    residual_scale: float,
    feedback_fraction: float,
    shaping: NoiseShaping,
    workspace: w.Workspace,
    statistics: Pointer,
    residual_mask: Pointer,
) -> tuple[bool, float32]:
    """Computes each row's RMS, which rows keep their residual, and the tile's RESIDUAL_GAIN.

    Returns whether the tile is sent as one constant, and its value: NaN if any entry is not finite.
    """
    row_count, column_count = descriptor[c.ROW_COUNT], descriptor[c.COLUMN_COUNT]
    row_rms, row_residual_rms = (
        get_scratch_line(workspace, w.ROW_RMS),
        get_scratch_line(workspace, w.ROW_RESIDUAL_RMS),
    )
    scratch = get_scratch_line(workspace, w.GRADIENT_ROW)
    first, is_constant = load_row(source, 0, 1, scratch)[0], True
    total = pending_energy = peak = 0.0
    limit = rules.compute_residual_limit(shaping.bits, row_count, column_count)
    is_scaled = column_count >= shaping.min_scaled_length
    for i in range(row_count):
        row = load_row(source, i, column_count, scratch)
        energy, residual_energy = compute_energy(row, column_count) / column_count, 0.0
        if is_constant:
            for j in range(column_count):
                is_constant &= row[j] == first
        if residuals[DTYPE] != ABSENT:
            residual_energy = (
                compute_energy(load_row(residuals, i, column_count, scratch), column_count)
                / column_count
            )
        row_rms[i], residual_mask[i] = math.sqrt(energy), 1
        if is_scaled and rules.is_stale(
            row_rms[i], math.sqrt(residual_energy) * residual_scale, limit
        ):
            residual_energy, residual_mask[i] = 0.0, 0
        row_residual_rms[i] = math.sqrt(residual_energy)
        total, peak = total + energy, max(peak, row_rms[i])
        pending_energy += residual_energy if row_rms[i] > 0 else 0.0

    for column in range(c.STATISTICS_COLUMNS):
        statistics[column] = 0
    statistics[c.PRESCALE] = statistics[c.CLIP_SCALE] = 1
    if not total < math.inf:
        return True, float32(math.nan)
    gradient_rms, residual_rms = math.sqrt(total / row_count), math.sqrt(pending_energy / row_count)
    statistics[c.PRESCALE] = rules.to_power_of_two(-rules.get_exponent(peak))
    statistics[c.GRADIENT_RMS] = gradient_rms * statistics[c.PRESCALE]
    statistics[c.RESIDUAL_RATIO] = (
        residual_rms * residual_scale / gradient_rms if gradient_rms else 0.0
    )
    statistics[c.CLIP_SCALE] = rules.compute_clip_scale(
        gradient_rms, residual_rms, residual_scale, limit
    )
    statistics[c.RESIDUAL_GAIN] = statistics[c.CLIP_SCALE] * residual_scale * feedback_fraction
    return (True, float32(0)) if not peak else (is_constant and not pending_energy, first)


@jit_kernel
def _measure_tiles(
    tiles: Array,
    source: Array,
    residuals: Array,
    shaping: NoiseShaping,
    workspace: w.Workspace,
    tile_statistics: Array,
) -> None:
    for tile in range(len(tiles)):
        descriptor, statistics = (
            get_pointer(tiles, tile * c.TILE_COLUMNS),
            get_pointer(tile_statistics, tile * c.STATISTICS_COLUMNS),
        )
        location, residual, residual_mask = (
            get_pointer(source, 3 * tile),
            get_pointer(residuals, 3 * tile),
            get_scratch_line(workspace, w.RESIDUAL_MASK),
        )
        measure_tile(
            descriptor, location, residual, 1.0, 0.0, shaping, workspace, statistics, residual_mask
        )


@jit_kernel
def _flush_residuals(
    tiles: Array,
    targets: Array,
    residuals: Array,
    residual_scale: float,
    feedback_fraction: float,
    shaping: NoiseShaping,
    workspace: w.Workspace,
    statistics: Array,
) -> bool:
    row_rms, row_residual_rms = (
        get_scratch_line(workspace, w.ROW_RMS),
        get_scratch_line(workspace, w.ROW_RESIDUAL_RMS),
    )
    has_remainder, residual_mask = False, get_scratch_line(workspace, w.RESIDUAL_MASK)
    for tile in range(len(tiles)):
        descriptor = get_pointer(tiles, tile * c.TILE_COLUMNS)
        target = get_pointer(targets, 3 * tile)
        residual_location = get_pointer(residuals, 3 * tile)
        measure_tile(
            descriptor,
            target,
            residual_location,
            residual_scale,
            feedback_fraction,
            shaping,
            workspace,
            get_pointer(statistics, 0),
            residual_mask,
        )
        column_count, gain, limit = (
            descriptor[c.COLUMN_COUNT],
            statistics[c.RESIDUAL_GAIN],
            get_dtype_max(target),
        )
        for i in range(descriptor[c.ROW_COUNT]):
            if not (statistics[c.GRADIENT_RMS] > 0 and row_rms[i] > 0):
                has_remainder |= row_residual_rms[i] > 0
                continue
            row = load_row(target, i, column_count, get_scratch_line(workspace, w.GRADIENT_ROW))
            residual = load_row(
                residual_location, i, column_count, get_scratch_line(workspace, w.RESIDUAL_ROW)
            )
            for j in range(column_count):
                masked_residual, is_nonzero = residual[j] * residual_mask[i], row[j] != 0
                row[j] = (
                    clamp_magnitude(row[j] + masked_residual * gain, limit)
                    if is_nonzero
                    else row[j]
                )
                residual[j] = float32(0) if is_nonzero else masked_residual
                has_remainder |= residual[j] != 0
            store_row(target, i, column_count, row)
            store_row(residual_location, i, column_count, residual)
    return has_remainder
