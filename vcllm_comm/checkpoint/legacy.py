"""Converts the state formats before version 4 to `RankState`."""

import json
from collections.abc import Mapping
from typing import Any

from ..compat.modules import strip_checkpoint_prefix
from ..exchange.codec_choice import ANY_VIDEO
from . import trees
from .state import EVERY_STEP, LOCAL_STEPS, Block, RankLayout, RankState


def read_every_step(saved: Mapping[str, Any], rank: int, part: Mapping[str, Any]) -> RankState:
    """Before format 3 no codec was named, and only video stored rate biases."""
    fields = part["rate_bias"]
    fields = [fields] if isinstance(fields, str) else [*fields]
    biases, small_residuals, frozen, shard_count, codec = (
        fields + ["", {}, None, 1, None][len(fields) :]
    )
    biases = json.loads(biases)
    details = {"rate_biases": {"": biases}, "codec": codec or (ANY_VIDEO if biases else None)}
    details |= {} if frozen is None else {"frozen": _unwrap_names(frozen)}
    residuals = _unwrap_names({**part.get("carried_error", {}), **small_residuals})
    blocks = [
        Block("carried_error", name, (), residual.detach()) for name, residual in residuals.items()
    ]
    layout, shapes = (
        RankLayout(rank, saved["world_size"], shard_count),
        _unwrap_names(saved["shapes"]),
    )
    steps = saved.get("engine_steps")
    return RankState(EVERY_STEP, "", saved["step"], layout, shapes, details, blocks, steps)


def merge_expert_state(state: RankState, group: str, experts: RankState) -> None:
    """Each group of MoE experts had a separate file."""
    state.shapes = {**state.shapes, **experts.shapes}
    state.blocks += experts.blocks
    state.layout = RankLayout(
        state.layout.rank, state.layout.world_size, experts.layout.shard_count
    )
    state.details["rate_biases"][group] = experts.details["rate_biases"][""]


def read_local_steps(saved: Mapping[str, Any], rank: int, part: tuple[Any, ...]) -> RankState:
    """A block's offset is its fragment, since a piece's rows depend on the model."""
    (
        layout,
        sync_count,
        steps,
        biases,
        momenta,
        global_weights,
        weights,
        buffers,
        mean_residuals,
        pending,
    ) = part[:10]
    (period, delay, shard_count, *sizes), replica_index, pieces = layout
    by_type = {"momentum": momenta, "global_weights": global_weights, "weights": weights}
    if pending:
        latest = (sync_count - 1) % len(pieces)
        by_type["correction"] = [[]] * latest + [pending[1]]
    blocks = [
        Block(tensor_type, name, (fragment,), values.detach())
        for tensor_type, fragments in by_type.items()
        for fragment, tensors in enumerate(fragments)
        for (name, *_), values in zip(pieces[fragment], tensors, strict=bool(tensors))
    ]
    blocks += [Block("buffers", name, (), values) for name, values in buffers.items()]
    blocks += [
        Block("owed", strip_checkpoint_prefix(name), (fragment, start, stride), values)
        for fragment, spans in enumerate(mean_residuals)
        for (name, start, stride), values in spans.items()
    ]
    details = {
        "is_by_fragment": True,
        "syncs": sync_count,
        "steps": steps,
        "schedule": [period, delay, len(pieces), min(sizes)],
        "lands_at": pending[0] if pending else None,
        "rate_biases": [*map(dict, biases)],
        "codec": (*part[10:], ANY_VIDEO if any(biases) else None)[0],
    }
    first_rank = rank - rank % shard_count - replica_index * shard_count
    starts = [shard_count * sum(sizes[:index]) for index in range(len(sizes))]
    replica_count = sizes[starts.index(first_rank) if first_rank in starts else 0]
    members = tuple(range(first_rank, first_rank + replica_count * shard_count))
    rank_layout = RankLayout(
        rank, sum(sizes) * shard_count, shard_count, members, replica_index, replica_count
    )
    # These formats did not count the steps before the latest `synchronize`.
    step = max(steps or 0, sync_count * period // len(pieces))
    shapes = dict(saved["shapes"])
    return RankState(
        LOCAL_STEPS, "", step, rank_layout, shapes, details, blocks, saved.get("engine_steps")
    )


def merge_machine_state(state: RankState, saved: Mapping[str, Any]) -> None:
    """The optimizers, schedulers and loss scaler had a file for each machine."""
    engine = {key: value for key, value in saved.items() if key != "engine_steps"}
    part_trees, blocks = trees.split_state_dicts(saved.get("parts", [engine]), {})
    state.details["parts"] = [[None, tree] for tree in part_trees]
    state.blocks += blocks


def _unwrap_names(by_name: Mapping[str, Any]) -> dict[str, Any]:
    return {strip_checkpoint_prefix(name): value for name, value in by_name.items()}
