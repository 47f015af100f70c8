"""torchft's DiLoCo, and IsoLoCo on top of it, on the default process group."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn

from support.workloads.training import Workload


class _AllReduceWork:
    """An all-reduce whose `wait` also waits for the callback in which DiLoCo unpacks a bucket."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        work = dist.all_reduce(tensor.div_(dist.get_world_size()).to(dtype), async_op=True)
        self._future = work.get_future().then(lambda future: tensor.copy_(future.value()[0]))

    def get_future(self) -> Self:
        return self

    def then(self, callback: Callable[..., Any]) -> None:
        self._future = self._future.then(callback)

    def wait(self) -> None:
        self._future.wait()


class _StaticManager:
    """Replaces torchft's `Manager` for a fixed group, so that DiLoCo needs no lighthouse server."""

    _use_async_quorum = False

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._commit_count = 0

    def allreduce(self, tensor: torch.Tensor, should_quantize: bool) -> _AllReduceWork:
        return _AllReduceWork(tensor, self._dtype)

    def should_commit(self) -> bool:
        self._commit_count += 1
        return True

    def current_step(self) -> int:
        return self._commit_count

    def _do_nothing(self, *_: object) -> None:
        pass

    start_quorum = register_state_dict_fn = _do_nothing
    allow_state_dict_read = disallow_state_dict_read = _do_nothing


def _equalize_singular_values(outer_optimizer: torch.optim.Optimizer, *_: object) -> None:
    """IsoLoCo's step: replace each pseudo-gradient matrix's singular values by their mean."""
    for parameter in outer_optimizer.param_groups[0]["params"]:
        if parameter.dim() > 1:
            left, values, right = torch.linalg.svd(parameter.grad.flatten(1), full_matrices=False)
            parameter.grad.copy_((values.mean() * left @ right).view_as(parameter))


def attach_diloco(
    workload: Workload,
    local_steps: int,
    dtype: torch.dtype,
    outer_lr: float,
    outer_momentum: float,
    is_isotropic: bool = False,
) -> None:
    """torchft itself sends fp32. `_StaticManager` adds the cast to `dtype` on the wire."""
    try:
        from torchft.local_sgd import DiLoCo
    except ImportError as error:
        raise SystemExit(
            "DiLoCo needs torchft, which has no build for Python 3.14. "
            "Run scripts/test_floor.sh, and then use .venv/floor/bin/python."
        ) from error
    parameters = nn.ParameterList(workload.model.parameters())
    outer = torch.optim.SGD(parameters, outer_lr, outer_momentum, nesterov=True)
    if is_isotropic:
        outer.register_step_pre_hook(_equalize_singular_values)
    manager, inner = _StaticManager(dtype), workload.optimizer
    DiLoCo(manager, [parameters], inner, [outer], local_steps, use_bucketization=True).__enter__()
