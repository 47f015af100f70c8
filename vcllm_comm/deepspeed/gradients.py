"""Compresses an engine's gradients, and with `weight_bits` the weights that ZeRO gathers."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat.patching import get_instance_patches
from ..config import Config
from ..errors import ConfigError
from ..exchange.codec_choice import CodecChoice
from ..exchange.operations import AllReduce, Operation, ReduceScatter
from ..exchange.plan import Tensors, compute_shard_boundaries
from ..exchange.reducer import create_reducer
from ..methods.every_step.mask_tracker import MeanShard
from ..methods.every_step.reducer import GradientReducer
from ..network import connect
from ..network.transport import Transport
from ..network.validation import validate_on_all_ranks
from ..parameters import check_model, list_frozen_specs, require_dense
from . import gradient_patches, internals, mean_gradients
from .plugin import Plugin, StepFunction, create_specs, get_parameter_names, key_by_name
from .weight_deltas import WeightDeltaSync
from .weights import create_weight_traffic

logger = logging.getLogger("vcllm_comm")


def attach_reducers(engine: internals.Engine, config: Config, transport: Transport) -> Plugin:
    """Compress the engine's gradients. Every rank must call this."""
    with validate_on_all_ranks(transport) as shared_settings:
        check_model(engine.module, config)
        if engine.zero_optimization_stage():
            require_dense(engine.module, "ZeRO")
        expert_groups = {*map(internals.get_expert_group_name, get_parameter_names(engine))} - {""}
        shared_settings["the groups of experts"] = sorted(expert_groups)
    reducers = _create_reducers(engine, config, transport, sorted(expert_groups))
    with validate_on_all_ranks(transport):
        router = _GradientRouter(engine, reducers)
    return router.create_plugin()


class _GradientRouter:
    """Sends each gradient to the reducer of its group of experts, or else to the one named ""."""

    def __init__(self, engine: internals.Engine, reducers: dict[str, GradientReducer]) -> None:
        self._engine, self.reducers = engine, reducers
        names = get_parameter_names(engine)
        # Under ZeRO a frozen parameter has no owner, so it can be unfrozen only at stage 0.
        is_sharded = engine.zero_optimization_stage()
        self._reducible_names = (
            {p: names[p] for p in _list_trained_parameters(engine)} if is_sharded else names
        )
        self._has_reduced = False
        self._is_finalized = False
        self._read_loss_scale = internals.create_loss_scale_reader(engine)
        gradient_patches.route_gradients(
            engine,
            lambda gradients: self._reduce_gradients(AllReduce.from_tensors, gradients),
            lambda gradients: self._reduce_gradients(ReduceScatter.from_tensors, gradients),
        )
        get_instance_patches(engine).surround_method(
            engine, "allreduce_gradients", self._wrap_allreduce_gradients
        )
        find_mean = mean_gradients.create_mean_finder(engine)
        parameters = {name: parameter for parameter, name in names.items()}
        for reducer in self.reducers.values():
            reducer.mask_tracker.can_extract_non_finite = (
                not mean_gradients.is_read_during_backward(engine)
            )
            reducer.mask_tracker.locate_shard = partial(
                _locate_mean_shard, find_mean, parameters, reducer
            )

    def create_plugin(self) -> Plugin:
        self._weight_traffic = create_weight_traffic(self._engine, self.reducers)
        self._plugin = Plugin(
            self._engine, self.reducers, self._read_loss_scale, self._run_optimizer_step
        )
        self._plugin.mode_tracker = self._weight_traffic.mode_tracker
        if isinstance(self._weight_traffic, WeightDeltaSync):
            self._plugin.weight_deltas = self._weight_traffic
        return self._plugin

    @torch.no_grad()
    def _reduce_gradients(
        self, create_operation: Callable[[Tensors], Operation], gradients: internals.Gradients
    ) -> None:
        for group in sorted({*map(internals.get_expert_group_name, gradients)}):
            self._plugin.begin_step()
            self._has_reduced = True
            self._is_finalized = False
            group_gradients = {
                p: gradient
                for p, gradient in gradients.items()
                if internals.get_expert_group_name(p) == group
            }
            replica_count = 1
            if reducer := self.reducers.get(group):
                _exchange_gradients(
                    reducer,
                    create_operation,
                    key_by_name(self._engine, self._reducible_names, group_gradients),
                )
                replica_count = reducer.transport.world_size
            if group:
                # An expert also sees other ranks' tokens, so divide its sum by `dp_world_size`.
                for gradient in group_gradients.values():
                    gradient.mul_(replica_count / self._engine.dp_world_size)

    def _run_optimizer_step(self, take_step: StepFunction) -> None:
        if not self._has_reduced and not self.reducers[""].steps.count:
            logger.warning(
                "DeepSpeed took a step without passing vcllm-comm any gradient, so none was "
                "compressed. Use engine.backward, and leave enable_backward_allreduce on."
            )
        self._finalize_reduction()
        self._is_finalized = False
        with self._weight_traffic.wrap_optimizer_step():
            take_step()

    @contextmanager
    def _wrap_allreduce_gradients(self, *_: Any, **__: Any) -> Iterator[None]:
        """Check the means as the last backward pass ends, since a script may read them."""
        yield
        if self._engine.is_gradient_accumulation_boundary() and self.reducers[""].steps.is_open:
            self._finalize_reduction()

    def _finalize_reduction(self) -> None:
        if not self._is_finalized:
            for reducer in self.reducers.values():
                reducer.check_step_status()
        self._is_finalized = True


