"""One sync of one fragment, as both schedules run it.

`sync_fragment` communicates, and `apply_update` then changes the global weights. They are separate,
so that a schedule can apply the update under a lock, or replay one that it did not take part in.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ...compat import foreach
from ...exchange.plan import Tensors
from ...exchange.rounds.collectives import Transcript
from ...network.membership import SyncGroup
from ...network.transport import Transport
from ..replica import average_differing_tensors
from .averager import Averager
from .outer import OuterOptimizer, add_tensors, compute_boost, zero_masked
from .sync_statistics import SyncStatistics


@dataclass(frozen=True)
class FragmentSnapshot:
    """A copy of this rank's slices of one fragment. A sync overwrites `weights`."""

    weights: Tensors
    change_flags: torch.Tensor
    """The slices' flags from `WeightChangeDetector`."""


@dataclass(frozen=True)
class OuterUpdate:
    """The input of `apply_update`. The first four fields are equal on every machine."""

    mean: Tensors
    step_scales: np.ndarray
    pruned_masks: Tensors
    is_plain: bool
    """Whether `mean` is added to the global weights directly, without an outer step."""
    delivered: Tensors | None
    """The part of this machine's pseudo-gradient that `mean` includes, if it contributed."""
    gradient_samples: np.ndarray
    """Samples of this machine's pseudo-gradient."""


@dataclass(frozen=True)
class SyncResult:
    update: OuterUpdate
    statistics: SyncStatistics


def sync_fragment(
    group: SyncGroup,
    averager: Averager,
    outer: OuterOptimizer,
    snapshot: FragmentSnapshot,
    *,
    contributor_count: int,
    step_seconds: float,
    is_plain: bool = False,
    transcript: Transcript | None = None,
) -> SyncResult:
    """Average a fragment's pseudo-gradient over `group`. Every rank of it must call this.

    Args:
        contributor_count: The number of machines with a pseudo-gradient, which sets the boost.
        step_seconds: This machine's time per step, for the `late_machine` metric.
        is_plain: Whether to compute the unboosted mean, as when training ends.
        transcript: Receives the mean's packets, from which an absent machine can replay the sync.
    """
    outer.boost = compute_boost(outer.config, contributor_count)
    statistics = SyncStatistics(group, outer, snapshot.weights, snapshot.change_flags, step_seconds)
    pseudo_gradient = snapshot.weights
    if is_plain:
        mean = averager.compute_plain_mean(
            group, outer, pseudo_gradient, flush_residuals=True, transcript=transcript
        )
    else:
        mean = averager.compute_boosted_mean(group, outer, pseudo_gradient, statistics, transcript)
    update = OuterUpdate(
        mean,
        statistics.step_scales,
        statistics.pruned_masks,
        is_plain,
        delivered=pseudo_gradient if group.weight else None,
        gradient_samples=statistics.gradient_samples,
    )
    return SyncResult(update, statistics)


def apply_update(outer: OuterOptimizer, update: OuterUpdate) -> Tensors:
    """Update the global weights, and return the correction to add to the local weights.

    The correction is the global weights' change minus `update.delivered`. It overwrites
    `update.mean`.
    """
    correction = update.mean
    if update.is_plain:
        outer.apply_plain_mean(correction, update.pruned_masks)
    else:
        outer.step(correction, update.step_scales, update.pruned_masks)
        outer.record_update(update.gradient_samples, correction)
    if update.delivered is not None:
        add_tensors(correction, update.delivered, -1)
    zero_masked(correction, update.pruned_masks)
    return correction


def average_uncompressed(transport: Transport, tensors: Tensors) -> None:
    """Overwrite the `tensors` that differ between ranks with their means. It is a collective."""
    means = average_differing_tensors(transport, tensors)
    foreach.copy([tensors[name] for name in means], [*means.values()])


def initialize_sync_thread(device: torch.device) -> None:
    """Apply PyTorch's thread count, and set `device` so that no CUDA context opens on GPU 0."""
    torch.init_num_threads()
    if device.type == "cuda":
        torch.cuda.set_device(device)
