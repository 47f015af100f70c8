"""Makes `torch.distributed.checkpoint` save one machine's tensors, and reshard our state."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import wrapt

from ..compat.patching import PatchSet
from ..compat.private import get_required_attribute
from .state import LAYOUT_KEY_PREFIX, VERSION, RankLayout, RankState

LOCAL_STATES: weakref.WeakSet[Any] = weakref.WeakSet()
"""The live states under which each machine has different weights and optimizer state."""

_PATCHES = PatchSet()


@functools.cache
def install_patches() -> None:
    wrapt.register_post_import_hook(_patch_planners, "torch.distributed.checkpoint.default_planner")


def restrict_save_to_group(group: Any, is_writer: bool) -> PatchSet:
    """Patch `dcp.save` to write one replica from `group` if `is_writer`, and otherwise nothing."""
    import torch.distributed.checkpoint as dcp

    options = {"process_group": group} if group else {"no_dist": True}
    save = functools.partial(dcp.save, **options) if is_writer else lambda *_, **__: None
    return PatchSet().set_attribute(dcp, "save", save)


def _patch_planners(module: Any) -> None:
    save_planner = get_required_attribute(module, "DefaultSavePlanner")
    load_planner = get_required_attribute(module, "DefaultLoadPlanner")
    _PATCHES.surround_method(save_planner, "create_global_plan", _save_from_lowest_rank)
    _PATCHES.surround_method(load_planner, "set_up_planner", _request_saved_keys)


@contextmanager
def _save_from_lowest_rank(planner: Any, *_: Any, **__: Any) -> Iterator[None]:
    """Save replicated tensors from the lowest rank. By default they come from any machine."""
    was_enabled = get_required_attribute(planner, "dedup_save_to_lowest_rank")
    planner.dedup_save_to_lowest_rank = was_enabled or bool(LOCAL_STATES)
    yield


@contextmanager
def _request_saved_keys(
    _: Any, state_dict: Any, metadata: Any = None, *__: Any, **___: Any
) -> Iterator[None]:
    """Replace our state's keys by those in `metadata`, since a load reads only requested keys."""
    if not metadata:
        yield
        return
    for path, state in _find_states(state_dict, ()):
        paths = {key: tuple(key_path) for key, key_path in (metadata.planner_data or {}).items()}
        saved = {
            key_path[len(path) :]: key
            for key, key_path in paths.items()
            if key_path[: len(path)] == path
        }
        if saved:
            (part,) = (part for key, part in state.items() if key.startswith("rank"))
            unused_keys = _find_unused_rank_keys(RankState.from_part(part).layout, [*saved])
            state.clear()
            for (*parents, leaf), key in saved.items():
                if [*parents, leaf][0] in unused_keys:
                    continue
                node = state
                for parent in parents:
                    node = node.setdefault(parent, {})
                node[leaf] = _allocate_tensor(metadata.state_dict_metadata[key])
    yield


def _find_states(value: Any, path: tuple[Any, ...]) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    if isinstance(value, dict) and "vcllm" in value and value.get("format") == VERSION:
        return [(path, value)]
    children: Any = enumerate(value) if isinstance(value, list) else ()
    if isinstance(value, dict):
        children = ((str(key), child) for key, child in value.items())
    return [entry for key, child in children for entry in _find_states(child, (*path, key))]


def _find_unused_rank_keys(layout: RankLayout, paths: list[tuple[Any, ...]]) -> set[str]:
    layouts: dict[int, list[int]] = {}
    for first, second, *_ in ((*path, "") for path in paths if path[0].startswith("rank")):
        # A legacy format lists no layout, so assume this machine's.
        rank = int(first[4:])
        layouts.setdefault(
            rank, [layout.shard_count, *range(rank, rank + len(layout.member_ranks))]
        )
        if second.startswith(LAYOUT_KEY_PREFIX):
            layouts[rank] = [*map(int, second.removeprefix(LAYOUT_KEY_PREFIX).split())]
    source_ranks = layout.select_source_ranks(sorted(layouts), layouts.__getitem__)
    return {f"rank{rank}" for rank in layouts if rank not in source_ranks}


def _allocate_tensor(item: Any) -> torch.Tensor | None:
    return torch.empty(item.size, dtype=item.properties.dtype) if hasattr(item, "size") else None
