"""The adapter for FSDP2: its collectives are compressed, or under HSDP kept inside each machine."""

import logging
from collections.abc import Callable
from functools import cached_property

import torch
from torch import nn

from ..compat import fsdp as compat_fsdp
from ..compat.dtensor import is_sharded
from ..compat.modules import strip_compile_prefix
from ..config import Config
from ..errors import ConfigError
from ..exchange.reducer import create_reducer
from ..methods.every_step.reducer import GradientReducer
from ..methods.every_step.training_mode import TrainingModeTracker
from ..methods.every_step.weight_gathers import WeightGathers, create_weight_encoder
from ..methods.local_steps.step_counter import StepCounter
from ..methods.replica import Replica
from ..network import connect
from ..network.machine_group import MachineGroup
from ..network.transport import Transport
from ..parameters import check_model, require_dense
from . import collectives
from .state import ShardedState, build_reducer, collect_dtypes

logger = logging.getLogger("vcllm_comm")


class FsdpAdapter:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = compat_fsdp.find_sharded_modules(model)
        self.handle = self._modules[0]
        self._meshes, self._device = compat_fsdp.get_meshes_and_device(self._modules)

    @property
    def has_custom_reduction(self) -> bool:
        return compat_fsdp.has_custom_collectives(self._model)

    def create_transport(self) -> Transport:
        meshes = self._meshes
        if meshes.is_hybrid:
            group, shard_group = meshes.replica_group, meshes.shard_group
        else:
            group, shard_group = meshes.shard_group, None
        self._transport = connect.create_transport(group, self._device, shard_group)
        return self._transport

    def compress_gradients(self, config: Config, transport: Transport) -> ShardedState:
        encoder = None

        def build(_settings: object) -> GradientReducer:
            nonlocal encoder
            self._validate_model(config)
            encoder = create_weight_encoder(config, self._device, collect_dtypes(self._groups))
            return build_reducer(self._model, config, self._groups, transport)

        reducer = create_reducer(transport, build)
        self._transport = reducer.transport
        replica = self._build_replica() if self._meshes.is_hybrid else None
        state = ShardedState(reducer, self._groups, replica)
        reducer.steps.traffic_monitor.framework_remedy = (
            "They stay inside HSDP's shard groups, so give each machine one shard group. "
            "weight_bits=6 compresses their gathers."
            if transport.shard_transport
            else "They are gathered weights: pass weight_bits=6."
        )
        shard_transport = self._shard_transport
        gathers = (
            WeightGathers(reducer, shard_transport, encoder, state.prepare_step)
            if encoder
            else None
        )
        self._install_collectives(
            state.all_reduce if self._meshes.is_hybrid else state.reduce_scatter, gathers
        )
        compat_fsdp.call_after_backward(self._modules, state.end_step, state.record_scaler)
        if transport.world_size == 1:
            logger.warning("With one rank FSDP reduces nothing, so nothing is compressed.")
        return state

    def create_replica(self, config: Config) -> Replica:
        self._validate_model(config)
        if not self._meshes.is_hybrid:
            raise ConfigError(
                "local_steps needs replicas, and this model is sharded over all ranks. Give "
                "fully_shard a 2-D mesh (HSDP) with a replica on each machine, or remove "
                "local_steps and pass weight_bits=6."
            )
        return self._build_replica(on_weights_changed=self._reshard_modules)

    def reduce_within_machine(
        self, machine: MachineGroup, step_counter: StepCounter
    ) -> Callable[[], None]:
        has_reduced = False

        def average_shards(_: compat_fsdp.ParameterGroup, shards: torch.Tensor) -> None:
            nonlocal has_reduced
            if machine.group is None:
                step_counter.prepare_step()  # This raises, since the state is closed.
            if not has_reduced:
                step_counter.record_backward_start()
            has_reduced = True
            machine.average_tensors([shards])

        def end_backward() -> None:
            nonlocal has_reduced
            was_reduced = has_reduced
            has_reduced = False
            step_counter.record_backward_end(was_reduced)

        self._install_collectives(average_shards, None)
        compat_fsdp.call_after_backward(self._modules, end_backward)
        shard_transport = self._transport.shard_transport
        if (
            shard_transport
            and shard_transport.topology.spans_machines
            and shard_transport.global_rank == 0
        ):
            logger.warning(
                "A shard group spans machines, which still exchange weights and gradients in every "
                "step. To benefit from local_steps, keep each shard group on a fast network."
            )
        return lambda: None

    @cached_property
    def _groups(self) -> list[compat_fsdp.ParameterGroup]:
        return compat_fsdp.create_parameter_groups(self._model, self._modules)

    def _validate_model(self, config: Config) -> None:
        check_model(self._model, config)
        require_dense(self._model, "FSDP")
        if len({group.meshes.ranks for group in self._groups}) > 1:
            raise ConfigError("The modules are sharded over different ranks. Use one mesh for all.")
        if any(group.is_patched for group in self._groups):
            raise ConfigError(
                "This model is registered already. Keep the state from the first call."
            )
        for group in self._groups:
            group.require_reduction()

    def _reshard_modules(self, *_: object) -> None:
        for module in self._modules:
            module.reshard()

    def _build_replica(self, on_weights_changed: Callable[..., None] = lambda _: None) -> Replica:
        self._reshard_modules()
        parameters = {strip_compile_prefix(name): p for name, p in self._model.named_parameters()}
        # Parameters in FSDP's `ignored_params` are not DTensors, and it does not reduce them.
        ignored = {name for name, p in parameters.items() if not is_sharded(p)}
        trained = {
            name: p for name, p in parameters.items() if p.requires_grad and name not in ignored
        }
        return Replica(
            self._model, trained, on_weights_changed=on_weights_changed, ignored_names=ignored
        )

    @property
    def _shard_transport(self) -> Transport:
        """The shard group's transport, which counts FSDP2's uncompressed traffic."""
        return self._transport.shard_transport or self._transport

    def _install_collectives(
        self, reduce: Callable[..., None], gathers: WeightGathers | None
    ) -> None:
        shard_transport = self._shard_transport
        sharded_modules = filter(compat_fsdp.is_fsdp_module, self._model.modules())
        is_training = TrainingModeTracker([self._model, *sharded_modules]).is_training
        for group in self._groups:
            group.set_all_gather(
                collectives.AllGather(group, shard_transport, gathers, is_training)
            )
            if self._meshes.is_hybrid:
                group.set_reduction(
                    collectives.CountedReduceScatter(
                        group.original_reduce_scatter, shard_transport
                    ),
                    collectives.AllReduce(group, reduce),
                )
            else:
                group.set_reduction(collectives.ReduceScatter(group, reduce))
