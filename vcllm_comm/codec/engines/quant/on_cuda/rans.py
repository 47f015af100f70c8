"""rANS in Triton. Each thread takes one lane, and reads or writes four symbols at a time."""

import torch
import triton
import triton.language as tl

from .....kernels.batch import Analysis, EncodedTiles
from .....kernels.cuda.jit import Block, c, count_blocks, jit_kernel
from .....kernels.cuda.levels import get_byte_offset, get_lane_span, is_pending
from .....kernels.cuda.rows import load_tile_field
from .. import tables
from ..lanes import Lanes
from .rate import SEGMENTS, add_by_packet, compute_table_index, constants

_LANES = tl.constexpr(32)
# A table entry whose frequency covers every slot, so encoding it leaves the state unchanged.
_IDENTITY_ENTRY = tl.constexpr((1 << 32 >> tables.SLOT_BITS) << 32 | tables.SLOTS << 16)


def encode_lanes(analysis: Analysis, lanes: Lanes, with_levels: bool) -> None:
    """Encodes the pending packets' lanes, and adds their word counts to `lanes.packet_costs`."""
    batch, headers, float_headers, symbols = analysis.encoded
    device_tables = tables.get_tables(batch.device)
    _encode_lanes(
        count_blocks(batch.lane_count, _LANES), batch.lanes, batch.tiles, headers, float_headers,
        symbols, analysis.rate_state, device_tables.shifts, device_tables.entries, *lanes,
        batch.lane_count, int(with_levels),
    )  # fmt: skip


def decode_lanes(encoded: EncodedTiles, words: torch.Tensor, spans: torch.Tensor) -> None:
    """Decodes lanes into `encoded`. `spans` has each lane's start, end and escape width."""
    batch, headers, float_headers, symbols = encoded
    device_tables = tables.get_tables(batch.device)
    _decode_lanes(
        count_blocks(batch.lane_count, _LANES), batch.lanes, batch.tiles, headers, float_headers,
        symbols, device_tables.shifts, device_tables.slots, words, spans, batch.lane_count,
    )  # fmt: skip


@triton.jit
def _emit_word(state: Block, word: Block, words: Block, is_needed: Block) -> Block:
    word -= is_needed.to(tl.int32)
    tl.store(words + word, state.to(tl.int16), mask=is_needed)
    return tl.where(is_needed, state >> 16, state), word


@triton.jit
def _push_bits(state: Block, word: Block, words: Block, value: Block, count: Block) -> Block:
    """Pushes the low `count` bits of `value` onto the state. A `count` of 0 changes nothing."""
    bits = count.to(tl.uint32)
    state, word = _emit_word(state, word, words, (state >> 16) >> (16 - bits) != 0)
    return state << bits | (value & ((1 << count) - 1)).to(tl.uint32), word


@triton.jit
def _look_up_entry(
    packed: Block,
    is_int8: Block,
    POSITION: tl.constexpr,
    remaining: Block,
    table: Block,
    shift: Block,
) -> Block:
    as_int8, as_int16 = (packed >> 8 * POSITION).to(tl.int8), (packed >> 16 * POSITION).to(tl.int16)
    symbol = tl.where(is_int8 != 0, as_int8.to(tl.int32), as_int16.to(tl.int32))
    return symbol, tl.load(
        table + compute_table_index(symbol, shift), mask=remaining > POSITION, other=_IDENTITY_ENTRY
    )


@triton.jit
def _encode_symbol(
    state: Block, word: Block, words: Block, symbol: Block, entry: Block, shift: Block, width: Block
) -> Block:
    low = entry.to(tl.int32)
    is_escape, frequency = low < 0, (low >> 16 & 0x1FFF).to(tl.uint32)
    count = tl.where(is_escape, width, tl.where(frequency == constants.SLOTS, 0, shift))
    value = tl.where(is_escape, symbol, symbol + ((1 << shift) >> 1))
    state, word = _push_bits(state, word, words, value, count)
    state, word = _emit_word(state, word, words, state >> (32 - constants.SLOT_BITS) >= frequency)
    # The reciprocal is rounded down, so the quotient may be one too small.
    quotient = tl.umulhi(state, (entry >> 32).to(tl.uint32))
    quotient += (state - quotient * frequency >= frequency).to(tl.uint32)
    return state + (low & 0xFFFF).to(tl.uint32) + quotient * (constants.SLOTS - frequency), word


