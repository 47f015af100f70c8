"""This machine's version of the global weights, and the recent syncs that produced it."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ....exchange.plan import Tensors
from ....network.validation import compute_checksums, compute_digest
from ..averager import Averager
from ..outer import OuterOptimizer, add_tensors, zero_masked
from ..step_scale import STEP_SCALE_DTYPE
from ..sync import OuterUpdate, apply_update

# The log's capacity. At 2 bits, 3 bytes per value hold twelve syncs of every fragment.
_CAPACITY_BYTES_PER_VALUE = 3
_MIN_CAPACITY_BYTES = 1 << 24


class StateVersion(NamedTuple):
    """Identifies an outer state. The field names are sent between machines as JSON keys."""

    run: str
    """The run's id. Ids sort by age. It is empty until the machine is ready to start."""
    syncs: int
    """The number of syncs that have been applied."""
    checksum: int


@dataclass(frozen=True)
class SyncRecord:
    """A unit of state transfer: JSON `metadata`, and uint8 tensors on the host."""

    metadata: dict[str, Any]
    blobs: Sequence[torch.Tensor]

    @property
    def byte_count(self) -> int:
        return sum(map(len, self.blobs))


def copy_to_host_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True).reshape(-1).view(torch.uint8)


class SyncLog:
    """Any thread must hold `lock` to use the log or the outer optimizers."""

    def __init__(self, outer_optimizers: Sequence[OuterOptimizer], averager: Averager) -> None:
        self.outer_optimizers = outer_optimizers
        self._averager = averager
        self.lock = threading.Condition()
        self.version = StateVersion("", 0, 0)
        self.step = 0
        """The run's step at the latest sync."""
        self.syncs_at_full_average = 0
        """The sync count after the latest *full average*: one plain sync per fragment, in a row."""
        self.corrections: dict[int, Tensors] = {}
        """By fragment index, the corrections that the training thread has not applied yet."""
        self.needs_reset = False
        """Whether the training thread must replace the local weights with the global weights."""
        self.unconfirmed_sync: tuple[list[int], Tensors] | None = None
        """The id and delivered pseudo-gradient of a sync that only others may have completed."""
        self.retain_all_until = 0.0
        """The monotonic time until which no record is evicted."""
        self._plain_sync_count = 0
        self._checksums = [0] * len(outer_optimizers)
        self._records: deque[SyncRecord] = deque()
        value_count = sum(spec.size for outer in outer_optimizers for spec in outer.specs)
        self._capacity_bytes = max(_MIN_CAPACITY_BYTES, _CAPACITY_BYTES_PER_VALUE * value_count)

    @property
    def next_fragment_index(self) -> int:
        return self.version.syncs % len(self.outer_optimizers)

    def restart(self, run_id: str, sync_count: int, step: int, plain_sync_count: int = 0) -> None:
        """Clear the log, and treat the outer optimizers' current state as that of run `run_id`."""
        self._checksums = [*map(_compute_checksum, self.outer_optimizers)]
        self.version = StateVersion(run_id, sync_count, compute_digest(self._checksums))
        self.step = step
        self._plain_sync_count = plain_sync_count
        self.syncs_at_full_average = 0
        self.unconfirmed_sync = None
        self._records.clear()
        self.request_reset()

    def request_reset(self) -> None:
        self.corrections = {}
        self.needs_reset = True

    def create_record(
        self, metadata: dict[str, Any], update: OuterUpdate, packets: Sequence[torch.Tensor]
    ) -> SyncRecord:
        """The blobs are the step scales, each pruned mask as bits, and the mean's `packets`."""
        step_scales = torch.from_numpy(update.step_scales.view(np.uint8).copy())
        masks = [
            torch.from_numpy(np.packbits(mask.cpu().numpy()))
            for mask in update.pruned_masks.values()
        ]
        metadata = metadata | {"before": [*self.version[1:]], "pruned": [*update.pruned_masks]}
        return SyncRecord(metadata, [step_scales, *masks, *map(copy_to_host_bytes, packets)])

    def apply_sync(self, record: SyncRecord, update: OuterUpdate) -> None:
        """Apply `update` to the next fragment, queue its correction, and append `record`."""
        index = self.next_fragment_index
        outer = self.outer_optimizers[index]
        correction = apply_update(outer, update)
        if index in self.corrections:
            add_tensors(correction, self.corrections[index])
            zero_masked(correction, update.pruned_masks)
        self.corrections[index] = correction
        self._checksums[index] = _compute_checksum(outer)
        self.version = StateVersion(
            self.version.run, self.version.syncs + 1, compute_digest(self._checksums)
        )
        self.step = max(self.step, record.metadata["step"])
        self.unconfirmed_sync = None
        self._plain_sync_count = self._plain_sync_count + 1 if update.is_plain else 0
        if self._plain_sync_count == len(self.outer_optimizers):
            self._plain_sync_count = 0
            self.syncs_at_full_average = self.version.syncs
        self._records.append(record)
        while (
            time.monotonic() > self.retain_all_until
            and sum(entry.byte_count for entry in self._records) > self._capacity_bytes
        ):
            self._records.popleft()

    def is_full_average_end(self, is_plain: bool) -> bool:
        """Whether the next sync completes a full average."""
        return is_plain and self._plain_sync_count + 1 == len(self.outer_optimizers)

    def replay_sync(self, record: SyncRecord) -> None:
        metadata = record.metadata
        outer = self.outer_optimizers[self.next_fragment_index]
        packets = record.blobs[1 + len(metadata["pruned"]) :]
        is_plain = metadata["is_plain"]
        mean = self._averager.replay_mean(outer, is_plain, metadata["machines"], packets)
        sync_id, delivered = self.unconfirmed_sync or (None, None)
        update = OuterUpdate(
            mean,
            record.blobs[0].numpy().view(STEP_SCALE_DTYPE).copy(),
            _unpack_masks(record, mean),
            is_plain,
            delivered=delivered if sync_id == metadata["stamp"] else None,
            gradient_samples=np.zeros_like(outer.update_directions),
        )
        self.apply_sync(record, update)

    def get_records_since(self, version: StateVersion) -> list[SyncRecord] | None:
        """Return the syncs after `version`, or None if the log does not reach back to it."""
        starts = [*(record.metadata["before"] for record in self._records), [*self.version[1:]]]
        requested_start = [*version[1:]]
        if requested_start not in starts:
            return None
        return [*self._records][starts.index(requested_start) :]

    def export_state(self) -> list[SyncRecord]:
        """Return a copy of the outer state, one record per slice. All-zero momenta are omitted."""
        records = []
        for outer in self.outer_optimizers:
            for (name, global_weights), step_scale in zip(
                outer.global_weights.items(), outer.step_scales.tolist(), strict=True
            ):
                blobs = [copy_to_host_bytes(global_weights)]
                if outer.momenta[name].any():
                    blobs.append(copy_to_host_bytes(outer.momenta[name]))
                metadata = {"trust": step_scale, "plain_ones": self._plain_sync_count}
                records.append(SyncRecord(metadata, blobs))
        return records

    def import_state(
        self, records: Sequence[SyncRecord], run_id: str, sync_count: int, step: int
    ) -> None:
        """Replace the outer state with the `records` from another machine's `export_state`."""
        remaining_records = iter(records)
        for outer in self.outer_optimizers:
            outer.reset()
            for index, (name, record) in enumerate(
                zip(outer.global_weights, remaining_records, strict=False)
            ):
                outer.step_scales[index] = tuple(record.metadata["trust"])
                for tensor, blob in zip(
                    (outer.global_weights[name], outer.momenta[name]), record.blobs, strict=False
                ):
                    tensor.copy_(blob.clone().view(tensor.dtype).view_as(tensor))
        self.restart(run_id, sync_count, step, records[0].metadata["plain_ones"])


def _unpack_masks(record: SyncRecord, mean: Tensors) -> Tensors:
    masks = {}
    for name, blob in zip(record.metadata["pruned"], record.blobs[1:], strict=False):
        mask = torch.from_numpy(np.unpackbits(blob.numpy(), count=mean[name].numel()))
        masks[name] = mask.to(mean[name].device, torch.bool).view_as(mean[name])
    return masks


def _compute_checksum(outer: OuterOptimizer) -> int:
    return compute_digest(
        compute_checksums([*outer.global_weights.values(), *outer.momenta.values()])
    )
