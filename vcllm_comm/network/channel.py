"""One rank's connections to a group of ranks, on one backend of torch.distributed."""

import io
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from ..compat import private
from ..errors import ConfigError
from ..kernels.transfers import to_memoryview, upload_array
from . import gloo_waits
from .failures import create_exchange_error, translate_errors
from .point_to_point import PointToPoint

INT_BYTES = 8


class Channel:
    """Moves tensors that are on its `device`. It knows no machines, and counts no bytes."""

    def __init__(
        self,
        group: Any,
        job_group: Any,
        device: torch.device,
        global_rank: int,
        global_ranks: Sequence[int],
        is_gloo: bool,
        is_private: bool = False,
    ) -> None:
        """`is_private` says that `group` has gloo connections that nothing else uses."""
        self.group, self.device, self.is_gloo, self.is_private = group, device, is_gloo, is_private
        self.job_group = job_group
        """The user's process group, from which `group` was derived if the two differ."""
        self.global_rank, self.global_ranks = global_rank, [*global_ranks]
        self.rank, self.world_size = global_ranks.index(global_rank), len(global_ranks)
        self.peers = [rank for rank in range(self.world_size) if rank != self.rank]
        self.point_to_point = PointToPoint(global_rank, self.global_ranks)
        self._ring_waiter = gloo_waits.Waiter()
        if is_private:
            self.release_groups_at_exit()

    @classmethod
    def from_group(cls, group: dist.ProcessGroup | None, device: torch.device) -> Self:
        """Return a channel in the user's `group`, for tensors on `device`."""
        if not dist.is_initialized():
            raise ConfigError(
                "There is no process group. Launch with torchrun, "
                "and call torch.distributed.init_process_group first."
            )
        private.require_names("distributed")
        job_group: Any = dist.group.WORLD if group is None else group
        if dist.get_rank(job_group) < 0:
            raise ConfigError("This rank is not in the group. Call only on the group's members.")
        backends = dict(pair.split(":") for pair in dist.get_backend_config(job_group).split(","))
        if device.type not in backends:
            raise ConfigError(
                f"The tensors are on {device}, and the process group serves only {backends}. "
                "Move the tensors, or use gloo for the CPU and NCCL for CUDA."
            )
        is_gloo = backends[device.type] == "gloo"
        wire_device = torch.device("cpu") if is_gloo and "cpu" in backends else device
        global_ranks = dist.get_process_group_ranks(job_group)
        return cls(job_group, job_group, wire_device, dist.get_rank(), global_ranks, is_gloo)

    @property
    def has_tags(self) -> bool:
        """Whether transfers are point-to-point, so that two with different tags never match."""
        return self.is_gloo and self.device.type == "cpu"

    def start_all_to_all(
        self,
        sent: torch.Tensor,
        outgoing: Mapping[int, int],
        incoming: Mapping[int, int],
        received: torch.Tensor | None = None,
    ) -> Callable[[], torch.Tensor]:
        """Start a transfer of `outgoing` and `incoming` bytes by rank, and return its wait."""
        received = sent.new_empty(sum(incoming.values())) if received is None else received
        if self.has_tags:
            return self.point_to_point.start(self.group, sent, outgoing, received, incoming)
        ranks = range(self.world_size)
        sizes = ([by_rank.get(rank, 0) for rank in ranks] for by_rank in (incoming, outgoing))
        with translate_errors(self.global_rank):
            work = self.group.alltoall_base(received, sent, *sizes, dist.AllToAllOptions())

        def wait(_keep_alive: torch.Tensor = sent) -> torch.Tensor:
            with translate_errors(self.global_rank):
                work.wait()
            return received

        return wait

    def start_all_gather_bytes(
        self, data: bytes, sizes: Sequence[int]
    ) -> Callable[[], list[bytes]]:
        """Start an all-gather of byte strings with these `sizes` by rank, and return its wait."""
        sent = upload_array(np.frombuffer(bytearray(data * len(self.peers)), np.uint8), self.device)
        incoming = {peer: sizes[peer] for peer in self.peers}
        outgoing = dict.fromkeys(self.peers, len(data))
        received = sent.new_zeros(sum(incoming.values()))
        wait_for_tensor = self.start_all_to_all(sent, outgoing, incoming, received)

        def wait() -> list[bytes]:
            stream = io.BytesIO(self.copy_to_host(wait_for_tensor()))
            parts = [stream.read(size) for size in incoming.values()]
            return [*parts[: self.rank], data, *parts[self.rank :]]

        return wait

    def start_all_gather_int(self, number: int) -> Callable[[], list[int]]:
        # Send number + 1, so that a zero reveals an aborted NCCL collective, which does not raise.
        data = (number + 1).to_bytes(INT_BYTES, "little")
        wait_for_bytes = self.start_all_gather_bytes(data, [INT_BYTES] * self.world_size)

        def wait() -> list[int]:
            numbers = [int.from_bytes(part, "little") - 1 for part in wait_for_bytes()]
            if min(numbers) < 0:
                cause = RuntimeError("the collective was aborted")
                raise create_exchange_error(self.global_rank, cause)
            return numbers

        return wait

    def post_int_receives(self) -> None:
        """On gloo, post the next `start_all_gather_int`'s receives early, to halve its latency."""
        received = torch.zeros(INT_BYTES * len(self.peers), dtype=torch.uint8)
        sizes = dict.fromkeys(self.peers, INT_BYTES)
        self.point_to_point.post_receives(self.group, received, sizes)

    def start_all_reduce(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Start an in-place sum, and return its wait."""
        self.point_to_point.run_pre_wait_check()
        with translate_errors(self.global_rank):
            work = self.group.allreduce([tensor])
        # Private connections stay open until the step status. In the user's group, a neighbour may
        # finish and exit while this rank still receives.
        is_watched = self.is_private and self.has_tags
        return self._ring_waiter.watch_ring(self.group, work) if is_watched else work.wait

    def copy_to_host(self, data: torch.Tensor) -> bytes:
        with translate_errors(self.global_rank):
            return bytes(to_memoryview(data))

    def abort_connections(self) -> None:
        """Close the connections if they are private, which ends every peer's wait on them."""
        if self.is_private and (group := self.group) is not None:
            gloo_waits.abort_connections(group, self.peers)

    def close(self) -> None:
        self._ring_waiter.close()
        self.point_to_point.close()
        if self.is_private:
            self.group = None

    def release_groups_at_exit(self) -> None:
        """A gloo thread that frees a tensor during Python's shutdown aborts the process."""
        weakref.finalize(self, _release_groups, weakref.ref(self))


def _release_groups(reference: weakref.ref[Channel]) -> None:
    if channel := reference():
        channel.group = channel.job_group = None
