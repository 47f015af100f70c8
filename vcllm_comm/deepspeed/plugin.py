"""`Plugin`: the state at `engine.vcllm` when every step is compressed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..checkpoint.files import Checkpoint
from ..checkpoint.state import RankState
from ..compat.modules import strip_compile_prefix
from ..errors import ConfigError
from ..exchange.plan import TensorSpec
from ..methods.base import StateReader
from ..methods.every_step.optimizers import is_muon
from ..methods.every_step.reducer import GradientReducer
from ..methods.every_step.state import EveryStepState
from ..methods.every_step.training_mode import TrainingModeTracker
from . import internals

if TYPE_CHECKING:
    from .weight_deltas import WeightDeltaSync

ParameterNames = Mapping[nn.Parameter, str]
StepFunction = Callable[[], None]


class Plugin(EveryStepState):
    weight_deltas: "WeightDeltaSync | None" = None
    """Set if the model's weights follow the master weights through compressed deltas."""
    mode_tracker = TrainingModeTracker(())

    def __init__(
        self,
        engine: internals.Engine,
        reducers: Mapping[str, GradientReducer],
        read_loss_scale: Callable[[], float | None] = lambda: None,
        step_wrapper: Callable[[StepFunction], None] = lambda take_step: take_step(),
    ) -> None:
        self._engine = engine
        self._read_loss_scale = read_loss_scale
        self._step_wrapper = step_wrapper
        super().__init__(reducers, ())
        internals.wrap_step(engine, self._run_step)

    def describe(self) -> str:
        optimizer = self._engine.basic_optimizer
        if hasattr(optimizer, "comm_backend_handle"):
            description = f"momentum values of {type(optimizer).__name__}"
            return super().describe().replace("gradient values", description)
        text = f"{super().describe()}, at ZeRO-{self._engine.zero_optimization_stage():d}"
        if self.transport.world_size == 1:
            text += ". With one rank, nothing is sent"
        return text

    def synchronize(self) -> None:
        if self.weight_deltas:
            self.weight_deltas.gather_master_weights()

    @contextmanager
    def shared_weights(self, *, skip_collectives: bool = False) -> Iterator[None]:
        with (
            self.weight_deltas.use_master_weights()
            if self.weight_deltas
            else super().shared_weights()
        ):
            yield

    def begin_step(self) -> None:
        """Begin a step if none is open. It lasts through every micro-batch, up to the update."""
        self.prepare_step()
        for reducer in self._reducers.values():
            reducer.require_finished()
            if not reducer.steps.is_open:
                reducer.steps.begin(self._read_loss_scale())

    def _close(self) -> None:
        self.mode_tracker.close()
        super()._close()

    def _has_muon(self) -> bool:
        return is_muon(self._engine.basic_optimizer)

    def _run_step(self, take_step: StepFunction) -> None:
        self.begin_step()
        self._step_wrapper(take_step)
        for reducer in self._reducers.values():
            reducer.steps.end(applied=self._engine.was_step_applied())

    def _create_snapshot(self) -> RankState:
        state = super()._create_snapshot()
        if self.weight_deltas:
            state.blocks += self.weight_deltas.export_blocks()
        return state

    def _restore_state(
        self,
        read_states: StateReader,
        advice: str,
        skip_collectives: bool,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        for reducer in self._reducers.values():
            if reducer.steps.is_open:
                reducer.steps.end(applied=False)
        super()._restore_state(read_states, advice, False, checkpoint)
        # Use the engine's step count, whether or not the checkpoint has vcllm-comm's files.
        for reducer in self._reducers.values():
            reducer.steps.count = self._engine.global_steps - self._engine.skipped_steps

    def _restore_weights(self, state: RankState) -> None:
        if self.weight_deltas:
            self.weight_deltas.restore_blocks(state)


def get_parameter_names(engine: internals.Engine) -> dict[nn.Parameter, str]:
    return {
        parameter: strip_compile_prefix(name)
        for name, parameter in engine.module.named_parameters()
    }


def create_specs(names: ParameterNames) -> list[TensorSpec]:
    return [TensorSpec(name, internals.get_full_shape(p), p.dtype) for p, name in names.items()]


def key_by_name(
    engine: internals.Engine, names: ParameterNames, gradients: internals.Gradients
) -> dict[str, torch.Tensor]:
    try:
        return {names[parameter]: gradient for parameter, gradient in gradients.items()}
    except KeyError as error:
        raise ConfigError(
            f"{get_parameter_names(engine)[error.args[0]]} was frozen when the engine was built. "
            "Build the engine with requires_grad=True, then freeze it until it should train."
        ) from None
