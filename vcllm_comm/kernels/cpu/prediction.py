"""Fits a low-rank prediction to a scaled tile, and rounds its factors to symbols."""

import math

from numpy import float32

from .. import columns as c
from . import workspace as w
from .feedback import get_scratch_line
from .jit import Pointer, get_pointer, jit_fastmath, jit_helper, jit_inline, rules
from .matmul import BLOCK_ROWS, multiply_matrices, pad_column_count

_ENERGIES, _ORDER, _PEAKS = range(3)


@jit_inline
def get_factor_matrix(workspace: w.Workspace, index: int) -> Pointer:
    return get_pointer(workspace.factors, index * workspace.factors.shape[1])


@jit_inline
def _get_square_matrix(workspace: w.Workspace, index: int) -> Pointer:
    return get_pointer(workspace.square_matrices, index * workspace.square_matrices.shape[1])


@jit_helper
def fit_prediction(
    descriptor: Pointer,
    header: Pointer,
    bits: float,
    budget: float,
    workspace: w.Workspace,
    side_info: Pointer,
) -> float:
    """Sets the rank and the factors' symbols, and returns their unit.

    On entry, `workspace.values` holds the tile's nonzero rows, with columns not yet scaled. The
    first matrix of `workspace.factors` holds the sketch: their transpose times a sample of their
    columns.
    """
    row_count, column_count, width = (
        header[c.NONZERO_ROW_COUNT],
        descriptor[c.COLUMN_COUNT],
        pad_column_count(descriptor[c.MAX_RANK]),
    )
    basis, scratch = get_factor_matrix(workspace, 0), get_factor_matrix(workspace, 1)
    projected, left = get_factor_matrix(workspace, 2), get_factor_matrix(workspace, 3)
    gains, gram, transform = (
        get_scratch_line(workspace, w.COLUMN_SCALES),
        _get_square_matrix(workspace, 0),
        _get_square_matrix(workspace, 1),
    )

    # Cholesky-QR runs twice, because once is not orthogonal in fp32.
    _scale_lines(basis, gains, column_count, width, basis)
    for source, target in ((basis, scratch), (scratch, basis)):
        multiply_matrices(
            (gram, width), (source, 1, width), (source, width), (width, width, column_count), False
        )
        _compute_inverse_cholesky(gram, width, _get_square_matrix(workspace, 2), transform)
        multiply_matrices(
            (target, width),
            (source, width, 1),
            (transform, width),
            (column_count, width, width),
            False,
        )
    _scale_lines(basis, gains, column_count, width, scratch)
    values = get_pointer(workspace.values, 0), w.get_row_stride(column_count), 1
    multiply_matrices(
        (projected, width), values, (scratch, width), (row_count, width, column_count), False
    )

    multiply_matrices(
        (gram, width), (projected, 1, width), (projected, width), (width, width, row_count), False
    )
    component_statistics = _get_square_matrix(workspace, 3)
    _diagonalise_gram(
        gram,
        width,
        _get_square_matrix(workspace, 2),
        transform,
        get_pointer(component_statistics, _ENERGIES * width),
    )
    rank, step = _choose_rank(
        component_statistics, width, descriptor[c.MAX_RANK], header, bits, budget
    )
    header[c.RANK] = rank
    if not rank:
        return 0.0
    multiply_matrices(
        (left, width), (projected, width, 1), (transform, width), (row_count, width, width), False
    )
    multiply_matrices(
        (scratch, width), (basis, width, 1), (transform, width), (column_count, width, width), False
    )
    return _round_factors(descriptor, header, left, scratch, step, workspace, side_info)


@jit_helper
def _scale_lines(
    matrix: Pointer, gains: Pointer, line_count: int, width: int, out: Pointer
) -> None:
    for i in range(line_count):
        gain = gains[i]
        for k in range(i * width, (i + 1) * width):
            out[k] = matrix[k] * gain
    for k in range(line_count * width, (line_count + BLOCK_ROWS) * width):
        out[k] = 0


@jit_fastmath
def _compute_dot(first: Pointer, second: Pointer, count: int) -> float32:
    total = float32(0)
    for k in range(count):
        total += first[k] * second[k]
    return total


@jit_inline
def _subtract_scaled(target: Pointer, source: Pointer, multiplier: float32, count: int) -> None:
    for k in range(count):
        target[k] -= multiplier * source[k]


@jit_helper
def _compute_inverse_cholesky(gram: Pointer, width: int, rows: Pointer, transform: Pointer) -> None:
    """Computes the inverse Cholesky factor of `gram` = X.T @ X, which makes X orthonormal."""
    for i in range(width):
        for k in range(width):
            rows[i * width + k] = 0
        energy = gram[i * width + i]
        rows[i * width + i] = 1 / math.sqrt(energy) if energy > rules.TINY else 0
    for i in range(width):
        for k in range(width):
            gram[i * width + k] *= rows[i * width + i] * rows[k * width + k]
        gram[i * width + i] += rules.RIDGE
    for j in range(width):
        pivot = max(gram[j * width + j], float32(rules.RIDGE))
        for i in range(j + 1, width):
            multiplier = gram[j * width + i] / pivot
            _subtract_scaled(
                get_pointer(gram, i * width), get_pointer(gram, j * width), multiplier, width
            )
            _subtract_scaled(
                get_pointer(rows, i * width), get_pointer(rows, j * width), multiplier, width
            )
        gain = 1 / math.sqrt(pivot)
        for k in range(width):
            transform[k * width + j] = rows[j * width + k] * gain


