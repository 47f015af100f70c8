"""The torch.distributed operations that are private, or exist only on its backends."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllgatherOptions

from . import floor
from .patching import PatchSet

_BUCKET_BYTES = 64 << 20


def create_backend(parent: Any, device: torch.device, name: str, rank: int, world_size: int) -> Any:
    """Connect some of `parent`'s ranks in a new backend of the same type, with the same timeout.

    A NCCL communicator is bound to `device`, since by default it would pick a GPU by `rank`.

    `new_group` is unsuitable: either ranks outside the subgroup must call it too, or those inside
    must have created equally many groups.
    """
    backend = _get_backend(parent, device)
    if isinstance(backend, dist.ProcessGroupGloo):
        return create_gloo_backend(parent, device, name, rank, world_size, "")
    options = type(backend).Options()
    options._timeout = get_timeout(parent, device)
    binding = floor.get_binding_arguments(device)
    return type(backend)(create_prefix_store(parent, name), rank, world_size, options, *binding)


def create_gloo_backend(
    parent: Any, device: torch.device, name: str, rank: int, world_size: int, address: str
) -> Any:
    """Like `create_backend`, but on gloo. With no `address`, use gloo's existing interfaces."""
    gloo: Any = dist.ProcessGroupGloo
    store = create_prefix_store(parent, name)
    timeout = get_timeout(parent, device)
    if not address and not is_on_gloo(parent, device):
        return gloo(store, rank, world_size, timeout)
    devices = None if address else _get_backend(parent, device).options._devices
    return create_gloo_from_store(store, rank, world_size, address, timeout, devices)


def create_gloo_from_store(
    store: dist.Store,
    rank: int,
    world_size: int,
    address: str,
    timeout: timedelta,
    devices: Any = None,
) -> Any:
    """Return a gloo group that listens on `address`, or else on these `devices`."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout
    options._devices = devices or [gloo.create_device(hostname=address)]
    options._threads = 2 * len(options._devices)
    return gloo(store, rank, world_size, options)


def create_subgroup(
    parent: Any, device: torch.device, global_ranks: list[int], is_local: bool
) -> Any:
    """Return a process group with `parent`'s backend and timeout. On NCCL it is bound to `device`.

    With `is_local`, only `global_ranks` call this. Otherwise every rank of the job must.
    """
    with PatchSet() as patches:
        if is_local:
            # If the default group is bound, `new_group` splits it, which needs all ranks.
            patches.set_attribute(dist.group.WORLD, "bound_device_id", None)
        return dist.new_group(
            global_ranks,
            get_timeout(parent, device),
            dist.get_backend(parent),
            use_local_synchronization=is_local,
            device_id=device if device.type == "cuda" and not is_on_gloo(parent, device) else None,
        )


def destroy_group(group: Any) -> None:
    """Destroy a group, unless it was destroyed along with the default group."""
    if group in dist.distributed_c10d._world.pg_map:
        dist.destroy_process_group(group)


def is_on_gloo(group: Any, device: torch.device) -> bool:
    return isinstance(_get_backend(group, device), dist.ProcessGroupGloo)


def get_store_host(group: Any) -> str:
    """Return the host of the group's rendezvous store, or "" if it has none."""
    store: Any = group.get_group_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return getattr(store, "host", "")


def get_timeout(group: Any, device: torch.device) -> timedelta:
    return _get_backend(group, device).options._timeout


def has_call_count_check(group: Any) -> bool:
    """Whether an extra call by one rank fails the next collective, as at the debug level DETAIL."""
    return isinstance(group, dist.ProcessGroup) and hasattr(
        getattr(group, floor.GET_BACKEND)(torch.device("cpu")), "wrapped_pg"
    )


def broadcast_coalesced(group: Any, tensors: Sequence[torch.Tensor], root: int) -> None:
    """Broadcast tensors of any dtypes and strides in few collectives. `root` is a group rank."""
    if tensors:
        dist._broadcast_coalesced(group, [*tensors], _BUCKET_BYTES, root)


def all_reduce_coalesced(group: Any, tensors: Sequence[torch.Tensor]) -> None:
    """Sum dense or sparse tensors of any dtypes over `group`, in place and in few collectives."""
    for tensor in tensors:
        if tensor.is_sparse:
            dist.all_reduce(tensor, group=group)
    dense = [tensor for tensor in tensors if not tensor.is_sparse]
    for bucket in torch._utils._take_tensors(dense, _BUCKET_BYTES):
        flat = torch._utils._flatten_dense_tensors(bucket)
        dist.all_reduce(flat, group=group)
        torch._foreach_copy_(bucket, torch._utils._unflatten_dense_tensors(flat, bucket))


def _get_backend(group: Any, device: torch.device) -> Any:
    backend = getattr(group, floor.GET_BACKEND)(device)
    return getattr(backend, "wrapped_pg", backend)


def create_prefix_store(group: Any, name: str) -> dist.Store:
    return dist.PrefixStore(name, group.get_group_store())


def average_chunks(backend: Any, data: torch.Tensor, chunk: torch.Tensor) -> None:
    """Reduce-scatter in place. NCCL divides before it adds, which keeps fp16 in range."""
    options = dist.ReduceScatterOptions()
    options.reduceOp = dist.ReduceOp(dist.ReduceOp.AVG)
    _run_on_current_stream(getattr(backend, floor.REDUCE_SCATTER), chunk, data, options)


def gather_chunks(backend: Any, data: torch.Tensor, chunk: torch.Tensor) -> None:
    """All-gather in place."""
    _run_on_current_stream(getattr(backend, floor.ALL_GATHER), data, chunk, AllgatherOptions())


def _run_on_current_stream(
    collective: Callable[..., dist.Work | None],
    output: torch.Tensor,
    source: torch.Tensor,
    options: Any,
) -> None:
    """Order a collective on the current stream, so that the allocator may reuse its memory next."""
    options.asyncOp = False
    if work := collective(output, source, options):
        work.wait()


def start_all_gather(group: Any, output: torch.Tensor, chunk: torch.Tensor) -> dist.Work:
    return getattr(group, floor.ALL_GATHER)(output, chunk, AllgatherOptions())
