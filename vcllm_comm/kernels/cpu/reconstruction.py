"""Reconstructs values from symbols, by unfused fp32 operations that round equally on any device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import float32, int32
from numpy import ndarray as Array

from .. import columns as c
from ..batch import Analysis, EncodedTiles, Feedback, TileOffsets
from . import workspace as w
from .feedback import compute_energy, get_scratch_line
from .jit import Pointer, float_to_bits, get_pointer, jit_helper, jit_inline, jit_kernel, rules
from .matmul import BLOCK_ROWS, multiply_matrices
from .prediction import get_factor_matrix
from .rows import (
    ABSENT,
    DTYPE,
    clamp_magnitude,
    get_addresses,
    get_dtype_max,
    get_output_row,
    get_residual_addresses,
    load_row,
    round_row,
    store_row,
)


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
    batch, *arrays = analysis.encoded
    residuals, residual_scale, _ = get_residual_addresses(feedback, batch.tile_count)
    _finish_encoding(
        batch.host_tiles, batch.packets.numpy(), *(tensor.numpy() for tensor in arrays),
        get_addresses(source), residuals, residual_scale, overwrite_source, w.get_workspace(batch),
        analysis.tile_statistics.numpy(), analysis.residual_mask.numpy(),
        packets.view(torch.int32).numpy(),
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
    their weighted sum is added. Fingerprints are added to `checksum_errors`. A single sender's
    values are first rounded to the target's dtype, as `finish_encoding` rounds them on that sender,
    so that two ranks that exchange packets compute the same mean.
    """
    batch, *arrays = encoded
    sizes: Sequence[int] = batch.value_counts if len(weights) > 1 else [0]
    _reconstruct_tiles(
        batch.host_tiles, *(tensor.numpy() for tensor in arrays), get_addresses(target),
        float32(target_scale), weights.numpy(), w.get_workspace(batch),
        np.empty(max(sizes), np.float32), checksum_errors.numpy(),
    )  # fmt: skip


@jit_helper
def _read_codes(
    symbols: Pointer, count: int, nonzero_count: int, nonzero_indices: Pointer, scales: Pointer
) -> None:
    """Decodes each line's scale, and its index among the nonzero lines (-1 if it is all zeros)."""
    index, zero_symbol = 0, rules.get_zero_line_symbol(nonzero_count, count)
    for i in range(count):
        is_nonzero = index < nonzero_count and (symbols[i] != zero_symbol or nonzero_count == count)
        nonzero_indices[i] = index if is_nonzero else -1
        code = rules.decode_line_symbol(symbols[i], nonzero_count, count)
        scales[i] = rules.decode_line_scale(code) if is_nonzero else 0
        index += is_nonzero


@jit_helper
def expand_side_info(
    descriptor: Pointer, header: Pointer, side_info: Pointer, workspace: w.Workspace
) -> None:
    """Decodes the scales, and unpacks the factors into the layout that `predict_strip` reads."""
    row_count, column_count, rank = (
        descriptor[c.ROW_COUNT],
        descriptor[c.COLUMN_COUNT],
        header[c.RANK],
    )
    nonzero_row_count, nonzero_column_count = (
        header[c.NONZERO_ROW_COUNT],
        header[c.NONZERO_COLUMN_COUNT],
    )
    nonzero_indices = get_pointer(workspace.codes, workspace.codes.shape[1])
    _read_codes(
        side_info,
        row_count,
        nonzero_row_count,
        get_pointer(workspace.codes, 0),
        get_scratch_line(workspace, w.ROW_SCALES),
    )
    _read_codes(
        get_pointer(side_info, row_count),
        column_count,
        nonzero_column_count,
        nonzero_indices,
        get_scratch_line(workspace, w.COLUMN_SCALES),
    )
    limit, stride = float32(rules.MAX_FACTOR), w.get_row_stride(column_count)
    for k in range(rank):
        symbols = get_pointer(
            side_info,
            rules.get_factor_offset(
                row_count + column_count, rank, k, nonzero_row_count + nonzero_column_count
            ),
        )
        weight = float32(
            1 << rules.clamp(side_info[row_count + column_count + k], 0, rules.MAX_SHIFT)
        )
        left = get_pointer(
            get_factor_matrix(workspace, 0), k * w.get_row_stride(row_count + BLOCK_ROWS)
        )
        for i in range(nonzero_row_count):
            left[i] = clamp_magnitude(float32(symbols[i]) * weight, limit)
        for i in range(nonzero_row_count, nonzero_row_count + BLOCK_ROWS):
            left[i] = 0
        right, symbols = (
            get_pointer(get_factor_matrix(workspace, 1), k * stride),
            get_pointer(symbols, nonzero_row_count),
        )
        if nonzero_column_count == column_count:
            for j in range(column_count):
                right[j] = clamp_magnitude(float32(symbols[j]), limit)
        else:
            for j in range(column_count):
                right[j] = (
                    clamp_magnitude(float32(symbols[nonzero_indices[j]]), limit)
                    if nonzero_indices[j] >= 0
                    else 0
                )
        for j in range(column_count, stride):
            right[j] = 0


