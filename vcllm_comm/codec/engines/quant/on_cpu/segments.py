"""Encodes or decodes a segment of many rANS lanes at once, in vector registers.

A lane's next symbol depends on a table lookup and a multiplication, so it takes many lanes to
saturate a core. Words are loaded and stored in pairs, and infrequently.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.extending import intrinsic

from .....kernels.columns import SEGMENT_SYMBOLS
from .....kernels.cpu.jit import REGISTER_VALUES
from .....kernels.cpu.vectors import TRANSPOSE_SIZE, Variable, Vector, read_runs, write_runs
from ..tables import ESCAPE, ESCAPE_FLAG, MIN_STATE, SLOT_BITS, SLOTS

LANES = 32
STATE, WORD, TABLE, SHIFT, WIDTH, LENGTH, FIELD_COUNT = range(7)
"""The rows of `lanes`, which is int32 with a column for each lane."""

_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))
_SIGNATURE = types.void(
    *map(types.CPointer, (types.int32, types.uint32, types.uint16, types.int64))
)


@intrinsic
def encode_segment(
    _: object, lanes: types.Type, entries: types.Type, words: types.Type, symbols: types.Type
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Encodes, in reverse order, the LENGTH symbols at each lane's address in `symbols`.

    It decreases each lane's WORD, and rewrites the two words there with their current values.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        groups = [
            _Encoder(builder, first_lane, *arguments)
            for first_lane in range(0, LANES, REGISTER_VALUES)
        ]
        with _loop_in_reverse(builder, SEGMENT_SYMBOLS // TRANSPOSE_SIZE) as block:
            for group in groups:
                group.begin_block(block)
            with _loop_in_reverse(builder, TRANSPOSE_SIZE) as step:
                for group in groups:
                    group.encode_symbol(step)
            for group in groups:
                group.flush()
        for group in groups:
            group.write_back()
        return context.get_dummy_value()

    return _SIGNATURE, generate


@intrinsic
def decode_segment(
    _: object, lanes: types.Type, slots: types.Type, words: types.Type, symbols: types.Type
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Decodes SEGMENT_SYMBOLS for each lane, to its address in `symbols`.

    It advances each lane's STATE and WORD, and reads at most two words for a symbol.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        groups = [
            _Decoder(builder, first_lane, *arguments)
            for first_lane in range(0, LANES, REGISTER_VALUES)
        ]
        with cgutils.for_range(builder, _I64(SEGMENT_SYMBOLS // TRANSPOSE_SIZE)) as block:
            for group in groups:
                group.read_ahead()
            with cgutils.for_range(builder, _I64(TRANSPOSE_SIZE)) as step:
                for group in groups:
                    group.decode_symbol(step.index)
            for group in groups:
                group.end_block(block.index)
        for group in groups:
            group.write_back()
        return context.get_dummy_value()

    return _SIGNATURE, generate


@contextmanager
def _loop_in_reverse(builder: ir.IRBuilder, count: int) -> Iterator[ir.Value]:
    with cgutils.for_range(builder, _I64(count)) as loop:
        yield builder.sub(_I64(count - 1), loop.index)


class _LaneGroup:
    """Emits the code for one register of lanes."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        first_lane: int,
        lanes: ir.Value,
        tables: ir.Value,
        words: ir.Value,
        symbols: ir.Value,
    ) -> None:
        self._builder = builder
        self._first = first_lane
        self._lanes = lanes
        self._tables = tables
        self._words = words
        self._symbols = symbols
        self._state = Variable(self._load_field(STATE))
        self._word = Variable(self._load_field(WORD))
        self._pair = Variable(self._word.get().gather(words))
        """A buffer of two words being read or written, the first in the low half."""
        self._pair_word = Variable(self._word.get())
        """The value of WORD when `_pair` was last loaded from or stored to memory."""
        self._block = cgutils.alloca_once(builder, _I32, TRANSPOSE_SIZE * REGISTER_VALUES)

    def write_back(self) -> None:
        for row, vector in ((STATE, self._state), (WORD, self._word)):
            vector.get().store(self._lanes, row * LANES + self._first)

    def _load_field(self, row: int) -> Vector:
        return Vector.load(self._builder, self._lanes, row * LANES + self._first)

    def _get_run_pointers(self, block: ir.Value) -> list[ir.Value]:
        """Returns a pointer to each lane's symbols in this block."""
        builder = self._builder
        lanes = range(self._first, self._first + REGISTER_VALUES)
        addresses = (builder.load(builder.gep(self._symbols, [_I64(lane)])) for lane in lanes)
        offset = builder.mul(block, _I64(TRANSPOSE_SIZE))
        return [
            builder.gep(builder.inttoptr(address, _I16.as_pointer()), [offset])
            for address in addresses
        ]

    def _compute_block_offset(self, step: ir.Value) -> ir.Value:
        return self._builder.mul(step, _I64(REGISTER_VALUES))


