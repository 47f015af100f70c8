"""Fits a low-rank prediction, and rounds its factors to symbols. One program handles each tile.

`factors` has a row of WIDTH components for each of a tile's rows and columns.
"""

import triton
import triton.language as tl

from .jit import Block, c, jit_kernel, round_to_nearest, rules
from .rows import load_tile_field

_LINES = tl.constexpr(64)


@triton.jit
def _multiply_matrices(left: Block, right: Block) -> Block:
    """Multiplies matrices on tensor cores, about as precisely as fp32."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _get_line_pointers(matrix: Block, first: Block, count: Block, WIDTH: tl.constexpr) -> Block:
    """Returns pointers to _LINES rows of a factor matrix, and a mask of those in bounds."""
    i = first + tl.arange(0, _LINES)[:, None]
    return matrix + i * WIDTH + tl.arange(0, WIDTH)[None, :], i < count


@triton.jit
def _compute_gram(matrix: Block, gains: Block, count: Block, WIDTH: tl.constexpr) -> Block:
    """Returns a matrix's Gram matrix. Rows are first multiplied by `gains`, unless it is None."""
    gram = tl.zeros((WIDTH, WIDTH), tl.float32)
    for first in range(0, count, _LINES):
        pointers, in_bounds = _get_line_pointers(matrix, first, count, WIDTH)
        rows = tl.load(pointers, mask=in_bounds, other=0.0)
        if gains is not None:
            rows *= tl.load(
                gains + first + tl.arange(0, _LINES)[:, None], mask=in_bounds, other=0.0
            )
        gram += _multiply_matrices(tl.trans(rows), rows)
    return gram


@triton.jit
def _transform_lines(
    matrix: Block, transform: Block, first: Block, count: Block, WIDTH: tl.constexpr
) -> Block:
    pointers, in_bounds = _get_line_pointers(matrix, first, count, WIDTH)
    return _multiply_matrices(tl.load(pointers, mask=in_bounds, other=0.0), transform)


@triton.jit
def _compute_peaks(matrix: Block, transform: Block, count: Block, WIDTH: tl.constexpr) -> Block:
    """Returns each component's largest magnitude in `matrix` @ `transform`."""
    peaks = tl.zeros((WIDTH,), tl.float32)
    for first in range(0, count, _LINES):
        peaks = tl.maximum(
            peaks, tl.max(tl.abs(_transform_lines(matrix, transform, first, count, WIDTH)), 0)
        )
    return peaks


@triton.jit
def _compute_inverse_cholesky(gram: Block, WIDTH: tl.constexpr) -> Block:
    """Computes the inverse Cholesky factor of `gram` = X.T @ X, which makes X orthonormal."""
    i, k = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    energies = tl.sum(tl.where(i == k, gram, 0.0), 1)
    gains = tl.where(energies > rules.TINY, 1 / tl.sqrt(tl.maximum(energies, rules.TINY)), 0.0)
    gram = gram * gains[:, None] * gains[None, :] + tl.where(i == k, rules.RIDGE, 0.0)
    transform = tl.where(i == k, gains[:, None], 0.0)
    # Eliminating column by column needs only sums along rows, apart from the pivot's row.
    for j in range(WIDTH):
        row = tl.sum(tl.where(i == j, gram, 0.0), 0, keep_dims=True)
        pivot = tl.maximum(tl.sum(tl.where(k == j, row, 0.0), 1, keep_dims=True), rules.RIDGE)
        multipliers = tl.where(k > j, row / pivot, 0.0)
        gram -= tl.sum(tl.where(k == j, gram, 0.0), 1, keep_dims=True) * multipliers
        pivot_vector = tl.sum(tl.where(k == j, transform, 0.0), 1, keep_dims=True)
        transform = tl.where(
            k == j, pivot_vector / tl.sqrt(pivot), transform - pivot_vector * multipliers
        )
    return transform


