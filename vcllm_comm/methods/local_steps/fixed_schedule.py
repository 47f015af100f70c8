"""The schedule for a fixed set of machines. The step count alone determines each sync."""

import math
import time
import uuid
from contextlib import AbstractContextManager, nullcontext

from ...checkpoint.consistency import gather_state_reports
from ...exchange.plan import Tensors
from ...network import control, traffic
from ...network.transport import Transport
from .background import BackgroundSync
from .change_detector import EDITED, STEPPED
from .fragmented_replica import FragmentedReplica
from .schedule import PendingSync, RunState
from .sync import FragmentSnapshot, average_uncompressed
from .sync_statistics import SyncMetrics


class FixedSchedule:
    """Syncs the fragments in rotation, and applies each correction `sync_delay` steps later."""

    def __init__(self, model: FragmentedReplica, run: RunState, transport: Transport) -> None:
        self._model = model
        self._run = run
        self._transport = transport
        self._all_ranks = model.membership.get_sync_group().all_ranks
        self._background = BackgroundSync(model.averager, model.membership, transport)
        self._step_timer = _StepTimer(model.averager.reducer.transport)

    @property
    def metrics(self) -> SyncMetrics:
        return self._background.metrics

    def describe(self) -> str:
        model = self._model
        config, count = model.config, model.fragment_count
        return (
            f"syncs {model.membership.get_sync_group().machine_count} machines every "
            f"{config.local_steps} steps, in {count} fragment{'s' * (count > 1)}, at "
            f"{config.bits:g} bits with {model.averager.reducer.engine_name}"
        )

    def compute_ring_bytes(self, byte_count: int) -> float:
        return traffic.compute_ring_bytes(self._all_ranks, byte_count)

    def join_run(self) -> None:
        """Do nothing, since this job is the whole run."""

    def leave_run(self) -> None:
        """Do nothing, since this job is the whole run."""

    def start(self) -> None:
        self._start(is_done=False)

    def prepare_step(self) -> None:
        self._model.change_detector.record_step_start()

    def record_step(self) -> None:
        run, config = self._run, self._model.config
        assert run.steps_since_equal is not None
        run.steps_since_equal += 1
        self._model.change_detector.record_changes(STEPPED)
        if run.pending_sync and run.pending_sync.apply_at_step == run.steps_since_equal:
            self._apply_pending_sync()
        count = self._model.fragment_count
        step_in_period = math.ceil((run.sync_count % count + 1) * config.local_steps / count)
        if (run.steps_since_equal - step_in_period) % config.local_steps == 0:
            self._start_sync(run.steps_since_equal + config.sync_delay, is_done=False)
        run.step += 1

    def finish(self) -> None:
        replica = self._model.replica
        if self._start(is_done=True):
            self._average_trained_weights()
            self._run.step = max(control.all_gather_int(self._transport, self._run.step))
            average_uncompressed(self._transport, replica.get_frozen_weights())
        average_uncompressed(self._transport, replica.get_buffers())

    def average_copy(self, weights: Tensors) -> None:
        model = self._model
        for index, outer in enumerate(model.outer_optimizers):
            views = model.select_views(index, weights)
            flags = model.change_detector.flags[index]
            self._background.average_weights(outer, views, flags, views, flush_residuals=False)
            model.broadcast_fragment(index, weights)

    def wait_for_pending_sync(self) -> Tensors:
        self._background.raise_if_failed()
        if self._run.pending_sync is None:
            return {}
        return self._background.wait(self._run.pending_sync.correction) or {}

    def lock_outer_state(self) -> AbstractContextManager[object]:
        return nullcontext()

    def close(self) -> None:
        self._background.close()

    def _start(self, is_done: bool) -> bool:
        """Initialize the global weights if needed. Return False if every rank passed `is_done`.

        They are not initialized until training starts, since a script may load or edit weights.
        """
        model, run = self._model, self._run
        self._background.raise_if_failed()
        if run.steps_since_equal is not None:
            return True
        with gather_state_reports(self._all_ranks, False) as (report, reports):
            has_moments = not run.run_id and any(
                getattr(component, "state", None) for component in run.components
            )
            report |= model.starting_weights.create_report(has_moments)
            report |= {"run": run.run_id or uuid.uuid4().hex[:12], "is_done": is_done}
        with model.master_weights.propagate_changes(model.replica.trained_parameters):
            model.starting_weights.reconcile_weights(reports, self._transport)
        run.run_id = reports[0]["run"]
        if all(report["is_done"] for report in reports):
            return False
        model.initialize_global_weights()
        run.steps_since_equal = 0
        self._step_timer.update_mean(0)
        return True

    def _average_trained_weights(self) -> None:
        """A machine that is done early takes part in the others' syncs until all are done."""
        model, run = self._model, self._run
        model.change_detector.record_changes(EDITED)
        self._apply_pending_sync()
        self._start_sync(0, is_done=True)
        while self._apply_pending_sync():
            self._start_sync(0, is_done=True)
        for index, views in enumerate(model.iterate_views()):
            outer = model.outer_optimizers[index]
            flags = model.change_detector.pop_flags(index)
            self._background.average_weights(
                outer, views, flags, outer.global_weights, flush_residuals=True
            )
        model.set_weights_and_masters(model.get_global_weights())
        # The last `_start_sync` only detected that all ranks were done, so it is not counted.
        count = model.fragment_count
        run.sync_count = math.ceil((run.sync_count - 1) / count) * count
        run.steps_since_equal = None

    def _start_sync(self, apply_at_step: int, is_done: bool) -> None:
        model, run = self._model, self._run
        model.replica.require_none_unfrozen()
        index = run.sync_count % model.fragment_count
        weights = model.copy_fragment(index)
        if is_done:
            # If all ranks are done, this sync is skipped and the final average needs the flags.
            flags = model.change_detector.flags[index].clone()
        else:
            flags = model.change_detector.pop_flags(index)
        step_seconds = self._step_timer.update_mean(run.steps_since_equal or 0)
        correction = self._background.start_sync(
            model.outer_optimizers[index], FragmentSnapshot(weights, flags), step_seconds, is_done
        )
        run.pending_sync = PendingSync(index, correction, apply_at_step)
        run.sync_count += 1

    def _apply_pending_sync(self) -> bool:
        """Wait for the pending sync and apply its correction. Return False if there was none."""
        pending_sync = self._run.pending_sync
        if pending_sync is None:
            return False
        self._run.pending_sync = None
        correction = self._background.wait(pending_sync.correction)
        if correction is None:
            return False
        self._model.apply_correction(pending_sync.fragment_index, correction)
        return True


class _StepTimer:
    """Measures this machine's time per step, excluding `stall_seconds`."""

    def __init__(self, transport: Transport) -> None:
        self._counters = transport.counters
        self._last_time = 0.0
        self._last_step = 0
        self._mean_seconds = 0.0

    def update_mean(self, step: int) -> float:
        """Include the steps since the last call, and return the moving average in seconds."""
        now = time.monotonic() - self._counters["stall_seconds"]
        if step > self._last_step:
            seconds = (now - self._last_time) / (step - self._last_step)
            self._mean_seconds += (seconds - self._mean_seconds) / (4 if self._mean_seconds else 1)
        self._last_time = now
        self._last_step = step
        return self._mean_seconds
