"""Emits LLVM's portable vector code for int32 values, since Numba does not vectorise look-ups."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partialmethod
from typing import Self

from llvmlite import ir
from numba.core import cgutils

from .jit import REGISTER_VALUES

TRANSPOSE_SIZE = 8
"""The number of vectors that are transposed together."""

_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))
_INTS, _FLOATS = (ir.VectorType(element, REGISTER_VALUES) for element in (_I32, ir.FloatType()))
_RUN = ir.VectorType(_I16, TRANSPOSE_SIZE)


class Vector:
    """A register of int32 values. Shifts and comparisons are unsigned, except where named."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value | int) -> None:
        self.builder = builder
        self.value = _INTS([value] * REGISTER_VALUES) if isinstance(value, int) else value

    def _to_ir_value(self, other: "Vector | int") -> ir.Value:
        return other.value if isinstance(other, Vector) else Vector(self.builder, other).value

    def _apply_instruction(self, instruction: str, other: "Vector | int") -> "Vector":
        return Vector(
            self.builder, getattr(self.builder, instruction)(self.value, self._to_ir_value(other))
        )

    def _compare(self, operator: str, other: "Vector | int") -> "Vector":
        return Vector(
            self.builder, self.builder.icmp_unsigned(operator, self.value, self._to_ir_value(other))
        )

    __add__, __sub__ = (
        partialmethod(_apply_instruction, "add"),
        partialmethod(_apply_instruction, "sub"),
    )
    __and__, __or__ = (
        partialmethod(_apply_instruction, "and_"),
        partialmethod(_apply_instruction, "or_"),
    )
    __lshift__, __rshift__ = (
        partialmethod(_apply_instruction, "shl"),
        partialmethod(_apply_instruction, "lshr"),
    )
    __mul__, shift_right_signed = (
        partialmethod(_apply_instruction, "mul"),
        partialmethod(_apply_instruction, "ashr"),
    )
    __lt__, __ge__ = partialmethod(_compare, "<"), partialmethod(_compare, ">=")
    equals = partialmethod(_compare, "==")

    def where(self, if_true: "Vector | int", if_false: "Vector | int") -> "Vector":
        """Selects `if_true` in the lanes where this comparison result is true, else `if_false`."""
        selected = self.builder.select(
            self.value, self._to_ir_value(if_true), self._to_ir_value(if_false)
        )
        return Vector(self.builder, selected)

    def if_any(self) -> AbstractContextManager[object]:
        """Returns a context whose code runs if this comparison result is true in any lane."""
        bits = self.builder.bitcast(self.value, ir.IntType(REGISTER_VALUES))
        return self.builder.if_then(self.builder.icmp_unsigned("!=", bits, bits.type(0)), False)

    def estimate_quotient(self, divisor: "Vector") -> "Vector":
        """Divides in fp32. A quotient under 2**20 is then off by one at most."""
        b = self.builder
        inverse = b.fdiv(_FLOATS([2.0] * REGISTER_VALUES), b.sitofp(divisor.value, _FLOATS))
        return Vector(b, b.fptosi(b.fmul(b.sitofp((self >> 1).value, _FLOATS), inverse), _INTS))

    def gather(self, array: ir.Value) -> "Vector":
        """Loads 32 bits from `array` at each of this vector's indices."""
        b, values = self.builder, _INTS(None)
        for lane, pointer in self._get_pointers(array):
            values = b.insert_element(values, b.load(pointer, align=2), lane)
        return Vector(b, values)

    def scatter(self, array: ir.Value, values: "Vector") -> None:
        for lane, pointer in self._get_pointers(array):
            self.builder.store(self.builder.extract_element(values.value, lane), pointer, align=2)

    def _get_pointers(self, array: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
        b, lanes = self.builder, [*map(_I32, range(REGISTER_VALUES))]
        entries = (b.gep(array, [b.zext(b.extract_element(self.value, i), _I64)]) for i in lanes)
        return [
            (i, b.bitcast(entry, _I32.as_pointer()))
            for i, entry in zip(lanes, entries, strict=True)
        ]

    @classmethod
    def load(cls, builder: ir.IRBuilder, array: ir.Value, index: ir.Value | int) -> Self:
        return cls(builder, builder.load(_get_vector_pointer(builder, array, index), align=4))

    def store(self, array: ir.Value, index: ir.Value | int) -> None:
        self.builder.store(self.value, _get_vector_pointer(self.builder, array, index), align=4)


class Variable:
    """A mutable vector, which generated loops and branches may assign."""

    def __init__(self, initial_value: Vector) -> None:
        self._builder, self._slot = (
            initial_value.builder,
            cgutils.alloca_once(initial_value.builder, _INTS),
        )
        self.set(initial_value)

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    def set(self, value: Vector) -> None:
        self._builder.store(value.value, self._slot)


def read_runs(builder: ir.IRBuilder, pointers: Sequence[ir.Value]) -> list[Vector]:
    """Reads BLOCK int16 values from each lane's pointer. Returns a vector for each position."""
    runs = [
        builder.load(builder.bitcast(pointer, _RUN.as_pointer()), align=2) for pointer in pointers
    ]
    rows = [
        _concatenate_runs(builder, runs[first::TRANSPOSE_SIZE]) for first in range(TRANSPOSE_SIZE)
    ]
    return [Vector(builder, builder.sext(row, _INTS)) for row in _transpose_blocks(builder, rows)]


def write_runs(
    builder: ir.IRBuilder, pointers: Sequence[ir.Value], vectors: Sequence[Vector]
) -> None:
    """The inverse of `read_runs`."""
    shorts = ir.VectorType(_I16, REGISTER_VALUES)
    rows = _transpose_blocks(builder, [builder.trunc(vector.value, shorts) for vector in vectors])
    for lane, pointer in enumerate(pointers):
        row, first = rows[lane % TRANSPOSE_SIZE], lane - lane % TRANSPOSE_SIZE
        run = _shuffle_vectors(builder, row, row, range(first, first + TRANSPOSE_SIZE))
        builder.store(run, builder.bitcast(pointer, _RUN.as_pointer()), align=2)


def _get_vector_pointer(builder: ir.IRBuilder, array: ir.Value, index: ir.Value | int) -> ir.Value:
    entry = builder.gep(array, [_I64(index) if isinstance(index, int) else index])
    return builder.bitcast(entry, _INTS.as_pointer())


def _shuffle_vectors(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: Sequence[int]
) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(order))([*order]))


def _concatenate_runs(builder: ir.IRBuilder, runs: Sequence[ir.Value]) -> ir.Value:
    return _shuffle_vectors(builder, runs[0], runs[-1], range(REGISTER_VALUES))


def _transpose_blocks(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transposes each 8 by 8 block of `rows`, by interleaving rows i and i + 4 three times."""
    half = TRANSPOSE_SIZE // 2
    orders = [
        [
            i - i % TRANSPOSE_SIZE + first + i % TRANSPOSE_SIZE // 2 + REGISTER_VALUES * (i % 2)
            for i in range(REGISTER_VALUES)
        ]
        for first in (0, half)
    ]
    for _ in range(3):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [_shuffle_vectors(builder, *pair, order) for pair in pairs for order in orders]
    return rows
