"""Replacements for FSDP2's built-in collectives."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..compat.fsdp import ParameterGroup
from ..methods.every_step.weight_gathers import ParameterSegment, WeightGathers
from ..network import traffic
from ..network.transport import Transport

logger = logging.getLogger("vcllm_comm")


@dataclass(frozen=True)
class ReduceScatter:
    group: ParameterGroup
    reduce: Callable[[ParameterGroup, torch.Tensor, torch.Tensor], None]

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> None:
        self.reduce(self.group, input_tensor.view(group.size(), -1), output_tensor)
        if op != dist.ReduceOp.AVG:
            divisor = 1 if op == dist.ReduceOp.SUM else self.group.divide_factor
            output_tensor *= group.size() / divisor


@dataclass(frozen=True)
class CountedReduceScatter:
    """HSDP's original, uncompressed reduce-scatter inside a shard group, with its bytes counted."""

    original: Any
    transport: Transport

    def allocate(self, *args: Any, **options: Any) -> torch.Tensor:
        return self.original.allocate(*args, **options)

    def __call__(self, *, input_tensor: torch.Tensor, **options: Any) -> Any:
        leg_count = self.transport.reduce_scatter_legs
        traffic.count_ring(self.transport, input_tensor.nbytes, leg_count, is_plugin_traffic=False)
        return self.original(input_tensor=input_tensor, **options)


@dataclass(frozen=True)
class AllReduce:
    """HSDP's all-reduce between replicas."""

    group: ParameterGroup
    reduce: Callable[[ParameterGroup, torch.Tensor], None]

    def __call__(
        self,
        tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> None:
        self.reduce(self.group, tensor)
        if op != dist.ReduceOp.AVG:
            tensor *= group.size()


class AllGather:
    """FSDP2's all-gather. In training it is compressed if `gathers` is set, or else counted."""

    def __init__(
        self,
        group: ParameterGroup,
        transport: Transport,
        gathers: WeightGathers | None,
        is_training: Callable[[], bool],
    ) -> None:
        self._original = group.original_all_gather
        self._segments = tuple(
            ParameterSegment(s.name, s.stacked_shape, s.shard_length) for s in group.spans
        )
        self._transport = transport
        self._gathers = gathers
        self._is_training = is_training

    def allocate(self, *args: Any, **options: Any) -> torch.Tensor:
        return self._original.allocate(*args, **options)

    def __call__(
        self, *, output_tensor: torch.Tensor, group: dist.ProcessGroup, **options: Any
    ) -> Any:
        transport = self._transport
        byte_count = output_tensor.nbytes
        if not self._is_training():
            return self._original(output_tensor=output_tensor, group=group, **options)
        if group.size() != transport.world_size:
            # With an integer `reshard_after_forward`, backward gathers a copy of the weights that
            # forward used, among that many ranks.
            counter_prefix = "local" if transport.machines.has_two_levels else "other"
            transport.counters.add(
                **{f"{counter_prefix}_bytes_sent": byte_count * (1 - 1 / group.size())}
            )
        elif self._gathers is not None and self._has_plain_weights(output_tensor):
            return self._gathers.start(self._segments, output_tensor)()
        else:
            traffic.count_ring(transport, byte_count, legs=1, is_plugin_traffic=False)
        return self._original(output_tensor=output_tensor, group=group, **options)

    def _has_plain_weights(self, output: torch.Tensor) -> bool:
        row_length = sum(segment.shard_length for segment in self._segments)
        if output.is_floating_point() and len(output) == row_length * self._transport.world_size:
            return True
        logger.warning(
            "The module of %s gathers several dtypes, or a tensor subclass, so weight_bits "
            "leaves it uncompressed. Give it a MixedPrecisionPolicy with one param_dtype.",
            self._segments[0].name,
        )
        self._gathers = None
        return False
