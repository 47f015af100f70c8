"""A process group of two ranks in one process, for timing one of them on a simulated link.

The peer echoes what it is sent. Each transfer occupies a dedicated stream for its size divided by
the link's rate, so it overlaps with computation as NCCL's transfers do. Unlike NCCL, it uses only
one warp of the GPU, and has no latency.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch._C._distributed_c10d import _create_work_from_future
from triton.language.extra.cuda import globaltimer


class MirrorGroup(dist.ProcessGroup):
    def __init__(self, device: torch.device) -> None:
        super().__init__(0, 2)
        self.gigabits = math.inf
        """The link's rate in each direction, in Gbit/s."""
        self.bytes_sent = 0
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def getBackendName(self) -> str:
        return "mirror"

    def allreduce(self, tensors: list[torch.Tensor], *_: Any, **__: Any) -> dist.Work:  # type: ignore[override]
        return self._simulate_transfer(tensors, lambda: tensors[0].mul_(2))

    def alltoall_base(self, received: torch.Tensor, sent: torch.Tensor, *_: Any) -> dist.Work:
        return self._simulate_transfer([received, sent], lambda: received.copy_(sent))

    def broadcast(self, tensors: list[torch.Tensor], *_: Any, **__: Any) -> dist.Work:  # type: ignore[override]
        return self._simulate_transfer(tensors, lambda: None)

    def _simulate_transfer(
        self, tensors: Sequence[torch.Tensor], deliver: Callable[[], object]
    ) -> dist.Work:
        self.bytes_sent += tensors[0].nbytes
        seconds = 8 * tensors[0].nbytes / (1e9 * self.gigabits)
        future = torch.futures.Future[Any](devices=[tensors[0].device] if self._stream else None)
        with self._enter_stream(tensors):
            if self._stream is None:
                time.sleep(seconds)
            elif seconds:
                _busy_wait[(1,)](1e9 * seconds, num_warps=1)
            deliver()
            future.set_result([tensors[0]])
        return _create_work_from_future(future)

    def _enter_stream(self, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
        if self._stream is None:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream())
        for tensor in tensors:
            tensor.record_stream(self._stream)
        return torch.cuda.stream(self._stream)


def init_mirror_group(device: torch.device) -> MirrorGroup:
    """Make a `MirrorGroup` the default process group, and return it."""
    group = MirrorGroup(device)
    dist.Backend.register_backend("mirror", lambda *_: group, devices=[device.type])
    dist.init_process_group("mirror", store=dist.HashStore(), rank=0, world_size=2)
    return group


@triton.jit
def _busy_wait(nanoseconds: tl.tensor) -> None:
    now = globaltimer()
    deadline = now + tl.cast(nanoseconds, tl.int64)
    while now < deadline:
        now = globaltimer()
