"""`SyncMethod`: the state that `register` returns, and the only interface that trainers use."""

import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ..checkpoint import distributed, files
from ..checkpoint.consistency import gather_state_reports
from ..checkpoint.files import Checkpoint
from ..checkpoint.reading import parse_states
from ..checkpoint.state import RankLayout, RankState
from ..config import Config
from ..errors import ExchangeError
from ..network.machine_group import MachineGroup
from ..network.transport import Transport
from ..stats import Stats

StateReader = Callable[[], list[RankState]]

# Keys and values are weak: a model's hooks keep its state alive, and a state may hold its model.
_STATES: weakref.WeakKeyDictionary[nn.Module, weakref.ref["SyncMethod"]] = (
    weakref.WeakKeyDictionary()
)


def get_state(module: nn.Module) -> "SyncMethod | None":
    """Return the state bound to `module` by `bind_modules`, or None if it is absent or closed."""
    state = _STATES[module]() if module in _STATES else None
    return None if state is None or state.is_closed else state


class SyncMethod(ABC):
    """A method of synchronizing one rank's replica with those of the other ranks."""

    machine: MachineGroup | None = None
    """The ranks that average their gradients in each step, or None if all ranks do."""
    seed: int | None = None
    """With a coordinator, a seed for this machine's data, equal on its ranks. Otherwise None."""
    logged_fields: tuple[str, ...] = (
        "bits_per_value", "overall_ratio", "relative_error", "encode_seconds", "decode_seconds"
    )  # fmt: skip
    """The fields of `stats()` that are sent to a trainer's loggers."""

    def __init__(self, config: Config, transport: Transport) -> None:
        self.config, self.transport = config, transport
        self.is_closed = False
        self.run_id = ""
        """The run's id, which the ranks agree on at its first step."""
        distributed.install_patches()

    @property
    @abstractmethod
    def step(self) -> int:
        """The run's progress in steps, including those before a resume."""

    @property
    def has_local_weights(self) -> bool:
        """Whether each machine has local weights, which may differ from the global weights."""
        return False

    @abstractmethod
    def stats(self) -> Stats:
        """Return this rank's statistics. Call it between steps; it does not communicate."""

    def synchronize(self) -> None:  # noqa: B027
        """Make all replicas equal. Call it on every rank, between steps."""

    def shared_weights(self, *, skip_collectives: bool = False) -> AbstractContextManager[None]:
        """Return a context in which the model has the global weights, to evaluate or save it.

        Enter it on every rank, between steps. It has no effect on later training.

        Args:
            skip_collectives: Set this if other machines might not enter the context. Buffers then
                keep this machine's values instead of being averaged.
        """
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """Return a CPU copy of this rank's state, which loads with `weights_only=True`."""
        self.require_open()
        return self._create_snapshot().to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Restore the run. Call it on every rank, after loading the model and the optimizer.

        Args:
            state_dict: What `state_dict()` returned on this rank, or on the corresponding rank of
                another machine. Pass a list if the saving machine had more ranks than this one.

        Raises:
            StateError: A state is corrupt, or from another model, run or step. Nothing is changed.
        """
        self.require_open()
        self._restore_state(lambda: parse_states(state_dict), "", skip_collectives=True)

    def close(self) -> None:
        """Free the threads, sockets and encoder sessions. Garbage collection also does this."""
        if not self.is_closed:
            self.is_closed = True
            self._close()

    # The methods below are for adapters and trainers.

    def join_run(self) -> None:  # noqa: B027
        """With a coordinator, join the run if needed and adopt its weights. All ranks call it."""

    def has_reached_step(self, step: float) -> bool:
        """Whether a run with a coordinator has reached `step`, even if this machine is behind."""
        return False

    @abstractmethod
    def describe(self) -> str:
        """Return the text that follows "vcllm-comm " in the start-up log message."""

    @abstractmethod
    def attach_optimizers(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        """Register a trainer's `optimizers`, `schedulers` and `scaler`.

        Under `local_steps`, steps of `optimizers[-1]` are counted, and all three are checkpointed.
        """

    def finish_run(self) -> None:
        """End a trainer's run. A later run may put the model in a new wrapper."""
        self.synchronize()

    def synchronize_copy(self, model_copy: nn.Module) -> None:  # noqa: B027
        """Make `model_copy`, such as the model's moving average, equal on every rank."""

    def save(self, checkpoint: Checkpoint, skip_collectives: bool = False) -> None:
        """Write this rank's file and, unless `skip_collectives`, wait for every rank to do so."""
        state = self._create_snapshot()
        with gather_state_reports(
            None if skip_collectives else self.transport, False, "The checkpoint was not saved."
        ):
            files.write_rank_file(state, checkpoint)

    def load(self, checkpoint: Checkpoint | None, skip_collectives: bool = False) -> None:
        """Restore the run from a framework's checkpoint. With None, discard the current state."""
        advice = "Use another checkpoint, or delete that file to continue without it."

        def read_states() -> list[RankState]:
            return files.read_rank_files(checkpoint, self._rank_layout) if checkpoint else []

        self._restore_state(read_states, advice, skip_collectives, checkpoint)

    def bind_modules(self, *modules: nn.Module) -> None:
        """Make `get_state` return this state for each of `modules`."""
        for module in modules:
            _STATES[module] = weakref.ref(self)

    def require_open(self) -> None:
        if self.is_closed:
            raise ExchangeError(
                "This state was closed. To continue training, wrap the model again and call "
                "register."
            )

    def _propose_run_id(self) -> str:
        return self.run_id or uuid.uuid4().hex[:12]

    @property
    @abstractmethod
    def _rank_layout(self) -> RankLayout: ...

    @abstractmethod
    def _create_snapshot(self) -> RankState: ...

    @abstractmethod
    def _restore_state(
        self,
        read_states: StateReader,
        advice: str,
        skip_collectives: bool,
        checkpoint: Checkpoint | None = None,
    ) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...
