"""Restores a run from the states that any one of its machines saved."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any

import torch

from ...checkpoint import trees
from ...checkpoint.consistency import (
    COPY_ADVICE,
    Report,
    describe_machines,
    describe_run_and_step,
    gather_state_reports,
)
from ...checkpoint.state import LOCAL_STEPS, Block, RankLayout, RankState, require_valid
from ...codec.tiling import Region
from ...compat.modules import strip_checkpoint_prefix
from ...errors import StateError
from ...exchange.plan import Tensors, TileRef
from ...network.validation import compute_checksums, compute_digest
from ..base import StateReader
from . import saving
from .fragmented_replica import FragmentedReplica
from .fragments import partition_parameters
from .outer import add_tensors, copy_tensors
from .saving import (
    BUFFERS,
    CORRECTION,
    GLOBAL_WEIGHTS,
    MEAN_RESIDUAL,
    MOMENTUM,
    UPDATE_DIRECTIONS,
    WEIGHTS,
)
from .schedule import PendingSync, RunState


def restore_run(
    model: FragmentedReplica,
    run: RunState,
    layout: RankLayout,
    read_states: StateReader,
    advice: str,
) -> bool:
    """Restore every rank, or raise on all with nothing changed. No sync may be in progress.

    A machine with no files receives the global state, which is the global weights and momenta, from
    another. If no machine has any, reset the outer state and return False.
    """
    all_ranks = model.membership.get_sync_group().all_ranks
    with gather_state_reports(all_ranks, True, advice) as (local_report, reports):
        states = read_states()
        for state in states:
            state.require_compatible(LOCAL_STEPS, saving.get_shapes(model), {})
            _convert_legacy_offsets(model, state, layout)
        local_report["run_and_step"] = describe_run_and_step(states)
        local_report["sources"] = [state.layout.member_ranks[0] for state in states if state.run]
    if not any(report["run_and_step"] for report in reports):
        _reset_outer_state(model, run)
        return False
    source_machines = {
        source
        for report in reports
        if report["rank"] in layout.member_ranks
        for source in report["sources"]
    }

    with gather_state_reports(all_ranks, True) as (local_report, reports):
        loaded = _LoadedState(model, run, layout, states)
        if len(source_machines) > 1:
            raise StateError("The ranks of one machine were given the states of several machines.")
        local_report |= loaded.create_report() | {"machine": layout.member_ranks[0]}
    machines = sorted({report["machine"] for report in reports})
    complete_machines = [
        machine
        for machine in machines
        if all(report["has_shared"] for report in reports if report["machine"] == machine)
    ]
    _validate_global_state([report for report in reports if report["machine"] in complete_machines])
    source_report = next(report for report in reports if report["machine"] == complete_machines[0])
    has_local_state = all(
        report["has_own"] for report in reports if report["rank"] in layout.member_ranks
    )
    if len(complete_machines) < len(machines):
        loaded.broadcast_global_state(machines.index(complete_machines[0]))
    loaded.apply(source_report, has_local_state)
    if not has_local_state and layout.rank == layout.member_ranks[0]:
        warnings.warn(
            "This machine's own state is missing, so it continues from the shared model.",
            stacklevel=4,
        )
    return True


class _LoadedState:
    """This rank's state, assembled on the host from the states that its machine's ranks read."""

    def __init__(
        self,
        model: FragmentedReplica,
        run: RunState,
        layout: RankLayout,
        states: Sequence[RankState],
    ) -> None:
        self._model = model
        self._run = run
        self._matching_state = next((state for state in states if state.layout == layout), None)
        """The state that was saved with this rank's layout, if this rank read it."""
        machine = model.membership.machine
        local_headers = [[state.run, state.step, state.details] for state in states]
        headers = sorted(
            machine.all_gather_objects(local_headers), key=lambda header: "parts" not in header[2]
        )
        names = {
            strip_checkpoint_prefix(name)
            for slices in model.get_global_weights()
            for name in slices
        }
        self._blocks: defaultdict[tuple[str, str], dict[tuple[int, ...], Block]] = defaultdict(dict)
        # This rank's blocks take precedence, since buffers may differ between a machine's ranks.
        blocks = [
            block
            for state in states
            for block in state.blocks
            if block.tensor_type != MEAN_RESIDUAL
        ]
        for block in chain(blocks, machine.all_gather_objects(blocks)):
            if block.name in names or block.tensor_type in (BUFFERS, trees.OPTIMIZER_TENSOR_TYPE):
                self._blocks[block.tensor_type, block.name].setdefault(block.offset, block)

        header: Any = headers[0] if headers else ("", 0, {})
        self._run_id, self._step, self._details = header
        self._slice_rows = [row for *_, details in headers for row in details.get("pieces", ())]
        replicas_differed = self._details.get("steps") is not None
        self._momenta, has_momenta = self._assemble_slices(MOMENTUM)
        self._global_weights, has_global_weights = self._assemble_slices(
            GLOBAL_WEIGHTS if replicas_differed else WEIGHTS
        )
        self._weights, has_weights = self._assemble_slices(WEIGHTS)
        self._corrections, _ = self._assemble_slices(CORRECTION)
        if self._details.get("is_by_fragment") and not replicas_differed:
            # Legacy formats omit equal weights, which the model's own checkpoint holds.
            self._global_weights = self._weights = [*model.iterate_views()]
            has_global_weights = has_weights = True
        self._has_global_state = bool(self._details) and has_momenta and has_global_weights
        self._has_local_state = self._has_global_state and has_weights
        self._mean_residuals = self._read_mean_residuals()
        self._state_dicts = self._read_state_dicts()

    def create_report(self) -> Report:
        keys = ("syncs", "steps", "schedule", "lands_at", "codec")
        report = {key: self._details[key] for key in keys} if self._details else {}
        require_valid(all(type(report.get(key) or 0) is int for key in ("syncs", "steps")), "step")
        replicas_differed = report.get("steps") is not None
        return report | {
            "run": self._run_id,
            "step": self._step,
            "seat": self._model.membership.machine.replica_index,
            "has_shared": self._has_global_state,
            "has_own": self._has_local_state,
            "checksum": compute_digest(compute_checksums(self._get_global_tensors()))
            if replicas_differed
            else 0,
        }

    def broadcast_global_state(self, source_index: int) -> None:
        """Broadcast along each route from machine `source_index`. All ranks must call this."""
        cross_machine = self._model.membership.get_sync_group().cross_machine
        if cross_machine.world_size > 1:
            for tensor in self._get_global_tensors():
                tensor.copy_(cross_machine.broadcast_tensor(source_index, tensor.contiguous()))

    def apply(self, source_report: Report, has_local_state: bool) -> None:
        model, run = self._model, self._run
        _reset_outer_state(model, run)
        is_same_codec = model.averager.reducer.codec_choice.restore_codec(source_report["codec"])
        if has_local_state:
            for component, state_dict in self._state_dicts:
                component.load_state_dict(state_dict)
            for name, buffer in model.replica.get_buffers().items():
                Block(BUFFERS, name, (), buffer).copy_from(self._get_blocks(BUFFERS, name))
        else:
            for component in run.components:
                _clear_non_finite_state(component)
        for outer, global_weights, momenta in zip(
            model.outer_optimizers, self._global_weights, self._momenta, strict=True
        ):
            copy_tensors(outer.global_weights, global_weights)
            copy_tensors(outer.momenta, momenta)

        _restore_step_scales(model, self._slice_rows, self._matching_state)
        run.run_id = source_report["run"]
        run.step = source_report["step"]
        run.sync_count = source_report["syncs"]
        run.steps_since_equal = source_report["steps"]
        if source_report["schedule"] == saving.get_schedule_settings(model):
            if source_report["lands_at"] is not None and has_local_state:
                self._restore_pending_sync(source_report["lands_at"])
            self._restore_compression_state(is_same_codec)
        else:
            # The pending correction is applied now, and the rotation restarts at fragment 0.
            for weights, correction in zip(self._weights, self._corrections, strict=True):
                add_tensors(weights, correction)
            saved_fragment_count = source_report["schedule"][2]
            run.sync_count = math.ceil(run.sync_count / saved_fragment_count) * model.fragment_count
            if run.steps_since_equal is not None:
                run.steps_since_equal = 0
        model.set_weights_and_masters(self._weights if has_local_state else self._global_weights)
        model.change_detector.reset_baseline()

    def _restore_pending_sync(self, apply_at_step: int) -> None:
        index = (self._run.sync_count - 1) % self._model.fragment_count
        outer = self._model.outer_optimizers[index]
        correction = Future[Tensors | None]()
        correction.set_result(outer.copy_to_device(self._corrections[index]))
        self._run.pending_sync = PendingSync(index, correction, apply_at_step)

    def _restore_compression_state(self, is_same_codec: bool) -> None:
        """Restore the mean residuals and rate biases, which fit only the rank that saved them."""
        model, state = self._model, self._matching_state
        if state is None:
            return
        for outer, residuals in zip(model.outer_optimizers, self._mean_residuals, strict=True):
            outer.mean_residuals = residuals
        if is_same_codec:
            for biases, saved_biases in zip(
                model.averager.rate_biases, state.details["rate_biases"], strict=False
            ):
                biases.update(saved_biases)

    def _get_global_tensors(self) -> list[torch.Tensor]:
        by_fragment = (*self._global_weights, *self._momenta)
        return [tensor for slices in by_fragment for tensor in slices.values()]

    def _get_blocks(self, block_type: str, name: str) -> list[Block]:
        return [*self._blocks[block_type, strip_checkpoint_prefix(name)].values()]

    def _assemble_slices(self, block_type: str) -> tuple[list[Tensors], bool]:
        """Return this rank's slices of `block_type`, and whether the states covered all of them."""
        by_fragment: list[Tensors] = [
            {spec.name: torch.zeros(spec.shape, dtype=spec.dtype) for spec in outer.specs}
            for outer in self._model.outer_optimizers
        ]
        blocks = [*saving.create_blocks(self._model, block_type, by_fragment)]
        is_filled = [block.copy_from(self._get_blocks(block_type, block.name)) for block in blocks]
        require_valid(all(block.values.isfinite().all() for block in blocks), block_type)
        return by_fragment, all(is_filled)

    def _read_mean_residuals(self) -> list[dict[TileRef, torch.Tensor]]:
        """They are valid only with the same layout and schedule, which fix the tiles' owners."""
        model, state = self._model, self._matching_state
        residuals: list[dict[TileRef, torch.Tensor]] = [{} for _ in model.outer_optimizers]
        if state is None or state.details["schedule"] != saving.get_schedule_settings(model):
            return residuals
        names = {strip_checkpoint_prefix(name): name for name in model.replica.trained_parameters}
        device = model.averager.reducer.transport.device
        for block in state.blocks:
            if block.tensor_type != MEAN_RESIDUAL:
                continue
            index, start, stride = block.offset
            values = block.values
            tile = TileRef(names[block.name], Region(start, len(values), values.shape[1], stride))
            has_tile_shape = tile.get_view(self._momenta[index]).shape == values.shape
            require_valid(has_tile_shape and values.isfinite().all(), "mean residual")
            residuals[index][tile] = values.to(device, copy=True)
        return residuals

    def _read_state_dicts(self) -> list[tuple[Any, dict[str, Any]]]:
        """Pair the optimizers, schedulers and scaler with the saved states of the same classes."""
        blocks = {
            name: [*by_offset.values()]
            for (block_type, name), by_offset in self._blocks.items()
            if block_type == trees.OPTIMIZER_TENSOR_TYPE
        }
        components, trained = self._run.components, self._model.replica.trained_parameters
        has_offsets = not self._details.get("is_by_fragment")
        pairs = []
        for component, (class_name, tree) in zip(
            components, self._details.get("parts", ()), strict=False
        ):
            if class_name not in (None, type(component).__name__):
                continue
            current = component.state_dict()
            try:
                state_dict = trees.join_state_dict(tree, current, blocks, trained, has_offsets)
            except trees.IncompleteStateError:
                self._has_local_state = False
                return []
            if isinstance(component, torch.optim.Optimizer):
                if _get_group_sizes(state_dict) != _get_group_sizes(current):
                    raise StateError("The saved optimizer has other groups of parameters.")
                if len(components) == 1:
                    # With no scheduler to restore, the script sets the learning rate itself.
                    state_dict["param_groups"] = current["param_groups"]
            pairs.append((component, state_dict))
        return pairs


