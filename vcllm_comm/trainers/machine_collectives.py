"""Keeps Accelerate's per-step collectives within one machine, as `local_steps` requires."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ..compat.patching import PatchSet
from ..network.machine_group import MachineGroup

if TYPE_CHECKING:
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderDispatcher

_local_loaders: weakref.WeakSet["DataLoaderDispatcher"] = weakref.WeakSet()


@contextmanager
def restrict_collectives(accelerator: "Accelerator", machine: MachineGroup) -> Iterator[None]:
    """Run `accelerator.gather` and `accelerator.reduce` among the ranks of `machine` only.

    This machine's values are repeated for the other ranks, so sums keep their usual magnitude.
    """
    from accelerate.utils import recursively_apply

    def gather_tensor(tensor: torch.Tensor) -> list[torch.Tensor]:
        tensor = tensor.detach().contiguous()
        parts = [torch.empty_like(tensor) for _ in machine.ranks]
        dist.all_gather(parts, tensor, machine.group)
        first_rank = dist.get_rank() - machine.replica_index
        return [parts[(rank - first_rank) % machine.size] for rank in range(dist.get_world_size())]

    def gather(data: Any) -> Any:
        return recursively_apply(
            lambda tensor: torch.cat(gather_tensor(torch.atleast_1d(tensor))), data
        )

    def reduce(data: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduce_tensor(tensor: torch.Tensor) -> torch.Tensor:
            parts = torch.stack(gather_tensor(tensor))
            if reduction == "max":
                return parts.amax(0)
            return parts.sum(0) / len(parts) if reduction == "mean" else parts.sum(0)

        return recursively_apply(reduce_tensor, data)

    with PatchSet() as patches:
        patches.set_attribute(accelerator, "gather", gather)
        patches.set_attribute(accelerator, "reduce", reduce)
        yield


def can_read_locally(accelerator: "Accelerator") -> bool:
    """A script that sets `dispatch_batches` may have its data on the first machine only."""
    return accelerator.dispatch_batches is None


@contextmanager
def read_batches_locally() -> Iterator[None]:
    """Make each rank read an iterable dataset itself, instead of receiving rank 0's batches.

    `dispatch_batches=False` would have to be set before the loader is prepared, and can give a
    rank different batches.
    """
    from accelerate import data_loader

    def fetch_as_rank_0(
        original_fetch: Callable[..., Any], loader: "DataLoaderDispatcher", iterator: Iterator[Any]
    ) -> Any:
        state = SimpleNamespace(process_index=0, num_processes=loader.state.num_processes)
        with PatchSet().set_attribute(loader, "state", state):
            return original_fetch(loader, iterator)

    def return_input(data: Any, **_: Any) -> Any:
        return data

    with PatchSet() as patches:
        patches.wrap_method(data_loader.DataLoaderDispatcher, "_fetch_batches", fetch_as_rank_0)
        patches.set_attribute(data_loader, "broadcast", return_input)
        patches.set_attribute(data_loader, "broadcast_object_list", return_input)
        patches.set_attribute(data_loader, "get_data_structure", return_input)
        patches.set_attribute(data_loader, "initialize_tensors", return_input)
        yield


def disable_batch_dispatch(loader: object, accelerator: "Accelerator") -> None:
    """Apply `read_batches_locally` permanently to `loader`, if it is a `DataLoaderDispatcher`."""
    from accelerate.data_loader import DataLoaderDispatcher

    if isinstance(loader, DataLoaderDispatcher) and can_read_locally(accelerator):
        _patch_dispatcher_class()
        _local_loaders.add(loader)


@functools.cache
def _patch_dispatcher_class() -> None:
    """Python looks up `__iter__` on the class, so it cannot be patched on one loader."""
    from accelerate.data_loader import DataLoaderDispatcher

    def iterate_batches(
        original_iter: Callable[..., Iterator[Any]], loader: DataLoaderDispatcher
    ) -> Iterator[Any]:
        batches = original_iter(loader)
        return _iterate_locally(batches) if loader in _local_loaders else batches

    PatchSet().wrap_method(DataLoaderDispatcher, "__iter__", iterate_batches)


def _iterate_locally(batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        with read_batches_locally():
            batch = next(batches, batches)
        if batch is batches:
            return
        yield batch
