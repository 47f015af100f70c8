"""The weights that ZeRO gathers: compressed with `weight_bits`, and otherwise counted."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import nn

from ..compat.patching import PatchSet, get_instance_patches, restore_instance_patches
from ..compat.private import get_required_attribute
from ..methods.every_step.reducer import GradientReducer
from ..methods.every_step.training_mode import TrainingModeTracker
from ..methods.every_step.weight_gathers import (
    ParameterSegment,
    WeightGathers,
    create_weight_encoder,
)
from ..network import traffic
from . import internals
from .plugin import get_parameter_names
from .weight_deltas import WeightDeltaSync


class WeightTraffic(Protocol):
    mode_tracker: TrainingModeTracker

    def wrap_optimizer_step(self) -> AbstractContextManager[None]:
        """Return the context for an optimizer step."""


def create_weight_traffic(
    engine: internals.Engine, reducers: Mapping[str, GradientReducer]
) -> WeightTraffic:
    """Compress or count ZeRO's weight gathers.

    `reducers` is keyed by expert group, with "" for all other parameters.
    """
    stage = engine.zero_optimization_stage()
    reducer = reducers[""]
    advice = reducer.steps.traffic_monitor
    if stage == 3:
        advice.framework_remedy = (
            'They are weights: set "weight_bits": 6 in the "vcllm" block.'
            if reducer.config.weight_bits is None
            else "They are weights that persist: lower stage3_param_persistence_threshold."
        )
        return _Stage3Gathers(engine, reducer)
    advice.framework_remedy = 'They are weights: set "weight_bits": 3 in the "vcllm" block.'
    names = get_parameter_names(engine)
    parameters_by_reducer: dict[GradientReducer, dict[str, nn.Parameter]] = {
        group_reducer: {} for group_reducer in reducers.values()
    }
    if stage:
        for parameters, _ in internals.get_flat_groups(engine):
            for parameter in parameters:
                if group_reducer := reducers.get(internals.get_expert_group_name(parameter)):
                    parameters_by_reducer[group_reducer][names[parameter]] = parameter
    if reducer.config.weight_bits is not None:
        return WeightDeltaSync(engine, parameters_by_reducer)
    sizes = {
        group_reducer: sum(p.nbytes for p in named_parameters.values())
        for group_reducer, named_parameters in parameters_by_reducer.items()
    }
    return SimpleNamespace(
        mode_tracker=TrainingModeTracker(()),
        wrap_optimizer_step=partial(_count_gathered_bytes, engine, sizes),
    )


@contextmanager
def _count_gathered_bytes(
    engine: internals.Engine, sizes: Mapping[GradientReducer, int]
) -> Iterator[None]:
    yield
    if engine.was_step_applied():
        for reducer, size in sizes.items():
            traffic.count_ring(reducer.transport, size, legs=1, is_plugin_traffic=False)


def restore_gathers(model: torch.nn.Module) -> None:
    """Remove an earlier engine's wrappers from ZeRO-3's parameters, which outlive it."""
    for parameter in model.parameters():
        restore_instance_patches(parameter)


class _Stage3Gathers:
    """Wraps the gathers of forward and backward. `GatheredParameters` stays uncompressed."""

    def __init__(self, engine: internals.Engine, reducer: GradientReducer) -> None:
        self._engine = engine
        self._reducer = reducer
        self._names = get_parameter_names(engine)
        is_compressed = reducer.config.weight_bits is not None
        self.mode_tracker = TrainingModeTracker(
            engine.module.modules() if is_compressed else [engine.module]
        )
        self._partition_module = internals.import_submodule("runtime.zero.partition_parameters")
        self._get_gather_dtype = get_required_attribute(
            self._partition_module, "get_allgather_dtype"
        )
        get_required_attribute(self._partition_module, "_dist_allgather_fn")
        dtypes = (
            self._get_gather_dtype(p, get_required_attribute(p, "ds_tensor")) for p in self._names
        )
        self._encoder = create_weight_encoder(reducer.config, reducer.transport.device, dtypes)
        restore_gathers(engine.module)
        for parameter in self._names:
            get_instance_patches(parameter).wrap_method(
                parameter, "all_gather_coalesced", self._gather_parameters
            )

    def wrap_optimizer_step(self) -> AbstractContextManager[None]:
        persistent_parameters = get_required_attribute(
            self._engine.optimizer, "persistent_parameters"
        )
        size = sum(p.ds_numel * p.ds_tensor.itemsize for p in persistent_parameters)
        return _count_gathered_bytes(self._engine, {self._reducer: size})

    @cached_property
    def _gathers(self) -> WeightGathers:
        """The compressed gathers, made on first use because the reducer must connect first."""
        assert self._encoder is not None
        return WeightGathers(
            self._reducer, self._reducer.transport, self._encoder, self._engine.vcllm.prepare_step
        )

    def _gather_parameters(
        self, original_gather: Callable[..., Any], params: Iterable[Any], *args: Any, **options: Any
    ) -> Any:
        pending = sorted(params, key=lambda parameter: parameter.ds_id)
        if not pending or not self.mode_tracker.is_training():
            return original_gather(pending, *args, **options)
        size = sum(p.ds_numel * self._get_gather_dtype(p, p.ds_tensor).itemsize for p in pending)
        transport = self._reducer.transport
        if pending[0].ds_secondary_tensor is not None:
            # hpZ gathers a copy of what forward used, among the ranks of one machine.
            counter_prefix = "local" if transport.machines.has_two_levels else "other"
            rank_count = pending[0].ds_secondary_tensor_group_size
            transport.counters.add(**{f"{counter_prefix}_bytes_sent": size * (1 - 1 / rank_count)})
        elif self._reducer.config.weight_bits is None:
            traffic.count_ring(transport, size, legs=1, is_plugin_traffic=False)
        else:
            with PatchSet().set_attribute(
                self._partition_module,
                "_dist_allgather_fn",
                partial(self._start_gather, [*pending]),
            ):
                return original_gather(pending, *args, **options)
        return original_gather(pending, *args, **options)

    def _start_gather(
        self, pending: list[Any], shard: torch.Tensor, output: torch.Tensor, _group: object
    ) -> Any:
        """Replace one of DeepSpeed's all-gathers, and remove its parameters from `pending`.

        DeepSpeed gathers the parameters in order, either one at a time or all of one dtype.
        """
        segments: list[ParameterSegment] = []
        covered_length = 0
        remaining_parameters = []
        for parameter in pending:
            if (
                covered_length < shard.numel()
                and self._get_gather_dtype(parameter, parameter.ds_tensor) == shard.dtype
            ):
                # Persistent parameters are gathered uncompressed after each step, so also here.
                segments.append(
                    ParameterSegment(
                        self._names[parameter],
                        (*parameter.ds_shape,),
                        parameter.ds_tensor.ds_numel,
                        parameter.ds_persist,
                    )
                )
                covered_length += segments[-1].shard_length
            else:
                remaining_parameters.append(parameter)
        pending[:] = remaining_parameters
        row = output.view(self._reducer.transport.world_size, -1)[self._reducer.transport.rank]
        row.copy_(shard)
        return SimpleNamespace(wait=self._gathers.start(tuple(segments), output))