@triton.jit
def _encode_four_symbols(
    state: Block,
    word: Block,
    words: Block,
    packed: Block,
    is_int8: Block,
    remaining: Block,
    table: Block,
    shift: Block,
    width: Block,
) -> Block:
    """Encodes four symbols. The lookups come first: the compiler moves no load past a store."""
    last, last_entry = _look_up_entry(packed, is_int8, 3, remaining, table, shift)
    third, third_entry = _look_up_entry(packed, is_int8, 2, remaining, table, shift)
    second, second_entry = _look_up_entry(packed, is_int8, 1, remaining, table, shift)
    first, first_entry = _look_up_entry(packed, is_int8, 0, remaining, table, shift)
    state, word = _encode_symbol(state, word, words, last, last_entry, shift, width)
    state, word = _encode_symbol(state, word, words, third, third_entry, shift, width)
    state, word = _encode_symbol(state, word, words, second, second_entry, shift, width)
    return _encode_symbol(state, word, words, first, first_entry, shift, width)


@triton.jit
def _load_eight_symbols(int64_symbols: Block, is_int8: Block, i: Block, length: Block) -> Block:
    """Loads eight symbols in two int64 values. int8 symbols all fit in the first."""
    in_range, pointer = (i >= 0) & (i < length), int64_symbols + (i >> (2 + is_int8))
    return tl.load(pointer, in_range, other=0), tl.load(
        pointer + 1, in_range & (is_int8 == 0), other=0
    )


@jit_kernel(num_warps=1)
def _encode_lanes(
    lanes: Block,
    tiles: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    rate_state: Block,
    shifts: Block,
    entries: Block,
    choices: Block,
    widths: Block,
    counts: Block,
    all_words: Block,
    packet_costs: Block,
    lane_count: int,
    with_levels: int,
) -> None:
    """Encodes each lane backwards, so that decoding runs forwards."""
    raw_lane = tl.program_id(0) * _LANES + tl.arange(0, _LANES)
    lane = tl.minimum(raw_lane, lane_count - 1)
    start, length, tile, holds_levels = get_lane_span(lanes, tiles, headers, float_headers, lane)
    packet = load_tile_field(tiles, tile, c.PACKET)
    is_active = is_pending(rate_state, packet) & (raw_lane < lane_count)
    length = tl.where(is_active & ((with_levels != 0) | ~holds_levels), length, 0)
    width = tl.load(widths + lane, mask=length > 0, other=1)
    byte_offset, is_int8 = get_byte_offset(lanes, headers, lane, start)
    int64_symbols = symbols.to(tl.pointer_type(tl.int64)) + (byte_offset >> 3)
    words = all_words + lane * constants.MAX_LANE_WORDS
    state = tl.full((_LANES,), constants.MIN_STATE, tl.uint32)
    word = tl.full((_LANES,), constants.MAX_LANE_WORDS, tl.int32)
    segment_count = tl.cdiv(tl.max(length), c.SEGMENT_SYMBOLS)
    low, high = _load_eight_symbols(
        int64_symbols, is_int8, segment_count * c.SEGMENT_SYMBOLS - 8, length
    )
    for iteration in range(segment_count):
        segment = segment_count - 1 - iteration
        first = segment * c.SEGMENT_SYMBOLS
        choice_pointer = choices + lane * SEGMENTS + tl.where(holds_levels, 0, segment)
        choice = tl.load(choice_pointer, mask=first < length, other=0).to(tl.int32)
        table, shift = entries + 256 * choice, tl.load(shifts + choice)
        for distance in range(8, c.SEGMENT_SYMBOLS + 8, 8):
            i = first + c.SEGMENT_SYMBOLS - distance
            next_low, next_high = _load_eight_symbols(int64_symbols, is_int8, i - 8, length)
            high, remaining = tl.where(is_int8 != 0, low >> 32, high), length - i
            state, word = _encode_four_symbols(
                state, word, words, high, is_int8, remaining - 4, table, shift, width
            )
            state, word = _encode_four_symbols(
                state, word, words, low, is_int8, remaining, table, shift, width
            )
            low, high = next_low, next_high
        has_choice = (first < length) & ((segment == 0) | ~holds_levels)
        state, word = _push_bits(
            state, word, words, choice, tl.where(has_choice, constants.CHOICE_BITS, 0)
        )
    word -= tl.where(length > 0, 2, 0)
    tl.store(words + word, state.to(tl.int16), mask=length > 0)
    tl.store(words + word + 1, (state >> 16).to(tl.int16), mask=length > 0)
    tl.store(counts + lane, constants.MAX_LANE_WORDS - word, mask=is_active)
    add_by_packet(packet_costs + constants.WORD_COUNT, packet, constants.MAX_LANE_WORDS - word)


@triton.jit
def _load_word(words: Block, word: Block, mask: Block) -> Block:
    return tl.load(words + word, mask=mask, other=0).to(tl.uint16).to(tl.uint32)


