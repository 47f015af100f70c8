"""The training thread's side of a run with a coordinator. Wall-clock time determines each sync."""

import logging
import time
import uuid
import weakref
from _thread import start_new_thread
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .... import errors
from ....checkpoint import trees
from ....checkpoint.consistency import gather_state_reports
from ....compat.threads import register_exit_callback
from ....exchange.plan import Tensors
from ....network import control
from ....network.reports import gather_reports
from ....network.transport import Transport
from ....network.validation import compute_digest, validate_on_all_ranks
from ..change_detector import EDITED, STEPPED
from ..fragmented_replica import FragmentedReplica
from ..outer import copy_tensors
from ..schedule import RunState
from ..sync import FragmentSnapshot
from ..sync_statistics import SyncMetrics
from .membership import ElasticMembership
from .schedulers import SchedulerSynchronizer
from .sync_log import SyncLog
from .sync_loop import QueuedSnapshot, SyncLoop, TrainingProgress

logger = logging.getLogger("vcllm_comm")

_PROTOCOL = 2
_POLL_SECONDS = 0.25
_FIRST_WARNING_SECONDS = 2.0
_WARNING_INTERVAL_SECONDS = 30.0


class _Command(IntEnum):
    """What a machine's first rank broadcasts to its others, so that timing cannot divide them."""

    CONTINUE = 0
    WAIT = 1
    APPLY_CORRECTION = 2
    RESET_WEIGHTS = 3
    RECOVER = 4
    """Reset the weights, and also any non-finite optimizer state and buffers."""
    APPLY_UNSYNCED = 5
    """Copy the received frozen parameters and buffers into the model."""
    RAISE = 6


