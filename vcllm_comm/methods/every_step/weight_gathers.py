"""Gathers sharded weights in compressed form, for frameworks in which no rank keeps a replica.

A parameter's packets depend only on its values, so forward and backward get the same weights
however the framework groups them. Every rank, the owner too, uses the decoded values.
The codec is always quant: video would make the host wait, which would defeat prefetching.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from ...codec import matrices
from ...codec.encoder import CENTRED, Encoder, use_codec_context
from ...codec.engines.probe import compile_passes
from ...codec.tensor import open_encoder
from ...codec.tiling import DTYPES
from ...compat.ddp import is_in_backward
from ...config import Config
from ...exchange import plan
from ...exchange.plan import Shard, TileRef
from ...exchange.rounds.shard_coder import ShardCoder
from ...exchange.tile_group import GROUP_CACHE_SIZE
from ...network import traffic
from ...network.streams import capture_stream
from ...network.transport import Transport
from .reducer import GradientReducer

# A shorter shard is sent uncompressed, since headers would be much of its packet.
_MIN_COMPRESSED_SHARD_LENGTH = 1024
_ROW_ALIGNMENT = 16
_BUFFER_NAME = "weights"


class ParameterSegment(NamedTuple):
    """A parameter's segment of each rank's row in an all-gather's buffer."""

    name: str
    shape: tuple[int, ...]
    shard_length: int
    """The number of values that the parameter occupies in each row, padding included."""
    is_uncompressed: bool = False


class _Layout:
    """Each rank's message: uncompressed values, then packets, then zeros to a common length."""

    def __init__(
        self,
        segments: Sequence[ParameterSegment],
        dtype: torch.dtype,
        rank_count: int,
        coder: ShardCoder,
        max_batch_size: int,
    ) -> None:
        boundaries = [0, *accumulate(segment.shard_length for segment in segments)]
        self.uncompressed_spans = [
            slice(*bounds)
            for bounds, segment in zip(pairwise(boundaries), segments, strict=True)
            if segment.is_uncompressed
        ]
        self.uncompressed_bytes = dtype.itemsize * sum(
            span.stop - span.start for span in self.uncompressed_spans
        )
        self.packets_start = _align_size(self.uncompressed_bytes)
        self.shards: list[list[Shard]] = [[] for _ in range(rank_count)]
        for segment, offset in zip(segments, boundaries, strict=False):
            if segment.is_uncompressed:
                continue
            spans = pairwise(
                plan.compute_shard_boundaries(
                    math.prod(segment.shape), segment.shard_length, rank_count
                )
            )
            for rank, span in enumerate(spans):
                shift = rank * boundaries[-1] + offset - span[0]
                regions = [
                    replace(r, start=r.start + shift)
                    for r in matrices.split_into_tiles(segment.shape, span)
                ]
                for run in plan.split_by_size(
                    [region.memory_cost for region in regions], max_batch_size
                ):
                    tiles = tuple(TileRef(_BUFFER_NAME, region) for region in regions[run])
                    self.shards[rank].append(Shard(f"{segment.name}@{run.start}", dtype, tiles))
        self.packet_sizes = [
            [*map(coder.get_packet_size, rank_shards)] for rank_shards in self.shards
        ]
        self.row_bytes = _align_size(self.packets_start + max(map(sum, self.packet_sizes)))


def create_weight_encoder(
    config: Config, device: torch.device, dtypes: Iterable[torch.dtype]
) -> Encoder | None:
    """Return the encoder for `weight_bits`, compiled for `dtypes`, or None if it is unset."""
    if config.weight_bits is None:
        return None
    encoder = open_encoder(Config(bits=config.weight_bits, codec="quant"), device, CENTRED)
    for dtype in set(dtypes).intersection(DTYPES):
        compile_passes(encoder, dtype, None)
    return encoder


