"""Patches an engine to pass its gradients to a callback where each ZeRO stage would reduce them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.patching import PatchSet, get_instance_patches
from ..compat.private import get_required_attribute
from ..methods.every_step.optimizers import is_muon
from .internals import Engine, Gradients, get_fp32_gradients, has_bf16_optimizer

ReduceFunction = Callable[[Gradients], None]


def route_gradients(
    engine: Engine, all_reduce: ReduceFunction, reduce_scatter: ReduceFunction
) -> None:
    """Make the engine call `all_reduce` or `reduce_scatter`, which average gradients in place."""
    patches = get_instance_patches(engine)
    stage = engine.zero_optimization_stage()
    # Muon orthogonalises a whole matrix on each rank that owns a part of it.
    if stage < 3 and is_muon(engine.basic_optimizer):
        reduce_scatter = all_reduce
    # The bf16 optimizer takes the norm of the full mean gradient, on every rank.
    if stage == 0 or has_bf16_optimizer(engine):
        _route_whole_model(patches, engine, all_reduce)
    elif stage == 3:
        _route_stage_3(patches, engine.optimizer, reduce_scatter)
    else:
        _route_buckets(patches, engine.optimizer, reduce_scatter)
        _FixedBucketOrder(patches, engine)


def _widen_dtype(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast `values` to `dtype` only if that is wider: a narrower one would not shrink packets."""
    return values.to(dtype) if dtype.itemsize > values.itemsize and not values.is_sparse else values


def _route_whole_model(patches: PatchSet, engine: Engine, reduce: ReduceFunction) -> None:
    accumulated_gradients = get_fp32_gradients(engine) if has_bf16_optimizer(engine) else {}

    def collect_gradients() -> Gradients:
        gradients = {}
        for parameter in engine.module.parameters():
            if parameter.requires_grad:
                if parameter.grad is None:  # Another rank may have used it.
                    parameter.grad = torch.zeros_like(parameter)
                gradients[parameter] = parameter.grad
        return gradients

    @torch.no_grad()
    def reduce_all(**_: Any) -> None:
        gradients = accumulated_gradients or collect_gradients()
        widened = {
            p: _widen_dtype(gradient, engine.communication_data_type)
            for p, gradient in gradients.items()
        }
        reduce(widened)
        for parameter, gradient in gradients.items():
            if gradient is not widened[parameter]:
                gradient.copy_(widened[parameter])

    patches.set_attribute(engine, "buffered_allreduce_fallback", reduce_all)


def _route_buckets(patches: PatchSet, optimizer: Any, reduce: ReduceFunction) -> None:
    buckets, groups = (
        get_required_attribute(optimizer, "ipg_buckets"),
        get_required_attribute(optimizer, "bit16_groups"),
    )

    def reduce_bucket(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        parameters = [groups[group][index] for group, index, _ in buckets[dtype].params]
        widened = _widen_dtype(values, dtype)
        parts = widened.split([parameter.numel() for parameter in parameters])
        reduce({p: part.view(p.shape) for p, part in zip(parameters, parts, strict=True)})
        if widened is not values:
            values.copy_(widened)
        return widened

    # Without `reduce_scatter`, DeepSpeed still orders streams and sums in fp32 around this call.
    patches.set_attribute(optimizer, "reduce_scatter", False)
    patches.set_attribute(optimizer, "gradient_reduction_w_predivide", reduce_bucket)


def _route_stage_3(patches: PatchSet, optimizer: Any, reduce: ReduceFunction) -> None:
    rank = torch.distributed.get_rank(get_required_attribute(optimizer, "dp_process_group"))

    def reduce_to_shards(parameters: list[Any], dtype: torch.dtype) -> list[torch.Tensor]:
        means = {parameter: _widen_dtype(parameter.grad, dtype) for parameter in parameters}
        reduce(means)
        return [
            mean.reshape(-1)[rank * p.partition_numel() :][: p.partition_numel()]
            for p, mean in means.items()
        ]

    patches.set_attribute(optimizer, "reduce_scatter", True)
    patches.set_attribute(
        optimizer, "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads", reduce_to_shards
    )


class _FixedBucketOrder:
    """Makes ZeRO 1 and 2 fill their buckets identically on ranks that use different parameters.

    Gradients enter buckets in the reverse order of definition. A gradient that is still missing at
    the end of backward enters as zeros, and the gradients after it wait until then.
    """

    def __init__(self, patches: PatchSet, engine: Engine) -> None:
        self._optimizer = optimizer = engine.optimizer
        groups = enumerate(get_required_attribute(optimizer, "bit16_groups"))
        self._group_indices = {p: index for index, group in groups for p in group}
        self._order = [p for p in engine.module.parameters() if p in self._group_indices][::-1]
        self._ready_parameters: set[nn.Parameter] = set()
        self._bucketed_count = 0
        self._add_to_bucket = get_required_attribute(
            optimizer, "reduce_independent_p_g_buckets_and_remove_grads"
        )
        self._get_gradient = get_required_attribute(optimizer, "get_gradient_for_reduction")
        patches.set_attribute(
            optimizer,
            "reduce_independent_p_g_buckets_and_remove_grads",
            self._handle_ready_gradient,
        )
        patches.wrap_method(
            optimizer, "independent_gradient_partition_epilogue", self._finish_backward
        )

    def _handle_ready_gradient(self, parameter: nn.Parameter, _group: int) -> None:
        # Tiled layers call this once for each tile, and set `ds_grad_is_ready` on the last.
        if self._get_gradient(parameter) is None or not getattr(
            parameter, "ds_grad_is_ready", True
        ):
            return
        if parameter in self._ready_parameters and parameter in set(
            self._order[: self._bucketed_count]
        ):
            self._add_to_bucket(
                parameter, self._group_indices[parameter]
            )  # DeepSpeed reports the duplicate.
        self._ready_parameters.add(parameter)
        self._add_ready_gradients(should_fill_zeros=False)

    def _finish_backward(self, original_epilogue: Callable[[], None]) -> None:
        if self._ready_parameters:
            self._add_ready_gradients(should_fill_zeros=True)
        self._ready_parameters = set()
        self._bucketed_count = 0
        original_epilogue()

    def _add_ready_gradients(self, should_fill_zeros: bool) -> None:
        while self._bucketed_count < len(self._order):
            parameter = self._order[self._bucketed_count]
            if (
                parameter.requires_grad
                and parameter not in self._ready_parameters
                and not should_fill_zeros
            ):
                return
            if parameter.requires_grad and self._get_gradient(parameter) is None:
                self._set_zero_gradient(parameter)
            self._bucketed_count += 1
            if self._get_gradient(parameter) is not None:
                self._add_to_bucket(parameter, self._group_indices[parameter])

    def _set_zero_gradient(self, parameter: nn.Parameter) -> None:
        parameter.grad = torch.zeros_like(parameter)
        if get_required_attribute(self._optimizer, "use_grad_accum_attribute"):
            get_required_attribute(self._optimizer, "_fill_param_grad_accum_attribute")(parameter)
