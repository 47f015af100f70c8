"""Preserves the masked zeros and non-finite entries that an uncompressed mean would have.

Each gradient is scanned before it is encoded. The step status carries flags that summarize the
scan, and ranks exchange bitmaps only if those show a change. The means are then corrected in place.
"""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np
import torch

from ...checkpoint.state import Block, RankState, require_valid
from ...compat.modules import strip_checkpoint_prefix
from ...exchange.plan import Tensors, TensorSpec
from ...kernels import columns
from ...network import bitmaps, control
from ...network.transport import Transport
from .gradient_scan import MAX_NON_FINITE_ENTRIES, GradientScan
from .masks import Mask


class MeanShard(NamedTuple):
    """The part of a mean gradient that this rank stores."""

    values: torch.Tensor
    start: int
    """The flat index of its first entry in the tensor that was reduced."""
    padded_shape: tuple[int, ...]
    """Its shape in that tensor, which may be longer than `values` in any dimension."""


ShardLocator = Callable[[str], MeanShard | None]

# A tensor maps to one bit, its index modulo `_FLAG_COUNT`, in each of two flag groups. The low
# group means unusually many isolated zeros, and the high group means that or an all-zero gradient.
# A new mask needs the high bit on every rank. `_FORCE_EXCHANGE_FLAG` on any rank makes all ranks
# exchange their reports.
_FLAG_COUNT = 16
_FORCE_EXCHANGE_FLAG = 1 << 2 * _FLAG_COUNT
# The checkpoint's names for `Mask.zeros` and `Mask.isolated_zeros`.
_BITMAP_KEYS = ("mask_zeros", "mask_holes")


