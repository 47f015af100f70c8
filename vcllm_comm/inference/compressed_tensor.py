"""Tensors that stay compressed on a device, and are decoded repeatedly in batches."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np
import torch

from ..codec import tiling
from ..codec.encoder import Encoder, decode_packets, use_codec_context, validate_checksums
from ..codec.engines.base import LevelCodec
from ..codec.format import packet
from ..codec.format.packet import PacketPart, StoredTensor, StoredTiles
from ..codec.tensor import (
    compute_tile_offsets,
    decompress,
    encode_tensor,
    locate_tiles,
    pad_packet,
    plan_parts,
    read_codec_name,
    select_decoder,
    trim_packet,
)
from ..codec.tiling import Region
from ..compat.threads import parallel_map
from ..kernels.batch import Batch, TileOffsetCache, get_cached_batch
from ..kernels.transfers import to_memoryview

# Values per decode task. The limits keep a CPU thread's scratch memory in its cache, and a GPU's
# offsets within 32 bits.
_VALUES_PER_TASK = {"cpu": 1 << 19, "cuda": 1 << 26}
_MAX_ENCODE_VALUES = 1 << 23


@dataclass(eq=False)
class CompressedPart:
    regions: Sequence[Region]
    data: torch.Tensor
    """The part's packet, as uint8. A DecodeBatch replaces it with a view of its buffer."""
    is_verified: bool = False
    """Whether it has been decoded once, and the result matched the encoder's fingerprint."""

    @property
    def value_count(self) -> int:
        return sum(region.size for region in self.regions)


class DecodeKey(NamedTuple):
    """Parts can be decoded in one batch only if these fields are equal."""

    codec: str
    max_rank: int
    dtype: torch.dtype