@triton.jit
def _read_ahead(lookahead: Block, read_end: Block, word: Block, words: Block, end: Block) -> Block:
    """Fills `lookahead` with the two words from `word`. Those before `read_end` are already in it.

    A symbol consumes at most two words. Loading them first overlaps the loads with its table
    lookup.
    """
    lookahead |= _load_word(words, word, (word >= read_end) & (word < end))
    lookahead |= _load_word(words, word + 1, (word + 1 >= read_end) & (word + 1 < end)) << 16
    return lookahead, word + 2


@triton.jit
def _refill_state(state: Block, word: Block, lookahead: Block, end: Block) -> Block:
    is_needed = (state < constants.MIN_STATE) & (word < end)
    state = tl.where(is_needed, state << 16 | lookahead & 0xFFFF, state)
    return state, word + is_needed.to(tl.int32), tl.where(is_needed, lookahead >> 16, lookahead)


@triton.jit
def _pop_bits(state: Block, word: Block, lookahead: Block, end: Block, count: Block) -> Block:
    value = state.to(tl.int32) & ((1 << count) - 1)
    state, word, lookahead = _refill_state(state >> count.to(tl.uint32), word, lookahead, end)
    return state, word, lookahead, value


@jit_kernel(num_warps=1, unaligned=("words",))
def _decode_lanes(
    lanes: Block,
    tiles: Block,
    headers: Block,
    float_headers: Block,
    symbols: Block,
    shifts: Block,
    slots: Block,
    words: Block,
    spans: Block,
    lane_count: int,
) -> None:
    """Decodes the lanes. One with no words gives zeros. Writes up to 3 symbols past a lane."""
    raw_lane = tl.program_id(0) * _LANES + tl.arange(0, _LANES)
    lane = tl.minimum(raw_lane, lane_count - 1)
    start, length, _, holds_levels = get_lane_span(lanes, tiles, headers, float_headers, lane)
    word, end = tl.load(spans + 3 * lane), tl.load(spans + 3 * lane + 1)
    width = tl.load(spans + 3 * lane + 2)
    byte_offset, is_int8 = get_byte_offset(lanes, headers, lane, start)
    int64_symbols = symbols.to(tl.pointer_type(tl.int64)) + (byte_offset >> 3)
    int32_symbols = symbols.to(tl.pointer_type(tl.int32)) + (byte_offset >> 2)
    length = tl.where((width > 0) & (raw_lane < lane_count), length, 0)
    state = _load_word(words, word + 1, word + 1 < end) << 16 | _load_word(
        words, word, word + 1 < end
    )
    word, choice = word + 2, lane * 0
    lookahead, read_end = tl.zeros((_LANES,), tl.uint32), word
    for first in range(0, tl.max(length), c.SEGMENT_SYMBOLS):
        has_choice = (first == 0) | ~holds_levels
        lookahead, read_end = _read_ahead(lookahead, read_end, word, words, end)
        count = tl.where(has_choice, constants.CHOICE_BITS, 0)
        state, word, lookahead, new_choice = _pop_bits(state, word, lookahead, end, count)
        choice = tl.where(has_choice, new_choice, choice)
        table, shift = slots + constants.SLOTS * choice, tl.load(shifts + choice)
        for i in range(first, first + c.SEGMENT_SYMBOLS, 4):
            as_int16, as_int8 = tl.zeros((_LANES,), tl.int64), tl.zeros((_LANES,), tl.int32)
            for position in tl.static_range(4):
                entry = tl.load(table + (state & (constants.SLOTS - 1)).to(tl.int32))
                lookahead, read_end = _read_ahead(lookahead, read_end, word, words, end)
                bits = entry.to(tl.uint32, bitcast=True)
                state = (bits >> 20) * (state >> constants.SLOT_BITS) + (
                    bits >> 8 & (constants.SLOTS - 1)
                )
                state, word, lookahead = _refill_state(state, word, lookahead, end)
                high_byte = entry.to(tl.int8).to(tl.int32)
                is_escape = high_byte == -constants.ESCAPE
                count = tl.where(is_escape, width, shift)
                state, word, lookahead, value = _pop_bits(state, word, lookahead, end, count)
                escaped = (value << (32 - width)) >> (32 - width)
                symbol = tl.where(
                    is_escape, escaped, (high_byte << shift) + value - ((1 << shift) >> 1)
                )
                as_int16 |= (symbol & 0xFFFF).to(tl.int64) << 16 * position
                as_int8 |= (symbol & 0xFF) << 8 * position
            tl.store(int64_symbols + (i >> 2), as_int16, mask=(i < length) & (is_int8 == 0))
            tl.store(int32_symbols + (i >> 2), as_int8, mask=(i < length) & (is_int8 != 0))
