"""`CompressionCallback`, for PyTorch Lightning."""

import importlib
import importlib.util
import math
import sys
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch.optim.swa_utils import AveragedModel

from ..compat.patching import get_instance_patches, restore_instance_patches
from ..compat.private import get_required_attribute
from ..deepspeed.weights import restore_gathers
from .callback import BaseCallback
from .integration import TrainerIntegration
from .lightning_checkpoints import CheckpointPatches

if TYPE_CHECKING:
    from lightning import LightningModule, Trainer

_PRIVATE_ATTRIBUTES = {
    "ModelParallelStrategy": "_save_distributed_checkpoint",
    "StochasticWeightAveraging": "_average_model",
    "WeightAveraging": "_average_model",
}
"""Keyed by class name, since Lightning has two packages with the same classes."""


def _import_callback_classes() -> list[type]:
    """Lightning comes as two packages, and each accepts only its own Callback class."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    imported = [name for name in packages if name in sys.modules]
    installed = [name for name in packages if importlib.util.find_spec(name)]
    if not installed:
        raise ImportError("vcllm_comm.lightning needs Lightning: pip install 'lightning>=2.6'")
    return [importlib.import_module(packages[name]).Callback for name in imported or installed]


class CompressionCallback(BaseCallback, *_import_callback_classes()):  # type: ignore[misc]
    """Compresses a Trainer's traffic under the DDP, model-parallel or DeepSpeed strategy.

    Each rank's state is saved with Lightning's checkpoints, and `ckpt_path` restores it.
    The bit rate, compression ratio, error and codec time go to the loggers, under `vcllm/`.
    """

    _checkpoints: CheckpointPatches | None = None

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """The model is wrapped by now, and DeepSpeed has not yet loaded its checkpoint."""
        for component in (trainer.strategy, *trainer.callbacks):
            for base in type(component).__mro__:
                if name := _PRIVATE_ATTRIBUTES.get(base.__name__):
                    get_required_attribute(component, name)
        self._integration = TrainerIntegration(
            trainer.strategy.model,
            self._options,
            trainer.optimizers,
            [config.scheduler for config in trainer.lr_scheduler_configs],
            getattr(trainer.precision_plugin, "scaler", None),
            self._should_register,
        )
        if self._integration.state:
            # Patches stay until the next run, since a script may save a checkpoint after `fit`.
            restore_instance_patches(trainer)
            patches = get_instance_patches(trainer)
            self._checkpoints = CheckpointPatches(
                trainer, self._integration, lambda: self._synchronize_models(trainer), patches
            )
            # This callback goes first, since others may copy the weights as training ends.
            trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: callback is not self)
            if self._integration.machine:
                # Skip this per-step broadcast to all ranks. A rank that gets SIGTERM still stops,
                # and the others then raise a connection error.
                epoch_loop = trainer.fit_loop.epoch_loop
                patches.set_attribute(epoch_loop, "_broadcast_sigterm_tensor", lambda: None)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Every strategy has loaded its weights and optimizers by now."""
        if self._checkpoints:
            self._checkpoints.resume()

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", *_: Any, **__: Any
    ) -> None:
        if self._checkpoints:
            self._checkpoints.mirror_checkpoint_changes()

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", *_: Any, **__: Any
    ) -> None:
        if self._integration and self._integration.has_reached_step(trainer.max_steps):
            trainer.should_stop = True
        if self._integration and get_required_attribute(
            get_required_attribute(trainer, "_logger_connector"), "should_update_logs"
        ):
            metrics = self._integration.get_metrics()
            pl_module.log_dict(metrics, on_step=True, on_epoch=False, batch_size=1)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._checkpoints and not trainer.sanity_checking:
            assert self.state is not None
            self._synchronize_models(trainer)
            self._validation_stack.enter_context(self.state.shared_weights())

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._validation_stack.close()

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._checkpoints:
            assert self.state is not None
            self._synchronize_models(trainer, is_finished=True)
            self.state.finish_run()
        # Lightning builds a new DeepSpeed engine for each later run, on the same parameters.
        restore_gathers(pl_module)

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._checkpoints:
            self._checkpoints.mirror_checkpoint_changes()
            self._checkpoints = None

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles callbacks to spawn ranks, and a run's state is tied to its process."""
        return vars(self) | {"_integration": None, "_checkpoints": None}

    @cached_property
    def _validation_stack(self) -> ExitStack:
        return ExitStack()

    def _synchronize_models(self, trainer: "Trainer", is_finished: bool = False) -> None:
        """Synchronize the EMA and SWA models, and after the last step the trained model too."""
        assert self.state is not None
        if is_finished or _has_taken_last_step(trainer):
            self.state.synchronize()
        for callback in trainer.callbacks:
            if (average := getattr(callback, "_average_model", None)) is not None:
                self.state.synchronize_copy(
                    average.module if isinstance(average, AveragedModel) else average
                )

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """SWA may now load its average into the model, for a last epoch that only sets buffers."""
        if self._checkpoints and any(
            trainer.current_epoch > getattr(callback, "swa_end", math.inf)
            for callback in trainer.callbacks
        ):
            self._synchronize_models(trainer, is_finished=True)


def _has_taken_last_step(trainer: "Trainer") -> bool:
    is_last_epoch = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch + 1
    is_last_step = 0 < trainer.max_steps <= trainer.global_step
    return trainer.should_stop or is_last_step or (is_last_epoch and trainer.is_last_batch)
