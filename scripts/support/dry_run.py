"""Runs one rank of a GPU job on meta tensors, with no GPU and no peers, and counts its operations.

Every kernel launch, collective and device read is replaced by a no-op.
"""

import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import triton
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel

from vcllm_comm.codec.engines import select
from vcllm_comm.compat import distributed as compat
from vcllm_comm.compat import floor
from vcllm_comm.kernels.cuda import jit
from vcllm_comm.network import connect, groups
from vcllm_comm.network.channel import Channel
from vcllm_comm.network.gloo_waits import Waiter
from vcllm_comm.network.point_to_point import PointToPoint
from vcllm_comm.network.streams import StageTimer
from vcllm_comm.network.topology import Topology

META = torch.device("meta")

_Patch = AbstractContextManager[object]


@dataclass
class DryRunCounters:
    counts: Counter[str] = field(default_factory=Counter)
    """Counts of operations, host_waits, collectives, and compiles (a kernel's first launch)."""
    seconds: float = 0.0
    allocated_bytes: int = 0
    peak_bytes: int = 0
    should_count_operations: bool = True
    """Counting PyTorch's operations slows them, so disable this to measure `seconds`."""

    def reset(self) -> None:
        self.counts.clear()
        self.seconds = 0.0
        self.peak_bytes = self.allocated_bytes

    def wrap_with_counting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that its operations, memory and time are added to these counters."""

        def call_and_count(*args: Any, **options: Any) -> Any:
            with _CountingMode(self) if self.should_count_operations else nullcontext():
                start_time = time.thread_time()
                result = function(*args, **options)
                self.seconds += time.thread_time() - start_time
            return result

        return call_and_count

    def create_counting_stub(self, *names: str, result: Any = None) -> Callable[..., Any]:
        """Return a stub that increments each count in `names`, and returns `result`."""

        def increment_counts(*_: Any, **__: Any) -> Any:
            for name in names:
                self.counts[name] += 1
            return result

        return increment_counts


class _CountingMode(TorchDispatchMode):
    """Counts PyTorch's operations on the device, and the memory that they allocate there."""

    def __init__(self, counters: DryRunCounters) -> None:
        super().__init__()
        self._counters = counters

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        counts = self._counters.counts
        # In inference mode composite operations arrive undecomposed, which would hide their parts.
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        inputs = [tensor for tensor in tree_leaves((args, kwargs)) if torch.is_tensor(tensor)]
        result = func(*args, **kwargs)
        outputs = [tensor for tensor in tree_leaves(result) if torch.is_tensor(tensor)]
        launches_kernel = (
            func.namespace == "aten" and not func.is_view and "empty" not in func.__name__
        )
        counts["operations"] += launches_kernel and any(
            tensor.is_meta for tensor in (*inputs, *outputs)
        )
        input_storages = {tensor.untyped_storage()._cdata for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs if tensor.is_meta):
            if storage._cdata not in input_storages:
                self._add_allocated_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_allocated_bytes, -storage.nbytes())
        return result

    def _add_allocated_bytes(self, size: int) -> None:
        self._counters.allocated_bytes += size
        self._counters.peak_bytes = max(self._counters.peak_bytes, self._counters.allocated_bytes)


class _HostGenerator(torch.Generator):
    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls)


@contextmanager
def simulate_gpu_job(machine_count: int, gpus_per_machine: int) -> Iterator[DryRunCounters]:
    """Simulate rank 0 of an NCCL job, whose other ranks always send the same values as this one."""
    counters = DryRunCounters()
    dist.init_process_group(
        "meta:fake", store=FakeStore(), rank=0, world_size=machine_count * gpus_per_machine
    )
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        stack.callback(select.close_codecs)
        for patch in (
            *_mock_peers(counters, gpus_per_machine),
            *_mock_device_reads(counters),
            *_mock_driver(counters),
        ):
            stack.enter_context(patch)
        yield counters