@jit_kernel(num_stages=1)
def orthonormalise_sketch(tiles: Block, gains: Block, factors: Block, WIDTH: tl.constexpr) -> None:
    """Orthonormalises the sketch. Cholesky-QR runs twice, as once is not orthogonal in fp32."""
    tile = tl.program_id(0)
    column_count, line = (
        load_tile_field(tiles, tile, c.COLUMN_COUNT),
        load_tile_field(tiles, tile, c.COLUMN_LINE),
    )
    basis = factors + line * WIDTH
    transform = _compute_inverse_cholesky(
        _compute_gram(basis, gains + line, column_count, WIDTH), WIDTH
    )
    gram = tl.zeros((WIDTH, WIDTH), tl.float32)
    for first in range(0, column_count, _LINES):
        pointers, in_bounds = _get_line_pointers(basis, first, column_count, WIDTH)
        scales = tl.load(gains + line + first + tl.arange(0, _LINES)[:, None], in_bounds, other=0.0)
        rows = _multiply_matrices(tl.load(pointers, mask=in_bounds, other=0.0) * scales, transform)
        tl.store(pointers, rows, mask=in_bounds)
        gram += _multiply_matrices(tl.trans(rows), rows)
    tl.debug_barrier()
    transform = _compute_inverse_cholesky(gram, WIDTH)
    for first in range(0, column_count, _LINES):
        pointers, in_bounds = _get_line_pointers(basis, first, column_count, WIDTH)
        tl.store(
            pointers, _transform_lines(basis, transform, first, column_count, WIDTH), mask=in_bounds
        )


@triton.jit
def _orthonormalise_rows(rows: Block, WIDTH: tl.constexpr) -> Block:
    i = tl.arange(0, WIDTH)[:, None]
    for j in range(WIDTH):
        pivot_vector = tl.sum(tl.where(i == j, rows, 0.0), 0, keep_dims=True)
        pivot_vector /= tl.sqrt(
            tl.maximum(tl.sum(pivot_vector * pivot_vector, 1, keep_dims=True), rules.TINY)
        )
        orthogonalised = rows - tl.sum(rows * pivot_vector, 1, keep_dims=True) * pivot_vector
        rows = tl.where(i == j, pivot_vector, tl.where(i > j, orthogonalised, rows))
    return rows


@triton.jit
def _diagonalise_gram(gram: Block, WIDTH: tl.constexpr) -> Block:
    """Returns approximate eigenvectors (as columns) and energies, by two orthogonal iterations."""
    is_diagonal = tl.arange(0, WIDTH)[:, None] == tl.arange(0, WIDTH)[None, :]
    trace = tl.sum(tl.where(is_diagonal, gram, 0.0)) + rules.TINY
    gram = gram / trace + tl.where(is_diagonal, rules.RIDGE / 4, 0.0)
    rows = tl.dot(_orthonormalise_rows(gram, WIDTH), gram, input_precision="ieee")
    rows = _orthonormalise_rows(_orthonormalise_rows(rows, WIDTH), WIDTH)
    eigenvalues = tl.sum(tl.dot(rows, gram, input_precision="ieee") * rows, 1) - rules.RIDGE / 4
    return tl.trans(rows), tl.maximum(eigenvalues, 1e-12) * trace


@triton.jit
def _choose_rank(
    energies: Block,
    max_rank: Block,
    row_count: Block,
    column_count: Block,
    bits: Block,
    budget: Block,
    WIDTH: tl.constexpr,
) -> Block:
    """Returns each component's order by energy, and the rank and step that save the most bits."""
    k = tl.arange(0, WIDTH)
    weakest_energy, other_energy = energies[:, None], energies[None, :]
    # Row k is the candidate prediction whose lowest-energy component is k.
    is_selected = (other_energy > weakest_energy) | (
        (other_energy == weakest_energy) & (k[None, :] <= k[:, None])
    )
    ranks = tl.sum(is_selected.to(tl.int32), 1)
    remaining_energy = rules.compute_remaining_energy(
        tl.sum(tl.where(is_selected, other_energy, 0.0), 1), row_count * column_count, bits
    )
    steps = rules.compute_factor_step(remaining_energy, row_count * column_count)
    component_costs = rules.estimate_component_bits(
        other_energy, steps[:, None], row_count, column_count
    )
    costs = tl.sum(tl.where(is_selected, component_costs, 0.0), 1)
    savings = rules.estimate_saved_bits(ranks, remaining_energy, costs, row_count, column_count)
    savings = tl.where((costs <= budget) & (ranks <= max_rank) & (savings > 0), savings, 0.0)
    best_saving = tl.max(savings)
    rank = tl.where(best_saving > 0, tl.min(tl.where(savings == best_saving, ranks, WIDTH)), 0)
    return ranks - 1, rank, tl.max(tl.where(ranks == rank, steps, 0.0))


