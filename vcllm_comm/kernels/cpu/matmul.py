"""Matrix products inside compiled loops.

A call to BLAS for each tile would cost more than a small tile's arithmetic, and the program's
settings for precision and threads could change its result.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from .jit import REGISTER_VALUES, Pointer, get_pointer, jit_helper, jit_inline

# A block has eight accumulator registers, enough to saturate a core's multiply units.
BLOCK_ROWS, BLOCK_COLUMNS = REGISTER_VALUES // 2, 16
"""A product's rows and columns are rounded up to these, so its arrays must be padded to match."""


@jit_inline
def pad_column_count(count: int) -> int:
    return -(-count // BLOCK_COLUMNS) * BLOCK_COLUMNS


@jit_helper
def multiply_matrices(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int, int],
    right: tuple[Pointer, int],
    shape: tuple[int, int, int],
    accumulates: bool,
) -> None:
    """out = left @ right, or += with `accumulates`. `shape` is (rows, columns, inner dimension).

    Each matrix is a pointer and a row stride. `left` also has a column stride.
    """
    row_count, column_count, depth = shape
    for i in range(0, row_count, BLOCK_ROWS):
        for j in range(0, column_count, BLOCK_COLUMNS):
            _multiply_block(
                get_pointer(out[0], i * out[1] + j), out[1], get_pointer(left[0], i * left[1]),
                left[1], left[2], get_pointer(right[0], j), right[1], depth, accumulates,
            )  # fmt: skip


@intrinsic
def _multiply_block(
    _: Any,
    out: types.Type,
    out_stride: types.Type,
    left: types.Type,
    left_row_stride: types.Type,
    left_column_stride: types.Type,
    right: types.Type,
    right_stride: types.Type,
    depth: types.Type,
    accumulates: types.Type,
) -> Any:
    """Multiplies one block, with explicit vector accumulators, which LLVM would not generate."""
    vector = ir.VectorType(ir.FloatType(), BLOCK_COLUMNS)
    zeros = ir.Constant(vector, None)
    broadcast_mask = ir.Constant(ir.VectorType(ir.IntType(32), BLOCK_COLUMNS), None)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        (
            out,
            out_stride,
            left,
            left_row_stride,
            left_column_stride,
            right,
            right_stride,
            depth,
            accumulates,
        ) = arguments

        def offset_pointer(pointer: ir.Value, count: ir.Value, stride: ir.Value) -> ir.Value:
            return builder.gep(pointer, [builder.mul(count, stride)])

        def as_vector(pointer: ir.Value) -> ir.Value:
            return builder.bitcast(pointer, vector.as_pointer())

        rows = [depth.type(row) for row in range(BLOCK_ROWS)]
        outs = [as_vector(offset_pointer(out, row, out_stride)) for row in rows]
        sums = [cgutils.alloca_once_value(builder, zeros) for _ in rows]
        with builder.if_then(accumulates):
            for total, pointer in zip(sums, outs, strict=True):
                builder.store(builder.load(pointer, align=4), total)
        with cgutils.for_range(builder, depth) as loop:
            factors = builder.load(
                as_vector(offset_pointer(right, loop.index, right_stride)), align=4
            )
            column = offset_pointer(left, loop.index, left_column_stride)
            for row, total in zip(rows, sums, strict=True):
                weight = builder.load(offset_pointer(column, row, left_row_stride))
                weights = builder.insert_element(zeros, weight, ir.IntType(32)(0))
                weights = builder.shuffle_vector(weights, zeros, broadcast_mask)
                product = builder.fmul(weights, factors, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for total, pointer in zip(sums, outs, strict=True):
            builder.store(builder.load(total), pointer, align=4)
        return context.get_dummy_value()

    pointer_type, index_type = types.CPointer(types.float32), types.intp
    return types.void(
        pointer_type,
        index_type,
        pointer_type,
        index_type,
        index_type,
        pointer_type,
        index_type,
        index_type,
        types.boolean,
    ), generate_code