def _locate_mean_shard(
    find_mean: mean_gradients.MeanFinder,
    parameters: Mapping[str, nn.Parameter],
    reducer: GradientReducer,
    name: str,
) -> MeanShard | None:
    parameter = parameters[name]
    mean = find_mean(parameter)
    if mean is None:
        return None
    size = math.prod(internals.get_full_shape(parameter))
    if mean.numel() == size:
        return MeanShard(mean, 0, mean.shape)
    start, end = reducer.ownership[name][reducer.transport.rank :][:2]
    shard = mean.view(-1)[: end - start]
    return MeanShard(shard, start, shard.shape)


def _exchange_gradients(
    reducer: GradientReducer, create_operation: Callable[[Tensors], Operation], gradients: Tensors
) -> None:
    reducer.unfreeze_parameters(gradients)
    sparse = {name: gradients[name] for name in sorted(gradients) if gradients[name].is_sparse}
    tensors = {
        name: gradient.detach().contiguous()
        for name, gradient in gradients.items()
        if name not in sparse
    }
    reducer.exchange(create_operation(tensors), tensors, sparse)
    for name, tensor in tensors.items():
        if tensor.data_ptr() != gradients[name].data_ptr():
            gradients[name].copy_(tensor)


def _create_reducers(
    engine: internals.Engine, config: Config, transport: Transport, expert_groups: list[str]
) -> dict[str, GradientReducer]:
    """Return a reducer for the parameters that every rank has, and one for each expert group."""
    build = partial(_build_reducer, engine, config, transport, "", None)
    reducers = {"": create_reducer(transport, build)}
    for group in expert_groups:
        replica_group, expert_parallel_group = internals.get_expert_groups(engine, group)
        if replica_group.size() > 1:
            replicas = connect.create_transport(replica_group, engine.device, expert_parallel_group)
            choice = reducers[""].codec_choice
            build = partial(_build_reducer, engine, config, replicas, group, choice)
            reducers[group] = create_reducer(replicas, build)
            reducers[group].steps.traffic_monitor.disable_warning()
    return reducers


def _build_reducer(
    engine: internals.Engine,
    config: Config,
    transport: Transport,
    group: str,
    choice: CodecChoice | None,
    _settings: object,
) -> GradientReducer:
    names = get_parameter_names(engine)
    boundaries = _compute_shard_boundaries(engine, transport.world_size)
    trained_names = {p: names[p] for p in boundaries if internals.get_expert_group_name(p) == group}
    ownership = {name: boundaries[p] for p, name in trained_names.items()}
    specs = create_specs(trained_names)
    group_names = {name for p, name in names.items() if internals.get_expert_group_name(p) == group}
    frozen = [spec for spec in list_frozen_specs(engine.module, specs) if spec.name in group_names]
    dtypes = engine.communication_data_type, engine.get_data_types()[1]
    return GradientReducer(specs, config, transport, ownership, frozen, dtypes, choice)


def _list_trained_parameters(engine: internals.Engine) -> list[nn.Parameter]:
    if engine.zero_optimization_stage() in (1, 2):
        return [p for parameters, _ in internals.get_flat_groups(engine) for p in parameters]
    return [p for p in engine.module.parameters() if p.requires_grad]


def _compute_shard_boundaries(
    engine: internals.Engine, world_size: int
) -> dict[nn.Parameter, list[int]]:
    """Return the offsets in each flattened parameter at which the ranks' shards begin and end.

    ZeRO 1 and 2 split each group's flat buffer evenly, and ZeRO 3 splits each parameter evenly.
    """
    if engine.zero_optimization_stage() not in (1, 2):
        sizes = {
            p: math.prod(internals.get_full_shape(p)) for p in _list_trained_parameters(engine)
        }
        return {
            p: compute_shard_boundaries(size, -(-size // world_size), world_size)
            for p, size in sizes.items()
        }

    boundaries = {}
    for parameters, buffer in internals.get_flat_groups(engine):
        for parameter in parameters:
            offset = internals.get_buffer_offset(buffer, parameter)
            if parameter.numel() and not 0 <= offset <= len(buffer) - parameter.numel():
                raise ConfigError(
                    "This DeepSpeed does not keep parameters in their group's buffer. "
                    f"Install DeepSpeed {' or '.join(internals.TESTED_RELEASES)}."
                )
            boundaries[parameter] = compute_shard_boundaries(
                parameter.numel(), len(buffer) // world_size, world_size, offset
            )
    return boundaries
