"""Under ZeRO 1 and 2 with `weight_bits`, the model's weights lag the optimizer's master weights."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from ..checkpoint.state import Block, RankState, copy_to_host
from ..compat import foreach
from ..compat.distributed import create_prefix_store
from ..compat.private import get_required_attribute
from ..methods.every_step.delta_gathers import DeltaGathers
from ..methods.every_step.reducer import GradientReducer
from ..methods.every_step.training_mode import TrainingModeTracker
from ..network import control, groups
from ..network.store_barrier import wait_for_all_ranks
from . import internals

_BLOCK_TYPE = "lagging_weights"
_TIMEOUT_SECONDS = 20.0
# Used after one timeout: a script that has evaluated on a single rank will do so again.
_REPEAT_TIMEOUT_SECONDS = 2.0


class WeightDeltaSync:
    """Replaces ZeRO's all-gather of updated weights with one of compressed weight deltas."""

    def __init__(
        self,
        engine: internals.Engine,
        parameters_by_reducer: Mapping[GradientReducer, Mapping[str, nn.Parameter]],
    ) -> None:
        self._update_lp_params = get_required_attribute(engine.optimizer, "update_lp_params")
        self._parameters_by_reducer = parameters_by_reducer
        self._patch_gather = internals.create_gather_patcher(engine)
        self._delta_gathers = {reducer: DeltaGathers(reducer) for reducer in parameters_by_reducer}
        self._saved_weights: dict[str, torch.Tensor] = {}
        self._is_lagging = False
        self._update_count = 0
        self._timeout_seconds = _TIMEOUT_SECONDS
        self._transport = transport = next(iter(parameters_by_reducer)).transport
        self._store = create_prefix_store(
            transport.job_group, groups.create_unique_prefix(transport)
        )
        self.mode_tracker = TrainingModeTracker(engine.module.modules())
        self.mode_tracker.before_evaluation = self._gather_if_all_ranks_arrive
        for module in engine.module.modules():
            module.register_state_dict_pre_hook(self.mode_tracker.notify_evaluation)

    def gather_master_weights(self) -> None:
        """Gather the master weights uncompressed. Every rank must call this."""
        self._update_lp_params()
        self._is_lagging = False

    def wrap_optimizer_step(self) -> AbstractContextManager[None]:
        """Return the context for an optimizer step, in which ZeRO gathers compressed deltas."""
        self.mode_tracker.record_backward()
        self._record_lag()
        gathers = [
            delta_gathers.prepare_gather(self._get_weights(reducer))
            for reducer, delta_gathers in self._delta_gathers.items()
        ]

        def gather_all() -> None:
            for gather in gathers:
                gather()

        return self._patch_gather(gather_all)

    @contextmanager
    def use_master_weights(self) -> Iterator[None]:
        """Put the master weights in the model, and restore the lagging weights on exit."""
        if self._saved_weights:
            yield
            return
        weights = {
            name: weight
            for reducer in self._parameters_by_reducer
            for name, weight in self._get_weights(reducer).items()
        }
        self._saved_weights = {name: copy_to_host(weight) for name, weight in weights.items()}
        was_lagging = self._is_lagging
        try:
            self.gather_master_weights()
            yield
        finally:
            foreach.copy([*weights.values()], [*self._saved_weights.values()])
            self._saved_weights = {}
            self._is_lagging = was_lagging

    def export_blocks(self) -> list[Block]:
        """Return this rank's shard of the lagging weights, which a bit-exact resume needs."""
        return [
            Block(
                _BLOCK_TYPE,
                name,
                (),
                copy_to_host(
                    _get_local_shard(reducer, name, self._saved_weights.get(name, weight))
                ),
            )
            for reducer in self._parameters_by_reducer
            for name, weight in self._get_weights(reducer).items()
        ]

    def restore_blocks(self, state: RankState) -> None:
        saved_shards = state.get_tensors(_BLOCK_TYPE)
        for reducer, delta_gathers in self._delta_gathers.items():
            weights = self._get_weights(reducer)
            shards = {
                name: _get_local_shard(reducer, name, weight) for name, weight in weights.items()
            }
            has_matching_shapes = all(
                name in saved_shards and saved_shards[name].shape == shard.shape
                for name, shard in shards.items()
            )
            if all(control.all_gather_int(reducer.transport, has_matching_shapes)):
                foreach.copy([*shards.values()], [saved_shards[name] for name in shards])
                delta_gathers.gather_uncompressed(weights)
                self._record_lag()

    def _record_lag(self) -> None:
        self._is_lagging = True
        self._update_count += 1

    def _gather_if_all_ranks_arrive(self) -> None:
        """Gather the master weights if all ranks call this within `_timeout_seconds`, or else warn.

        A script may evaluate or save on one rank, which has only its shard of the master weights.
        """
        if not self._is_lagging:
            return
        if wait_for_all_ranks(
            self._store, str(self._update_count), self._transport.world_size, self._timeout_seconds
        ):
            self.gather_master_weights()
            return
        self._is_lagging = False
        self._timeout_seconds = _REPEAT_TIMEOUT_SECONDS
        warnings.warn(
            "Only some ranks are evaluating or saving the model, so with weight_bits it lacks a "
            "fraction of the latest update. Call engine.vcllm.synchronize() on every rank first.",
            stacklevel=1,
        )

    def _get_weights(self, reducer: GradientReducer) -> dict[str, torch.Tensor]:
        return {
            name: parameter.data for name, parameter in self._parameters_by_reducer[reducer].items()
        }


def _get_local_shard(reducer: GradientReducer, name: str, weight: torch.Tensor) -> torch.Tensor:
    start, end = reducer.ownership[name][reducer.transport.rank :][:2]
    return weight.view(-1)[start:end]
