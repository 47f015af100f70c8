"""Reads the rANS streams of format version 2, whose blocks interleave four states."""

import numpy as np
from numpy import ndarray as Array
from numpy import uint64 as u64

from ...kernels.cpu.jit import jit_inline, jit_kernel
from ..engines.quant import tables
from ..engines.quant.tables import ESCAPE, MIN_STATE, SLOT_BITS, SLOTS
from .fields import Reader, require_well_formed

_STATE_COUNT = 4
_BLOCK_LEVELS = 1 << 14
_SLOT_ENTRIES = tables.build_slot_entries()


def read_stream(reader: Reader, count: int, run_length: int) -> Array:
    """Decodes `count` int8 values. The rANS table changes every `run_length` values."""

    def read_array(length: int, dtype: str) -> Array:
        return np.frombuffer(bytearray(reader.read_bytes(length * np.dtype(dtype).itemsize)), dtype)

    table_indices = read_array(-(-count // run_length), "u1")
    word_counts = read_array(-(-count // _BLOCK_LEVELS), "<u2")
    require_well_formed(table_indices.max() < tables.TABLE_COUNT, "a run's table is out of range")
    words = read_array(int(word_counts.sum(dtype=np.int64)), "<u2")
    escaped = read_array(reader.read_number("the escape count", count), "i1")
    # Pad the words, because a corrupted block may read one word per level.
    words = np.concatenate([words, np.zeros(_BLOCK_LEVELS + 2 * _STATE_COUNT + 1, np.uint16)])
    values = np.empty(count, np.int8)
    is_valid = _decode_blocks(run_length, table_indices, word_counts, words, _SLOT_ENTRIES, values)
    escape_indices = np.flatnonzero(values == -ESCAPE)
    require_well_formed(
        is_valid and len(escape_indices) == len(escaped), "its levels do not decode"
    )
    values[escape_indices] = escaped
    return values


@jit_inline
def _read_state(words: Array, offset: u64) -> u64:
    return u64(words[offset]) | u64(words[offset + u64(1)]) << u64(16)


@jit_kernel
def _decode_blocks(
    run_length: int,
    table_indices: Array,
    word_counts: Array,
    words: Array,
    entries: Array,
    levels: Array,
) -> bool:
    offset, runs_per_block = u64(0), _BLOCK_LEVELS // run_length
    for block in range(len(word_counts)):
        end = offset + word_counts[block]
        a, b = _read_state(words, offset), _read_state(words, offset + u64(2))
        c, d = _read_state(words, offset + u64(4)), _read_state(words, offset + u64(6))
        offset += u64(2 * _STATE_COUNT)
        for index in range(
            block * runs_per_block, min(len(table_indices), (block + 1) * runs_per_block)
        ):
            run_levels, table = (
                levels[index * run_length : (index + 1) * run_length],
                entries[table_indices[index]],
            )
            for i in range(len(run_levels)):
                run_levels[i] = entry = u64(table[a & u64(SLOTS - 1)])
                a = (entry >> u64(20)) * (a >> u64(SLOT_BITS)) + (entry >> u64(8) & u64(SLOTS - 1))
                needs_refill, refilled = a < u64(MIN_STATE), a << u64(16) | u64(words[offset])
                a, b, c, d, offset = (
                    b,
                    c,
                    d,
                    refilled if needs_refill else a,
                    offset + u64(needs_refill),
                )
        if offset != end or not a == b == c == d == u64(MIN_STATE):
            return False
    return True