class MaskTracker:
    def __init__(self, specs: Sequence[TensorSpec], device: torch.device) -> None:
        self.locate_shard: ShardLocator | None = None
        """Set this if the framework moves the means out of the tensors that it submits."""
        self.can_extract_non_finite = True
        """False if the framework reads the means before non-finite entries can be restored."""
        self.can_accumulate = False
        """Whether a step's means may be added to the previous step's, compressed or not."""
        self._scan = GradientScan(device)
        self._scan.add_specs(specs)
        self._masks: defaultdict[str, Mask] = defaultdict(Mask)
        self._device_masks: dict[str, torch.Tensor] = {}
        self._scanned: dict[str, Any] = {}
        self._is_stale = self._has_loaded = self._is_scaled = False
        self._isolated_zero_counts: dict[str, int] = {}
        self._report: dict[str, Any] = {}

    def add_specs(self, specs: Iterable[TensorSpec]) -> None:
        self._scan.add_specs(specs)

    def begin_step(self, is_accumulating: bool, is_scaled: bool) -> None:
        """If `is_scaled`, non-finite entries are not listed: the scaler skips such a step."""
        self._is_stale = self._is_stale or not is_accumulating
        self._is_scaled = is_scaled

    def scan_gradients(self, tensors: Tensors) -> None:
        """Scan gradients of one dtype for zeros and non-finite entries."""
        if self._is_stale:
            self._scan.clear()
            self._is_stale = False
        compressed_tensors = {n: t for n, t in tensors.items() if n in self._scan.indices}
        if compressed_tensors:
            self._scan.scan_tensors(
                compressed_tensors, self.can_extract_non_finite and not self._is_scaled
            )
            self._scanned |= (
                dict.fromkeys(compressed_tensors) if self.locate_shard else compressed_tensors
            )

    def get_pending_tensors(self) -> list[torch.Tensor]:
        return self._scan.count_zeros() if self._scanned else []

    def process_results(self, arrays: Sequence[np.ndarray]) -> int:
        """Process the host copies of the scan's counts. Return this rank's step status flags."""
        if not self._scanned:
            return 0
        counts = arrays[0].view(np.uint32).tolist()
        non_finite_count, _ = arrays[1]
        counts_by_name = {name: counts[self._scan.indices[name]] for name in self._scanned}
        self._isolated_zero_counts = {
            name: row[columns.ISOLATED_ZEROS] for name, row in counts_by_name.items()
        }
        unusual_names = [
            n
            for n, zero_count in self._isolated_zero_counts.items()
            if self._masks[n].is_above_baseline(zero_count)
        ]
        all_zero_names = [
            name for name, row in counts_by_name.items() if not row[columns.HAS_NONZERO]
        ]
        unmasked_names = [name for name, row in counts_by_name.items() if row[columns.IS_UNMASKED]]
        # The report is sent to the other ranks. Its "taken" is the non-finite entry count.
        self._report = {
            "unusual": unusual_names,
            "idle": all_zero_names,
            "unmasked": unmasked_names,
            "taken": int(non_finite_count),
        }
        has_grown = any(self._masks[name].zeros is not None for name in unusual_names)
        must_exchange = bool(unmasked_names or non_finite_count or has_grown or self._has_loaded)
        flags = (
            self._compute_flags(unusual_names)
            | self._compute_flags(unusual_names + all_zero_names) << _FLAG_COUNT
        )
        return flags | _FORCE_EXCHANGE_FLAG * must_exchange

    def discard_step(self) -> None:
        """Discard the scan of a step that failed."""
        self._scanned = {}
        self._scan.pop_non_finite_entries(0)

    def correct_means(self, flags: Sequence[int], transport: Transport, overflowed: bool) -> None:
        """Correct the means in place, given every rank's `flags`. All ranks must call this."""
        scanned, self._scanned = self._scanned, {}
        flags_of_any_rank, flags_of_all_ranks = reduce(or_, flags), reduce(and_, flags)

        def locate_in_submitted(name: str) -> MeanShard:
            return MeanShard(scanned[name], 0, scanned[name].shape)

        locate = self.locate_shard or locate_in_submitted
        changed_names: set[str] = set()
        high_flags_of_all_ranks = (flags_of_all_ranks >> _FLAG_COUNT) & ((1 << _FLAG_COUNT) - 1)
        if flags_of_any_rank & (_FORCE_EXCHANGE_FLAG | high_flags_of_all_ranks):
            reports = self._exchange_reports(transport)
            self._restore_non_finite(reports, transport, locate)
            # A gradient that overflowed has lost its zeros, since zero times infinity is NaN.
            if overflowed:
                return
            changed_names = self._update_masks(reports, transport)
        for name in scanned:
            if name not in changed_names:
                self._masks[name].update_baseline(self._isolated_zero_counts[name])
            if self._masks[name].zeros is not None and (shard := locate(name)):
                self._zero_masked_entries(name, shard)

    def export_masks(self) -> tuple[dict[str, Any], list[Block]]:
        """Return the masks' counts and bitmaps, so that a resumed run zeroes the same entries."""
        masks = {
            strip_checkpoint_prefix(n): m
            for n, m in self._masks.items()
            if m.initial_count or m.baseline_count
        }
        blocks = [
            Block(key, name, (), torch.from_numpy(bitmap.copy()))
            for name, mask in masks.items()
            for key, bitmap in zip(_BITMAP_KEYS, (mask.zeros, mask.isolated_zeros), strict=True)
            if bitmap is not None
        ]
        return {
            name: [m.initial_count, m.shrink_count, m.baseline_count] for name, m in masks.items()
        }, blocks

    def read_masks(self, state: RankState | None) -> dict[str, Mask]:
        """Return the masks in a saved state, or raise if they are corrupt."""
        masks = {}
        saved_counts = state.details.get("masks", {}) if state else {}
        saved_bitmaps = [state.get_tensors(key) for key in _BITMAP_KEYS] if state else []
        for name in self._scan.indices:
            if (saved_name := strip_checkpoint_prefix(name)) in saved_counts:
                initial_count, shrink_count, baseline_count = saved_counts[saved_name]
                arrays = [
                    by_name[saved_name].numpy().copy()
                    for by_name in saved_bitmaps
                    if saved_name in saved_bitmaps[0]
                ]
                size = self._scan.get_bitmap_size(name)
                has_valid_bitmaps = all(
                    array.dtype == np.uint8 and array.shape == (size,) for array in arrays
                )
                require_valid(
                    has_valid_bitmaps and 0 <= baseline_count < 1 << 40, f"mask of {name}"
                )
                zeros, isolated_zeros = arrays or (None, None)
                masks[name] = Mask(
                    zeros, isolated_zeros, int(initial_count), int(shrink_count), baseline_count
                )
        return masks

    def load_masks(self, masks: Mapping[str, Mask]) -> None:
        """Replace the masks. The next step checks that they are equal on all ranks."""
        previous_zeros = self._get_zero_bitmaps()
        self._masks = defaultdict(Mask, masks)
        self._has_loaded = self._has_loaded or bool(previous_zeros or self._get_zero_bitmaps())
        self._update_device_masks({*previous_zeros, *masks})

    def _compute_flags(self, names: Iterable[str]) -> int:
        return reduce(or_, (1 << self._scan.indices[name] % _FLAG_COUNT for name in names), 0)

    def _get_zero_bitmaps(self) -> dict[str, np.ndarray]:
        return {name: mask.zeros for name, mask in self._masks.items() if mask.zeros is not None}

    def _update_device_masks(self, changed_names: set[str]) -> None:
        self._scan.set_masks(self._get_zero_bitmaps(), changed_names)
        self._device_masks = {
            n: mask for n, mask in self._device_masks.items() if n not in changed_names
        }

    def _exchange_reports(self, transport: Transport) -> list[dict[str, Any]]:
        """All-gather the reports, with checksums so that equal bitmaps need not be sent."""
        local_report = self._report
        changed_names = {*local_report["unusual"], *local_report["unmasked"]}
        checksums = {
            name: zlib.crc32(self._scan.get_nonzero_bitmap(name).data) for name in changed_names
        }
        data = json.dumps(
            local_report | {"sums": checksums, "has_loaded": self._has_loaded}
        ).encode()
        payloads = control.all_gather_bytes(transport, zlib.compress(data), max_bytes=1 << 26)
        return [json.loads(zlib.decompress(payload)) for payload in payloads]

    def _restore_non_finite(
        self, reports: Sequence[dict[str, Any]], transport: Transport, locate: ShardLocator
    ) -> None:
        if not any(report["taken"] for report in reports):
            return
        local_entries = self._scan.pop_non_finite_entries(
            min(self._report["taken"], MAX_NON_FINITE_ENTRIES)
        )
        all_entries = b"".join(
            control.all_gather_bytes(
                transport, local_entries.tobytes(), max_bytes=8 * MAX_NON_FINITE_ENTRIES
            )
        )
        entries_by_name = self._scan.merge_non_finite_entries(np.frombuffer(all_entries, np.int64))
        for name, (indices, sums) in entries_by_name.items():
            if shard := locate(name):
                mean, start, padded_shape = shard
                is_in_shard = (indices >= start) & (indices < start + math.prod(padded_shape))
                coordinates = np.unravel_index(indices[is_in_shard] - start, padded_shape)
                index = tuple(torch.from_numpy(axis.copy()).to(mean.device) for axis in coordinates)
                mean[index] += torch.from_numpy(sums[is_in_shard]).to(mean)

    def _update_masks(self, reports: Sequence[dict[str, Any]], transport: Transport) -> set[str]:
        """Rebuild the masks that grew, and shrink those that lost zeros. Return their names."""
        masks = self._masks
        scan = self._scan
        unusual_names = {name for report in reports for name in report["unusual"]}
        candidate_names = set.intersection(
            *({*report["unusual"], *report["idle"]} for report in reports)
        )
        rebuilt_names = {
            name
            for name in unusual_names
            if name in candidate_names or masks[name].zeros is not None
        }
        changed_names = rebuilt_names | {name for report in reports for name in report["unmasked"]}
        if any(report["has_loaded"] for report in reports):
            checksums = {
                name: zlib.crc32(zeros.data) for name, zeros in self._get_zero_bitmaps().items()
            }
            if (
                len(set(control.all_gather_text(transport, json.dumps(checksums, sort_keys=True))))
                > 1
            ):
                self.load_masks({})
                masks = self._masks
                rebuilt_names = set(self._isolated_zero_counts)
                changed_names = rebuilt_names
            self._has_loaded = False

        local_bitmaps = {name: scan.get_nonzero_bitmap(name) for name in sorted(changed_names)}
        sent_bitmaps, expected_bitmaps = {}, {}
        for name, bits in local_bitmaps.items():
            reported_checksums = {report["sums"].get(name) for report in reports}
            if len(reported_checksums) > 1 or None in reported_checksums:
                zeros = masks[name].zeros
                expected_bitmaps[name] = ~(np.zeros_like(bits) if zeros is None else zeros)
                sent_bitmaps[name] = (
                    bits if name in rebuilt_names else bits | expected_bitmaps[name]
                )
        union_bitmaps = dict(local_bitmaps)
        if sent_bitmaps:
            concatenated = (
                np.concatenate([*by_name.values()]) for by_name in (sent_bitmaps, expected_bitmaps)
            )
            ends = np.cumsum([len(bits) for bits in sent_bitmaps.values()])
            unions = np.split(bitmaps.all_reduce_bitmap(transport, *concatenated), ends)
            union_bitmaps.update(zip(sent_bitmaps, unions, strict=False))
        for name in changed_names:
            if name in rebuilt_names:
                masks[name].rebuild(
                    scan.specs[scan.indices[name]].shape, local_bitmaps[name], union_bitmaps[name]
                )
            else:
                masks[name].shrink(self._isolated_zero_counts[name], union_bitmaps[name])
        self._update_device_masks(changed_names)
        return changed_names

    def _zero_masked_entries(self, name: str, shard: MeanShard) -> None:
        mean, start, padded_shape = shard
        if name not in self._device_masks:
            first_byte, bit_offset = divmod(start, 8)
            packed = self._masks[name].zeros[first_byte:]  # type: ignore[index]
            bits = np.unpackbits(
                packed, count=bit_offset + math.prod(padded_shape), bitorder="little"
            )
            self._device_masks[name] = torch.from_numpy(bits[bit_offset:].view(bool)).to(
                mean.device
            )
        mask = self._device_masks[name].view(padded_shape)
        mean.masked_fill_(mask[tuple(map(slice, mean.shape))], 0)
