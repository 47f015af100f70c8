"""Decodes a cache's compressed blocks, for several layers at once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .compressed_tensor import CompressedPart, CompressedTensor, DecodeBatch, DecodeKey

KeyValuePair = tuple[CompressedTensor, CompressedTensor]
"""The keys and values of one block of one sequence, each of shape (tokens, heads, channels)."""

# A group of layers that is decoded together has at most this fraction of all layers and this many
# values, which bounds the memory of the decoded tokens.
_MAX_LAYER_FRACTION = 1 / 8
_MAX_GROUP_VALUES = {"cpu": 1 << 22, "cuda": 1 << 26}


@dataclass(eq=False)
class LayerBlocks:
    """One layer's compressed tokens. Replaced on any change, to invalidate decode batches."""

    pairs: list[list[KeyValuePair]] = field(default_factory=list)
    """Indexed as `pairs[block][sequence]`, oldest block first."""
    device: torch.device | None = None
    unique_packets: tuple[list[CompressedTensor], ...] = field(init=False)
    """The distinct key packets and value packets, in sequence-major order. Beams share packets."""
    indices: tuple[torch.Tensor | None, ...] = field(init=False)
    """The index in `unique_packets` of each (sequence, block), or None if no packet is shared."""

    def __post_init__(self) -> None:
        by_sequence = [
            pair for sequence_pairs in zip(*self.pairs, strict=True) for pair in sequence_pairs
        ]
        key_value_packets = [[pair[side] for pair in by_sequence] for side in (0, 1)]
        self.unique_packets = tuple([*dict.fromkeys(side)] for side in key_value_packets)
        self.indices = tuple(map(self._build_indices, self.unique_packets, key_value_packets))

    @property
    def value_count(self) -> int:
        return sum(len(side) * math.prod(side[0].shape) for side in self.unique_packets if side)

    def _build_indices(
        self, unique_packets: list[CompressedTensor], packets: list[CompressedTensor]
    ) -> torch.Tensor | None:
        if len(unique_packets) == len(packets):
            return None
        index_by_packet = {packet: index for index, packet in enumerate(unique_packets)}
        return torch.tensor([index_by_packet[packet] for packet in packets], device=self.device)


class CacheDecoder:
    """Decodes one cache. Layers call it in order, and a group's first call decodes the group."""

    def __init__(self, offload: bool) -> None:
        self._offload = offload
        self._groups: dict[int, _LayerGroup] = {}
        self._decoded: dict[LayerBlocks, list[torch.Tensor]] = {}

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        """Omit the decode batches from copies and pickles, since they hold codecs and pointers."""
        return CacheDecoder, (self._offload,)

    def decode_layer(self, layers: Sequence[LayerBlocks], index: int) -> list[torch.Tensor]:
        """Return layer `index`'s decoded keys and values: (sequences, tokens, heads, channels)."""
        if layers[index] not in self._decoded:
            members = _select_layer_group(layers, index)
            group = self._groups.get(index)
            if group is None or group.members != members:
                for member_index in range(index, index + len(members)):
                    self._groups.pop(member_index, None)
                group = self._groups[index] = _LayerGroup.from_layers(members, self._offload)
            self._decoded = dict(zip(members, group.decode(), strict=True))
        return self._decoded.pop(layers[index])

    def clear(self) -> None:
        self._groups = {}
        self._decoded = {}


class _LayerGroup(NamedTuple):
    members: list[LayerBlocks]
    decode_batches: list[DecodeBatch]
    unparsed: list[tuple[CompressedTensor, int]]

    @classmethod
    def from_layers(cls, members: list[LayerBlocks], offload: bool) -> "_LayerGroup":
        parts_by_key: dict[DecodeKey, list[tuple[CompressedPart, int]]] = defaultdict(list)
        unparsed = []
        offset = 0
        device = members[0].device
        assert device is not None
        for packet in (
            packet for blocks in members for side in blocks.unique_packets for packet in side
        ):
            if packet.decode_key is None:
                unparsed.append((packet, offset))
            else:
                parts_by_key[packet.decode_key] += [(part, offset) for part in packet.parts]
            offset += math.prod(packet.shape)
        decode_batches = [
            DecodeBatch(parts, decode_key, device, offload)
            for decode_key, parts in parts_by_key.items()
        ]
        return cls(members, decode_batches, unparsed)

    def decode(self) -> list[list[torch.Tensor]]:
        first = self.members[0]
        sizes = [
            len(side) * math.prod(side[0].shape)
            for blocks in self.members
            for side in blocks.unique_packets
        ]
        values = torch.empty(
            sum(sizes), dtype=first.unique_packets[0][0].dtype, device=first.device
        )
        for decode_batch in self.decode_batches:
            decode_batch.decode(values)
        for packet, offset in self.unparsed:
            decoded = packet.decompress_unparsed(values.device).flatten()
            values[offset : offset + len(decoded)] = decoded
        chunks = iter(values.split(sizes))
        return [
            [_arrange_by_sequence(blocks, side, next(chunks)) for side in (0, 1)]
            for blocks in self.members
        ]


def _arrange_by_sequence(
    blocks: LayerBlocks, key_value_index: int, values: torch.Tensor
) -> torch.Tensor:
    shape = blocks.unique_packets[key_value_index][0].shape
    indices = blocks.indices[key_value_index]
    packets = values.view(-1, *shape)
    all_packets = packets if indices is None else packets[indices]
    return all_packets.view(len(blocks.pairs[0]), -1, *shape[1:])


def _select_layer_group(layers: Sequence[LayerBlocks], index: int) -> list[LayerBlocks]:
    first = layers[index]
    members = [first]
    assert first.device is not None
    remaining_values = _MAX_GROUP_VALUES[first.device.type] - first.value_count
    for blocks in layers[index + 1 : index + int(len(layers) * _MAX_LAYER_FRACTION)]:
        remaining_values -= blocks.value_count
        if (
            remaining_values < 0
            or not blocks.pairs
            or _get_device_and_dtype(blocks) != _get_device_and_dtype(first)
        ):
            break
        members.append(blocks)
    return members


def _get_device_and_dtype(blocks: LayerBlocks) -> tuple[torch.device | None, torch.dtype]:
    return blocks.device, blocks.unique_packets[0][0].dtype
