"""Writes a complete Lightning checkpoint of the global weights to every disk, with rank states."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from fsspec.core import url_to_fs

from ..checkpoint.files import Checkpoint
from ..compat.patching import PatchSet
from .integration import TrainerIntegration

if TYPE_CHECKING:
    from lightning import Trainer


class CheckpointPatches:
    """Replaces `save_checkpoint` and `remove_checkpoint`, since callbacks do not get the path."""

    def __init__(
        self,
        trainer: "Trainer",
        integration: TrainerIntegration,
        synchronize_models: Callable[[], None],
        patches: PatchSet,
    ) -> None:
        self._trainer = trainer
        self._integration = integration
        self._synchronize_models = synchronize_models
        self._strategy = strategy = trainer.strategy
        self._is_directory = hasattr(strategy, "deepspeed_engine") or getattr(
            strategy, "_save_distributed_checkpoint", False
        )
        self._removed_paths: list[str] = []
        self._local_paths: dict[str, str] = {}
        """Maps each checkpoint's path on rank 0 to its path on this machine."""
        self._is_writer = False
        self._has_saved = False
        patches.set_attribute(trainer, "save_checkpoint", self._save_checkpoint)
        patches.set_attribute(strategy, "remove_checkpoint", self._remove_checkpoint)

    def resume(self) -> None:
        # The learning-rate finder leaves `ckpt_path` on a checkpoint that it has deleted.
        path = self._trainer.ckpt_path
        checkpoint = None
        filesystem, filesystem_path = url_to_fs(str(path))
        if path and filesystem.exists(filesystem_path):
            path = Path(path).resolve() if Path(path).is_symlink() else path
            checkpoint = Checkpoint(
                _get_state_directory(path, filesystem.isdir(filesystem_path)),
                self._trainer.global_step,
            )
        self._integration.resume(checkpoint)

    def mirror_checkpoint_changes(self) -> None:
        """Repeat rank 0's deletions and symlinks since the last save. Call it on every rank."""
        if not self._has_saved:
            return
        callbacks = self._trainer.checkpoint_callbacks
        last_links = [Path(getattr(callback, "last_model_path", "")) for callback in callbacks]
        targets = [link.readlink() if link.is_symlink() else None for link in last_links]
        removed_paths, targets = self._strategy.broadcast((self._removed_paths, targets))
        self._removed_paths = []
        self._has_saved = False
        if self._is_writer and not self._strategy.is_global_zero:
            for rank_zero_path in removed_paths:
                path = self._local_paths.pop(rank_zero_path, rank_zero_path)
                _delete_paths(path, _get_state_directory(path))
            for link, target in zip(last_links, targets, strict=True):
                if target:
                    link.unlink(missing_ok=True)
                    link.symlink_to(target)

    def _save_checkpoint(
        self, filepath: str | Path, weights_only: bool | None = None, *args: Any, **kwargs: Any
    ) -> None:
        trainer = self._trainer
        strategy = self._strategy
        integration = self._integration
        self.mirror_checkpoint_changes()
        self._synchronize_models()
        # Rank 0 names the checkpoint, since a name made from metrics can differ between ranks.
        rank_zero_path, step = strategy.broadcast((str(filepath), trainer.global_step))
        parent, slash, _ = (rank_zero_path if self._is_directory else str(filepath)).rpartition("/")
        filepath = self._local_paths[rank_zero_path] = (
            parent + slash + rank_zero_path.rpartition("/")[2]
        )
        state_directory = _get_state_directory(filepath, self._is_directory)

        def write_checkpoint(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            has_whole_model = self._is_directory or not integration.is_sharded
            is_writer = self._is_writer if has_whole_model else strategy.is_global_zero
            with PatchSet().set_attribute(type(strategy), "is_global_zero", is_writer):
                type(strategy).save_checkpoint(strategy, checkpoint, *args, **kwargs)
            if (
                is_writer
                and strategy.global_rank
                and getattr(strategy, "_save_distributed_checkpoint", False)
            ):
                torch.save(checkpoint, Path(filepath, "meta.pt"))

        with integration.elect_writer(state_directory) as self._is_writer:
            if not weights_only:
                integration.save(Checkpoint(state_directory, step))
            with (
                integration.use_shared_weights(),
                PatchSet().set_attribute(strategy, "save_checkpoint", write_checkpoint),
            ):
                type(trainer).save_checkpoint(trainer, filepath, weights_only, *args, **kwargs)
        self._has_saved = True

    def _remove_checkpoint(self, filepath: str | Path) -> None:
        type(self._strategy).remove_checkpoint(self._strategy, filepath)
        if self._strategy.is_global_zero:
            self._removed_paths.append(str(filepath))
            _delete_paths(_get_state_directory(filepath))


def _get_state_directory(checkpoint_path: str | Path, is_directory: bool = False) -> str:
    """Rank files go inside a checkpoint that is a directory, and beside one that is a file."""
    return f"{checkpoint_path}/vcllm" if is_directory else f"{checkpoint_path}.vcllm"


def _delete_paths(*paths: str) -> None:
    for filesystem, filesystem_path in map(url_to_fs, paths):
        with suppress(FileNotFoundError):
            filesystem.rm(filesystem_path, recursive=True)
