"""Compresses FSDP2's reduce-scatter, or HSDP's all-reduce between replicas."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import nn

from ..compat import foreach
from ..compat import fsdp as compat_fsdp
from ..compat.modules import strip_compile_prefix
from ..compat.private import TESTED_VERSIONS
from ..config import Config
from ..errors import ExchangeError
from ..exchange.operations import AllReduce, ReduceScatter
from ..exchange.plan import Ownership, TensorSpec, compute_shard_boundaries
from ..methods.every_step import scalers
from ..methods.every_step.mask_tracker import MeanShard
from ..methods.every_step.reducer import GradientReducer
from ..methods.every_step.state import EveryStepState
from ..methods.replica import Replica, as_real
from ..network.transport import Transport


class ShardedState(EveryStepState):
    """One rank's error feedback, rate control and statistics under FSDP2, from `register`."""

    def __init__(
        self,
        reducer: GradientReducer,
        groups: Sequence[compat_fsdp.ParameterGroup],
        replica: Replica | None,
    ) -> None:
        super().__init__({"": reducer}, (p for group in groups for p in group.parameters), replica)
        self._groups = groups
        self._loss_scale: float | None = None
        self._has_overflowed = False
        self._deferred_scaler: torch.amp.GradScaler | None = None
        spans = {span.name: (group, span) for group in groups for span in group.spans}
        reducer.mask_tracker.locate_shard = partial(
            _locate_shard, spans, reducer.ownership, reducer.transport.rank
        )
        reducer.mask_tracker.can_accumulate = True

    def reduce_scatter(
        self, group: compat_fsdp.ParameterGroup, rows: torch.Tensor, output: torch.Tensor
    ) -> None:
        """Average `rows`, which has one row per rank, and write this rank's row to `output`."""
        reducer = self._reducer
        segments = rows.split(self._begin_reduction(group, output), dim=1)
        tensors = {
            span.name: segment for span, segment in zip(group.active_spans, segments, strict=True)
        }
        specs = (
            TensorSpec(span.name, span.stacked_shape, rows.dtype) for span in group.active_spans
        )
        reducer.exchange(ReduceScatter(tuple(sorted(specs, key=lambda spec: spec.name))), tensors)
        output.copy_(rows[reducer.transport.rank])
        reducer.record.add_overflow_check(
            [torch.view_as_real(output) if output.is_complex() else output]
        )

    def all_reduce(self, group: compat_fsdp.ParameterGroup, shards: torch.Tensor) -> None:
        """Replace this rank's shards with their mean over the replicas."""
        padded_segments = shards.split(self._begin_reduction(group, shards))
        tensors = {
            span.name: _remove_padding(segment, span.shard_shape)
            for span, segment in zip(group.active_spans, padded_segments, strict=True)
        }
        self._reducer.exchange(AllReduce.from_tensors(tensors), tensors)

    def _begin_reduction(self, group: compat_fsdp.ParameterGroup, row: torch.Tensor) -> list[int]:
        """Begin a step if none is open. Return each gradient's length in a rank's `row`."""
        reducer = self._reducer
        shard_lengths = [span.shard_length for span in group.active_spans]
        reducer.require_finished()
        if sum(shard_lengths) != len(row):
            raise ExchangeError(
                "FSDP's buffer does not hold the gradients that vcllm-comm expects. "
                f"It is tested with PyTorch {TESTED_VERSIONS['torch']}, "
                f"and this is {torch.__version__}."
            )
        reducer.unfreeze_parameters({span.name for span in group.active_spans})
        if not reducer.steps.is_open:
            self.prepare_step()
            # A skipped optimizer step discards every backward pass that has accumulated.
            is_accumulating = self._has_nonzero_gradient()
            self._has_overflowed &= is_accumulating and self._loss_scale is not None
            self._loss_scale = self._track_loss_scale(self._deferred_scaler)
            reducer.steps.begin(self._loss_scale, is_accumulating)
        return shard_lengths

    def record_scaler(self) -> None:
        """Record the running backward pass's loss scaler, for reductions that follow the pass."""
        self._deferred_scaler = scalers.get_active_scaler()

    def end_step(self) -> None:
        self._deferred_scaler = None
        if self._reducer.steps.is_open:
            self._has_overflowed |= self._reducer.check_step_status().overflowed
            self._reducer.steps.end(not self._has_overflowed, self._loss_scale is not None)

    def _has_nonzero_gradient(self) -> bool:
        """This synchronizes with the device, unless the gradients were set to None."""
        gradients = [
            gradient for group in self._groups for gradient in group.get_gradients().values()
        ]
        return bool(gradients) and bool(
            foreach.compute_norms([*map(as_real, gradients)], gradients[0].device).any()
        )


def _locate_shard(
    spans: Mapping[str, tuple[compat_fsdp.ParameterGroup, compat_fsdp.ParameterSpan]],
    ownership: Ownership,
    rank: int,
    name: str,
) -> MeanShard | None:
    group, span = spans[name]
    if (gradient := group.get_gradients().get(name)) is None:
        return None
    return MeanShard(gradient, ownership[name][rank] if ownership else 0, span.shard_shape)


def _remove_padding(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return values.view(-1)[: math.prod(shape)].view(shape)


def build_reducer(
    model: nn.Module,
    config: Config,
    groups: Sequence[compat_fsdp.ParameterGroup],
    transport: Transport,
) -> GradientReducer:
    """Build the model's reducer. Under HSDP, replicas average shards, so each is a whole tensor."""
    spans = [span for group in groups for span in group.spans]
    is_hybrid = groups[0].meshes.is_hybrid
    ownership = {
        span.name: compute_shard_boundaries(
            math.prod(span.stacked_shape), span.shard_length, transport.world_size
        )
        for span in spans
        if not is_hybrid
    }
    frozen_names = _find_frozen_names(model)
    all_specs = [
        TensorSpec(s.name, s.shard_shape if is_hybrid else s.stacked_shape, s.dtype) for s in spans
    ]
    trained_specs = [spec for spec in all_specs if spec.name not in frozen_names]
    frozen_specs = [spec for spec in all_specs if spec.name in frozen_names]
    reducer = GradientReducer(
        trained_specs,
        config,
        transport,
        ownership=ownership,
        frozen_specs=frozen_specs,
        dtypes=collect_dtypes(groups),
    )
    reducer.full_shapes = {span.name: span.shape for span in spans}
    reducer.depends_on_world_size = not is_hybrid and any(span.shard_dim for span in spans)
    return reducer


def collect_dtypes(groups: Sequence[compat_fsdp.ParameterGroup]) -> set[torch.dtype]:
    return {dtype for group in groups for dtype in group.dtypes}


def _find_frozen_names(model: nn.Module) -> set[str]:
    return {
        strip_compile_prefix(name) for name, p in model.named_parameters() if not p.requires_grad
    }
