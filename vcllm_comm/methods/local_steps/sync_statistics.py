"""The per-slice statistics that machines all-gather in each sync, in addition to its packets."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import torch

from ...exchange.plan import Tensors
from ...kernels.transfers import to_memoryview
from ...network import control
from ...network.membership import SyncGroup
from .change_detector import EDITED, STEPPED
from .outer import OuterOptimizer, compute_norm
from .step_scale import STEP_SCALE_DTYPE, sample_tensors

# A machine is reported as `late_machine` if its step time exceeds the median by this factor.
_LATE_STEP_TIME_RATIO = 1.1


@dataclass(frozen=True)
class SyncMetrics:
    """The fields of `Stats` that describe the latest sync."""

    machines: int
    drift: float = 0.0
    outer_step: float = 0.0
    outer_trust: float = 0.0
    late_machine: int = -1


class SyncStatistics:
    """Turns `weights` into the pseudo-gradient in place, and starts all-gathering its statistics.

    Every machine receives the same records, so all derive bit-identical step scales and masks.
    """

    def __init__(
        self,
        group: SyncGroup,
        outer: OuterOptimizer,
        weights: Tensors,
        change_flags: torch.Tensor,
        step_seconds: float = 0.0,
    ) -> None:
        self._group = group
        self._outer = outer
        record = np.zeros((), _create_record_dtype(len(outer.specs)))
        record["change_flags"] = change_flags.cpu().numpy()
        record["step_seconds"] = step_seconds
        self._zero_masks = outer.find_zero_masks(weights, record["change_flags"][EDITED])
        for index, spec in enumerate(outer.specs):
            if spec.name in self._zero_masks:
                mask = self._zero_masks[spec.name].view(torch.uint8).view(-1)
                record["mask_checksums"][index] = zlib.crc32(to_memoryview(mask)) or 1
        outer.subtract_global_weights(weights)
        self.gradient_samples = sample_tensors(weights)
        projections = [outer.projections, outer.compute_projections(self.gradient_samples)]
        record["projections"] = group.weight * np.stack(projections)
        record["step_scales"] = outer.step_scales
        record["gradient_norm"] = compute_norm(weights)
        self._record_dtype = record.dtype
        self._wait_for_records = control.start_all_gather_bytes(
            group.cross_machine, record.tobytes()
        )

    @cached_property
    def records(self) -> np.ndarray:
        """One record for each machine. The first access waits for the all-gather."""
        return np.frombuffer(b"".join(self._wait_for_records()), self._record_dtype)

    @cached_property
    def step_scales(self) -> np.ndarray:
        """The step scales for this sync. A machine that lost its own gets them from the others."""
        records = self.records
        scales = np.zeros(len(self._outer.specs), STEP_SCALE_DTYPE)
        scales["scale"] = records["step_scales"]["scale"].min(0)
        scales["cooldown_syncs"] = records["step_scales"]["cooldown_syncs"].max(0)
        before, after = sum(records["projections"].astype(float), np.zeros((2, len(scales))))
        is_edited, is_stepped = records["change_flags"].max(0)[[EDITED, STEPPED]]
        return self._outer.compute_step_scales(scales, before, after, is_edited, is_stepped)

    @cached_property
    def pruned_masks(self) -> Tensors:
        """The masks of zeros that are identical on every machine."""
        checksums = self.records["mask_checksums"]
        is_identical = (checksums == checksums[0]).all(0) & (checksums[0] != 0)
        specs = compress(self._outer.specs, is_identical)
        return {spec.name: self._zero_masks[spec.name] for spec in specs}

    def compute_metrics(self) -> SyncMetrics:
        """Call it after the sync's result has been applied to the outer optimizer."""
        records, outer = self.records, self._outer
        rms_gradient_norm = float(np.sqrt(np.square(records["gradient_norm"].astype(float)).mean()))
        sizes = [spec.size for spec in outer.specs]
        step_seconds = records["step_seconds"]
        median_seconds = np.sort(step_seconds)[(len(step_seconds) - 1) // 2]
        slowest_rank = self._group.cross_machine.global_ranks[step_seconds.argmax()]
        is_late = step_seconds.max() > _LATE_STEP_TIME_RATIO * median_seconds
        return SyncMetrics(
            machines=self._group.machine_count,
            drift=rms_gradient_norm / (compute_norm(outer.global_weights) or 1),
            outer_step=outer.last_update_norm / (rms_gradient_norm or 1),
            outer_trust=float(self.step_scales["scale"] @ sizes / max(1, sum(sizes))),
            late_machine=slowest_rank if is_late else -1,
        )


def _create_record_dtype(slice_count: int) -> np.dtype:
    return np.dtype(
        [
            ("gradient_norm", "<f4"),
            ("step_seconds", "<f4"),
            ("projections", "<f4", (2, slice_count)),
            ("mask_checksums", "<u4", (slice_count,)),
            ("step_scales", STEP_SCALE_DTYPE, (slice_count,)),
            ("change_flags", "?", (2, slice_count)),
        ]
    )
