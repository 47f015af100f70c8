"""rANS on the CPU. `segments` encodes the symbols, and this file the table choices and states."""

import numpy as np
import torch
from numpy import ndarray as Array
from numpy import uint32
from numpy import uint64 as u64

from .....kernels import columns as c
from .....kernels.batch import Analysis, EncodedTiles
from .....kernels.cpu.jit import Pointer, get_pointer, jit_inline, jit_kernel
from .....kernels.cpu.levels import get_lane_span, has_pending_packets
from .. import tables
from ..lanes import Lanes
from ..tables import CHOICE_BITS, MAX_LANE_WORDS, MIN_STATE, SLOTS
from . import segments
from .segments import LANES, decode_segment, encode_segment

# The columns of `progress`, which has a row for each lane.
_START, _LENGTH, _SEGMENT, _WIDTH, _STATE, _WORD, _END, _CHOICE = range(8)
# A corrupted segment may read two words per symbol.
PADDING_WORDS = 2 * c.SEGMENT_SYMBOLS + 8
_ENTRIES = tables.get_tables(torch.device("cpu")).entries.numpy().astype(uint32)


def encode_lanes(analysis: Analysis, lanes: Lanes, with_levels: bool) -> None:
    """Encodes the pending packets' lanes, and adds their word counts to `lanes.packet_costs`."""
    if not has_pending_packets(analysis):
        return
    batch, *encoded = analysis.encoded
    progress = np.zeros((batch.lane_count + LANES, 8), np.int64)
    arrays = batch.lanes, batch.tiles, *encoded[:2], analysis.rate_state, lanes.widths
    _begin_encoding(*(array.numpy() for array in arrays), with_levels, progress)
    progress[: batch.lane_count, _CHOICE] = lanes.choices.numpy()[:, 0]
    arrays = encoded[2], lanes.choices, tables.get_tables(batch.device).shifts
    words = lanes.words.numpy().view(np.uint16)
    _encode_lanes(
        _sort_lanes(progress),
        progress,
        _ENTRIES,
        *(array.numpy() for array in arrays),
        words,
        *_allocate_scratch(),
    )
    arrays = batch.lanes, batch.tiles, analysis.rate_state, lanes.counts, lanes.packet_costs
    _count_words(*(array.numpy() for array in arrays), progress)


def decode_lanes(encoded: EncodedTiles, words: Array, spans: Array) -> None:
    """Decodes lanes into `encoded.symbols`. `words` must be padded by PADDING_WORDS.

    `spans` has each lane's start and end in `words`, and its escape width.
    """
    batch = encoded.batch
    progress = np.zeros((batch.lane_count + LANES, 8), np.int64)
    arrays = batch.lanes, batch.tiles, encoded.headers, encoded.float_headers
    _begin_decoding(*(array.numpy() for array in arrays), spans, progress)
    progress[:, _CHOICE] = words[progress[:, _WORD]] % (1 << CHOICE_BITS)
    device_tables = tables.get_tables(batch.device)
    slots = device_tables.slots.numpy().view(uint32)
    shifts = device_tables.shifts.numpy()
    _decode_lanes(
        _sort_lanes(progress),
        progress,
        slots,
        shifts,
        words,
        encoded.symbols.numpy(),
        *_allocate_scratch(),
    )


def _allocate_scratch() -> tuple[Array, Array, Array]:
    """Returns buffers for a group's lane fields and addresses, and a segment for idle members."""
    lanes = np.empty((segments.FIELD_COUNT, LANES), np.int32)
    addresses = np.empty(LANES, np.int64)
    return lanes, addresses, np.zeros(c.SEGMENT_SYMBOLS, np.int16)


def _sort_lanes(progress: Array) -> Array:
    """Returns lane indices, longest first, with ties ordered so that a group shares tables."""
    return np.lexsort((progress[:, _CHOICE], progress[:, _SEGMENT], -progress[:, _LENGTH]))


@jit_inline
def _initialise_progress(
    lanes: Array,
    tiles: Array,
    headers: Array,
    float_headers: Array,
    lane: int,
    lane_progress: Array,
) -> None:
    lane_progress[_START], lane_progress[_LENGTH] = get_lane_span(
        lanes, tiles, headers, float_headers, lane
    )
    lane_progress[_SEGMENT] = c.LANE_SYMBOLS if lanes[lane, c.HOLDS_LEVELS] else c.SEGMENT_SYMBOLS


