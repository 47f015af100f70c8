"""Each rank's state as a file in a framework's checkpoint."""

import re
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ..errors import StateError
from . import legacy
from .reading import parse_states, report_corruption
from .state import VERSION, RankLayout, RankState


class Checkpoint(NamedTuple):
    directory: str
    """A path or an fsspec URL."""
    trainer_step: int | None
    """The framework's step count, which detects stale files from another checkpoint."""
    label: str = ""
    """A file name suffix, which distinguishes several models in one directory."""

    def get_path(self, stem: str) -> str:
        return f"{self.directory}/vcllm_{stem}{'_' * bool(self.label)}{self.label}.pt"


def write_rank_file(state: RankState, checkpoint: Checkpoint) -> None:
    file_system, target = url_to_fs(checkpoint.get_path(f"rank{state.layout.rank}"))
    file_system.makedirs(target.rpartition("/")[0], exist_ok=True)
    if file_system.isdir(target):
        raise IsADirectoryError(f"{target} is a directory")
    temporary_path = f"{target.removesuffix('.pt')}.draft"
    try:
        with file_system.open(temporary_path, "wb") as file:
            torch.save(replace(state, trainer_step=checkpoint.trainer_step).to_dict(), file)
        file_system.mv(temporary_path, target)
    finally:
        if file_system.isfile(temporary_path):
            file_system.rm_file(temporary_path)


def read_rank_files(checkpoint: Checkpoint, layout: RankLayout) -> list[RankState]:
    """Return the states that a rank with `layout` needs, of those on this machine's disk."""
    file_system, directory = url_to_fs(checkpoint.directory)
    paths = file_system.ls(directory, detail=False) if file_system.isdir(directory) else []
    names = [path.rpartition("/")[2] for path in paths]
    suffix = re.escape(checkpoint.get_path("").rpartition("/vcllm_")[2])
    # The legacy name sorts first, so that a current file of the same rank replaces it.
    matches = filter(
        None, (re.fullmatch(rf"vcllm_((?:local_)?rank(\d+)){suffix}", n) for n in names)
    )
    stems = {int(match[2]): match[1] for match in sorted(matches, key=lambda match: match[1])}

    @cache
    def load_rank_state(rank: int) -> RankState:
        saved = _load_file(path := checkpoint.get_path(stems[rank]))
        try:
            with report_corruption():
                (state,) = parse_states(saved)
                if saved.get("format") != VERSION:
                    _merge_legacy_files(state, checkpoint, names)
        except StateError as error:
            raise StateError(f"{path}: {error}") from None
        if (
            None not in (steps := (state.trainer_step, checkpoint.trainer_step))
            and len(set(steps)) > 1
        ):
            raise StateError(f"{path} is from step {steps[0]}, and its checkpoint from {steps[1]}.")
        return state

    return [
        *map(
            load_rank_state,
            layout.select_source_ranks(
                sorted(stems), lambda rank: load_rank_state(rank).layout.machine_layout
            ),
        )
    ]


def _merge_legacy_files(state: RankState, checkpoint: Checkpoint, names: list[str]) -> None:
    rank, layout = state.layout.rank, state.layout
    machine_path = checkpoint.get_path(
        f"local_machine{rank - layout.replica_index * layout.shard_count}"
    )
    if layout.member_ranks and machine_path.rpartition("/")[2] in names:
        # DeepSpeed's file may hold the user's own classes, as the files beside it do.
        is_pickled = any(name.endswith("model_states.pt") for name in names)
        legacy.merge_machine_state(state, _load_file(machine_path, weights_only=not is_pickled))
    for name in names:
        if match := re.fullmatch(rf"vcllm_rank{rank}_(?!model\d)(.+)\.pt", name):
            legacy.merge_expert_state(
                state, match[1], *parse_states(_load_file(f"{checkpoint.directory}/{name}"))
            )


def _load_file(path: str, weights_only: bool = True) -> Any:
    file_system, source = url_to_fs(path)
    try:
        if isinstance(file_system, LocalFileSystem):
            return torch.load(source, "cpu", weights_only=weights_only, mmap=True)
        with file_system.open(source) as file:
            return torch.load(file, "cpu", weights_only=weights_only)
    except Exception as error:
        if "add_safe_globals" in str(error):
            raise StateError(
                f"{path} holds objects that PyTorch does not load by default, such as NumPy "
                "numbers. If you trust it, allow them with torch.serialization.add_safe_globals."
            ) from error
        raise StateError(f"{path} is damaged ({type(error).__name__}).") from error
