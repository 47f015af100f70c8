"""Connects one training run to a `SyncMethod`: registration, checkpoints and logged metrics."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import fields
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..checkpoint import distributed
from ..checkpoint.consistency import gather_state_reports
from ..checkpoint.files import Checkpoint
from ..checkpoint.writer_election import WriterElection
from ..compat import fsdp as compat_fsdp
from ..config import Config, DefaultBits
from ..deepspeed import checkpoints as deepspeed_checkpoints
from ..deepspeed.activation import is_replaceable
from ..deepspeed.internals import is_engine
from ..errors import ConfigError
from ..methods.base import SyncMethod
from ..methods.discovery import filter_optimizers
from ..network import control
from ..network.machine_group import MachineGroup
from ..registration import get_state, register
from . import data_seed

logger = logging.getLogger("vcllm_comm")

ModelFilter = Callable[[nn.Module], bool]


class TrainerIntegration:
    """Registers the model, or reuses the state from an earlier registration.

    The constructor is collective. `state` is None if nothing is compressed. If
    `should_register` returns False, the model keeps its state, if any, and `options` are ignored.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Mapping[str, Any],
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[torch.optim.lr_scheduler.LRScheduler],
        scaler: torch.amp.GradScaler | None,
        should_register: ModelFilter | None = None,
    ) -> None:
        self._model = model
        self.state: SyncMethod | None = None
        self.is_newly_registered = False
        """Whether this constructor created `state`, instead of reusing one."""
        is_single_process = not dist.is_initialized() or dist.get_world_size() == 1
        if is_single_process and not is_engine(model) and not options.get("coordinator"):
            logger.warning(
                "vcllm-comm compresses nothing, because this run has one process. Start several "
                "with torchrun; on CPUs, Trainer also needs use_cpu=True and Accelerate cpu=True."
            )
            return
        optimizers = filter_optimizers(model, optimizers)
        if should_register is None or should_register(model):
            self.state = self._get_or_register_state(
                options, optimizers[-1] if optimizers else None
            )
        else:
            self.state = get_state(model, options)
        if self.state is not None:
            self.state.attach_optimizers(optimizers, schedulers, scaler)
            self._writer_election = WriterElection(self.state.transport.device)
            if self.state.seed is not None:
                data_seed.apply_seed(self.state.seed)

    def has_reached_step(self, step: float) -> bool:
        """Whether a run with a coordinator is at `step`. This machine's trainer may be behind."""
        return self.state is not None and self.state.has_reached_step(step)

    @property
    def machine(self) -> MachineGroup | None:
        """The ranks that take part in each step's collectives, or None if all ranks do."""
        return self.state.machine if self.state else None

    @property
    def is_sharded(self) -> bool:
        """Whether the framework gathers the model only on rank 0, to write it as one file."""
        if is_engine(self._model):
            return self._model.zero_optimization_stage() == 3  # type: ignore[operator]
        return compat_fsdp.is_sharded(self._model)

    def use_shared_weights(self, caller_name: str = "") -> AbstractContextManager[None]:
        """Return a context in which the model has the global weights.

        Pass `caller_name`, the framework method that the script called, if some ranks might not
        call it. Collectives between machines are then skipped, and `StateError` names the method
        if only some of this machine's ranks call it.
        """
        if self.state is None:
            return nullcontext()
        if caller_name and self.machine and self.machine.size > 1 and self.state.has_local_weights:
            self._writer_election.wait_for_local_ranks(
                self.machine.size, self.state.step, caller_name
            )
        return self.state.shared_weights(skip_collectives=bool(caller_name))

    @contextmanager
    def elect_writer(self, directory: str) -> Iterator[bool]:
        """Yield whether this rank is its disk's writer of the framework's files in `directory`."""
        assert self.state is not None
        is_writer = self._writer_election.elect_writer(directory, self.state.step)
        transport = self.state.transport
        with ExitStack() as stack:
            if (
                self.is_sharded
                and not is_engine(self._model)
                and compat_fsdp.is_hybrid(self._model)
            ):
                shard_transport = transport.shard_transport
                if not (shard_transport and shard_transport.topology.spans_machines):
                    if shard_transport:
                        should_save = any(control.all_gather_int(shard_transport, is_writer))
                        shard_group = shard_transport.job_group
                    else:
                        should_save = is_writer
                        shard_group = None
                    stack.enter_context(
                        distributed.restrict_save_to_group(shard_group, should_save)
                    )
            yield is_writer

    def save(self, checkpoint: Checkpoint, skip_collectives: bool = False) -> None:
        """Write this rank's file, except under DeepSpeed, where `save_checkpoint` writes it."""
        if self.state is not None and not is_engine(self._model):
            self.state.save(checkpoint, skip_collectives)

    def load(self, checkpoint: Checkpoint, skip_collectives: bool = False) -> None:
        """Call it after the framework has loaded the model and the optimizer."""
        if self.state is not None and not is_engine(self._model):
            self.state.load(checkpoint, skip_collectives)

    def resume(self, checkpoint: Checkpoint | None, was_engine_loaded_first: bool = False) -> None:
        """Call it on every rank as training starts, with the checkpoint that was loaded, if any."""
        if self.state is not None:
            with gather_state_reports(self.state.transport, is_loading=checkpoint is not None):
                pass
            if (
                checkpoint
                and is_engine(self._model)
                and self.is_newly_registered
                and was_engine_loaded_first
            ):
                deepspeed_checkpoints.load_latest_state(
                    self._model, self.state, checkpoint.directory
                )
            elif checkpoint:
                self.load(checkpoint)

    def get_metrics(self, prefix: str = "vcllm/") -> dict[str, float]:
        """Reading the metrics waits for the GPU, so call this only on a logging step."""
        if self.state is None:
            return {}
        stats = self.state.stats()
        return {prefix + name: getattr(stats, name) for name in self.state.logged_fields}

    def _get_or_register_state(
        self, options: Mapping[str, Any], optimizer: torch.optim.Optimizer | None
    ) -> SyncMethod | None:
        model = self._model
        state = get_state(model, options)
        if state is not None and not (is_engine(model) and is_replaceable(model)):
            _require_same_settings(state.config, options, is_complete=not is_engine(model))
            return state
        previous_state = state
        state = register(model, optimizer=optimizer, **options)
        self.is_newly_registered = state is not previous_state
        if not is_engine(model):
            log_on_rank_zero(f"{state.describe()}.")
        return state


def log_on_rank_zero(text: str) -> None:
    """Log as a warning, which shows by default: it is the only sign that compression is on."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        logger.warning("vcllm-comm %s", text)


def _require_same_settings(config: Config, options: Mapping[str, Any], is_complete: bool) -> None:
    """Raise `ConfigError` if `options` conflict with `config`.

    With `is_complete`, non-empty `options` also request the default of each omitted field. Under
    DeepSpeed it is False, since the JSON's `vcllm` block supplies those fields.
    """
    requested = Config.from_dict(options)
    names = [field.name for field in fields(Config)] if options and is_complete else options
    for name in names:
        is_default = isinstance(getattr(requested, name), DefaultBits)
        if getattr(requested, name) != getattr(config, name) and not (
            is_default and isinstance(config.bits, DefaultBits)
        ):
            raise ConfigError(
                f"This model is compressed already with {name}={getattr(config, name)!r}, not "
                f"{getattr(requested, name)!r}. Set it only once, or build a new model."
            )