@jit_helper
def predict_strip(descriptor: Pointer, header: Pointer, first: int, workspace: w.Workspace) -> None:
    """Fills `workspace.strip` with integer predictions for STRIP_ROWS nonzero rows from `first`."""
    stride, row_count = (
        w.get_row_stride(descriptor[c.COLUMN_COUNT]),
        min(w.STRIP_ROWS, header[c.NONZERO_ROW_COUNT] - first),
    )
    left = (
        get_pointer(get_factor_matrix(workspace, 0), first),
        1,
        w.get_row_stride(descriptor[c.ROW_COUNT] + BLOCK_ROWS),
    )
    sizes = row_count, np.intp(descriptor[c.COLUMN_COUNT]), np.intp(header[c.RANK])
    multiply_matrices(
        (get_pointer(workspace.strip, 0), stride),
        left,
        (get_factor_matrix(workspace, 1), stride),
        sizes,
        False,
    )


@jit_helper
def _decode_row(
    descriptor: Pointer,
    header: Pointer,
    float_header: Pointer,
    symbols: Array,
    row: int,
    limit: float32,
    workspace: w.Workspace,
) -> tuple[bool, int32]:
    """Decodes a row into DECODED_ROW. Returns whether the row is nonzero, and its fingerprint.

    Call it for a tile's rows in order, since they share the expanded factors and the strip.
    """
    column_count, nonzero_column_count = descriptor[c.COLUMN_COUNT], header[c.NONZERO_COLUMN_COUNT]
    out, step, unit = (
        get_scratch_line(workspace, w.DECODED_ROW),
        float_header[c.STEP],
        float_header[c.FACTOR_UNIT],
    )
    if header[c.NONZERO_ROW_COUNT] and not row:
        expand_side_info(
            descriptor, header, get_pointer(symbols, descriptor[c.SIDE_OFFSET]), workspace
        )
    row_index = workspace.codes[0, row] if header[c.NONZERO_ROW_COUNT] else -1
    if row_index < 0:
        fill = float32(0) if header[c.NONZERO_ROW_COUNT] else clamp_magnitude(unit, limit)
        for j in range(column_count):
            out[j] = fill
        return False, int32(float_to_bits(fill) * column_count)

    if row_index % w.STRIP_ROWS == 0:
        predict_strip(descriptor, header, row_index, workspace)
    predicted = get_pointer(
        workspace.strip, row_index % w.STRIP_ROWS * w.get_row_stride(column_count)
    )
    levels = get_pointer(symbols, descriptor[c.LEVEL_OFFSET] + row_index * nonzero_column_count)
    row_scale, scales = (
        get_scratch_line(workspace, w.ROW_SCALES)[row],
        get_scratch_line(workspace, w.COLUMN_SCALES),
    )
    prescale, nonzero_indices = (
        rules.to_power_of_two(header[c.EXPONENT]),
        get_pointer(workspace.codes, workspace.codes.shape[1]),
    )
    if not step:
        for j in range(column_count):
            out[j] = 0
    elif nonzero_column_count == column_count:
        for j in range(column_count):
            out[j] = float32(levels[j]) * step
    else:
        for j in range(column_count):
            out[j] = float32(levels[nonzero_indices[j]]) * step if nonzero_indices[j] >= 0 else 0
    fingerprint = int32(0)
    for j in range(column_count):
        out[j] = value = clamp_magnitude(
            (predicted[j] * unit + out[j]) * row_scale * scales[j] * prescale, limit
        )
        fingerprint = int32(fingerprint + float_to_bits(value))
    return True, fingerprint


@jit_inline
def _update_residual(
    residual: Pointer,
    clip_scale: float32,
    column_mask: Pointer,
    encoding_error: Pointer,
    gain: float32,
    limit: float32,
    count: int,
) -> None:
    """Updates a row's residual. An entry that would become non-finite keeps its old value."""
    for j in range(count):
        total = encoding_error[j] * gain + residual[j] * clip_scale * column_mask[j]
        residual[j] = total if abs(total) <= limit else residual[j]