def _get_group_sizes(state_dict: dict[str, Any]) -> list[int]:
    return [len(group["params"]) for group in state_dict["param_groups"]]


def _validate_global_state(reports: Sequence[Report]) -> None:
    """Raise unless `reports`, from the machines with a complete global state, exist and match."""
    if not reports:
        raise StateError(
            "No machine was given the states of all the ranks of a saved machine. Pass "
            "load_state_dict a list of them, or restore the files that are missing."
        )
    first_reports = {(report["shard"], report["seat"]): report for report in reversed(reports)}
    mismatches = [
        report
        for report in reports
        if report["checksum"] != first_reports[report["shard"], report["seat"]]["checksum"]
    ]
    if mismatches:
        raise StateError(
            "The states are from different runs: the shared weights on "
            f"{describe_machines(mismatches)} are not those on {describe_machines(reports[:1])}. "
            f"{COPY_ADVICE}"
        )


def _reset_outer_state(model: FragmentedReplica, run: RunState) -> None:
    run.sync_count = 0
    run.steps_since_equal = None
    run.pending_sync = None
    for biases in model.averager.rate_biases:
        biases.clear()
    for index, outer in enumerate(model.outer_optimizers):
        outer.reset()
        model.change_detector.pop_flags(index)


def _restore_step_scales(
    model: FragmentedReplica, slice_rows: Sequence[Any], matching_state: RankState | None
) -> None:
    """Restore this rank's step scales, or else the minimum saved for each parameter."""
    local_rows = iter(())
    if matching_state and matching_state.details["schedule"] == saving.get_schedule_settings(model):
        for block in matching_state.blocks:
            if block.tensor_type == UPDATE_DIRECTIONS:
                model.outer_optimizers[block.offset[0]].update_directions[:] = block.values.numpy()
        local_rows = iter(matching_state.details.get("pieces", ()))
    min_scales = {name: step_scale for name, step_scale, *_ in sorted(slice_rows, reverse=True)}
    for outer, flags in zip(model.outer_optimizers, model.change_detector.flags, strict=True):
        for index, name in enumerate(map(strip_checkpoint_prefix, outer.global_weights)):
            default_row: Any = [
                name,
                min_scales.get(name, outer.step_scales[index]),
                0,
                [False, True],
            ]
            _, step_scale, projection, saved_flags = next(local_rows, default_row)
            outer.step_scales[index] = tuple(step_scale)
            outer.projections[index] = projection
            flags[:, index] = torch.tensor(saved_flags)