@jit_kernel
def _begin_encoding(
    lanes: Array,
    tiles: Array,
    headers: Array,
    float_headers: Array,
    rate_state: Array,
    widths: Array,
    with_levels: bool,
    progress: Array,
) -> None:
    for lane in range(len(lanes)):
        lane_progress, packet = progress[lane], tiles[lanes[lane, c.TILE], c.PACKET]
        if rate_state[packet, c.IS_PENDING] and (with_levels or not lanes[lane, c.HOLDS_LEVELS]):
            _initialise_progress(lanes, tiles, headers, float_headers, lane, lane_progress)
        lane_progress[_WIDTH], lane_progress[_STATE] = widths[lane, 0], MIN_STATE
        lane_progress[_WORD] = lane_progress[_END] = (lane + 1) * MAX_LANE_WORDS


@jit_kernel
def _count_words(
    lanes: Array,
    tiles: Array,
    rate_state: Array,
    counts: Array,
    packet_costs: Array,
    progress: Array,
) -> None:
    for lane in range(len(lanes)):
        packet = tiles[lanes[lane, c.TILE], c.PACKET]
        if rate_state[packet, c.IS_PENDING]:
            counts[lane, 0] = progress[lane, _END] - progress[lane, _WORD]
            packet_costs[packet, tables.WORD_COUNT] += counts[lane, 0]


@jit_inline
def _push_bits(state: u64, word: u64, words: Pointer, value: int, count: int) -> tuple[u64, u64]:
    if state >> u64(32 - count):
        word -= u64(1)
        words[word], state = state, state >> u64(16)
    return state << u64(count) | u64(value & ((1 << count) - 1)), word