@triton.jit
def _write_factors(
    matrix: Block,
    transform: Block,
    line_gains: Block,
    count: Block,
    gains: Block,
    out: Block,
    is_selected: Block,
    WIDTH: tl.constexpr,
) -> None:
    """Transforms and rounds the nonzero lines' factors. `out` points to each component's first."""
    written_count = count * 0
    for first in range(0, count, _LINES):
        i = first + tl.arange(0, _LINES)
        is_nonzero = tl.load(line_gains + i, mask=i < count, other=0.0) > 0
        indices = written_count + tl.cumsum(is_nonzero.to(tl.int32), 0) - 1
        scaled = _transform_lines(matrix, transform, first, count, WIDTH) * gains[None, :]
        symbols = round_to_nearest(rules.clamp(scaled, -rules.MAX_FACTOR, rules.MAX_FACTOR))
        tl.store(
            out[None, :] + indices[:, None],
            symbols,
            mask=is_nonzero[:, None] & is_selected[None, :],
        )
        written_count += tl.sum(is_nonzero.to(tl.int32))


@jit_kernel(num_stages=1)
def fit_prediction(
    tiles: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    tile_statistics: Block,
    gains: Block,
    factors: Block,
    bits: float,
    WIDTH: tl.constexpr,
) -> None:
    """Chooses a tile's rank, and writes its factors' symbols and their unit.

    On entry, `factors` holds the basis at the columns' lines, and the tile's projection on that
    basis at the rows' lines.
    """
    tile = tl.program_id(0)
    row_count, column_count = (
        load_tile_field(tiles, tile, c.ROW_COUNT),
        load_tile_field(tiles, tile, c.COLUMN_COUNT),
    )
    row_line, column_line = (
        load_tile_field(tiles, tile, c.ROW_LINE),
        load_tile_field(tiles, tile, c.COLUMN_LINE),
    )
    header, left_offset, right_offset = (
        headers + tile * c.HEADER_COLUMNS,
        row_line * WIDTH,
        column_line * WIDTH,
    )
    nonzero_row_count, nonzero_column_count = (
        tl.load(header + c.NONZERO_ROW_COUNT),
        tl.load(header + c.NONZERO_COLUMN_COUNT),
    )
    rank = tile * 0
    if nonzero_column_count > 0:
        transform, energies = _diagonalise_gram(
            _compute_gram(factors + left_offset, None, row_count, WIDTH), WIDTH
        )
        scale_bits = tl.load(tile_statistics + tile * c.STATISTICS_COLUMNS + c.SCALE_BITS)
        budget = rules.compute_factor_budget(bits, row_count, column_count, scale_bits)
        max_rank = load_tile_field(tiles, tile, c.MAX_RANK)
        height, width = nonzero_row_count.to(tl.float32), nonzero_column_count.to(tl.float32)
        order, rank, step = _choose_rank(energies, max_rank, height, width, bits, budget, WIDTH)
        if rank > 0:
            singular, is_selected = tl.sqrt(energies), order < rank
            peaks = _compute_peaks(factors + left_offset, transform, row_count, WIDTH) / singular
            peaks = tl.maximum(
                peaks, _compute_peaks(factors + right_offset, transform, column_count, WIDTH)
            )
            peaks = tl.where(is_selected, peaks, 0.0)
            unit = rules.compute_factor_unit(tl.sum(singular * peaks * peaks), step, tl.max(peaks))
            tile_scale = tl.load(tile_statistics + tile * c.STATISTICS_COLUMNS + c.TILE_SCALE)
            tl.store(
                float_headers + tile * c.FLOAT_HEADER_COLUMNS + c.FACTOR_UNIT, unit * tile_scale
            )

            shifts = rules.compute_factor_shift(singular, step, unit)
            gain = rules.compute_factor_gain(singular, shifts, unit)
            side_info, line_count = (
                symbols + load_tile_field(tiles, tile, c.SIDE_OFFSET),
                row_count + column_count,
            )
            tl.store(side_info + line_count + order, shifts, mask=is_selected)
            out = side_info + rules.get_factor_offset(
                line_count, rank, order, nonzero_row_count + nonzero_column_count
            )
            _write_factors(
                factors + left_offset,
                transform,
                gains + row_line,
                row_count,
                gain / singular,
                out,
                is_selected,
                WIDTH,
            )
            _write_factors(
                factors + right_offset,
                transform,
                gains + column_line,
                column_count,
                gain,
                out + nonzero_row_count,
                is_selected,
                WIDTH,
            )
    tl.store(header + c.RANK, rank)