class WeightGathers:
    """Compressed weight gathers. The next step status checks them before any update."""

    def __init__(
        self,
        reducer: GradientReducer,
        transport: Transport,
        encoder: Encoder,
        prepare_step: Callable[[], None],
    ) -> None:
        """`reducer` must be connected, and `prepare_step` is the state's method of that name."""
        self._prepare_step = prepare_step
        self._reducer = reducer
        self._transport = transport
        self._max_batch_size = reducer.compute_limits(encoder.codec).max_batch_values
        self._coder = ShardCoder(
            encoder, None, reducer.record, transport.timer, self._max_batch_size, False
        )
        self._get_layout = lru_cache(GROUP_CACHE_SIZE)(self._create_layout)
        self._packets: dict[str, torch.Tensor] = {}
        """The forward pass's packets, cached so that backward need not encode them again."""
        self._packets_step = 0.0

    def start(
        self, segments: tuple[ParameterSegment, ...], output: torch.Tensor
    ) -> Callable[[], None]:
        """Start a gather into `output`, and return a function that waits for it and decodes.

        `output` is flat, with a row for each rank. This rank's row must already be filled.
        """
        transport = self._transport
        rows = output.view(transport.world_size, -1)
        self._prepare_step()
        self._reducer.count_gather()
        layout = (
            self._get_layout(segments, output.dtype) if self._reducer.steps.is_compressing else None
        )
        transport.counters.add(
            uncompressed_bytes=traffic.compute_ring_bytes(transport, output.nbytes) / 2
        )
        time_stage = transport.timer.time_stage
        use_caller_stream = capture_stream(transport.device)
        with use_codec_context(transport.device), time_stage("exchange"):
            if layout is None or not any(layout.shards):
                layout = None
                wait = transport.start_all_gather(rows[transport.rank], output)
            else:
                wait = transport.start_all_gather(self._encode(layout, output))
                compressed_bytes = transport.world_size * (
                    layout.row_bytes - layout.uncompressed_bytes
                )
                transport.counters.add(
                    coded_bytes_sent=traffic.compute_ring_bytes(transport, compressed_bytes) / 2
                )

        def finish_gather() -> None:
            with use_codec_context(transport.device), use_caller_stream(), time_stage("exchange"):
                received = wait()
                if layout is not None:
                    self._reducer.record.run_guarded(lambda: self._decode(layout, received, output))

        return finish_gather

    def _create_layout(self, segments: tuple[ParameterSegment, ...], dtype: torch.dtype) -> _Layout:
        def should_skip_compression(segment: ParameterSegment) -> bool:
            # Vectors are not compressed: they are small, and a norm layer's gains differ from 1 by
            # less than the quantisation noise.
            is_matrix = sum(side > 1 for side in segment.shape) > 1
            is_compressible = (
                is_matrix
                and segment.shard_length >= _MIN_COMPRESSED_SHARD_LENGTH
                and dtype in DTYPES
            )
            is_excluded = plan.matches_any_pattern(segment.name, self._reducer.config.exclude)
            return segment.is_uncompressed or is_excluded or not is_compressible

        resolved_segments = [
            ParameterSegment(
                segment.name, segment.shape, segment.shard_length, should_skip_compression(segment)
            )
            for segment in segments
        ]
        rank_count = self._transport.world_size
        return _Layout(resolved_segments, dtype, rank_count, self._coder, self._max_batch_size // 4)

    def _encode(self, layout: _Layout, output: torch.Tensor) -> torch.Tensor:
        rank = self._transport.rank
        shards, sizes = layout.shards[rank], layout.packet_sizes[rank]
        local_row = output.view(self._transport.world_size, -1)[rank]
        message = torch.zeros(layout.row_bytes, dtype=torch.uint8, device=output.device)
        if layout.uncompressed_spans:
            uncompressed = message[: layout.uncompressed_bytes].view(output.dtype)
            torch.cat([local_row[span] for span in layout.uncompressed_spans], out=uncompressed)
        # Drop earlier steps' packets: backward may gather a weight that this forward did not.
        step = self._transport.counters["steps"]
        if self._packets_step != step:
            self._packets = {}
            self._packets_step = step
        keys = [shard.key for shard in shards]
        packets = message[layout.packets_start :][: sum(sizes)]
        if shards and is_in_backward() and all(key in self._packets for key in keys):
            torch.cat([self._packets[key] for key in keys], out=packets)
        elif shards:
            new_packets = self._reducer.record.run_guarded(
                lambda: self._coder.encode(shards, {_BUFFER_NAME: output})
            )
            if new_packets is not None:
                packets.copy_(new_packets)
                self._packets.update(zip(keys, new_packets.split(sizes), strict=True))
        return message

    def _decode(self, layout: _Layout, received: torch.Tensor, output: torch.Tensor) -> None:
        ranks = self._transport.global_ranks
        messages, rows = received.view(len(ranks), -1), output.view(len(ranks), -1)
        if layout.uncompressed_spans:
            targets = [rows[:, span] for span in layout.uncompressed_spans]
            uncompressed = messages[:, : layout.uncompressed_bytes].view(output.dtype)
            for target, values in zip(
                targets, uncompressed.split([t.shape[1] for t in targets], 1), strict=True
            ):
                target.copy_(values)
        shards = [shard for rank_shards in layout.shards for shard in rank_shards]
        senders = [
            rank
            for rank, rank_shards in zip(ranks, layout.shards, strict=True)
            for _ in rank_shards
        ]
        starts = [0, *accumulate(size for rank_sizes in layout.packet_sizes for size in rank_sizes)]
        by_rank = zip(messages, layout.packet_sizes, strict=True)
        packets = torch.cat([row[layout.packets_start :][: sum(sizes)] for row, sizes in by_rank])
        for run in plan.split_by_size([shard.size for shard in shards], self._max_batch_size):
            run_packets = packets[starts[run.start] : starts[run.stop]]
            self._coder.decode(shards[run], senders[run], run_packets, {_BUFFER_NAME: output})


def _align_size(byte_count: int) -> int:
    return -(-byte_count // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