class ElasticSchedule:
    """Only a machine's first rank holds the outer state and communicates with other machines."""

    def __init__(self, model: FragmentedReplica, run: RunState, transport: Transport) -> None:
        self._model = model
        self._run = run
        self._transport = transport
        self._local_ranks = model.membership.get_sync_group().all_ranks
        self._is_first_rank = self._local_ranks.rank == 0
        self._sync_log = SyncLog(model.outer_optimizers, model.averager)
        self._latest_run_id = ""
        self._has_joined = self._is_closed = False
        self._steps_since_correction = self._steps_since_snapshot = 0
        self._buffers_at_join: Tensors = {}
        self._schedulers: SchedulerSynchronizer | None = None
        self._sync_loop: SyncLoop | None = None
        with validate_on_all_ranks(self._local_ranks):
            if self._is_first_rank:
                self._connect_to_coordinator()
        self._join_hook = self._register_join_hook()

    @property
    def metrics(self) -> SyncMetrics:
        return self._sync_loop.metrics if self._sync_loop else SyncMetrics(machines=1)

    def describe(self) -> str:
        config = self._model.config
        return (
            f"syncs with the machines at {config.coordinator} every {config.local_steps} steps, "
            f"at {config.bits:g} bits with {self._model.averager.reducer.engine_name}"
        )

    def compute_ring_bytes(self, byte_count: int) -> float:
        return 2 * byte_count * (1 - 1 / max(1, self.metrics.machines))

    def join_run(self) -> None:
        """Wait for the run, or start it, and adopt its weights. Do nothing if already joined."""
        if self._has_joined or self._is_closed:
            return
        model, run = self._model, self._run
        with torch.no_grad(), torch.inference_mode(False):
            with gather_state_reports(self._transport, False) as (report, reports):
                report |= model.starting_weights.create_report()
            if run.steps_since_equal is None:
                model.initialize_global_weights()
                run.steps_since_equal = 0
            if sync_loop := self._sync_loop:
                with self.lock_outer_state():
                    self._sync_log.restart(run.run_id or _create_run_id(), run.sync_count, run.step)
                sync_loop.progress = TrainingProgress([0] * model.fragment_count, step=run.step)
                self._membership.start(was_loaded=bool(run.step) or reports[0]["was_changed"])
                sync_loop.start()
            self._execute_commands(lambda loop: loop.has_joined, apply_while_waiting=False)
            self._buffers_at_join = {
                name: buffer.clone() for name, buffer in model.replica.get_buffers().items()
            }
            self._has_joined = True
        run.run_id = control.all_gather_text(self._transport, self._latest_run_id)[0]
        self._join_hook.remove()

    def leave_run(self) -> None:
        self.wait_for_pending_sync()
        if self._sync_loop:
            self._sync_loop.stop()
            self._sync_log.version = self._sync_log.version._replace(run="")
        self._has_joined = False
        self._join_hook.remove()
        self._join_hook = self._register_join_hook()

    def start(self) -> None:
        self.join_run()
        if self._run.steps_since_equal is None:
            # The global weights persist after `finish`, so a later edit is in the pseudo-gradient.
            self._run.steps_since_equal = 0
            self._model.change_detector.record_step_start()

    def prepare_step(self) -> None:
        self._model.change_detector.record_step_start()
        if self._schedulers is None:
            engine = self._model.replica.engine
            self._schedulers = SchedulerSynchronizer(
                self._run.components, engine.schedulers if engine else ()
            )
        self._schedulers.advance_schedulers(self._run.step, self._run.local_step_count)

    def record_step(self) -> None:
        run, config = self._run, self._model.config
        assert run.steps_since_equal is not None
        run.steps_since_equal += 1
        run.step += 1
        self._model.change_detector.record_changes(STEPPED)
        self._steps_since_correction += 1
        self._steps_since_snapshot += 1
        if self._sync_loop:
            with self.lock_outer_state():
                self._sync_loop.progress.record_step(self._local_ranks.world_size)
        # Training waits if a sync is `local_steps` late, or the machines would drift apart.
        max_steps = self._sync_interval + max(config.local_steps, config.sync_delay)
        self._execute_commands(lambda _: self._steps_since_correction <= max_steps)

    def finish(self) -> None:
        """Deliver all local steps, wait until every machine has, and adopt the global weights."""
        self.join_run()
        self._model.change_detector.record_changes(EDITED)
        sync_log = self._sync_log
        initial_sync_count = sync_log.version.syncs

        def is_finished(sync_loop: SyncLoop) -> bool:
            progress = sync_loop.progress
            if sync_log.syncs_at_full_average > initial_sync_count and progress.total_steps:
                progress.total_steps = 0
                progress.clear_undelivered_steps()
                progress.last_step_time = -float("inf")
                sync_loop.queued_snapshot = None
                sync_log.request_reset()
            progress.is_done = bool(progress.total_steps)
            return not progress.is_done

        self._execute_commands(is_finished)
        self._run.steps_since_equal = None

    def average_copy(self, weights: Tensors) -> None:
        """Leave `weights` unchanged, since other machines may have no such copy."""

    def wait_for_pending_sync(self) -> Tensors:
        """Only refresh `sync_count`, since the sync loop applies each sync atomically."""
        if self._has_joined and self._is_first_rank:
            self._run.sync_count = self._sync_log.version.syncs
        return {}

    def lock_outer_state(self) -> AbstractContextManager[object]:
        return self._sync_log.lock

    def close(self) -> None:
        self._is_closed = True
        self._join_hook.remove()
        if self._sync_loop:
            self._sync_loop.close()

    @property
    def _sync_interval(self) -> float:
        """The nominal number of steps between the syncs of consecutive fragments."""
        return self._model.config.local_steps / self._model.fragment_count

    def _connect_to_coordinator(self) -> None:
        model = self._model
        self._membership = ElasticMembership(
            model.config,
            _get_shared_settings(model),
            self._sync_log,
            self._local_ranks,
            model.replica.get_unsynced_tensors,
        )
        self._sync_loop = sync_loop = SyncLoop(
            model.config, model.replica, self._sync_log, model.averager, self._membership
        )
        register_exit_callback(sync_loop.close)
        weakref.finalize(self, start_new_thread, sync_loop.close, ()).atexit = False
        try:
            self._membership.wait_for_coordinator()
        except BaseException:
            self._membership.close()
            raise

    def _register_join_hook(self) -> RemovableHandle:
        """Join the run before the model's next forward pass with gradients enabled."""
        self_ref = weakref.ref(self)

        @torch.compiler.disable
        def join_before_forward(*_: object) -> None:
            schedule = self_ref()
            if schedule and torch.is_grad_enabled():
                schedule.join_run()

        return self._model.replica.module.register_forward_pre_hook(join_before_forward)

    def _execute_commands(
        self, can_continue: Callable[[SyncLoop], bool], apply_while_waiting: bool = True
    ) -> None:
        """Execute the first rank's commands on all of the machine's ranks, until `CONTINUE`."""
        run = self._run
        next_warning_time = time.monotonic() + _FIRST_WARNING_SECONDS
        while True:
            with self.lock_outer_state():
                command, fragment_index = 0, 0
                if self._sync_loop:
                    command, fragment_index = self._choose_command(
                        self._sync_loop, can_continue, apply_while_waiting
                    )
                message = torch.tensor([command, fragment_index, run.step, run.sync_count])
                if self._local_ranks.world_size > 1:
                    self._local_ranks.broadcast_tensor(0, message)
                command, fragment_index, run.step, run.sync_count = message.tolist()
                self._execute_command(_Command(command), fragment_index)
            if command == _Command.CONTINUE:
                return
            if (
                command == _Command.WAIT
                and self._is_first_rank
                and time.monotonic() > next_warning_time
            ):
                next_warning_time = time.monotonic() + _WARNING_INTERVAL_SECONDS
                if not self._membership.group:
                    logger.warning("vcllm-comm: %s", self._membership.wait_reason)

    def _choose_command(
        self,
        sync_loop: SyncLoop,
        can_continue: Callable[[SyncLoop], bool],
        apply_while_waiting: bool,
    ) -> tuple[int, int]:
        """Return the next command and its fragment index. `WAIT` follows a wait on the lock."""
        sync_log, run = self._sync_log, self._run
        if sync_loop.error:
            return _Command.RAISE, 0
        should_continue = can_continue(sync_loop)
        progress = sync_loop.progress
        # A machine that adopts the run's weights adopts its step too, even if its own is higher.
        run.step = progress.step = max(0 if sync_log.needs_reset else run.step, sync_log.step)
        run.sync_count = sync_log.version.syncs
        self._latest_run_id = sync_log.version.run
        if should_continue or apply_while_waiting:
            if sync_log.needs_reset:
                is_non_finite = sync_loop.has_non_finite_weights
                sync_log.corrections = {}
                sync_log.needs_reset = sync_loop.has_non_finite_weights = False
                progress.clear_undelivered_steps()
                sync_loop.queued_snapshot = None
                return (_Command.RECOVER if is_non_finite else _Command.RESET_WEIGHTS), 0
            if self._membership.pending_unsynced:
                return _Command.APPLY_UNSYNCED, 0
            if sync_log.corrections:
                return _Command.APPLY_CORRECTION, next(iter(sync_log.corrections))
            self._queue_snapshot_if_due(sync_loop, is_waiting=not should_continue)
        if should_continue:
            return _Command.CONTINUE, 0
        start_time = time.monotonic()
        with self._local_ranks.counters.time_stage("stall"):
            sync_log.lock.wait(_POLL_SECONDS)
        progress.last_step_time += time.monotonic() - start_time
        return _Command.WAIT, 0

    def _queue_snapshot_if_due(self, sync_loop: SyncLoop, is_waiting: bool) -> None:
        """The fastest machine queues one every `_sync_interval` steps, and others at that rate."""
        model, sync_log, progress = self._model, self._sync_log, sync_loop.progress
        relative_speed = 1.0
        if progress.step_seconds:
            relative_speed = min(1, sync_loop.min_step_seconds / progress.step_seconds) or 1
        is_due = is_waiting or (
            self._steps_since_snapshot >= round(self._sync_interval * relative_speed)
        )
        needs_snapshot = sync_loop.is_waiting_for_snapshot and not sync_loop.queued_snapshot
        if needs_snapshot and is_due and progress.total_steps:
            model.replica.require_none_unfrozen()
            index = sync_log.next_fragment_index
            snapshot = FragmentSnapshot(
                model.copy_fragment(index), model.change_detector.pop_flags(index).cpu()
            )
            sync_loop.queued_snapshot = QueuedSnapshot(
                snapshot, sync_log.version.syncs, progress.is_done, time.monotonic()
            )
            self._steps_since_snapshot = 0
            sync_log.lock.notify_all()

    def _execute_command(self, command: _Command, fragment_index: int) -> None:
        model = self._model
        if command == _Command.APPLY_CORRECTION:
            correction = self._sync_log.corrections.pop(fragment_index, {})
            model.apply_correction(fragment_index, correction)
            self._steps_since_correction = 0
        elif command in (_Command.RESET_WEIGHTS, _Command.RECOVER):
            if command == _Command.RECOVER:
                self._reset_non_finite_state()
            model.set_weights_and_masters(model.get_global_weights())
            if command == _Command.RECOVER:
                model.master_weights.copy_from_weights()
            model.change_detector.reset_baseline()
            self._steps_since_correction = 0
        elif command == _Command.APPLY_UNSYNCED:
            unsynced = model.replica.get_unsynced_tensors()
            if self._is_first_rank:
                received = self._membership.pending_unsynced
                self._membership.pending_unsynced = {}
                copy_tensors({name: unsynced[name] for name in received}, received)
            model.membership.machine.broadcast_from_each([[*unsynced.values()]])
        elif command == _Command.RAISE:
            self._raise_sync_error()

    def _raise_sync_error(self) -> None:
        """Raise the error of the first rank's sync thread, with its class, on every local rank."""

        def create_error(causes: str) -> Exception:
            error_class = getattr(errors, reports.all[0]["class"], errors.ExchangeError)
            return reports.local_error or error_class(causes)

        with gather_reports(self._local_ranks, create_error) as reports:
            if self._sync_loop and (error := self._sync_loop.error):
                reports.local["class"] = type(error).__name__
                raise error

    def _reset_non_finite_state(self) -> None:
        if self._is_first_rank:
            logger.warning(
                "vcllm-comm: this machine's weights were no longer finite. It continues from the "
                "global weights, and its optimizer's state is reset."
            )
        for component in self._run.components:
            _reset_optimizer_state(component)
        for name, buffer in self._model.replica.get_buffers().items():
            if not buffer.isfinite().all():
                buffer.copy_(self._buffers_at_join[name])


def _create_run_id() -> str:
    """The id starts with the time in milliseconds, so that ids sort by age."""
    return f"{time.time_ns() // 10**6:011x}{uuid.uuid4().hex[:4]}"


def _reset_optimizer_state(component: Any) -> None:
    """If the state has a non-finite value, zero all its tensors. Leave `param_groups` unchanged."""
    _, blocks = trees.split_state_dicts([component.state_dict()], {})
    if all(block.values.isfinite().all() for block in blocks):
        return
    for block in blocks:
        if ".param_groups." not in block.name:
            block.values.detach().zero_()


def _get_shared_settings(model: FragmentedReplica) -> dict[str, Any]:
    """Return the settings that must be equal on every machine of a run."""
    reducer = model.averager.reducer
    settings = reducer.get_shared_settings()
    del settings["coordinator"], settings["offload"]
    unsynced_specs = [
        (name, [*tensor.shape], str(tensor.dtype))
        for name, tensor in model.replica.get_unsynced_tensors().items()
    ]
    return settings | {
        "the protocol of vcllm-comm's release": _PROTOCOL,
        "the device type": reducer.transport.device.type,
        "the digest of frozen parameters' and buffers' shapes": compute_digest(unsynced_specs),
    }
