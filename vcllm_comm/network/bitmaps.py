"""An all-reduce of bitmaps, which sends only their deflated difference from an expected one."""

import zlib
from itertools import pairwise

import numpy as np
import torch

from ..kernels.transfers import to_memoryview
from . import control
from .transport import Transport


def all_reduce_bitmap(transport: Transport, bitmap: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the bitwise OR of every rank's `bitmap`, by a reduce-scatter and an all-gather."""
    world_size = transport.world_size
    edges = [len(bitmap) * rank // world_size for rank in range(world_size + 1)]
    spans = [slice(*bounds) for bounds in pairwise(edges)]

    def deflate(bits: np.ndarray, span: slice) -> bytes:
        return zlib.compress((bits ^ expected[span]).tobytes(), 1)

    def inflate(data: bytes, span: slice) -> np.ndarray:
        changes = zlib.decompressobj().decompress(data, span.stop - span.start + 1)
        return np.frombuffer(changes, np.uint8) ^ expected[span]

    parts = [deflate(bitmap[span], span) for span in spans]
    sizes = _exchange_parts(
        transport, [len(part).to_bytes(8, "little") for part in parts], [8] * world_size
    )
    received = _exchange_parts(transport, parts, [int.from_bytes(size, "little") for size in sizes])
    reduced = np.bitwise_or.reduce([inflate(data, spans[transport.rank]) for data in received])
    gathered = control.all_gather_bytes(
        transport, deflate(reduced, spans[transport.rank]), max_bytes=2 * len(bitmap) + 64
    )
    return np.concatenate([*map(inflate, gathered, spans)])


def _exchange_parts(transport: Transport, parts: list[bytes], sizes: list[int]) -> list[bytes]:
    data = torch.frombuffer(bytearray(b"".join(parts)), dtype=torch.uint8)
    wait = transport.start_all_to_all(
        data, dict(enumerate(map(len, parts))), dict(enumerate(sizes))
    )
    return [bytes(to_memoryview(part)) for part in wait().cpu().split(sizes)]
