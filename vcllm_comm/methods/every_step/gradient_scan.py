"""Records which entries of a rank's gradients are zero or not finite, before encoding."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional

from ... import kernels
from ...codec import matrices
from ...exchange.plan import Tensors, TensorSpec
from ...exchange.tile_group import GROUP_CACHE_SIZE
from ...kernels.batch import TileOffsetCache
from ...kernels.gradient_scan import NonzeroBitmaps, Runs

MAX_NON_FINITE_ENTRIES = 1 << 15
"""The maximum that a rank lists per step. Further non-finite entries make their tiles NaN."""


class GradientScan:
    """Stores one bit per compressed value on the device, or two if any tensor has a mask."""

    def __init__(self, device: torch.device) -> None:
        self.specs: list[TensorSpec] = []
        self.indices: dict[str, int] = {}
        self._device = device
        self._kernels = kernels.get_kernels(device)
        self._layout: list[tuple[int, ...]] = []
        self._first_words = [0]
        self._line_count = 0
        self._masks: torch.Tensor | None = None
        self._bitmaps = NonzeroBitmaps.zeros([], 0, 0, MAX_NON_FINITE_ENTRIES, device)
        self._get_runs = lru_cache(GROUP_CACHE_SIZE)(self._create_runs)

    def add_specs(self, specs: Iterable[TensorSpec]) -> None:
        """Grow the bitmaps for any new `specs`, preserving their contents."""
        new_specs = [spec for spec in specs if spec.name not in self.indices]
        for spec in new_specs:
            height, width = matrices.infer_matrix_shape(spec.shape)
            row_count = math.ceil(spec.size / width)
            first_word = self._first_words[-1]
            self._layout.append(
                (first_word, height, width, self._line_count, self._line_count + row_count)
            )
            self._line_count += row_count + math.ceil(row_count / height) * width
            self._first_words.append(first_word + math.ceil(spec.size / 32))
            self.indices[spec.name] = len(self.specs)
            self.specs.append(spec)
        if new_specs:
            word_count = self._first_words[-1]
            old_bitmaps = self._bitmaps
            self._bitmaps = NonzeroBitmaps.zeros(
                self._layout, word_count, self._line_count, MAX_NON_FINITE_ENTRIES, self._device
            )
            for new_tensor, old_tensor in zip(self._bitmaps[1:], old_bitmaps[1:], strict=True):
                new_tensor[: len(old_tensor)] = old_tensor
            if self._masks is not None:
                self._masks = functional.pad(self._masks, (0, word_count - len(self._masks)))
            self._full_tensor_runs = Runs(
                [(i, 0, s.size) for i, s in enumerate(self.specs)], self._device
            )

    def clear(self) -> None:
        self._bitmaps.nonzero.zero_()
        self._bitmaps.line_flags.zero_()

    def scan_tensors(self, tensors: Tensors, extract_non_finite: bool) -> None:
        """Scan tensors of one dtype. FSDP2's are strided, with one contiguous row per rank."""
        key = tuple((n, t.numel() if t.is_contiguous() else t.shape[1]) for n, t in tensors.items())
        runs, offset_cache = self._get_runs(key)
        offsets = offset_cache.get_offsets([*tensors.values()])
        self._kernels.mark_nonzeros(
            runs, offsets, self._bitmaps, MAX_NON_FINITE_ENTRIES * extract_non_finite
        )

    def count_zeros(self) -> list[torch.Tensor]:
        """Return each tensor's counts and the non-finite entry count, as device tensors."""
        counts = self._kernels.count_isolated_zeros(
            self._full_tensor_runs, self._bitmaps, self._masks
        )
        return [counts, self._bitmaps.non_finite_entries[:1].view(torch.int32)]

    def pop_non_finite_entries(self, count: int) -> np.ndarray:
        """Return the first `count` listed non-finite entries, and clear the list."""
        entries = self._bitmaps.non_finite_entries[1 : 1 + count].cpu().numpy().copy()
        self._bitmaps.non_finite_entries[:1].zero_()
        return entries

    def merge_non_finite_entries(
        self, entries: np.ndarray
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Merge several ranks' entries. Return each tensor's flat indices and their sums."""
        bit_indices, inverse_indices = np.unique(entries >> 2, return_inverse=True)
        type_codes = np.zeros_like(bit_indices)
        np.bitwise_or.at(type_codes, inverse_indices, entries & 3)
        values = np.array([0, np.inf, -np.inf, np.nan], np.float32)[type_codes]
        tensor_indices = np.searchsorted(self._first_words, bit_indices // 32, side="right") - 1
        return {
            self.specs[i].name: (
                bit_indices[tensor_indices == i] - 32 * self._first_words[i],
                values[tensor_indices == i],
            )
            for i in np.unique(tensor_indices)
        }

    def get_nonzero_bitmap(self, name: str) -> np.ndarray:
        """Return a tensor's nonzero bitmap as bytes on the host, least significant bit first."""
        return self._bitmaps.nonzero[self._get_word_slice(name)].cpu().numpy().view(np.uint8).copy()

    def get_bitmap_size(self, name: str) -> int:
        return 4 * (self._get_word_slice(name).stop - self._get_word_slice(name).start)

    @torch.inference_mode()  # A step allocates `_masks` in this mode, and a load writes to it.
    def set_masks(self, masks: Mapping[str, np.ndarray], changed_names: Iterable[str]) -> None:
        if not masks:
            self._masks = None
            return
        if self._masks is None:
            self._masks = torch.zeros_like(self._bitmaps.nonzero)
            changed_names = masks
        for name in changed_names:
            words = self._masks[self._get_word_slice(name)]
            words[:] = torch.from_numpy(masks[name].view(np.int32)) if name in masks else 0

    def _get_word_slice(self, name: str) -> slice:
        return slice(*self._first_words[self.indices[name] :][:2])

    def _create_runs(self, lengths: Sequence[tuple[str, int]]) -> tuple[Runs, TileOffsetCache]:
        runs, tiles = [], []
        for position, (name, length) in enumerate(lengths):
            size = self.specs[self.indices[name]].size
            for start in range(0, size, length):
                end = min(size, start + length)
                runs.append((self.indices[name], start, end))
                tiles.append((position, start, end - start, 1, 1))
        return Runs(runs, self._device), TileOffsetCache(tiles)