def _clear_non_finite_state(component: Any) -> None:
    """If `component` is an optimizer whose state has a non-finite value, clear that state."""
    _, blocks = trees.split_state_dicts([component.state_dict()], {})
    if isinstance(component, torch.optim.Optimizer) and not all(
        block.values.isfinite().all() for block in blocks
    ):
        component.state.clear()


def _convert_legacy_offsets(model: FragmentedReplica, state: RankState, layout: RankLayout) -> None:
    """Convert a legacy state's fragment indices to offsets, by repeating its run's partitioning."""
    if not state.details.get("is_by_fragment"):
        return
    shard_count = layout.shard_count
    if (
        state.layout.shard_count != shard_count
        or state.layout.rank % shard_count != layout.rank % shard_count
    ):
        raise StateError("A state of release 0.2.0 needs the device mesh that it was saved with.")
    *_, fragment_count, route_count = state.details["schedule"]
    fragments = partition_parameters(model.replica.get_specs(), fragment_count, route_count)
    for index, block in enumerate(state.blocks):
        if block.tensor_type in (GLOBAL_WEIGHTS, MOMENTUM, WEIGHTS, CORRECTION):
            slices = fragments[block.offset[0]][state.layout.replica_index]
            (match,) = (
                slice_ for slice_ in slices if strip_checkpoint_prefix(slice_.name) == block.name
            )
            state.blocks[index] = block._replace(offset=saving.compute_offset(model, match))
