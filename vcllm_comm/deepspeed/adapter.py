"""The `Adapter` for a DeepSpeed engine. `local_steps` needs ZeRO 0, and syncs master weights."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from ..compat.patching import get_instance_patches
from ..config import Config
from ..errors import ConfigError
from ..methods.local_steps.step_counter import StepCounter
from ..methods.replica import Replica
from ..network import connect
from ..network.machine_group import MachineGroup
from ..network.transport import Transport
from ..parameters import check_model
from . import gradient_patches, gradients, internals, momentum
from .plugin import Plugin, StepFunction, get_parameter_names


class EngineAdapter:
    has_custom_reduction = False

    def __init__(self, engine: internals.Engine) -> None:
        self.handle = engine

    def create_transport(self) -> Transport:
        return connect.create_transport(
            internals.get_reduction_group(self.handle), self.handle.device
        )

    def compress_gradients(self, config: Config, transport: Transport) -> Plugin:
        backend = getattr(self.handle.basic_optimizer, "comm_backend_handle", None)
        if isinstance(backend, momentum.EngineBackend):
            return momentum.attach_backend(self.handle, backend)
        return gradients.attach_reducers(self.handle, config, transport)

    def create_replica(self, config: Config) -> Replica:
        engine = self.handle
        names = get_parameter_names(engine)
        check_model(engine.module, config)
        if any(map(internals.get_expert_group_name, names)):
            raise ConfigError(
                "DeepSpeed's MoE sends tokens between machines in every step. Remove local_steps, "
                "and the block will compress the gradients."
            )
        if internals.has_bf16_optimizer(engine):
            raise ConfigError(
                "With fp32 accumulation of bf16 gradients, DeepSpeed shards the optimizer over all "
                "ranks. Remove data_types.grad_accum_dtype, or local_steps."
            )
        if getattr(engine.optimizer, "fused_lamb_legacy", False):
            raise ConfigError(
                "In 16 bits, DeepSpeed's Lamb runs a collective on all ranks in every step. Set "
                'optimizer.type to "AdamW", or remove local_steps.'
            )
        trained_parameters = {name: p for p, name in names.items() if p.requires_grad}
        masters = internals.get_master_weights(engine)

        def copy_masters_to_model(changed_names: Collection[str]) -> None:
            for parameter in masters.keys() & {trained_parameters[name] for name in changed_names}:
                parameter.data.copy_(masters[parameter])

        def get_optimizer_weights(parameter: nn.Parameter) -> torch.Tensor:
            return masters.get(parameter, parameter.data)

        return Replica(
            engine.module,
            trained_parameters,
            get_optimizer_weights,
            copy_masters_to_model,
            engine=_EngineTrainingState(engine),
        )

    def reduce_within_machine(
        self, machine: MachineGroup, step_counter: StepCounter
    ) -> Callable[[], None]:
        engine = self.handle

        def count_step(take_step: StepFunction) -> None:
            step_counter.prepare_step()
            take_step()
            step_counter.record_step()

        def average_gradients(gradients: internals.Gradients) -> None:
            if machine.group is None:
                step_counter.prepare_step()  # This raises, since the state is closed.
            machine.average_tensors([*gradients.values()])

        def clip_gradients() -> torch.Tensor:
            """Clip locally, since DeepSpeed's clipping averages the norm over all ranks."""
            return nn.utils.clip_grad_norm_(engine.module.parameters(), engine.gradient_clipping())

        gradient_patches.route_gradients(engine, average_gradients, average_gradients)
        get_instance_patches(engine).set_attribute(engine, "clip_fp32_gradients", clip_gradients)
        internals.wrap_step(engine, count_step)
        return lambda: None


class _EngineTrainingState:
    """The engine's optimizer, scheduler and skipped steps: per machine under `local_steps`."""

    def __init__(self, engine: internals.Engine) -> None:
        self._engine = engine

    @property
    def schedulers(self) -> list[Any]:
        return [self._engine.lr_scheduler] if self._engine.lr_scheduler else []

    def state_dict(self) -> dict[str, Any]:
        engine = self._engine
        return {
            "optimizer": engine.optimizer.state_dict(),
            "lr_scheduler": engine.lr_scheduler.state_dict() if engine.lr_scheduler else None,
            "skipped_steps": engine.skipped_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine = self._engine
        engine.optimizer.load_state_dict(state["optimizer"])
        if engine.lr_scheduler and state["lr_scheduler"] is not None:
            engine.lr_scheduler.load_state_dict(state["lr_scheduler"])
        engine.skipped_steps = state["skipped_steps"]
