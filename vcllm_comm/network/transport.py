"""`Transport`: the collectives on tensors, with their bytes counted and their waits timed."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial

import torch
import torch.distributed as dist

from ..compat import distributed as compat
from ..stats import Counters
from . import traffic
from .channel import Channel
from .failures import translate_errors
from .machines import Machines
from .streams import StageTimer
from .topology import Topology


class Transport:
    """One rank's access to a group of ranks. The functions in `connect` create it.

    Every rank must make the same calls in the same order, from one thread at a time. On NCCL,
    transfers are ordered against the current stream, and the host waits only for `control`'s.
    """

    def __init__(
        self,
        channel: Channel,
        device: torch.device,
        get_topology: Callable[[], Topology],
        timer: StageTimer,
        shard_transport: "Transport | None" = None,
        local_channel: Channel | None = None,
    ) -> None:
        """`local_channel` joins this machine's ranks, if they have a separate communicator."""
        self.channel, self.local_channel = channel, local_channel
        self.device, self.timer, self._get_topology = device, timer, get_topology
        self.rank, self.world_size = channel.rank, channel.world_size
        self.global_rank, self.global_ranks = channel.global_rank, channel.global_ranks
        self.shard_transport = shard_transport
        """The ranks with the model's other shards or experts, which share each step's status."""

    @cached_property
    def topology(self) -> Topology:
        return self._get_topology()

    @property
    def machines(self) -> Machines:
        return self.topology.machines

    @property
    def counters(self) -> Counters:
        return self.timer.counters

    @property
    def job_group(self) -> dist.ProcessGroup:
        return self.channel.job_group

    @property
    def has_fast_collectives(self) -> bool:
        """Whether the backend's reduce-scatter and all-gather beat sending to each peer."""
        return not self.channel.is_gloo

    @property
    def reduce_scatter_legs(self) -> int:
        """The legs of the backend's reduce-scatter: two on gloo, which runs a whole all-reduce."""
        return 1 + self.channel.is_gloo

    @contextmanager
    def exclude_from_stats(self) -> Iterator[None]:
        """Omit the block's transfers from the statistics, which describe training."""
        timer, self.timer = self.timer, StageTimer(self.device, Counters())
        shards = self.shard_transport
        try:
            with shards.exclude_from_stats() if shards else nullcontext():
                yield
        finally:
            self.timer = timer

    def close(self) -> None:
        """Free the threads and private connections."""
        self.channel.close()
        if self.shard_transport:
            self.shard_transport.close()

    def broadcast_tensor(self, root: int, tensor: torch.Tensor) -> torch.Tensor:
        """Broadcast a contiguous tensor in place, and return it."""
        options, staged = dist.BroadcastOptions(), tensor.to(self.channel.device)
        options.rootRank = root
        with translate_errors(self.global_rank):
            self.channel.group.broadcast([staged], options).wait()
        return tensor.copy_(staged)

    def broadcast_from_rank_zero(self, tensors: Sequence[torch.Tensor]) -> None:
        """Broadcast tensors of any dtypes and strides. It blocks, and uses `job_group`."""
        traffic.count_ring(self, sum(tensor.nbytes for tensor in tensors), legs=1)
        with translate_errors(self.global_rank):
            compat.broadcast_coalesced(self.job_group, tensors, 0)

    def start_all_reduce(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Start an uncompressed in-place sum, and return a function that waits for it."""
        # Stage on the host: gloo would write a CUDA tensor from a thread outside inference mode.
        staged = tensor.to(self.channel.device)
        wait = self.channel.start_all_reduce(staged)
        traffic.count_ring(self, tensor.nbytes, legs=2)
        return partial(self._wait_and_copy, tensor, staged, wait)

    def start_all_gather(
        self, chunk: torch.Tensor, output: torch.Tensor | None = None
    ) -> Callable[[], torch.Tensor]:
        """Start an all-gather of equal-sized flat tensors, and return a function that waits."""
        output = chunk.new_empty(self.world_size * len(chunk)) if output is None else output
        sent, staged = chunk.to(self.channel.device), output.to(self.channel.device)
        with translate_errors(self.global_rank):
            work = compat.start_all_gather(self.channel.group, staged, sent)
        traffic.count_ring(self, output.nbytes, legs=1)
        return partial(self._wait_and_copy, output, staged, work.wait)

    def reduce_scatter(
        self, data: torch.Tensor, chunk: torch.Tensor, among: Collection[int]
    ) -> None:
        """Average `data` over the ranks `among`. `chunk` is this rank's part, and gets its mean."""
        self._run_in_place(compat.average_chunks, data, chunk, among)

    def all_gather(self, data: torch.Tensor, chunk: torch.Tensor, among: Collection[int]) -> None:
        """Fill `data` with the chunks of the ranks `among`. `chunk` is this rank's part."""
        self._run_in_place(compat.gather_chunks, data, chunk, among)

    def start_all_to_all(
        self,
        data: torch.Tensor,
        outgoing: Mapping[int, int],
        incoming: Mapping[int, int],
        among: Collection[int] | None = None,
    ) -> Callable[[], torch.Tensor]:
        """Start an all-to-all of bytes, and return a function that waits for the received ones.

        `data` holds the outgoing bytes in rank order. Both sides know the sizes, so none are sent.
        A rank may list itself. If only this machine's ranks take part, list them in `among`.
        """
        traffic.count_all_to_all(self, outgoing, incoming)
        channel = self._select_channel(among)
        if channel is not self.channel:
            local_ranks = self.machines.get_local_ranks(self.rank)
            outgoing, incoming = (
                {index: sizes.get(rank, 0) for index, rank in enumerate(local_ranks)}
                for sizes in (outgoing, incoming)
            )
        wait_for_tensor = channel.start_all_to_all(data.to(channel.device), outgoing, incoming)

        def wait() -> torch.Tensor:
            with self.timer.time_stage("transfer"):
                return wait_for_tensor().to(self.device)

        return wait

    def _select_channel(self, among: Collection[int] | None) -> Channel:
        is_local = among is not None and len(among) < self.world_size
        return self.local_channel if is_local and self.local_channel else self.channel

    def _wait_and_copy(
        self, tensor: torch.Tensor, staged: torch.Tensor, wait: Callable[[], object]
    ) -> torch.Tensor:
        with self.timer.time_stage("transfer"), torch.inference_mode():
            with translate_errors(self.global_rank):
                wait()
            return tensor.copy_(staged)

    def _run_in_place(
        self,
        run_collective: Callable[..., None],
        data: torch.Tensor,
        chunk: torch.Tensor,
        among: Collection[int],
    ) -> None:
        with self.timer.time_stage("transfer"), translate_errors(self.global_rank):
            run_collective(self._select_channel(among).group, data, chunk)
        if len(among) < self.world_size:
            self.counters.add(local_bytes_sent=data.nbytes - chunk.nbytes)
        else:
            traffic.count_ring(self, data.nbytes, legs=1)
