"""Takes part in the run's syncs on a background thread, even while this machine is not training."""

import math
import threading
import time
from dataclasses import dataclass

import numpy as np
import torch

from ....config import Config
from ....errors import ExchangeError
from ....exchange.plan import Tensors
from ....exchange.rounds.collectives import Transcript
from ....network import control
from ....network.membership import SyncGroup
from ...replica import Replica, average_differing_tensors
from ..averager import Averager
from ..outer import compute_norm
from ..sync import FragmentSnapshot, initialize_sync_thread, sync_fragment
from ..sync_statistics import SyncMetrics
from .membership import ElasticMembership, PeerGroup
from .sync_log import SyncLog

SYNC_STATUS_DTYPE = np.dtype(
    [
        ("undelivered_steps", "<f4"),
        ("total_steps", "<f4"),
        ("step_seconds", "<f4"),
        ("step", "<i8"),
        ("checksum", "<i8"),
        ("is_done", "?"),
        ("expects_snapshot", "?"),
        ("is_overdue", "?"),
        ("needs_new_group", "?"),
    ]
)
"""The status record that each machine all-gathers before a sync."""

_MIN_SNAPSHOT_TIMEOUT_SECONDS = 0.2
_MAX_SNAPSHOT_TIMEOUT_SECONDS = 5.0
_IDLE_SLEEP_SECONDS = 0.1
_STOP_TIMEOUT_SECONDS = 7.0


@dataclass(frozen=True)
class QueuedSnapshot:
    """A snapshot that the training thread has queued for the sync numbered `sync_index`."""

    snapshot: FragmentSnapshot
    sync_index: int
    is_done: bool
    creation_time: float


@dataclass
class TrainingProgress:
    """What the training thread reports to the sync loop."""

    undelivered_steps: list[int]
    """For each fragment, the steps that no sync has delivered, summed over this machine's ranks."""
    total_steps: int = 0
    """The steps since the replicas were last equal, summed over this machine's ranks."""
    step: int = 0
    step_seconds: float = 0.0
    last_step_time: float = -math.inf
    is_done: bool = False
    """Whether the training thread is waiting in `synchronize`."""

    @property
    def is_stepping(self) -> bool:
        return time.monotonic() - self.last_step_time < max(1.0, 3 * self.step_seconds)

    def record_step(self, rank_count: int) -> None:
        now = time.monotonic()
        if self.total_steps:
            # The cap keeps a pause, such as an evaluation, from counting as a slow step.
            seconds = min(now - self.last_step_time, 3 * self.step_seconds or math.inf)
            is_estimate_stale = not self.step_seconds or seconds < self.step_seconds / 3
            self.step_seconds += (seconds - self.step_seconds) / (1 if is_estimate_stale else 4)
        self.last_step_time = now
        self.total_steps += rank_count
        self.undelivered_steps[:] = [count + rank_count for count in self.undelivered_steps]

    def clear_undelivered_steps(self) -> None:
        self.undelivered_steps[:] = [0] * len(self.undelivered_steps)


