"""`register`, for a training loop that uses Hugging Face Accelerate."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Unpack

from torch import nn

from ..checkpoint.files import Checkpoint
from ..compat.patching import PatchSet
from ..compat.private import get_required_attribute
from ..keywords import Settings, document_settings
from ..methods.base import SyncMethod
from . import machine_collectives
from .integration import ModelFilter, TrainerIntegration

if TYPE_CHECKING:
    from accelerate import Accelerator


@document_settings
def register(
    accelerator: "Accelerator", model: nn.Module, **options: Unpack[Settings]
) -> SyncMethod | None:
    """Compress a prepared model under DDP, FSDP2 or DeepSpeed. Call it on every rank.

    `save_state` and `load_state` then include each rank's state, and `accelerator.log` adds the
    bit rate, compression ratio, error and codec time under `vcllm/`. Returns the same state as
    `vcllm_comm.register`, or None with one process.

    Args:
        accelerator: The Accelerator, after `prepare` and before `load_state`.
        model: The model that `prepare` returned.
    """
    if not isinstance(model, nn.Module) or not hasattr(accelerator, "prepare"):
        raise TypeError("Call vcllm_comm.accelerate.register(accelerator, model), after prepare.")
    return attach_model(accelerator, model, options).state


def attach_model(
    accelerator: "Accelerator",
    model: nn.Module,
    options: Mapping[str, Any],
    should_register: ModelFilter | None = None,
) -> TrainerIntegration:
    # Accelerate numbers its checkpoint files by the order in which models were prepared.
    if (index := _find_model_index(accelerator, model)) is None:
        raise TypeError(
            "This Accelerator did not prepare `model`. Pass the model that prepare returned."
        )
    optimizers = get_required_attribute(accelerator, "_optimizers")
    schedulers = get_required_attribute(accelerator, "_schedulers")
    integration = TrainerIntegration(
        model, options, optimizers, schedulers, accelerator.scaler, should_register
    )
    if integration.state is not None:
        if "_vcllm" not in vars(accelerator):
            accelerator._vcllm = _AcceleratorExtension(accelerator)
            if integration.is_newly_registered and (
                vars(model).get("global_steps") or any(optimizer.state for optimizer in optimizers)
            ):
                warnings.warn(
                    "The optimizer already has state. If load_state restored it, vcllm-comm's "
                    "state was not loaded: call register before load_state.",
                    stacklevel=3,
                )
        accelerator._vcllm.add_integration(f"model{index}" if index else "", integration)
    return integration


def _find_model_index(accelerator: "Accelerator", model: nn.Module) -> int | None:
    parameters = set(model.parameters())
    for index, prepared_model in enumerate(get_required_attribute(accelerator, "_models")):
        if not parameters.isdisjoint(prepared_model.parameters()):
            return index
    return None


class _AcceleratorExtension:
    """Adds every registered model to an Accelerator's saving, loading and logging."""

    def __init__(self, accelerator: "Accelerator") -> None:
        self._accelerator = accelerator
        self._integrations: dict[str, TrainerIntegration] = {}
        self._load_directory = ""
        self._steps_at_barrier = [0]
        accelerator.register_save_state_pre_hook(self._save_states)
        accelerator.register_load_state_pre_hook(self._record_load_directory)
        self._original_barrier = accelerator.wait_for_everyone
        patches = PatchSet()
        patches.surround_method(accelerator, "save_state", self._wrap_save_state)
        patches.surround_method(accelerator, "load_state", self._wrap_load_state)
        patches.surround_method(
            accelerator, "save_model", lambda *_, **__: self._use_shared_weights("save_model")
        )
        patches.surround_method(accelerator, "wait_for_everyone", self._wrap_barrier)
        patches.surround_method(accelerator, "end_training", self._wrap_end_training)
        patches.wrap_method(accelerator, "log", self._log_with_metrics)

    def add_integration(self, label: str, integration: TrainerIntegration) -> None:
        self._integrations[label] = integration
        if integration.machine:
            for loader in get_required_attribute(self._accelerator, "_dataloaders"):
                machine_collectives.disable_batch_dispatch(loader, self._accelerator)

    @property
    def _states(self) -> list[SyncMethod]:
        return [
            integration.state for integration in self._integrations.values() if integration.state
        ]

    def _log_with_metrics(
        self,
        original_log: Callable[..., None],
        /,
        values: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._accelerator.trackers:
            for label, integration in self._integrations.items():
                values = values | integration.get_metrics(f"vcllm/{label}/" if label else "vcllm/")
        original_log(values, *args, **kwargs)

    @contextmanager
    def _use_shared_weights(self, caller_name: str) -> Iterator[None]:
        """Swap in the global weights for a call that a script may make only on the main process."""
        with ExitStack() as stack:
            for integration in self._integrations.values():
                stack.enter_context(integration.use_shared_weights(caller_name))
            patches = stack.enter_context(PatchSet())
            patches.set_attribute(self._accelerator, "wait_for_everyone", self._original_barrier)
            yield

    @contextmanager
    def _wrap_save_state(
        self, output_dir: str | os.PathLike[str] | None = None, *_: Any, **__: Any
    ) -> Iterator[None]:
        from accelerate import PartialState

        accelerator = self._accelerator
        project = accelerator.project_configuration
        if project.automatic_checkpoint_naming:
            # Accelerate begins by removing old checkpoints, which a rank may still be writing.
            self._original_barrier()
            output_dir = accelerator.project_dir
        first_integration = next(iter(self._integrations.values()))
        with (
            self._use_shared_weights("save_state"),
            first_integration.elect_writer(str(output_dir)) as is_writer,
            PatchSet() as patches,
        ):
            # Accelerate then writes, and removes old checkpoints, on every disk.
            patches.set_attribute(project, "save_on_each_node", True)
            patches.set_attribute(PartialState(), "local_process_index", int(not is_writer))
            patches.set_attribute(type(accelerator), "is_main_process", is_writer)
            yield

    def _save_states(
        self, _models: object, _weights: object, directory: str | os.PathLike[str]
    ) -> None:
        for label, integration in self._integrations.items():
            integration.save(Checkpoint(str(directory), None, label), skip_collectives=True)

    def _record_load_directory(self, _models: object, directory: str | os.PathLike[str]) -> None:
        self._load_directory = str(directory)

    @contextmanager
    def _wrap_load_state(self, *_: Any, **__: Any) -> Iterator[None]:
        """Load the states last. `local_steps` needs the weights, which load after the pre-hook."""
        yield
        for label, integration in self._integrations.items():
            integration.load(Checkpoint(self._load_directory, None, label), skip_collectives=True)
        self._steps_at_barrier = [state.step for state in self._states]

    @contextmanager
    def _wrap_barrier(self) -> Iterator[None]:
        """Synchronize the replicas, since a barrier usually precedes saving the model.

        Skip that if at most one step has passed, since some scripts have a barrier in every step.
        """
        previous_steps = self._steps_at_barrier
        self._steps_at_barrier = [state.step for state in self._states]
        if max(self._steps_at_barrier) > max(previous_steps) + 1:
            for state in self._states:
                state.synchronize()
        yield

    @contextmanager
    def _wrap_end_training(self) -> Iterator[None]:
        for state in self._states:
            state.finish_run()
        yield
