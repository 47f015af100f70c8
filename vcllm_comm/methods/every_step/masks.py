"""`Mask`: the entries of one parameter whose gradient has stayed zero on all ranks.

The codec preserves all-zero rows and columns. Any other zero is an *isolated zero*. Sparse
activations also produce isolated zeros, but those are transient.
"""

import math
from dataclasses import dataclass

import numpy as np

from ...codec import matrices

_POPCOUNT_TABLE = np.array([byte.bit_count() for byte in range(256)], np.uint8)
_BASELINE_DECAY = 0.99
_BASELINE_MARGIN = 1.25
# A mask is dropped as transient once it has shrunk `_MIN_SHRINK_COUNT` times, and at most
# `_MIN_PERSISTENT_FRACTION` of its isolated zeros remain.
_MIN_PERSISTENT_FRACTION = 0.25
_MIN_SHRINK_COUNT = 16
# Transient zeros common to all ranks are estimated as at most this multiple of a rank's other ones.
_MAX_COMMON_ZERO_RATIO = 3


@dataclass
class Mask:
    zeros: np.ndarray | None = None
    """A bit for each entry that has stayed zero.

    All-zero rows and columns are included, since they may contain masked entries.
    """
    isolated_zeros: np.ndarray | None = None
    """The subset of `zeros` that were isolated zeros when the mask was built."""
    initial_count: int = 0
    """The number of isolated zeros when the mask was built."""
    shrink_count: int = 0
    baseline_count: float = 0.0
    """The expected number of transient isolated zeros. Only this field differs between ranks."""

    def is_above_baseline(self, isolated_zero_count: int) -> bool:
        return isolated_zero_count > _BASELINE_MARGIN * self.baseline_count + 3 * math.sqrt(
            self.baseline_count
        )

    def update_baseline(self, isolated_zero_count: int) -> None:
        self.baseline_count = max(self.baseline_count * _BASELINE_DECAY, isolated_zero_count)

    def rebuild(
        self, shape: tuple[int, ...], local_nonzero: np.ndarray, nonzero_union: np.ndarray
    ) -> None:
        """Rebuild the mask from a step's nonzero bitmaps: this rank's, and all ranks' union."""
        self._record_transient_zeros(
            _count_set_bits(_find_isolated_zeros(local_nonzero, shape) & nonzero_union),
            nonzero_union,
        )
        self.zeros = ~nonzero_union
        self.isolated_zeros = _find_isolated_zeros(nonzero_union, shape)
        self.shrink_count = 0
        self.initial_count = _count_set_bits(self.isolated_zeros)
        if not self.initial_count:
            self.zeros = self.isolated_zeros = None

    def shrink(self, isolated_zero_count: int, nonzero_union: np.ndarray) -> None:
        """Remove the entries that are set in `nonzero_union`.

        `isolated_zero_count` is the number of this rank's isolated zeros outside the mask.
        """
        assert self.zeros is not None and self.isolated_zeros is not None
        self._record_transient_zeros(isolated_zero_count, nonzero_union)
        self.zeros, self.isolated_zeros = (
            self.zeros & ~nonzero_union,
            self.isolated_zeros & ~nonzero_union,
        )
        self.shrink_count += 1
        drop_threshold = (
            self.initial_count * _MIN_PERSISTENT_FRACTION * (self.shrink_count >= _MIN_SHRINK_COUNT)
        )
        if _count_set_bits(self.isolated_zeros) <= drop_threshold:
            self.zeros = self.isolated_zeros = None

    def _record_transient_zeros(self, local_only_count: int, nonzero_union: np.ndarray) -> None:
        transient_count = (
            0
            if self.isolated_zeros is None
            else self.initial_count - _count_set_bits(self.isolated_zeros & ~nonzero_union)
        )
        self.update_baseline(
            local_only_count + min(transient_count, _MAX_COMMON_ZERO_RATIO * local_only_count)
        )


def _find_isolated_zeros(nonzero: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    size = math.prod(shape)
    height, width = matrices.infer_matrix_shape(shape)
    bits = np.unpackbits(nonzero, count=size + -size % (height * width), bitorder="little")
    values = bits.view(bool).reshape(-1, height, width)
    isolated_zeros = values.any(2, keepdims=True) & values.any(1, keepdims=True) & ~values
    packed = np.packbits(isolated_zeros.reshape(-1)[:size], bitorder="little")
    return np.pad(packed, (0, len(nonzero) - len(packed)))


def _count_set_bits(bits: np.ndarray) -> int:
    return int(_POPCOUNT_TABLE[bits].sum(dtype=np.int64))
