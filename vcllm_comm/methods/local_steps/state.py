"""`LocalState`: what `register` returns under `local_steps`."""

import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from ...checkpoint import distributed
from ...checkpoint.files import Checkpoint
from ...checkpoint.state import RankLayout, RankState, copy_to_host
from ...compat import foreach
from ...config import Config
from ...errors import ConfigError
from ...exchange.plan import Tensors
from ...network import connect, control
from ...network.machine_group import MachineGroup
from ...network.membership import FixedMembership
from ...network.transport import Transport
from ...network.validation import find_differing_tensors, validate_on_all_ranks
from ...parameters import unwrap_optimizer
from ...stats import Stats
from ..adapter import Adapter
from ..base import StateReader, SyncMethod
from ..initial_weights import InitialWeights
from ..replica import Replica, as_real
from . import loading, saving
from .averager import Averager
from .change_detector import EDITED
from .elastic.schedule import ElasticSchedule
from .fixed_schedule import FixedSchedule
from .fragmented_replica import FragmentedReplica
from .schedule import RunState, SyncSchedule
from .step_counter import StepCounter
from .sync import average_uncompressed


class LocalState(SyncMethod):
    """One rank's shard of the outer optimizer under `local_steps`, and its statistics.

    Get one from `register`, or as `engine.vcllm` under DeepSpeed, rather than building it yourself.

    With a `coordinator`, the job is one machine of a run that others may join and leave. It joins
    on first use, so that a script can load a checkpoint before that.

    Args:
        adapter: The model's framework.
        config: The settings, with `local_steps` above 1.
        transport: The connection to the ranks that hold copies of the same weights.
        optimizer: The optimizer whose steps count.
    """

    machine: MachineGroup
    logged_fields = (
        *SyncMethod.logged_fields,
        "stall_seconds",
        "machines",
        "drift",
        "outer_step",
        "outer_trust",
        "late_machine",
    )

    def __init__(
        self, adapter: Adapter, config: Config, transport: Transport, optimizer: Any
    ) -> None:
        if config.coordinator and transport.shard_transport:
            raise ConfigError("A coordinator does not work with FSDP2. Use DDP on each machine.")
        if config.coordinator:
            transport = connect.create_single_machine_transport(transport)
        self._run_state = RunState()
        super().__init__(config, transport)
        with validate_on_all_ranks(transport) as shared_settings:
            self._replica = replica = adapter.create_replica(config)
            if replica.engine is None:
                unwrap_optimizer(optimizer, replica.trained_parameters.values())
            if any(weight.device != transport.device for weight in replica.get_weights().values()):
                raise ConfigError(
                    f"local_steps needs the weights on {transport.device}. Remove the offload "
                    "policy; offload=True keeps the outer optimizer's state in host memory."
                )
            averager = Averager(replica.get_specs(), config, transport)
            shared_settings.update(averager.reducer.get_shared_settings())
        membership = FixedMembership(transport)
        self.machine = membership.machine
        averager.connect(membership.get_sync_group())
        averager.reducer.codec_choice.retain_sessions()
        self._model = FragmentedReplica(replica, config, membership, averager)
        schedule_class = ElasticSchedule if config.coordinator else FixedSchedule
        self._schedule: SyncSchedule = schedule_class(self._model, self._run_state, transport)

        replica_ranks = [transport.global_ranks[rank] for rank in self.machine.ranks]
        by_shard = (
            control.all_gather_json(transport.shard_transport, replica_ranks)
            if transport.shard_transport
            else [replica_ranks]
        )
        self._machine_ranks = tuple(sorted(rank for ranks in by_shard for rank in ranks))
        self._shard_count = len(by_shard)

        self._stashed_weights: list[Tensors] | None = None
        """This rank's slices of the local weights, while the model holds the global weights."""
        self._stashed_buffers: Tensors = {}
        self._step_counter = StepCounter(self._prepare_step, self._record_step, self.synchronize)
        self._run_state.components = [replica.engine]
        self._remove_step_hook: Callable[[], None] = lambda: None
        self._detach_adapter = adapter.reduce_within_machine(self.machine, self._step_counter)
        self.attach_optimizers([optimizer], (), None)
        self.bind_modules(replica.module)
        distributed.LOCAL_STATES.add(self)
        if config.coordinator:
            self.seed = control.all_gather_int(transport, secrets.randbits(31))[0]

    @property
    def run_id(self) -> str:
        return self._run_state.run_id

    @run_id.setter
    def run_id(self, run_id: str) -> None:
        self._run_state.run_id = run_id

    @property
    def step(self) -> int:
        """The run's step. With a coordinator it is the fastest machine's, and may skip values."""
        self.join_run()
        return self._run_state.step

    @property
    def has_local_weights(self) -> bool:
        return self._run_state.steps_since_equal is not None

    def has_reached_step(self, step: float) -> bool:
        return bool(self.config.coordinator) and 0 < step <= self.step

    def join_run(self) -> None:
        """With a coordinator, join the run if needed and adopt its weights. All ranks call it."""
        self._schedule.join_run()

    def synchronize(self) -> None:
        """Finish the pending sync and average what remains, so that the replicas are equal.

        Call it on every rank, between steps. It waits until every machine has called it. Training
        may continue afterwards.
        """
        self._step_counter.flush_pending_step()
        self.require_open()
        self._schedule.finish()
        self._mark_replicas_equal()

    @contextmanager
    def shared_weights(self, *, skip_collectives: bool = False) -> Iterator[None]:
        """A block in which the model has the global weights, to evaluate or save it.

        Enter it on every rank, between steps. Training continues as if there had been no block.

        Args:
            skip_collectives: Set this if other machines might not enter the block. Buffers then
                keep this machine's values instead of being averaged.
        """
        self.join_run()
        self._step_counter.flush_pending_step()
        if not self.has_local_weights or self._stashed_weights is not None:
            yield
            return
        self.require_open()
        self._schedule.wait_for_pending_sync()
        model = self._model
        self._stashed_weights = [
            {name: copy_to_host(view) for name, view in views.items()}
            for views in model.iterate_views()
        ]
        buffers = (
            {}
            if skip_collectives
            else find_differing_tensors(self.transport, self._replica.get_buffers())
        )
        self._stashed_buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        try:
            with self._schedule.lock_outer_state():
                model.set_weights(model.get_global_weights())
            average_uncompressed(self.transport, buffers)
            yield
        finally:
            model.set_weights(self._stashed_weights)
            foreach.copy([*buffers.values()], [*self._stashed_buffers.values()])
            self._stashed_weights = None
            self._stashed_buffers = {}

    def stats(self) -> Stats:
        """Return this rank's statistics, without communicating or waiting for a sync."""
        stats = self._model.averager.reducer.get_stats()
        step_count = self._run_state.local_step_count
        weight_bytes = sum(weight.nbytes for weight in self._replica.get_weights().values())
        uncompressed_bytes = round(step_count * self._schedule.compute_ring_bytes(weight_bytes))
        overall_ratio = 1.0
        if stats.bytes_sent:
            other_bytes = stats.other_bytes_sent
            overall_ratio = (uncompressed_bytes + other_bytes) / (stats.bytes_sent + other_bytes)
        return replace(
            stats,
            **asdict(self._schedule.metrics),
            steps=step_count,
            compressed_steps=step_count,
            uncompressed_bytes=uncompressed_bytes,
            overall_ratio=overall_ratio,
        )

    def describe(self) -> str:
        return self._schedule.describe()

    def attach_optimizers(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        """Count the last optimizer's steps through a hook, which also keeps this state alive."""
        self._step_counter.is_paused = False
        if self._replica.engine is not None:
            return
        trained = self._replica.trained_parameters
        inner_optimizers = [
            unwrap_optimizer(optimizer, trained.values()) for optimizer in optimizers
        ]
        self._run_state.components = [*inner_optimizers, *schedulers, *filter(None, [scaler])]
        self._model.master_weights.watch_optimizers(inner_optimizers)
        last_optimizer = inner_optimizers[-1]
        self._step_counter.parameters = [
            parameter for group in last_optimizer.param_groups for parameter in group["params"]
        ]
        self._remove_step_hook()
        handle = last_optimizer.register_step_post_hook(
            lambda *_: self._step_counter.record_optimizer_step()
        )
        self._remove_step_hook = handle.remove

    def finish_run(self) -> None:
        self.synchronize()
        self._step_counter.is_paused = True

    def synchronize_copy(self, copy: nn.Module) -> None:
        targets = Replica(
            copy, {}, ignored_names=self._replica.ignored_names
        ).get_unsynced_tensors()
        tensors = {name: tensor.to(self.transport.device) for name, tensor in targets.items()}
        weights = {name: tensors[name] for name in self._replica.trained_parameters}
        if find_differing_tensors(self.transport, weights):
            self._schedule.average_copy({name: as_real(weights[name]) for name in weights})
        average_uncompressed(self.transport, tensors)
        foreach.copy([*targets.values()], [*tensors.values()])

    def _prepare_step(self) -> None:
        self.require_open()
        self._schedule.start()
        self._schedule.prepare_step()

    def _record_step(self) -> None:
        self.require_open()
        self._schedule.start()
        self._schedule.record_step()
        self._run_state.local_step_count += 1

    def _mark_replicas_equal(self) -> None:
        self._model.starting_weights = InitialWeights(self._replica)
        self._step_counter.reset()

    @property
    def _rank_layout(self) -> RankLayout:
        return RankLayout(
            self.transport.global_rank,
            self.transport.world_size * self._shard_count,
            self._shard_count,
            self._machine_ranks,
            self.machine.replica_index,
            self.machine.size,
        )

    def _create_snapshot(self) -> RankState:
        self._step_counter.flush_pending_step()
        if self.has_local_weights and self._stashed_weights is None:
            self._model.change_detector.record_changes(EDITED)
        weights = self._stashed_weights or [*self._model.iterate_views()]
        buffers = {**self._replica.get_buffers(), **self._stashed_buffers}
        with self._schedule.lock_outer_state():
            correction = self._schedule.wait_for_pending_sync()
            return saving.create_rank_state(
                self._model, self._run_state, self._rank_layout, weights, buffers, correction
            )

    def _restore_state(
        self,
        read_states: StateReader,
        advice: str,
        skip_collectives: bool,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._schedule.leave_run()
        self._step_counter.flush_pending_step()
        self._schedule.wait_for_pending_sync()
        if loading.restore_run(
            self._model, self._run_state, self._rank_layout, read_states, advice
        ):
            self._mark_replicas_equal()
            return
        self._run_state.step = (checkpoint and checkpoint.trainer_step) or 0
        self._step_counter.reset()
        if checkpoint:
            warnings.warn(
                f"{checkpoint.get_path(f'rank{self._rank_layout.rank}')} is missing, on every "
                "machine. Training continues from the checkpoint's model, without the outer "
                "momentum.",
                stacklevel=3,
            )

    def _close(self) -> None:
        self._remove_step_hook()
        self._model.master_weights.close()
        self._detach_adapter()
        self._schedule.close()
        self._model.averager.close()
        self._model.membership.close()
        self.transport.close()
        distributed.LOCAL_STATES.discard(self)