class SyncLoop:
    """`SyncLog.lock` guards its attributes."""

    def __init__(
        self,
        config: Config,
        replica: Replica,
        sync_log: SyncLog,
        averager: Averager,
        membership: ElasticMembership,
    ) -> None:
        self._config = config
        self._replica = replica
        self._sync_log = sync_log
        self._averager = averager
        self._membership = membership
        self.progress = TrainingProgress([0] * len(sync_log.outer_optimizers))
        self.metrics = SyncMetrics(machines=0)
        self.queued_snapshot: QueuedSnapshot | None = None
        self.is_waiting_for_snapshot = self.has_joined = self.has_non_finite_weights = False
        self.min_step_seconds = 0.0
        """The time per step of the fastest machine that is training, or 0 if none is."""
        self.error: Exception | None = None
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self.queued_snapshot = None
        self.error = None
        self.has_joined = False
        self._thread = threading.Thread(target=self._run_loop, name="vcllm-sync", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Leave between two syncs if possible. Abort after `_STOP_TIMEOUT_SECONDS`."""
        self._membership.is_leaving = True
        with self._sync_log.lock:
            self._sync_log.lock.notify_all()
        if thread := self._thread:
            thread.join(_STOP_TIMEOUT_SECONDS)
            self._membership.abort_connections()
            thread.join(_STOP_TIMEOUT_SECONDS)
        self._thread = None

    def close(self) -> None:
        self.stop()
        self._membership.close()

    def _run_loop(self) -> None:
        initialize_sync_thread(self._averager.reducer.transport.device)
        try:
            while peers := self._membership.form_group():
                try:
                    self._sync_with_peers(peers)
                    self._membership.leave_group()
                except ExchangeError as error:
                    self._membership.handle_failure(error)
        except Exception as error:
            self.error = error
        finally:
            self._membership.is_leaving = True
            self.is_waiting_for_snapshot = False
            self._membership.leave_group()

    def _sync_with_peers(self, peers: PeerGroup) -> None:
        """Run syncs until some machine needs a new group."""
        sync_log, transport = self._sync_log, peers.transport
        assert transport is not None
        self._averager.connect(SyncGroup(0, transport.world_size, 1, transport, transport))
        with sync_log.lock:
            # Tiles have new owners. The inner optimizers relearn the dropped residuals.
            for outer in sync_log.outer_optimizers:
                outer.mean_residuals = {}
            self.has_joined = True
            sync_log.lock.notify_all()
        while True:
            queued, local_status = self._wait_for_snapshot(peers)
            wait_for_statuses = control.start_all_gather_bytes(transport, local_status.tobytes())
            statuses = np.frombuffer(b"".join(wait_for_statuses()), SYNC_STATUS_DTYPE)
            if len(set(statuses["checksum"])) > 1:
                raise ExchangeError("the machines' global weights differ")
            if statuses["needs_new_group"].any():
                return
            step_seconds = statuses["step_seconds"][statuses["step_seconds"] > 0]
            self.min_step_seconds = float(step_seconds.min()) if len(step_seconds) else 0.0
            is_plain = bool(statuses["is_done"].all())
            step_counts = statuses["total_steps" if is_plain else "undelivered_steps"].astype(float)
            expects_snapshot = statuses["expects_snapshot"].any()
            if step_counts.any() and (statuses["is_overdue"].any() or not expects_snapshot):
                weight = step_counts[transport.rank] * len(statuses) / step_counts.sum()
                generation = self._membership.local_status.generation
                group = SyncGroup(generation, len(statuses), weight, transport, transport)
                self._run_sync(group, queued if weight else None, statuses, is_plain)
            elif not expects_snapshot:
                time.sleep(_IDLE_SLEEP_SECONDS)

    def _wait_for_snapshot(self, peers: PeerGroup) -> tuple[QueuedSnapshot | None, np.ndarray]:
        """Wait for the training thread's snapshot for one sync period, clamped to 0.2-5 s.

        Return the snapshot or None, and this machine's status record.
        """
        sync_log, progress, membership = self._sync_log, self.progress, self._membership
        period_seconds = self._config.local_steps * (self.min_step_seconds or progress.step_seconds)
        timeout = min(
            _MAX_SNAPSHOT_TIMEOUT_SECONDS, max(_MIN_SNAPSHOT_TIMEOUT_SECONDS, period_seconds)
        )

        def is_snapshot_expected() -> bool:
            return not self.queued_snapshot and (progress.is_done or progress.is_stepping)

        def should_regroup() -> bool:
            return membership.is_leaving or membership.has_joining_member or peers.is_closed

        with sync_log.lock:
            queued = self.queued_snapshot
            if queued and (queued.sync_index != sync_log.version.syncs or sync_log.needs_reset):
                self.queued_snapshot = queued = None
            self.is_waiting_for_snapshot = True
            sync_log.lock.notify_all()
            sync_log.lock.wait_for(lambda: not is_snapshot_expected() or should_regroup(), timeout)
            self.is_waiting_for_snapshot = False
            queued = self.queued_snapshot
            if queued and not math.isfinite(compute_norm(queued.snapshot.weights)):
                self.queued_snapshot = queued = None
                self.has_non_finite_weights = True
                sync_log.request_reset()
            status = np.zeros((), SYNC_STATUS_DTYPE)
            status["step"] = sync_log.step if sync_log.needs_reset else progress.step
            status["checksum"] = sync_log.version.checksum
            status["step_seconds"] = progress.step_seconds * progress.is_stepping
            status["expects_snapshot"] = is_snapshot_expected()
            status["needs_new_group"] = should_regroup()
            status["is_done"] = queued.is_done if queued else not progress.total_steps
            if queued:
                index = sync_log.next_fragment_index
                status["undelivered_steps"] = progress.undelivered_steps[index]
                status["total_steps"] = progress.total_steps
                status["is_overdue"] = time.monotonic() - queued.creation_time > period_seconds
        return queued, status

    def _run_sync(
        self, group: SyncGroup, queued: QueuedSnapshot | None, statuses: np.ndarray, is_plain: bool
    ) -> None:
        sync_log = self._sync_log
        local_status = statuses[group.cross_machine.rank]
        index = sync_log.next_fragment_index
        outer = sync_log.outer_optimizers[index]
        sync_id = [group.generation, sync_log.version.syncs]
        with sync_log.lock:
            self.queued_snapshot = None
        if queued:
            snapshot = queued.snapshot
            sync_log.unconfirmed_sync = (sync_id, snapshot.weights)
        else:
            # This machine has weight 0, and takes part with a pseudo-gradient of zero.
            flags = torch.zeros(2, len(outer.specs), dtype=torch.bool)
            snapshot = FragmentSnapshot(outer.copy_to_device(outer.global_weights), flags)
            sync_log.unconfirmed_sync = None
        transcript = Transcript()
        result = sync_fragment(
            group,
            self._averager,
            outer,
            snapshot,
            contributor_count=int(np.count_nonzero(statuses["undelivered_steps"])) or 1,
            step_seconds=local_status["step_seconds"],
            is_plain=is_plain,
            transcript=transcript,
        )
        metadata = {
            "stamp": sync_id,
            "is_plain": is_plain,
            "machines": group.machine_count,
            "step": int(statuses["step"].max()),
        }
        record = sync_log.create_record(metadata, result.update, transcript.list_packets())
        unsynced_means: Tensors = {}
        if sync_log.is_full_average_end(is_plain):
            unsynced_means = average_differing_tensors(
                group.cross_machine, self._replica.get_unsynced_tensors()
            )
        with sync_log.lock:
            sync_log.apply_sync(record, result.update)
            self._membership.pending_unsynced |= unsynced_means
            self.progress.undelivered_steps[index] -= int(local_status["undelivered_steps"])
            self._membership.failure_count = 0
            self.metrics = result.statistics.compute_metrics()
            sync_log.lock.notify_all()