@jit_kernel
def _finish_encoding(
    tiles: Array,
    packets: Array,
    headers: Array,
    float_headers: Array,
    symbols: Array,
    sources: Array,
    residuals: Array,
    residual_scale: float,
    overwrite_source: bool,
    workspace: w.Workspace,
    tile_statistics: Array,
    residual_mask: Array,
    words: Array,
) -> None:
    decoded, encoding_error = (
        get_scratch_line(workspace, w.DECODED_ROW),
        get_scratch_line(workspace, w.TOTAL_ROW),
    )
    for tile in range(len(tiles)):
        descriptor, header = (
            get_pointer(tiles, tile * c.TILE_COLUMNS),
            get_pointer(headers, tile * c.HEADER_COLUMNS),
        )
        source = get_pointer(sources, 3 * tile)
        residual = get_pointer(residuals, 3 * tile)
        float_header = get_pointer(float_headers, tile * c.FLOAT_HEADER_COLUMNS)
        column_count, limit, energy = descriptor[c.COLUMN_COUNT], get_dtype_max(source), 0.0
        for i in range(descriptor[c.ROW_COUNT]):
            is_nonzero, fingerprint = _decode_row(
                descriptor, header, float_header, symbols, i, limit, workspace
            )
            words[packets[descriptor[c.PACKET], c.FIRST_WORD] + c.FINGERPRINT] += fingerprint
            row = load_row(source, i, column_count, get_scratch_line(workspace, w.GRADIENT_ROW))
            if is_nonzero:
                for j in range(column_count):
                    encoding_error[j] = row[j] - decoded[j]
                energy += compute_energy(encoding_error, column_count)
                if residual[DTYPE] != ABSENT:
                    residual_row = load_row(
                        residual, i, column_count, get_scratch_line(workspace, w.RESIDUAL_ROW)
                    )
                    clip_scale = (
                        tile_statistics[tile, c.CLIP_SCALE]
                        * residual_mask[descriptor[c.ROW_LINE] + i, 0]
                    )
                    column_mask, gain = (
                        get_pointer(residual_mask, descriptor[c.COLUMN_LINE]),
                        float32(1 / residual_scale),
                    )
                    _update_residual(
                        residual_row,
                        clip_scale,
                        column_mask,
                        encoding_error,
                        gain,
                        get_dtype_max(residual),
                        column_count,
                    )
                    store_row(residual, i, column_count, residual_row)
            if overwrite_source:
                for j in range(column_count):
                    row[j] = decoded[j]
                store_row(source, i, column_count, row)
        tile_statistics[tile, c.ERROR_ENERGY] = (
            energy * tile_statistics[tile, c.PRESCALE] * tile_statistics[tile, c.PRESCALE]
        )


@jit_kernel
def _reconstruct_tiles(
    tiles: Array,
    headers: Array,
    float_headers: Array,
    symbols: Array,
    targets: Array,
    target_scale: float32,
    weights: Array,
    workspace: w.Workspace,
    sums: Array,
    checksum_errors: Array,
) -> None:
    decoded, scratch = (
        get_scratch_line(workspace, w.DECODED_ROW),
        get_scratch_line(workspace, w.GRADIENT_ROW),
    )
    for target_index in range(len(targets)):
        target = get_pointer(targets, 3 * target_index)
        limit = get_dtype_max(target)
        for sender in range(len(weights)):
            tile, weight = sender * len(targets) + target_index, weights[sender]
            descriptor, header = (
                get_pointer(tiles, tile * c.TILE_COLUMNS),
                get_pointer(headers, tile * c.HEADER_COLUMNS),
            )
            column_count, float_header = (
                descriptor[c.COLUMN_COUNT],
                get_pointer(float_headers, tile * c.FLOAT_HEADER_COLUMNS),
            )
            for i in range(descriptor[c.ROW_COUNT]):
                _, fingerprint = _decode_row(
                    descriptor, header, float_header, symbols, i, limit, workspace
                )
                checksum_errors[descriptor[c.PACKET], c.FINGERPRINT] += fingerprint
                if target_scale and len(weights) == 1:
                    round_row(target, column_count, decoded, scratch)
                total = get_pointer(sums, i * column_count) if len(weights) > 1 else decoded
                if sender:
                    for j in range(column_count):
                        total[j] += decoded[j] * weight
                elif len(weights) > 1 or weight != 1:
                    for j in range(column_count):
                        total[j] = decoded[j] * weight
                if sender < len(weights) - 1:
                    continue
                if target_scale:
                    row = load_row(target, i, column_count, scratch)
                    for j in range(column_count):
                        mean = clamp_magnitude(row[j] * target_scale + total[j], limit)
                        row[j] = mean if abs(row[j]) <= limit else row[j]
                else:
                    row = get_output_row(target, i, scratch)
                    for j in range(column_count):
                        row[j] = total[j]
                store_row(target, i, column_count, row)