@dataclass(eq=False)
class CompressedTensor:
    """A packet from `compress`, parsed once for repeated decoding."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    decode_key: DecodeKey | None = None
    """None if only `decompress` can read the packet, which is then kept in `unparsed`."""
    width: int = 0
    parts: list[CompressedPart] = field(default_factory=list)
    unparsed: bytes = b""
    is_legacy: bool = False
    """Whether the packet is in the format of an earlier release."""

    @classmethod
    def from_bytes(cls, data: bytes, max_values: int = 2**31) -> Self:
        """Parse a packet. Legacy formats and raw, constant or non-finite tensors stay unparsed."""
        reader, version, dtype, shape = packet.read_header(data, max_values)
        value_count = math.prod(shape)
        tiles = (
            packet.read_values(reader, dtype, value_count) if version == packet.VERSION else None
        )
        if not isinstance(tiles, StoredTiles) or any(
            part.marks is not None for part in tiles.parts
        ):
            return cls(dtype, shape, unparsed=data, is_legacy=version < packet.VERSION)
        arrays = [pad_packet(part) for part in tiles.parts]
        codecs = {read_codec_name(array) for array in arrays}
        if len(codecs) != 1:
            return cls(dtype, shape, unparsed=data)
        regions = iter(
            locate_tiles(
                [tile_shape for part in tiles.parts for tile_shape in part.shapes],
                value_count,
                tiles.width,
            )
        )
        parts = [
            CompressedPart([next(regions) for _ in part.shapes], torch.from_numpy(array))
            for part, array in zip(tiles.parts, arrays, strict=True)
        ]
        return cls(dtype, shape, DecodeKey(codecs.pop(), tiles.max_rank, dtype), tiles.width, parts)

    def to_bytes(self) -> bytes:
        if self.decode_key is None:
            return self.unparsed
        parts = [
            PacketPart(_get_tile_shapes(part), len(part.data), trim_packet(part.data))
            for part in self.parts
        ]
        return StoredTensor(
            self.dtype, self.shape, StoredTiles(self.width, self.decode_key.max_rank, parts)
        ).to_bytes()

    def decompress_unparsed(self, device: torch.device) -> torch.Tensor:
        """Decode a packet that was left unparsed."""
        return decompress(self.unparsed, device=device, max_values=math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return len(self.unparsed) + sum(len(part.data) for part in self.parts)


def compress_batch(
    encoder: Encoder, tensors: torch.Tensor, offload: bool = False
) -> list[CompressedTensor]:
    """Compress each `tensors[i]`. With quant, kernel launches are batched, with no host copy."""
    tensors = tensors.detach().contiguous()
    shape = tuple(tensors.shape[1:])
    value_count = math.prod(shape)
    if value_count < tiling.MIN_COMPRESSED_VALUES:
        raw = (
            StoredTensor(tensors.dtype, shape, bytes(to_memoryview(tensor))) for tensor in tensors
        )
        return [CompressedTensor.from_bytes(stored.to_bytes()) for stored in raw]
    if encoder.codec.waits_for_host or not tensors.isfinite().all():
        return [CompressedTensor.from_bytes(encode_tensor(encoder, tensor)) for tensor in tensors]

    decode_key = DecodeKey(encoder.codec.name, encoder.codec.max_rank, tensors.dtype)
    compressed = [
        CompressedTensor(tensors.dtype, shape, decode_key, tiling.choose_matrix_width(shape))
        for _ in tensors
    ]
    batch_size = max(1, _MAX_ENCODE_VALUES // value_count)
    for regions, part in plan_parts(encoder, tensors.dtype, shape):
        for start_index in range(0, len(compressed), batch_size):
            indices = range(start_index, min(start_index + batch_size, len(compressed)))
            shifted_regions = (
                replace(region, start=region.start + i * value_count)
                for i in indices
                for region in regions
            )
            tile_offsets = compute_tile_offsets(shifted_regions, tensors)
            batch = encoder.get_batch((part.shapes,) * len(indices), (part.size,) * len(indices))
            with use_codec_context(tensors.device):
                data, _ = encoder.encode(batch, tile_offsets)
            if offload:
                data = data.cpu()
            for index, packet_data in zip(indices, data.split(part.size), strict=True):
                compressed[index].parts.append(CompressedPart(regions, packet_data))
    return compressed


class DecodeBatch:
    """Parts with the same DecodeKey, concatenated so that a few kernel launches decode them all.

    Args:
        parts: Each part, with the offset of its tensor's first value in `decode`'s target.
        offload: Whether to store the parts in pinned host memory if `device` is a GPU.
    """

    def __init__(
        self,
        parts: Sequence[tuple[CompressedPart, int]],
        decode_key: DecodeKey,
        device: torch.device,
        offload: bool = False,
    ) -> None:
        self._codec: LevelCodec = select_decoder("auto", decode_key.codec, device)
        self._device = device
        self._unverified = [part for part, _ in parts if not part.is_verified]
        self._is_threaded = device.type == "cpu" and not self._codec.waits_for_host
        value_count = sum(part.value_count for part, _ in parts)
        thread_count = torch.get_num_threads() if self._is_threaded else 1
        task_count = thread_count * math.ceil(
            value_count / thread_count / _VALUES_PER_TASK[device.type]
        )
        storage_device = torch.device("cpu") if offload else device
        self._tasks = [
            _DecodeTask.from_parts(group, decode_key, device, storage_device)
            for group in _partition_parts(parts, task_count)
        ]

    def decode(self, target: torch.Tensor) -> None:
        """Decode into a contiguous `target`. Synchronise only to verify a part's first decoding."""
        decode_task = functools.partial(self._decode_task, target)
        checksum_errors = (
            parallel_map(decode_task, self._tasks)
            if self._is_threaded
            else [*map(decode_task, self._tasks)]
        )
        if self._unverified:
            validate_checksums(*torch.cat(checksum_errors).any(0).tolist())
        while self._unverified:
            self._unverified.pop().is_verified = True

    def _decode_task(self, target: torch.Tensor, task: "_DecodeTask") -> torch.Tensor:
        with use_codec_context(self._device):
            data = task.data.to(self._device, non_blocking=True)
            return decode_packets(
                self._codec, task.batch, data, task.offset_cache.get_offsets([target])
            )


class _DecodeTask(NamedTuple):
    batch: Batch
    data: torch.Tensor
    offset_cache: TileOffsetCache

    @classmethod
    def from_parts(
        cls,
        parts: Sequence[tuple[CompressedPart, int]],
        decode_key: DecodeKey,
        device: torch.device,
        storage_device: torch.device,
    ) -> Self:
        sizes = tuple(len(part.data) for part, _ in parts)
        data = torch.cat([part.data.to(storage_device) for part, _ in parts])
        if storage_device != device:
            data = data.pin_memory()
        for (part, _), view in zip(parts, data.split(sizes), strict=True):
            part.data = view
        batch = get_cached_batch(
            tuple(_get_tile_shapes(p) for p, _ in parts), sizes, decode_key.max_rank, device
        )
        shifted_regions = (
            replace(region, start=region.start + offset)
            for p, offset in parts
            for region in p.regions
        )
        return cls(
            batch, data, TileOffsetCache([region.to_tile_spec(0) for region in shifted_regions])
        )


def _get_tile_shapes(part: CompressedPart) -> tuple[tuple[int, int], ...]:
    return tuple(region.shape for region in part.regions)


def _partition_parts(
    parts: Sequence[tuple[CompressedPart, int]], max_groups: int
) -> list[list[tuple[CompressedPart, int]]]:
    """Split `parts` into at most `max_groups` consecutive groups of about equal value count."""
    sizes = np.array([part.value_count for part, _ in parts])
    group_indices = (sizes.cumsum() - sizes / 2) * max_groups // sizes.sum()
    groups = groupby(zip(group_indices, parts, strict=True), key=itemgetter(0))
    return [[part for _, part in group] for _, group in groups]
