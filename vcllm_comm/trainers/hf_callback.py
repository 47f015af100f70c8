"""`CompressionCallback`, for Hugging Face's Trainer and its subclasses."""

import inspect
import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import transformers

from ..checkpoint.files import Checkpoint
from ..compat.patching import PatchSet, get_instance_patches, restore_instance_patches
from ..compat.private import get_required_attribute
from ..errors import ConfigError, StateError
from ..network import control
from . import machine_collectives
from .callback import BaseCallback
from .integration import TrainerIntegration


class CompressionCallback(BaseCallback, transformers.TrainerCallback):
    """Compresses a Trainer's traffic under DDP, FSDP2 or DeepSpeed.

    Each rank's state is saved in Trainer's checkpoints, and `resume_from_checkpoint` restores it.
    The bit rate, compression ratio, error and codec time go to Trainer's loggers, under `vcllm/`.
    """

    _patches: "_TrainerPatches | None" = None

    def on_train_begin(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **_: Any,
    ) -> None:
        trainer, directory = _find_running_trainer()
        self._integration = integration = TrainerIntegration(
            trainer.model_wrapped,
            self._options,
            [trainer.optimizer],
            [trainer.lr_scheduler],
            trainer.accelerator.scaler,
            self._should_register,
        )
        checkpoint = None if directory is None else Checkpoint(str(directory), state.global_step)
        integration.resume(checkpoint, was_engine_loaded_first=True)
        self._patches = _TrainerPatches(trainer, integration) if integration.state else None
        # This callback goes first, since reporters would otherwise get the logs before it.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_step_end(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **_: Any,
    ) -> None:
        if self._integration and self._integration.has_reached_step(state.max_steps):
            control.should_training_stop = True

    def on_log(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        logs: dict[str, Any],
        **_: Any,
    ) -> None:
        if self._integration and ("loss" in logs or "train_loss" in logs):
            metrics = self._integration.get_metrics()
            logs.update(metrics)
            state.log_history[-1].update(metrics)

    def on_train_end(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **_: Any,
    ) -> None:
        if self._patches:
            self._patches.finish_run()


def _find_running_trainer() -> tuple[transformers.Trainer, str | os.PathLike[str] | None]:
    """Read the Trainer and its resume directory from the call stack: callbacks get neither."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        frame_locals = frame.f_locals
        if "resume_from_checkpoint" in frame_locals and hasattr(
            frame_locals.get("self"), "callback_handler"
        ):
            return frame_locals["self"], frame_locals["resume_from_checkpoint"]
    raise ConfigError(
        "CompressionCallback was called from outside Trainer.train. "
        "In a custom training loop, call vcllm_comm.register(model)."
    )


class _TrainerPatches:
    """Wraps methods that every rank's Trainer calls, since no callback event surrounds them."""

    def __init__(self, trainer: transformers.Trainer, integration: TrainerIntegration) -> None:
        assert integration.state is not None
        self._trainer = trainer
        self._integration = integration
        self._state = integration.state
        self._is_writer = trainer.args.should_save
        self._require_best_checkpoint_on_all_ranks()
        # An earlier run that raised an exception has left its patches.
        restore_instance_patches(trainer)
        patches = get_instance_patches(trainer)
        patches.surround_method(trainer, "get_batch_samples", self._wrap_step)
        patches.surround_method(trainer, "training_step", self._wrap_step)
        patches.surround_method(trainer, "_evaluate", self._wrap_evaluate)
        patches.surround_method(trainer, "_save_checkpoint", self._wrap_save_checkpoint)
        patches.surround_method(trainer, "_save_rng_state", self._wrap_save_rng_state)
        patches.surround_method(trainer, "_finalize_training", self._wrap_finalize)

    def finish_run(self) -> None:
        self._state.finish_run()
        restore_instance_patches(self._trainer)

    def _require_best_checkpoint_on_all_ranks(self) -> None:
        """On resume, Trainer resets `best_model_checkpoint` on a rank whose disk lacks it."""
        best_checkpoint = self._trainer.state.best_model_checkpoint
        transport = self._state.transport
        rank_paths = control.all_gather_json(transport, [transport.global_rank, best_checkpoint])
        missing_ranks = sorted(rank for rank, path in rank_paths if path is None)
        if self._trainer.args.load_best_model_at_end and 0 < len(missing_ranks) < len(rank_paths):
            best_path = max(path or "" for _, path in rank_paths)
            raise StateError(
                f"Ranks {missing_ranks} lack the best checkpoint, {best_path}, "
                "which load_best_model_at_end needs. Copy it to their machines."
            )

    @contextmanager
    def _wrap_step(self, *_: Any, **__: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if machine := self._integration.machine:
                stack.enter_context(
                    machine_collectives.restrict_collectives(self._trainer.accelerator, machine)
                )
                if machine_collectives.can_read_locally(self._trainer.accelerator):
                    stack.enter_context(machine_collectives.read_batches_locally())
            yield

    @contextmanager
    def _wrap_evaluate(self, *_: Any, **__: Any) -> Iterator[None]:
        if self._trainer.control.should_training_stop:
            self._state.synchronize()
        with self._state.shared_weights():
            yield

    @contextmanager
    def _wrap_save_checkpoint(self, _model: object, trial: Any = None, **_: Any) -> Iterator[None]:
        trainer = self._trainer
        step = trainer.state.global_step
        directory = str(
            Path(get_required_attribute(trainer, "_get_output_dir")(trial), f"checkpoint-{step}")
        )
        with (
            self._wrap_evaluate(),
            self._integration.elect_writer(directory) as self._is_writer,
            PatchSet() as patches,
        ):
            if not trainer.args.save_only_model:
                self._integration.save(Checkpoint(directory, step))
            # Trainer then writes, finds the best and removes old checkpoints on every disk.
            patches.set_attribute(type(trainer.args), "should_save", self._is_writer)
            # `save_pretrained` has a separate check for rank 0.
            patches.set_attribute(
                transformers.PreTrainedModel, "should_save_on_this_rank", lambda _, is_main: is_main
            )
            if self._integration.is_sharded and not trainer.is_world_process_zero():
                patches.set_attribute(trainer, "_save", lambda *_, **__: None)
            yield

    @contextmanager
    def _wrap_save_rng_state(self, *_: Any) -> Iterator[None]:
        """Add a barrier, since Trainer next pushes this checkpoint and removes older ones."""
        yield
        control.all_gather_int(self._state.transport, 0)

    @contextmanager
    def _wrap_finalize(self, *_: Any, **__: Any) -> Iterator[None]:
        trainer = self._trainer
        self._state.synchronize()
        engine = trainer.model_wrapped
        with PatchSet() as patches:
            patches.set_attribute(type(trainer.args), "should_save", self._is_writer)
            if trainer.is_deepspeed_enabled:
                # Load the best checkpoint's global weights only, not each machine's local weights.
                original_load = engine.load_checkpoint.__wrapped__
                patches.set_attribute(engine, "load_checkpoint", original_load)
            yield
