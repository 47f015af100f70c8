"""Locates an engine's mean gradients between the last backward pass and its step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.private import get_required_attribute
from ..methods.every_step.optimizers import is_muon
from . import internals

MeanFinder = Callable[[nn.Parameter], torch.Tensor | None]
"""Returns a parameter's full mean gradient, or this rank's shard of it, which may be padded."""


def create_mean_finder(engine: internals.Engine) -> MeanFinder:
    optimizer = engine.optimizer
    stage = engine.zero_optimization_stage()
    if internals.has_bf16_optimizer(engine):
        return internals.get_fp32_gradients(engine).get
    if stage == 0:
        return lambda parameter: parameter.grad
    find_mean = (
        _create_stage_3_finder(optimizer) if stage == 3 else _create_partition_finder(engine)
    )
    if not is_muon(engine.basic_optimizer):
        return find_mean
    # ZeRO has overwritten the gradient with Muon's update, which does not preserve its zeros.
    return lambda parameter: None if getattr(parameter, "use_muon", False) else find_mean(parameter)


def _create_stage_3_finder(optimizer: Any) -> MeanFinder:
    get_partition = get_required_attribute(optimizer, "_get_fp32_grad_state_partition")
    return lambda parameter: get_partition(param=parameter, release_swap_buffers=False)[0]


def _create_partition_finder(engine: internals.Engine) -> MeanFinder:
    """Use buffer offsets, since DeepSpeed's mapping is wrong with `round_robin_gradients`."""
    optimizer = engine.optimizer
    groups = get_required_attribute(optimizer, "real_dp_process_group")
    get_required_attribute(optimizer, "averaged_gradients")  # Raises at set-up if it is missing.
    spans = {}
    for index, (parameters, buffer) in enumerate(internals.get_flat_groups(engine)):
        partition_size = len(buffer) // groups[index].size()
        for parameter in parameters:
            start = (
                internals.get_buffer_offset(buffer, parameter)
                - partition_size * groups[index].rank()
            )
            spans[parameter] = index, max(start, 0), min(start + parameter.numel(), partition_size)

    def find_mean(parameter: nn.Parameter) -> torch.Tensor | None:
        index, start, end = spans[parameter]
        if engine.zero_cpu_offload():
            pieces = [
                get_required_attribute(optimizer, "single_partition_of_fp32_groups")[index].grad
            ]
        else:
            pieces = optimizer.averaged_gradients[index]
        for piece in [pieces] if isinstance(pieces, torch.Tensor) else pieces:
            if start < min(end, piece.numel()):
                return piece.view(-1)[start:end]
            start, end = start - piece.numel(), end - piece.numel()
            if start < 0:
                break
        return None

    return find_mean


def is_read_during_backward(engine: internals.Engine) -> bool:
    """Whether ZeRO computes the gradient norm, or Muon's update, before backward ends."""
    is_offloaded = engine.zero_cpu_offload()
    return bool(
        engine.zero_optimization_stage() and (is_offloaded or is_muon(engine.basic_optimizer))
    )