class _Encoder(_LaneGroup):
    def __init__(self, builder: ir.IRBuilder, first_lane: int, *pointers: ir.Value) -> None:
        super().__init__(builder, first_lane, *pointers)
        self._position = Variable(Vector(self._builder, SEGMENT_SYMBOLS))

    def begin_block(self, block: ir.Value) -> None:
        for step, symbols in enumerate(read_runs(self._builder, self._get_run_pointers(block))):
            symbols.store(self._block, step * REGISTER_VALUES)

    def encode_symbol(self, step: ir.Value) -> None:
        """Encodes each lane's raw bits, if any, and then its symbol."""
        self._position.set(self._position.get() - 1)
        symbol = Vector.load(self._builder, self._block, self._compute_block_offset(step))
        shift = self._load_field(SHIFT)
        one = Vector(self._builder, 1)
        in_range = self._position.get() < self._load_field(LENGTH)
        rounded = symbol + ((one << shift) >> 1)
        index = rounded.shift_right_signed(shift) + ESCAPE
        entry = (self._load_field(TABLE) + (index < 256).where(index, 0)).gather(self._tables)
        # A frequency that covers every slot leaves the state as it is.
        entry = in_range.where(entry, SLOTS << 16)
        is_escape = entry >= -ESCAPE_FLAG
        count = is_escape.where(self._load_field(WIDTH), in_range.where(shift, 0))
        with (count >= 1).if_any():
            self._emit_word((self._state.get() >> 16) >> (Vector(self._builder, 16) - count) >= 1)
            bits = is_escape.where(symbol, rounded) & ((one << count) - 1)
            self._state.set(self._state.get() << count | bits)

        frequency = entry >> 16 & (2 * SLOTS - 1)
        self._emit_word(self._state.get() >> (32 - SLOT_BITS) >= frequency)
        state = self._state.get()
        quotient = state.estimate_quotient(frequency)
        remainder = state - quotient * frequency
        quotient += (remainder < frequency).where(0, remainder.shift_right_signed(31) | 1)
        self._state.set(
            state + (entry & 0xFFFF) + quotient * (Vector(self._builder, SLOTS) - frequency)
        )

    def flush(self) -> None:
        self._word.get().scatter(self._words, self._pair.get())
        self._pair_word.set(self._word.get())

    def _emit_word(self, is_needed: Vector) -> None:
        word = is_needed.where(self._word.get() - 1, self._word.get())
        with (self._pair_word.get() - word >= 3).if_any():
            self.flush()
        state = self._state.get()
        pair = self._pair.get()
        self._pair.set(is_needed.where(pair << 16 | state & 0xFFFF, pair))
        self._state.set(is_needed.where(state >> 16, state))
        self._word.set(word)


class _Decoder(_LaneGroup):
    def read_ahead(self) -> None:
        self._pair.set(self._word.get().gather(self._words))
        self._pair_word.set(self._word.get())

    def decode_symbol(self, step: ir.Value) -> None:
        """Decodes a symbol in each lane, and then its raw bits, if any."""
        state = self._state.get()
        shift = self._load_field(SHIFT)
        width = self._load_field(WIDTH)
        entry = (self._load_field(TABLE) + (state & (SLOTS - 1))).gather(self._tables)
        self._refill_state((entry >> 20) * (state >> SLOT_BITS) + (entry >> 8 & (SLOTS - 1)))
        symbol = (entry << 24).shift_right_signed(24)
        one = Vector(self._builder, 1)
        symbol.store(self._block, self._compute_block_offset(step))
        is_escape = symbol.equals(-ESCAPE)
        count = is_escape.where(width, shift)
        with (count >= 1).if_any():
            bits = self._state.get() & ((one << count) - 1)
            unused_bits = Vector(self._builder, 32) - width
            self._refill_state(self._state.get() >> count)
            shifted = (symbol << shift) + bits - ((one << shift) >> 1)
            decoded = is_escape.where(
                (bits << unused_bits).shift_right_signed(unused_bits), shifted
            )
            decoded.store(self._block, self._compute_block_offset(step))

    def end_block(self, block: ir.Value) -> None:
        steps = (step * REGISTER_VALUES for step in range(TRANSPOSE_SIZE))
        symbols = [Vector.load(self._builder, self._block, step_address) for step_address in steps]
        write_runs(self._builder, self._get_run_pointers(block), symbols)

    def _refill_state(self, state: Vector) -> None:
        is_needed = state < MIN_STATE
        word = is_needed.where(self._word.get() + 1, self._word.get())
        with (word - self._pair_word.get() >= 3).if_any():
            self.read_ahead()
        pair = self._pair.get()
        self._state.set(is_needed.where(state << 16 | pair & 0xFFFF, state))
        self._pair.set(is_needed.where(pair >> 16, pair))
        self._word.set(word)
