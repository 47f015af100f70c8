"""Builds one rank's part of its machine's checkpoint, keyed by parameter name."""

import logging
from collections.abc import Iterator, Sequence

import torch

from ...checkpoint import trees
from ...checkpoint.state import LOCAL_STEPS, Block, RankLayout, RankState, copy_to_host
from ...compat.dtensor import get_shard_offset
from ...compat.modules import strip_checkpoint_prefix
from ...exchange.plan import Tensors
from .fragmented_replica import FragmentedReplica
from .fragments import ParameterSlice
from .schedule import RunState

logger = logging.getLogger("vcllm_comm")

# The stored block types, as docs/formats.md lists them.
GLOBAL_WEIGHTS = "global_weights"
MOMENTUM = "momentum"
UPDATE_DIRECTIONS = "headings"
MEAN_RESIDUAL = "owed"
WEIGHTS = "weights"
CORRECTION = "correction"
BUFFERS = "buffers"


def create_rank_state(
    model: FragmentedReplica,
    run: RunState,
    layout: RankLayout,
    weights: Sequence[Tensors],
    buffers: Tensors,
    correction: Tensors,
) -> RankState:
    """`weights` are this rank's slices by fragment. `correction` is that of the pending sync."""
    outer_optimizers = model.outer_optimizers
    blocks = [*create_blocks(model, MOMENTUM, [outer.momenta for outer in outer_optimizers])]
    if run.steps_since_equal is not None:
        blocks += create_blocks(model, GLOBAL_WEIGHTS, model.get_global_weights())
    blocks += [
        Block(UPDATE_DIRECTIONS, "", (index,), torch.from_numpy(outer.update_directions))
        for index, outer in enumerate(outer_optimizers)
    ]
    for index, outer in enumerate(outer_optimizers):
        for tile, residual in [*outer.mean_residuals.items()]:
            offset = (index, tile.region.start, tile.region.stride)
            blocks.append(
                Block(MEAN_RESIDUAL, strip_checkpoint_prefix(tile.name), offset, residual)
            )
    component_trees, optimizer_blocks = trees.split_state_dicts(
        [component.state_dict() for component in run.components], model.replica.trained_parameters
    )
    if all(tensor.isfinite().all() for slices in weights for tensor in slices.values()):
        blocks += create_blocks(model, WEIGHTS, weights)
        if run.pending_sync:
            corrections: list[Tensors] = [{}] * run.pending_sync.fragment_index
            corrections.append(correction)
            blocks += create_blocks(model, CORRECTION, corrections)
        blocks += [
            Block(BUFFERS, strip_checkpoint_prefix(name), (), buffer)
            for name, buffer in buffers.items()
        ]
        blocks += _select_local_blocks(optimizer_blocks, layout)
    else:
        logger.warning(
            "This machine's weights are not finite, so only the global weights are saved. A "
            "resumed run starts from those."
        )
    details = {
        "syncs": run.sync_count,
        "steps": run.steps_since_equal,
        "schedule": get_schedule_settings(model),
        "lands_at": run.pending_sync.apply_at_step if run.pending_sync else None,
        "pieces": [
            [strip_checkpoint_prefix(name), [*step_scale], projection, flags]
            for outer, all_flags in zip(outer_optimizers, model.change_detector.flags, strict=True)
            for name, step_scale, projection, flags in zip(
                outer.global_weights,
                outer.step_scales.tolist(),
                outer.projections.tolist(),
                all_flags.T.tolist(),
                strict=True,
            )
        ],
        "rate_biases": model.averager.rate_biases,
        "codec": model.averager.reducer.codec_choice.codec.name,
        "parts": [
            [type(component).__name__, tree]
            for component, tree in zip(run.components, component_trees, strict=True)
        ],
    }
    copies = [block._replace(values=copy_to_host(block.values)) for block in blocks]
    return RankState(LOCAL_STEPS, run.run_id, run.step, layout, get_shapes(model), details, copies)


def create_blocks(
    model: FragmentedReplica, block_type: str, by_fragment: Sequence[Tensors]
) -> Iterator[Block]:
    for index, tensors in enumerate(by_fragment):
        if not tensors:
            continue
        for slice_ in model.get_local_slices(index):
            offset = compute_offset(model, slice_)
            yield Block(
                block_type, strip_checkpoint_prefix(slice_.name), offset, tensors[slice_.name]
            )


def compute_offset(model: FragmentedReplica, slice_: ParameterSlice) -> tuple[int, ...]:
    """Return the offset of `slice_` in its unsharded parameter."""
    row, *other_offsets = get_shard_offset(model.replica.trained_parameters[slice_.name]) or (0,)
    return (row + (slice_.rows.start if slice_.rows else 0), *other_offsets)


def get_schedule_settings(model: FragmentedReplica) -> list[int]:
    """Return the settings that determine when each value is synced."""
    config, route_count = model.config, model.membership.route_count
    return [config.local_steps, config.sync_delay, model.fragment_count, route_count]


def get_shapes(model: FragmentedReplica) -> dict[str, list[int]]:
    return {
        strip_checkpoint_prefix(name): [*p.shape]
        for name, p in model.replica.trained_parameters.items()
    }


def _select_local_blocks(blocks: Sequence[Block], layout: RankLayout) -> Iterator[Block]:
    """A machine's replicas hold equal copies of `blocks`, so they divide them by size."""
    byte_counts = [0] * layout.replica_count
    for block in blocks:
        replica_index = byte_counts.index(min(byte_counts))
        byte_counts[replica_index] += block.values.nbytes
        if replica_index == layout.replica_index:
            yield block