@jit_kernel
def _encode_lanes(
    order: Array,
    progress: Array,
    entries: Array,
    symbols: Array,
    choices: Array,
    shifts: Array,
    all_words: Array,
    lanes: Array,
    inputs: Array,
    idle_segment: Array,
) -> None:
    """Encodes each lane backwards, so that decoding runs forwards."""
    words = get_pointer(all_words, 0)
    for group in range(0, len(order) - LANES, LANES):
        for segment in range(-(-progress[order[group], _LENGTH] // c.SEGMENT_SYMBOLS) - 1, -1, -1):
            first = segment * c.SEGMENT_SYMBOLS
            for member in range(LANES):
                lane_progress = get_pointer(progress, 8 * order[group + member])
                # An idle member rewrites the first row's first words, which no lane reaches.
                word, choice, inputs[member] = 0, 0, idle_segment.ctypes.data
                if first < lane_progress[_LENGTH]:
                    is_side = lane_progress[_SEGMENT] == c.SEGMENT_SYMBOLS
                    word = lane_progress[_WORD]
                    choice = choices[order[group + member], segment * is_side]
                    inputs[member] = symbols.ctypes.data + 2 * (lane_progress[_START] + first)
                lane_progress[_CHOICE] = choice
                lanes[segments.STATE, member] = lane_progress[_STATE]
                lanes[segments.WORD, member] = word
                lanes[segments.TABLE, member] = choice * entries.shape[1]
                lanes[segments.SHIFT, member] = shifts[choice]
                lanes[segments.WIDTH, member] = lane_progress[_WIDTH]
                lanes[segments.LENGTH, member] = max(lane_progress[_LENGTH] - first, 0)
            encode_segment(
                get_pointer(lanes, 0), get_pointer(entries, 0), words, get_pointer(inputs, 0)
            )
            for member in range(LANES):
                lane_progress = get_pointer(progress, 8 * order[group + member])
                if first < lane_progress[_LENGTH]:
                    state = uint32(lanes[segments.STATE, member])
                    word = lanes[segments.WORD, member]
                    _end_segment(lane_progress, first, u64(state), u64(word), words)


@jit_inline
def _end_segment(lane_progress: Pointer, first: int, state: u64, word: u64, words: Pointer) -> None:
    """Writes the lane's table choice and final state, if this segment holds them."""
    if first & (lane_progress[_SEGMENT] - 1) == 0:
        state, word = _push_bits(state, word, words, lane_progress[_CHOICE], CHOICE_BITS)
    if not first:
        word -= u64(2)
        words[word], words[word + u64(1)] = state, state >> u64(16)
    lane_progress[_STATE], lane_progress[_WORD] = state, word


@jit_kernel
def _begin_decoding(
    lanes: Array, tiles: Array, headers: Array, float_headers: Array, spans: Array, progress: Array
) -> None:
    for lane in range(len(lanes)):
        lane_progress = progress[lane]
        lane_progress[_WORD] = spans[lane, 0]
        lane_progress[_END] = spans[lane, 1]
        lane_progress[_WIDTH] = spans[lane, 2]
        lane_progress[_WORD] += lane_progress[_WORD] == lane_progress[_END]
        if lane_progress[_WIDTH]:
            _initialise_progress(lanes, tiles, headers, float_headers, lane, lane_progress)


@jit_inline
def _refill_state(state: u64, word: u64, words: Pointer) -> tuple[u64, u64]:
    needs_refill, refilled = state < u64(MIN_STATE), state << u64(16) | u64(words[word])
    return refilled if needs_refill else state, word + u64(needs_refill)


@jit_inline
def _pop_bits(state: u64, word: u64, words: Pointer, count: int) -> tuple[u64, u64, np.int64]:
    value = np.int64(state) & ((1 << count) - 1)
    state, word = _refill_state(state >> u64(count), word, words)
    return state, word, value


@jit_kernel
def _decode_lanes(
    order: Array,
    progress: Array,
    slots: Array,
    shifts: Array,
    all_words: Array,
    symbols: Array,
    lanes: Array,
    outputs: Array,
    idle_segment: Array,
) -> None:
    """Decodes whole segments. `symbols` is padded for lanes that end inside a segment.

    A lane that has no words, or has read past its end, yields zeros from its next segment on.
    """
    words = get_pointer(all_words, 0)
    for group in range(0, len(order) - LANES, LANES):
        for first in range(0, progress[order[group], _LENGTH], c.SEGMENT_SYMBOLS):
            for member in range(LANES):
                lane_progress = get_pointer(progress, 8 * order[group + member])
                # An idle member decodes the first words into `spare`, which nothing reads.
                state, word, outputs[member] = u64(MIN_STATE), u64(0), idle_segment.ctypes.data
                if first < lane_progress[_LENGTH] and lane_progress[_WORD] <= lane_progress[_END]:
                    state, word = _begin_segment(lane_progress, first, words)
                    outputs[member] = symbols.ctypes.data + 2 * (lane_progress[_START] + first)
                elif first < lane_progress[_LENGTH]:
                    for i in range(c.SEGMENT_SYMBOLS):
                        symbols[lane_progress[_START] + first + i] = 0
                lanes[segments.STATE, member], lanes[segments.WORD, member] = state, word
                lanes[segments.TABLE, member] = lane_progress[_CHOICE] * SLOTS
                lanes[segments.SHIFT, member] = shifts[lane_progress[_CHOICE]]
                lanes[segments.WIDTH, member] = max(lane_progress[_WIDTH], 1)
            decode_segment(
                get_pointer(lanes, 0), get_pointer(slots, 0), words, get_pointer(outputs, 0)
            )
            for member in range(LANES):
                if outputs[member] != np.int64(idle_segment.ctypes.data):
                    lane_progress = get_pointer(progress, 8 * order[group + member])
                    lane_progress[_STATE] = uint32(lanes[segments.STATE, member])
                    lane_progress[_WORD] = lanes[segments.WORD, member]


@jit_inline
def _begin_segment(lane_progress: Pointer, first: int, words: Pointer) -> tuple[u64, u64]:
    """Reads the lane's initial state and table choice, if this segment holds them."""
    state, word = u64(lane_progress[_STATE]), u64(lane_progress[_WORD])
    if not first:
        state = u64(words[word]) | u64(words[word + u64(1)]) << u64(16)
        word += u64(2)
    if first & (lane_progress[_SEGMENT] - 1) == 0:
        state, word, lane_progress[_CHOICE] = _pop_bits(state, word, words, CHOICE_BITS)
    return state, word
