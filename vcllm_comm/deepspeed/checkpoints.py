"""Adds each rank's state to DeepSpeed's checkpoints, and writes a full copy to every disk."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..checkpoint.consistency import gather_state_reports
from ..checkpoint.files import Checkpoint
from ..checkpoint.writer_election import WriterElection
from ..compat.patching import PatchSet, get_instance_patches
from ..compat.private import get_required_attribute
from ..methods.base import SyncMethod
from ..network import control
from . import internals


def attach_state(engine: internals.Engine, state: SyncMethod) -> None:
    writer_election = WriterElection(engine.device)

    @contextmanager
    def wrap_save(
        save_dir: str | Path | None,
        tag: object = None,
        client_state: object = None,
        save_latest: bool = True,
        *_: Any,
        **__: Any,
    ) -> Iterator[None]:
        if not save_dir:
            yield
            return
        # Machines may have taken different numbers of steps, so all adopt rank 0's count.
        engine.global_steps = step = control.all_gather_int(state.transport, engine.global_steps)[0]
        tag_name = f"global_step{step}" if tag is None else str(tag)
        directory = str(Path(save_dir, tag_name))
        # Write the rank files first, so that `latest` never names a checkpoint without them.
        state.save(Checkpoint(directory, step))
        is_writer = writer_election.elect_writer(directory, step)
        is_sharded = engine.zero_optimization_stage() == 3
        should_save_model = get_required_attribute(engine, "save_non_zero_checkpoint") or (
            is_writer and not is_sharded
        )
        with (
            state.shared_weights(),
            PatchSet().set_attribute(engine, "save_non_zero_checkpoint", should_save_model),
        ):
            yield
        if is_writer and save_latest and engine.global_rank:
            Path(save_dir, "latest").write_text(tag_name)

    def load_checkpoint(original_load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        options = inspect.signature(original_load).bind(*args, **kwargs).arguments
        checkpoint_path = Path(options["load_dir"], str(options.get("tag") or "latest"))
        with gather_state_reports(state.transport, is_loading=checkpoint_path.exists()):
            pass
        path, client_state = original_load(*args, **kwargs)
        if path is not None:
            is_resuming = options.get("load_optimizer_states", True) and not options.get(
                "load_module_only"
            )
            with PatchSet() as patches:
                if not options.get("load_lr_scheduler_states", True):
                    patches.set_attribute(engine, "lr_scheduler", None)
                _load_state(engine, state, Path(path).parent if is_resuming else None)
        return path, client_state

    patches = get_instance_patches(engine)
    patches.surround_method(engine, "save_checkpoint", wrap_save)
    patches.surround_method(engine, "save_16bit_model", lambda *_, **__: state.shared_weights())
    patches.wrap_method(engine, "load_checkpoint", load_checkpoint)


def load_latest_state(engine: internals.Engine, state: SyncMethod, directory: str) -> None:
    """Load this rank's files from a checkpoint that the engine loaded before `attach_state`."""
    _load_state(engine, state, Path(directory, Path(directory, "latest").read_text().strip()))


def _load_state(engine: internals.Engine, state: SyncMethod, directory: Path | None) -> None:
    state.load(Checkpoint(str(directory), engine.global_steps) if directory else None)
