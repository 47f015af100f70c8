"""Compressed reduce-scatter and all-gather, and the all-reduce composed of them.

Only delegates exchange packets. With one rank per machine, each rank is the delegate for every
owner, and the intra-machine stages are skipped.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial

import torch

from ...codec import matrices
from ...compat import foreach
from ...network import traffic
from ...network.transport import Transport
from ..plan import Round, Shard, Tensors, TileRef
from ..tile_group import GROUP_CACHE_SIZE
from . import uncompressed
from .scheduler import RoundTask, Scheduler
from .shard_coder import ShardCoder
from .step_record import StepRecord


class Transcript(dict[Round, torch.Tensor]):
    """Each round's result on all ranks: the owners' packets in order, or uncompressed values."""

    def __init__(self) -> None:
        self.rounds: list[Round] = []

    def list_packets(self) -> list[torch.Tensor]:
        return [self[round_] for round_ in self.rounds]


class Collectives:
    """Creates each round's task. A rank whose codec fails sends zeros, so that no peer hangs."""

    def __init__(
        self,
        transport: Transport,
        scheduler: Scheduler,
        record: StepRecord,
        coder: ShardCoder,
        weight_coder: ShardCoder,
    ) -> None:
        self._transport = transport
        self._machines = transport.machines
        self._scheduler = scheduler
        self._record = record
        self._run_guarded = record.run_guarded
        self._coder = coder
        self._weight_coder = weight_coder
        machines = self._machines
        rank, global_ranks = transport.rank, transport.global_ranks
        self._served_owners = [
            owner for owner in machines.get_delegated_owners(rank) if owner != rank
        ]
        self._delegates = machines.get_delegates(rank)
        self._machine_weights = weights = [
            len(machines.get_local_ranks(peer)) / len(global_ranks)
            for peer in range(len(global_ranks))
        ]
        self._weight = weights[rank]
        self._sender_weights = {
            global_ranks[delegate]: weights[delegate] for delegate in self._delegates
        }
        self._get_span_exchange = lru_cache(GROUP_CACHE_SIZE)(
            partial(_create_span_exchange, transport)
        )

    def all_reduce(self, round_: Round, tensors: Tensors) -> RoundTask[None]:
        """Replace the round's part of `tensors` with its mean over ranks."""
        if round_.is_uncompressed:
            yield from self.all_reduce_uncompressed([tensors[name] for name in round_.names])
            return
        if self._machines.count == 2:
            yield from self._all_reduce_two_machines(round_, tensors)
            return
        yield from self.reduce_scatter(round_, tensors)
        local_shard = [round_.shards[self._transport.rank]]
        packet = self._run_guarded(
            lambda: self._coder.encode(local_shard, tensors, overwrite_source=True)
        )
        yield from self._all_gather(self._coder, round_, packet, tensors, target_scale=0)

    def average_pseudo_gradients(
        self,
        round_: Round,
        tensors: Tensors,
        delivered: Tensors,
        mean_residuals: dict[TileRef, torch.Tensor],
        transform_mean: Callable[[Sequence[TileRef], Tensors], None],
        transcript: Transcript | None,
    ) -> RoundTask[None]:
        """Like `all_reduce`, for one rank per machine and no residual store.

        `delivered` starts as a copy of `tensors`, and ends as the values that receivers decoded.
        The mean's compression error is stored in its owner's `mean_residuals`, and added to the
        next mean.
        """

        def transform_matrices(tiles: Iterable[TileRef]) -> None:
            matrix_tiles = [
                tile for tile in tiles if matrices.has_matrices(tensors[tile.name].shape)
            ]
            if matrix_tiles:
                transform_mean(matrix_tiles, tensors)

        if transcript is not None:
            transcript.rounds.append(round_)
        if round_.is_uncompressed:
            # An uncompressed mean has no owner, so each rank transforms its local contribution.
            all_tiles = (
                TileRef(name, region)
                for name in round_.names
                for region in matrices.split_into_tiles(tensors[name].shape)
            )
            self._run_guarded(lambda: transform_matrices(all_tiles))
            yield from self.all_reduce(round_, tensors)
            if transcript is not None:
                transcript[round_] = torch.cat([tensors[name].view(-1) for name in round_.names])
            return
        yield from self.reduce_scatter(round_, tensors, delivered)
        local_shard = round_.shards[self._transport.rank]

        def encode_mean() -> torch.Tensor:
            transform_matrices(local_shard.tiles)
            for span in set(local_shard.spans) - mean_residuals.keys():
                mean_residuals[span] = torch.zeros_like(span.get_view(tensors))
            means = [span.get_view(tensors) for span in local_shard.spans]
            residuals = [mean_residuals[span] for span in local_shard.spans]
            foreach.add(means, residuals)
            foreach.copy(residuals, means)
            packet = self._coder.encode([local_shard], tensors, overwrite_source=True)
            foreach.add(residuals, means, -1)
            return packet

        packet = self._run_guarded(encode_mean)
        received = yield from self._all_gather(self._coder, round_, packet, tensors, target_scale=0)
        if transcript is not None and packet is not None:
            local_offset = sum(
                map(self._coder.get_packet_size, round_.shards[: self._transport.rank])
            )
            transcript[round_] = torch.cat(
                [received[:local_offset], packet, received[local_offset:]]
            )

    def replay_round(self, round_: Round, packets: torch.Tensor, tensors: Tensors) -> None:
        """Write this round's result into `tensors`, from a transcript's `packets`."""
        if round_.is_uncompressed:
            targets = [tensors[name].view(-1) for name in round_.names]
            foreach.copy(targets, packets.view(targets[0].dtype).split([*map(len, targets)]))
        else:
            self._coder.decode(round_.shards, range(len(round_.shards)), packets, tensors)

    def all_reduce_uncompressed(self, tensors: Sequence[torch.Tensor]) -> RoundTask[None]:
        self._record.add_overflow_check(
            (yield from uncompressed.all_reduce(self._transport, tensors))
        )

    def all_reduce_unplanned(self, tensor: torch.Tensor) -> RoundTask[None]:
        """Average, uncompressed, a dense or sparse tensor that is in no plan."""
        transport = self._transport
        if tensor.is_sparse:
            self._record.add_overflow_check(
                (yield from uncompressed.all_reduce_sparse(transport, tensor))
            )
        else:
            transport.counters.add(
                uncompressed_bytes=traffic.compute_ring_bytes(transport, tensor.nbytes)
            )
            yield from self.all_reduce_uncompressed([tensor])

    def release_residuals(self, tensors: Tensors) -> RoundTask[None]:
        """Add the residuals to `tensors`, before the rounds that send them uncompressed."""
        if residuals := self._coder.residuals:
            rank_count = self._transport.world_size
            self._run_guarded(lambda: residuals.release_all(tensors, rank_count))
        yield from ()

    def reduce_scatter(
        self, round_: Round, tensors: Tensors, delivered: Tensors | None = None
    ) -> RoundTask[None]:
        """Replace this rank's shard with its mean. Its machine's contribution is never compressed.

        If `delivered` holds a copy of `tensors`, shards are sent from it, and are overwritten there
        with the values that their owners decode.
        """
        shards = round_.shards
        rank = self._transport.rank
        coder = self._coder
        if round_.is_uncompressed:
            yield from self._get_span_exchange(round_).reduce_scatter_mean(tensors, shards[0].dtype)
            return
        yield from self._average_in_machine(round_, tensors)
        served_shards = [shards[owner] for owner in self._served_owners]
        source = delivered or tensors
        weight = self._weight
        encode = partial(
            self._run_guarded, lambda: coder.encode(served_shards, source, weight, bool(delivered))
        )
        if coder.waits_for_host:
            packets = yield from self._scheduler.encode_ahead(encode)
        else:
            packets = encode()
        outgoing = dict(
            zip(self._served_owners, map(coder.get_packet_size, served_shards), strict=True)
        )
        incoming = dict.fromkeys(self._delegates, coder.get_packet_size(shards[rank]))
        received = yield from self._exchange_packets(packets, outgoing, incoming)
        self._run_guarded(
            lambda: coder.decode_weighted_sum(
                shards[rank], self._sender_weights, received, tensors, weight
            )
        )

    def gather_weight_deltas(
        self, round_: Round, tensors: Tensors, previous_weights: Mapping[TileRef, torch.Tensor]
    ) -> RoundTask[None]:
        """All-gather the owners' parts of `tensors`, encoded as deltas from `previous_weights`."""
        shards = round_.shards
        rank = self._transport.rank
        coder = self._weight_coder
        if round_.is_uncompressed:
            yield from self._get_span_exchange(round_).all_gather(tensors, shards[0].dtype)
            return

        def encode_delta() -> torch.Tensor:
            # The difference of two nearby values is exactly representable in their dtype.
            for span in shards[rank].spans:
                span.get_view(tensors).sub_(previous_weights[span])
            try:
                packet = coder.encode([shards[rank]], tensors)
            finally:
                for span in shards[rank].spans:
                    span.get_view(tensors).copy_(previous_weights[span])
            coder.decode(
                [shards[rank]], [self._transport.global_rank], packet, tensors, target_scale=1
            )
            return packet

        yield from self._all_gather(
            coder, round_, self._run_guarded(encode_delta), tensors, target_scale=1
        )

    def _average_in_machine(self, round_: Round, tensors: Tensors) -> RoundTask[None]:
        if self._machines.has_two_levels:
            self._run_guarded(lambda: self._release_unowned_residuals(round_.shards, tensors))
            yield from self._get_span_exchange(round_).reduce_scatter_mean(
                tensors, round_.shards[0].dtype
            )

    def _all_reduce_two_machines(self, round_: Round, tensors: Tensors) -> RoundTask[None]:
        """All-reduce between two machines, which each send all of their gradients.

        That takes as many bytes as a reduce-scatter and an all-gather, in one transfer, and the
        mean is not compressed again.
        """
        coder = self._coder
        rank = self._transport.rank
        weight = self._weight
        pairs = sorted(
            (self._machines.get_remote_delegate(rank, owner), owner)
            for owner in self._machines.get_delegated_owners(rank)
        )
        shards = [round_.shards[owner] for _, owner in pairs]
        bytes_by_partner = Counter[int]()
        for (partner, _), shard in zip(pairs, shards, strict=True):
            bytes_by_partner[partner] += coder.get_packet_size(shard)
        yield from self._average_in_machine(round_, tensors)
        encode = partial(
            self._run_guarded,
            lambda: torch.cat([coder.encode([shard], tensors, weight, True) for shard in shards]),
        )
        if coder.waits_for_host:
            packets = yield from self._scheduler.encode_ahead(encode)
        else:
            packets = encode()
        received = yield from self._exchange_packets(packets, bytes_by_partner, bytes_by_partner)
        shard_packets = received.split([*map(coder.get_packet_size, shards)])
        for (partner, _), shard, packet in zip(pairs, shards, shard_packets, strict=True):
            sender_weights = {self._transport.global_ranks[partner]: self._machine_weights[partner]}
            self._run_guarded(
                partial(coder.decode_weighted_sum, shard, sender_weights, packet, tensors, weight)
            )
        if self._machines.has_two_levels:
            yield from self._get_span_exchange(round_).all_gather(tensors, shards[0].dtype)

    def _all_gather(
        self,
        coder: ShardCoder,
        round_: Round,
        packet: torch.Tensor | None,
        tensors: Tensors,
        target_scale: float,
    ) -> RoundTask[torch.Tensor]:
        shards = round_.shards
        receivers = self._delegates
        if packet is not None and len(receivers) != 1:
            packet = packet.repeat(len(receivers))
        outgoing = dict.fromkeys(receivers, coder.get_packet_size(shards[self._transport.rank]))
        incoming = {owner: coder.get_packet_size(shards[owner]) for owner in self._served_owners}
        received = yield from self._exchange_packets(packet, outgoing, incoming)
        served_shards = [shards[owner] for owner in self._served_owners]
        senders = [self._transport.global_ranks[owner] for owner in self._served_owners]
        self._run_guarded(
            lambda: coder.decode(served_shards, senders, received, tensors, target_scale)
        )
        if self._machines.has_two_levels:
            yield from self._get_span_exchange(round_).all_gather(tensors, shards[0].dtype)
        return received

    def _release_unowned_residuals(self, shards: Sequence[Shard], tensors: Tensors) -> None:
        """Release residuals that an earlier topology left on tiles that this rank never encodes."""
        if (residuals := self._coder.residuals) and residuals.may_have_unowned_residuals:
            encoded_owners = {self._transport.rank, *self._served_owners}
            unowned_tiles = [
                tile
                for owner, shard in enumerate(shards)
                if owner not in encoded_owners
                for tile in shard.tiles
            ]
            residuals.release(unowned_tiles, tensors, len(shards))

    def _exchange_packets(
        self, packets: torch.Tensor | None, outgoing: Mapping[int, int], incoming: Mapping[int, int]
    ) -> RoundTask[torch.Tensor]:
        if packets is None:
            size = sum(outgoing.values())
            packets = torch.zeros(size, dtype=torch.uint8, device=self._transport.device)
        wait = self._transport.start_all_to_all(packets, outgoing, incoming)
        self._transport.counters.add(coded_bytes_sent=len(packets))
        yield None
        return wait()


def _create_span_exchange(transport: Transport, round_: Round) -> uncompressed.SpanExchange:
    """Group an uncompressed round's spans by owner, and a compressed round's by local delegate."""
    shards = round_.shards
    machines = transport.machines
    if round_.is_uncompressed:
        return uncompressed.SpanExchange(
            transport, {owner: shard.spans for owner, shard in enumerate(shards)}
        )
    spans_by_delegate = {
        rank: [
            span for owner in machines.get_delegated_owners(rank) for span in shards[owner].spans
        ]
        for rank in machines.get_local_ranks(transport.rank)
    }
    # A machine's only rank has no data to average, but must count the transfer as other ranks do.
    return uncompressed.SpanExchange(
        transport, spans_by_delegate if len(spans_by_delegate) > 1 else {transport.rank: []}
    )
