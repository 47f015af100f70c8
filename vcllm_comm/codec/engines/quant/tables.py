"""The fixed family of distributions that symbols are encoded with. It is part of the format.

A table is indexed by a symbol's byte. ESCAPE stands for every symbol too rare to have a slot.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

TABLE_COUNT = 96
SLOT_BITS = 12
SLOTS = 1 << SLOT_BITS
ESCAPE = 128
MIN_STATE = 1 << 16

CHOICE_BITS = 7
"""A choice selects a table. From UNSHIFTED_CHOICES on, it also sets how many low bits are raw."""
UNSHIFTED_CHOICES = 86
CHOICES_PER_SHIFT = 5
MAX_SHIFT = 8
COUNT_BITS = 12
"""A lane's directory entry has this many bits of word count, then four bits of escape width."""
MAX_LANE_WORDS = 2560
"""The maximum words in an encoded lane. A run's chosen table never takes 20 bits per symbol."""
COST_PER_BIT = 256
"""The cost of one bit: costs are fixed-point numbers."""
ESCAPE_FLAG = 1 << 31
LANE_END_BITS = 24
"""The bits that a lane's first and last rANS states waste, on average."""
SIDE_COST, LEVEL_COST, WORD_COUNT = range(3)
COST_COLUMNS = 3


def _compute_frequencies(odds: float) -> np.ndarray:
    """Returns a table's frequencies: a logistic distribution, rounded identically everywhere."""
    decay = odds / (1 + odds)
    power = 1.0
    weights = []
    for _ in range(ESCAPE):
        weights.append(power / ((1 + power) * (1 + power)))
        power *= decay
    total = 2 * math.fsum(weights) - weights[0]
    by_magnitude = np.array([int(SLOTS * weight / total + 0.5) for weight in weights], np.int64)
    frequencies = np.concatenate([by_magnitude, [1], by_magnitude[:0:-1]])
    frequencies[0] += SLOTS - frequencies.sum()
    return frequencies


FREQUENCIES = np.stack([_compute_frequencies(8**n / (7**n * SLOTS)) for n in range(TABLE_COUNT)])
STARTS = FREQUENCIES.cumsum(1) - FREQUENCIES


class Tables(NamedTuple):
    """rANS tables, indexed by choice.

    The second index of `entries` and `costs` is the symbol plus 128, or 0 for the escape.
    """

    thresholds: torch.Tensor
    """The mean absolute symbol at which a run moves from one choice to the next."""
    shifts: torch.Tensor
    entries: torch.Tensor
    """2**32 // frequency << 32 | ESCAPE_FLAG | frequency << 16 | first slot."""
    costs: torch.Tensor
    """Each symbol's cost in 1/COST_PER_BIT bits, or -1 for a symbol that must be escaped."""
    slots: torch.Tensor


@functools.cache
def get_tables(device: torch.device) -> Tables:
    choices = np.arange(1 << CHOICE_BITS)
    shifted_index = np.minimum(choices - UNSHIFTED_CHOICES, CHOICES_PER_SHIFT * MAX_SHIFT - 1)
    shifts = np.where(shifted_index < 0, 0, 1 + shifted_index // CHOICES_PER_SHIFT)
    table_indices = np.where(
        shifted_index < 0,
        choices,
        UNSHIFTED_CHOICES - CHOICES_PER_SHIFT + shifted_index % CHOICES_PER_SHIFT,
    )

    counts, starts = (
        np.roll(array[table_indices], ESCAPE, axis=1) for array in (FREQUENCIES, STARTS)
    )
    magnitudes = np.abs(np.arange(256) - ESCAPE) % ESCAPE
    means = np.maximum.accumulate(counts @ magnitudes / SLOTS * 2.0**shifts)
    thresholds = np.append((means[1:] + means[:-1]) / 2, np.inf)

    is_escape = (counts == 0) | (np.arange(256) == 0)
    counts, starts = (np.where(is_escape, array[:, :1], array) for array in (counts, starts))
    reciprocals = np.minimum((1 << 32) // counts, (1 << 32) - 1)
    entries = reciprocals << 32 | is_escape * ESCAPE_FLAG | counts << 16 | starts
    costs = np.where(
        is_escape, -1, np.rint(COST_PER_BIT * (SLOT_BITS - np.log2(counts) + shifts[:, None]))
    )
    arrays = (
        thresholds.astype(np.float32),
        shifts.astype(np.int32),
        entries,
        costs.astype(np.int32),
        build_slot_entries()[table_indices].view(np.int32),
    )
    # The copy is blocking, because any CUDA stream may read the tables.
    return Tables(*(torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays))


def build_slot_entries() -> np.ndarray:
    """Returns the decoder's entries, indexed by table and slot.

    Each is frequency << 20 | the slot's offset within its symbol << 8 | the symbol's byte.
    """
    symbols = np.stack([np.repeat(np.arange(256), table) for table in FREQUENCIES])
    frequencies, starts = (np.take_along_axis(array, symbols, 1) for array in (FREQUENCIES, STARTS))
    return (frequencies << 20 | (np.arange(SLOTS) - starts) << 8 | symbols).astype(np.uint32)