@jit_helper
def _orthonormalise_rows(rows: Pointer, width: int) -> None:
    for j in range(width):
        row = get_pointer(rows, j * width)
        gain = float32(1 / math.sqrt(max(_compute_dot(row, row, width), rules.TINY)))
        for k in range(width):
            row[k] *= gain
        for i in range(j + 1, width):
            _subtract_scaled(
                get_pointer(rows, i * width),
                row,
                _compute_dot(get_pointer(rows, i * width), row, width),
                width,
            )


@jit_helper
def _diagonalise_gram(
    gram: Pointer, width: int, rows: Pointer, transform: Pointer, energies: Pointer
) -> None:
    """Writes approximate eigenvectors as columns of `transform`, by two orthogonal iterations."""
    trace = rules.TINY
    for i in range(width):
        trace += gram[i * width + i]
    gain, product_shape = float32(1 / trace), (width, width, width)
    for k in range(width * width):
        gram[k] *= gain
    for i in range(width):
        gram[i * width + i] += rules.RIDGE / 4
    for k in range(width * width):
        transform[k] = gram[k]
    _orthonormalise_rows(transform, width)
    multiply_matrices((rows, width), (transform, width, 1), (gram, width), product_shape, False)
    _orthonormalise_rows(rows, width)
    _orthonormalise_rows(rows, width)
    multiply_matrices((transform, width), (rows, width, 1), (gram, width), product_shape, False)
    for j in range(width):
        eigenvalue = (
            _compute_dot(get_pointer(transform, j * width), get_pointer(rows, j * width), width)
            - rules.RIDGE / 4
        )
        energies[j] = max(eigenvalue, 1e-12) * trace
    for j in range(width):
        for k in range(width):
            transform[k * width + j] = rows[j * width + k]


@jit_helper
def _choose_rank(
    component_statistics: Pointer,
    width: int,
    max_rank: int,
    header: Pointer,
    bits: float,
    budget: float,
) -> tuple[int, float]:
    """Sorts the components by energy. Returns the rank and factor step that save the most bits."""
    energies, order = (
        get_pointer(component_statistics, _ENERGIES * width),
        get_pointer(component_statistics, _ORDER * width),
    )
    for j in range(width):
        order[j] = j
    for j in range(width):
        for i in range(j, 0, -1):
            if not energies[int(order[i])] > energies[int(order[i - 1])]:
                break
            order[i], order[i - 1] = order[i - 1], order[i]

    row_count, column_count = (
        float(header[c.NONZERO_ROW_COUNT]),
        float(header[c.NONZERO_COLUMN_COUNT]),
    )
    best_rank, best_step, best_saving, predicted_energy = 0, 0.0, 0.0, 0.0
    for rank in range(1, max_rank + 1):
        predicted_energy += energies[int(order[rank - 1])]
        remaining_energy = rules.compute_remaining_energy(
            predicted_energy, row_count * column_count, bits
        )
        step, cost = rules.compute_factor_step(remaining_energy, row_count * column_count), 0.0
        for k in range(rank):
            cost += rules.estimate_component_bits(
                energies[int(order[k])], step, row_count, column_count
            )
        if cost > budget:
            break
        saving = rules.estimate_saved_bits(rank, remaining_energy, cost, row_count, column_count)
        if saving > best_saving:
            best_rank, best_step, best_saving = rank, step, saving
    return best_rank, best_step


@jit_helper
def _update_peaks(matrix: Pointer, line_count: int, width: int, peaks: Pointer) -> None:
    for i in range(line_count):
        row = get_pointer(matrix, i * width)
        for k in range(width):
            peaks[k] = abs(row[k]) if abs(row[k]) > peaks[k] else peaks[k]


@jit_inline
def _round_factor(value: float32) -> int:
    limit = float32(rules.MAX_FACTOR)
    return int(max(-limit, min(limit, value + math.copysign(float32(0.5), value))))


@jit_helper
def _round_factors(
    descriptor: Pointer,
    header: Pointer,
    left: Pointer,
    right: Pointer,
    step: float,
    workspace: w.Workspace,
    side_info: Pointer,
) -> float:
    row_count, column_count, rank = (
        header[c.NONZERO_ROW_COUNT],
        descriptor[c.COLUMN_COUNT],
        header[c.RANK],
    )
    width, line_count = (
        pad_column_count(descriptor[c.MAX_RANK]),
        descriptor[c.ROW_COUNT] + column_count,
    )
    component_statistics, gains = (
        _get_square_matrix(workspace, 3),
        get_scratch_line(workspace, w.COLUMN_SCALES),
    )
    energies, order = (
        get_pointer(component_statistics, _ENERGIES * width),
        get_pointer(component_statistics, _ORDER * width),
    )
    peaks = get_pointer(component_statistics, _PEAKS * width)
    for k in range(width):
        peaks[k] = 0
    _update_peaks(left, row_count, width, peaks)
    for k in range(width):
        peaks[k] /= math.sqrt(energies[k])
    _update_peaks(right, column_count, width, peaks)
    largest_sum = peak = 0.0
    for component in range(rank):
        k = int(order[component])
        largest_sum += math.sqrt(energies[k]) * peaks[k] * peaks[k]
        peak = max(peak, peaks[k])
    unit = rules.compute_factor_unit(largest_sum, step, peak)

    for component in range(rank):
        k = int(order[component])
        singular = math.sqrt(energies[k])
        side_info[line_count + component] = shift = rules.compute_factor_shift(singular, step, unit)
        gain = rules.compute_factor_gain(singular, shift, unit)
        out = get_pointer(
            side_info,
            rules.get_factor_offset(
                line_count, rank, component, row_count + header[c.NONZERO_COLUMN_COUNT]
            ),
        )
        for i in range(row_count):
            out[i] = _round_factor(left[i * width + k] * float32(gain / singular))
        index = row_count
        for j in range(column_count):
            if gains[j]:
                out[index] = _round_factor(right[j * width + k] * float32(gain))
                index += 1
    return unit
