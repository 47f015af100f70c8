"""Edits stored packets and recomputes their checksums, so that corruption reaches the decoders."""

import math
from dataclasses import replace

import numpy as np
import torch

from vcllm_comm import kernels
from vcllm_comm.codec.engines.payloads import find_payload_start
from vcllm_comm.codec.engines.quant import lanes
from vcllm_comm.codec.engines.video.payload import Video
from vcllm_comm.codec.format import packet
from vcllm_comm.codec.format.fields import Reader
from vcllm_comm.codec.format.packet import PacketPart, StoredTensor, StoredTiles
from vcllm_comm.kernels import columns
from vcllm_comm.kernels.batch import Batch

_CPU = torch.device("cpu")


def parse_packet(data: bytes) -> StoredTensor:
    reader, _, dtype, shape = packet.read_header(data, 1 << 31)
    return StoredTensor(dtype, shape, packet.read_values(reader, dtype, math.prod(shape)))


def get_first_part(data: bytes) -> PacketPart | None:
    """Return the packet's first part, or None if it is uncompressed or of an older format."""
    if data[len(packet.MAGIC)] != packet.VERSION:
        return None
    values = parse_packet(data).values
    return values.parts[0] if isinstance(values, StoredTiles) else None


def replace_wire_bytes(data: bytes, wire: bytes) -> bytes:
    """Return a one-part packet with its part's bytes replaced by `wire`. The part may grow."""
    stored, tiles = _parse_compressed(data)
    size = max(tiles.parts[0].size, math.ceil(len(wire) / 4) * 4)
    words = torch.frombuffer(
        bytearray(bytes(4) + wire[4:].ljust(size - 4, b"\0")), dtype=torch.uint8
    )
    kernels.get_kernels(_CPU).add_checksums(_create_batch(tiles, size), words, None)
    part = replace(tiles.parts[0], size=size, data=words.numpy().tobytes())
    return replace(stored, values=replace(tiles, parts=[part])).to_bytes()


def read_video(data: bytes) -> Video | None:
    """Return the video in a packet of one part and one frame, or None if it holds no video."""
    part = get_first_part(data)
    if part is None or np.frombuffer(part.data[:12], "<i4")[columns.CODEC] == lanes.QUANT_ID:
        return None
    payload = part.data.ljust(part.size, b"\0")[_find_payload_start(data) :]
    return Video.read(Reader(memoryview(payload)), sum(map(math.prod, part.shapes)))


def replace_video(data: bytes, video: Video) -> bytes:
    side = _parse_compressed(data)[1].parts[0].data[: _find_payload_start(data)]
    return replace_wire_bytes(data, side + video.to_bytes())


def _parse_compressed(data: bytes) -> tuple[StoredTensor, StoredTiles]:
    stored = parse_packet(data)
    assert isinstance(stored.values, StoredTiles)
    return stored, stored.values


def _create_batch(tiles: StoredTiles, size: int) -> Batch:
    return Batch([tiles.parts[0].shapes], [size], tiles.max_rank, _CPU)


def _find_payload_start(data: bytes) -> int:
    tiles = _parse_compressed(data)[1]
    return find_payload_start(
        _create_batch(tiles, tiles.parts[0].size), 0, memoryview(tiles.parts[0].data)
    )
