"""The interface between `LocalState` and its schedule, and the run state that they share."""

from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...exchange.plan import Tensors
from .sync_statistics import SyncMetrics


@dataclass(frozen=True)
class PendingSync:
    """A sync that has started, and whose correction has not been applied."""

    fragment_index: int
    correction: Future[Tensors | None]
    apply_at_step: int
    """The value of `RunState.steps_since_equal` at which to apply the correction."""


@dataclass
class RunState:
    """A run's counters and inner training state. Only the training thread uses it."""

    run_id: str = ""
    step: int = 0
    """The run's step, including those before a resume."""
    local_step_count: int = 0
    """The number of steps that this process has taken."""
    steps_since_equal: int | None = None
    """Steps since the replicas were last equal, or None until the schedule starts again."""
    sync_count: int = 0
    """The number of syncs that have started, which is the same on every rank."""
    pending_sync: PendingSync | None = None
    components: list[Any] = field(default_factory=list)
    """The inner optimizers, learning-rate schedulers and loss scaler, or the framework's engine."""


class SyncSchedule(Protocol):
    """Decides when fragments are synced and when corrections are applied.

    `FixedSchedule` follows the step count, so its results are bit-reproducible. `ElasticSchedule`
    follows wall-clock time. Every rank calls the methods on its training thread.
    """

    @property
    def metrics(self) -> SyncMetrics: ...

    def describe(self) -> str:
        """Return the text for `SyncMethod.describe`."""

    def compute_ring_bytes(self, byte_count: int) -> float:
        """Return the bytes that this rank would send in an uncompressed ring all-reduce."""

    def join_run(self) -> None:
        """Join a run that other jobs may have started, and adopt its weights and step."""

    def leave_run(self) -> None:
        """Undo `join_run` before a checkpoint is loaded."""

    def start(self) -> None:
        """Start counting `steps_since_equal`, unless it is counted already."""

    def prepare_step(self) -> None:
        """Call it after `start`, before a step changes the weights. It may be repeated."""

    def record_step(self) -> None:
        """Count an inner step, applied or skipped, and start or apply the syncs that are due."""

    def finish(self) -> None:
        """Deliver all remaining pseudo-gradients, so that the replicas are equal."""

    def average_copy(self, weights: Tensors) -> None:
        """Overwrite a copy of the trained weights with its mean over machines, if possible."""

    def wait_for_pending_sync(self) -> Tensors:
        """Block until the pending sync has updated the global weights.

        Return its unapplied correction by parameter name, or `{}` if no sync is pending.
        """

    def lock_outer_state(self) -> AbstractContextManager[object]:
        """Return a context in which, after `wait_for_pending_sync`, no outer optimizer changes."""

    def close(self) -> None:
        """Stop the schedule's threads."""
