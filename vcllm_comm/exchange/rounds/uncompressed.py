"""The rounds that send values uncompressed."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import torch

from ... import kernels
from ...kernels.batch import TileOffsetCache
from ...kernels.spans import Spans
from ...network import control
from ...network.transport import Transport
from ..plan import Tensors, TileRef
from .scheduler import RoundTask

# Tensors up to this size are concatenated into one collective. For larger ones, a separate
# collective costs less than the two copies.
_MAX_CONCATENATED_VALUES = 1 << 17
_CHUNK_ALIGNMENT = 8
_MAX_PADDING_RATIO = 1.5


def all_reduce(
    transport: Transport, tensors: Sequence[torch.Tensor]
) -> RoundTask[list[torch.Tensor]]:
    """Replace each contiguous tensor with its mean over ranks, and return the reduced buffers."""
    tensors = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
    small = [tensor.view(-1) for tensor in tensors if tensor.numel() <= _MAX_CONCATENATED_VALUES]
    large = [tensor.view(-1) for tensor in tensors if tensor.numel() > _MAX_CONCATENATED_VALUES]
    buffers = [*large, torch.cat(small)] if small else large
    # Dividing first keeps a sum of fp16 values in range.
    waits = [transport.start_all_reduce(buffer.div_(transport.world_size)) for buffer in buffers]
    yield None
    for wait in waits:
        wait()
    if small:
        torch.split_with_sizes_copy(buffers[-1], [*map(len, small)], out=small)
    return buffers


def all_reduce_sparse(transport: Transport, tensor: torch.Tensor) -> RoundTask[list[torch.Tensor]]:
    """Replace a sparse tensor with its mean. Every rank adds the same entries in the same order."""
    coalesced = tensor.coalesce()
    rank = transport.rank
    counts = control.all_gather_int(transport, len(coalesced.values()))
    peers = [peer for peer in range(transport.world_size) if peer != rank]
    gathered = []
    for local_part in (
        coalesced.indices().T.contiguous(),
        coalesced.values() / transport.world_size,
    ):
        entry_bytes = math.prod(local_part.shape[1:]) * local_part.itemsize
        data = local_part.reshape(-1).view(torch.uint8).repeat(len(peers))
        incoming = {peer: counts[peer] * entry_bytes for peer in peers}
        wait = transport.start_all_to_all(data, dict.fromkeys(peers, local_part.nbytes), incoming)
        transport.counters.add(uncompressed_bytes=len(data))
        yield None
        remote_parts = (
            wait().view(local_part.dtype).view(sum(counts) - counts[rank], *local_part.shape[1:])
        )
        gathered.append(
            (remote_parts[: sum(counts[:rank])], local_part, remote_parts[sum(counts[:rank]) :])
        )
    # Leave inference mode: these tensors become the gradient, which an optimizer may change.
    with torch.inference_mode(False):
        indices, values = map(torch.cat, gathered)
        mean = torch.sparse_coo_tensor(indices.T, values, coalesced.shape, check_invariants=False)
        mean = mean.coalesce()
        tensor.copy_(mean)
    return [mean.values()]


class SpanExchange:
    """An uncompressed reduce-scatter and all-gather among the ranks that are keys of `spans`.

    One launch packs the spans into a buffer with a chunk for each rank. If the chunks are about
    equal, they are padded and sent with the backend's collectives. Otherwise each rank sends its
    chunks point to point. It always does on gloo, whose collectives send twice the bytes and do not
    detect a lost peer.
    """

    def __init__(self, transport: Transport, spans: Mapping[int, Sequence[TileRef]]) -> None:
        self._transport = transport
        local_rank = transport.rank
        sizes = {
            rank: sum(span.region.size for span in rank_spans) for rank, rank_spans in spans.items()
        }
        chunk_size = -(-max(sizes.values()) // _CHUNK_ALIGNMENT) * _CHUNK_ALIGNMENT
        is_balanced = chunk_size * len(sizes) < _MAX_PADDING_RATIO * sum(sizes.values())
        self._is_padded = is_balanced and transport.has_fast_collectives
        self._sizes = dict.fromkeys(sizes, chunk_size) if self._is_padded else sizes
        starts = dict(zip(sizes, accumulate(self._sizes.values(), initial=0), strict=False))
        self._local_chunk = slice(starts[local_rank], starts[local_rank] + self._sizes[local_rank])
        self._all_spans = _SpanPacker(
            [(starts[rank], rank_spans) for rank, rank_spans in spans.items()], transport.device
        )
        self._local_spans = _SpanPacker([(0, spans[local_rank])], transport.device)
        # An intra-machine transfer waits without yielding to other rounds, so that only one large
        # buffer is allocated at a time.
        self._should_yield = len(spans) == transport.world_size

    def reduce_scatter_mean(self, tensors: Tensors, dtype: torch.dtype) -> RoundTask[None]:
        """Replace each rank's spans with their mean over the ranks."""
        transport = self._transport
        sizes, local_chunk = self._sizes, self._local_chunk
        data = torch.empty(sum(sizes.values()), dtype=dtype, device=transport.device)
        self._all_spans.copy_spans(tensors, data, to_buffer=True)
        if self._is_padded:
            mean = data[local_chunk]
            transport.reduce_scatter(_view_as_real(data), _view_as_real(mean), among=sizes)
        else:
            wait = self._start_all_to_all(
                data, sizes, dict.fromkeys(sizes, local_chunk.stop - local_chunk.start)
            )
            del data
            if self._should_yield:
                yield None
            # The sum is in fp32 or wider, and dividing first keeps it in range.
            parts = wait().to(torch.promote_types(dtype, torch.float32)).div_(len(sizes))
            mean = parts.view(len(sizes), local_chunk.stop - local_chunk.start).sum(0).to(dtype)
        self._local_spans.copy_spans(tensors, mean, to_buffer=False)

    def all_gather(self, tensors: Tensors, dtype: torch.dtype) -> RoundTask[None]:
        """Copy each rank's spans to all other ranks."""
        transport = self._transport
        sizes, local_chunk = self._sizes, self._local_chunk
        if self._is_padded:
            data = torch.empty(sum(sizes.values()), dtype=dtype, device=transport.device)
            self._local_spans.copy_spans(tensors, data[local_chunk], to_buffer=True)
            transport.all_gather(_view_as_real(data), _view_as_real(data[local_chunk]), among=sizes)
        else:
            data = torch.empty(
                local_chunk.stop - local_chunk.start, dtype=dtype, device=transport.device
            )
            self._local_spans.copy_spans(tensors, data, to_buffer=True)
            wait = self._start_all_to_all(
                data.repeat(len(sizes)), dict.fromkeys(sizes, len(data)), sizes
            )
            if self._should_yield:
                yield None
            data = wait()
        self._all_spans.copy_spans(tensors, data, to_buffer=False)

    def _start_all_to_all(
        self, data: torch.Tensor, outgoing: Mapping[int, int], incoming: Mapping[int, int]
    ) -> Callable[[], torch.Tensor]:
        dtype = data.dtype
        outgoing_bytes = {rank: count * dtype.itemsize for rank, count in outgoing.items()}
        incoming_bytes = {rank: count * dtype.itemsize for rank, count in incoming.items()}
        wait = self._transport.start_all_to_all(
            data.view(torch.uint8), outgoing_bytes, incoming_bytes, among=outgoing
        )
        return lambda: wait().view(dtype)


class _SpanPacker:
    """Copies groups of spans to or from a buffer. Each group is contiguous from its offset."""

    def __init__(
        self, groups: Sequence[tuple[int, Sequence[TileRef]]], device: torch.device
    ) -> None:
        span_offsets = [
            (start, span)
            for offset, group in groups
            for start, span in zip(
                accumulate((span.region.size for span in group), initial=offset),
                group,
                strict=False,
            )
        ]
        indices = {
            name: i for i, name in enumerate(dict.fromkeys(span.name for _, span in span_offsets))
        }
        self._names = [*indices]
        self._passes = kernels.get_kernels(device)
        if span_offsets:
            self._spans = Spans(
                [(start, *span.region.shape) for start, span in span_offsets], device
            )
            self._offset_cache = TileOffsetCache(
                [span.region.to_tile_spec(indices[span.name]) for _, span in span_offsets]
            )

    def copy_spans(self, tensors: Tensors, buffer: torch.Tensor, to_buffer: bool) -> None:
        if self._names:
            offsets = self._offset_cache.get_offsets([tensors[name] for name in self._names])
            self._passes.copy_spans(self._spans, offsets, buffer, to_buffer)


def _view_as_real(values: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(values).view(-1) if values.is_complex() else values