def _mock_peers(counters: DryRunCounters, gpus_per_machine: int) -> Iterator[_Patch]:
    def start_topology_exchange(channel: Channel, _: torch.device) -> Callable[[], Topology]:
        machine_ids = [rank // gpus_per_machine for rank in channel.global_ranks]
        return lambda: Topology(machine_ids, has_cpu=False)

    def echo_bytes(
        channel: Channel, data: bytes, sizes: Any, start: Any = Channel.start_all_gather_bytes
    ) -> Any:
        wait = start(channel, data, sizes)
        return lambda: [data for _ in wait()]

    def start_tagged(_: Any, __: Any, ___: Any, ____: Any, received: Any, *_rest: Any) -> Any:
        counters.counts["collectives"] += 1
        return lambda: received

    def read_zeros(_: Channel, data: torch.Tensor) -> bytes:
        return bytes(len(data.cpu()))

    collective = counters.create_counting_stub(
        "collectives", result=SimpleNamespace(wait=lambda: None)
    )
    yield mock.patch.object(connect, "start_topology_exchange", start_topology_exchange)
    yield mock.patch.multiple(Channel, start_all_gather_bytes=echo_bytes, copy_to_host=read_zeros)
    yield mock.patch.multiple(PointToPoint, start=start_tagged, post_receives=lambda *_: None)
    yield mock.patch.object(Waiter, "watch_ring", lambda _, __, work: work.wait)
    yield mock.patch.object(dist, "get_backend_config", return_value="meta:nccl")
    yield mock.patch.object(dist, "_broadcast_coalesced", _create_bucketed_broadcast(collective))
    yield mock.patch.object(compat, "get_timeout", return_value=timedelta(minutes=10))
    yield mock.patch.object(compat, "start_all_gather", collective)
    yield mock.patch.object(groups, "create_backend_group", lambda parent, _: parent.job_group)
    yield mock.patch.object(
        groups, "create_gloo_group", return_value=SimpleNamespace(allreduce=collective)
    )
    for name in ("alltoall_base", "allreduce", floor.REDUCE_SCATTER, floor.ALL_GATHER):
        yield mock.patch.object(dist.ProcessGroup, name, collective)


def _create_bucketed_broadcast(collective: Callable[..., Any]) -> Callable[..., None]:
    def broadcast_buckets(_: Any, tensors: list[torch.Tensor], bucket_bytes: int, __: int) -> None:
        for _bucket in dist._compute_bucket_assignment_by_size(tensors, [bucket_bytes])[0]:
            collective()

    return broadcast_buckets


def _mock_device_reads(counters: DryRunCounters) -> Iterator[_Patch]:
    """Count each device read and return zeros, which are the checksum errors of a valid packet."""

    def wrap_read(
        original: Callable[..., Any], convert: Callable[[Any], Any] = lambda value: value
    ) -> Any:
        def read_or_return_zeros(tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
            try:
                return original(tensor, *args, **options)
            except (NotImplementedError, RuntimeError):
                if not tensor.is_meta:
                    raise
            counters.counts.update(operations=1, host_waits=1)
            zeros = torch.from_numpy(np.zeros(tensor.nbytes, np.uint8)).view(tensor.dtype)
            return convert(zeros.view(tensor.shape))

        return read_or_return_zeros

    def concatenate_parts(
        parts: Any, *args: Any, cat: Any = torch.cat, **options: Any
    ) -> torch.Tensor:
        """For meta tensors, `cat` is implemented in Python, and takes 30 us for each part."""
        if (
            counters.should_count_operations
            or args
            or options
            or not parts[0].is_meta
            or parts[0].dim() > 1
        ):
            return cat(parts, *args, **options)
        return parts[0].new_empty(sum(map(torch.numel, parts)))

    yield mock.patch.object(torch, "cat", concatenate_parts)
    for name in ("cpu", "to"):
        yield mock.patch.object(torch.Tensor, name, wrap_read(getattr(torch.Tensor, name)))
    for name in ("item", "tolist", "__bool__"):
        method = getattr(torch.Tensor, name)
        yield mock.patch.object(torch.Tensor, name, wrap_read(method, convert=method))
    yield mock.patch.object(
        StageTimer, "collect_times", counters.create_counting_stub("host_waits")
    )
    yield mock.patch.object(torch, "Generator", _HostGenerator)
    # The relative error divides by values read from the device, which are zeros here.
    yield warnings.catch_warnings(action="ignore", category=RuntimeWarning)
    yield mock.patch.object(select, "check_round_trip")
    yield mock.patch.object(select, "_SOFTWARE_PREFERENCE", ("software quant",))


def _mock_driver(counters: DryRunCounters) -> Iterator[_Patch]:
    """Make each kernel's first launch return a compiled kernel whose launcher only counts."""

    def count_launch(*_: Any) -> None:
        counters.counts["operations"] += 1

    def fake_first_launch(function: Any, *_: Any, **__: Any) -> CompiledKernel:
        counters.counts.update(operations=1, compiles=1)
        compiled = CompiledKernel.__new__(CompiledKernel)
        loaded = dict.fromkeys(("name", "function", "packed_metadata"), "")
        source = SimpleNamespace(signature=function.arg_names)
        vars(compiled).update(loaded, src=source, module=True, _module_pid=None, _run=count_launch)
        return compiled

    fake_driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    yield mock.patch.object(triton.JITFunction, "run", fake_first_launch)
    yield mock.patch.object(triton.runtime.driver, "_active", fake_driver)
    yield mock.patch.object(jit, "_compiled", {})
