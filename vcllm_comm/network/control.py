"""Control messages: small all-gathers of host values. Every rank must make the same calls."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import ExchangeError
from . import traffic
from .channel import INT_BYTES
from .transport import Transport

_MAX_TEXT_BYTES = 1 << 20
_TEXT_SIZE_BITS, _TEXT_DIGEST_BYTES = 21, 5


def all_gather_int(transport: Transport, number: int) -> list[int]:
    """All-gather a non-negative integer, and return the numbers in rank order."""
    return start_all_gather_int(transport, number)()


def start_all_gather_int(transport: Transport, number: int) -> Callable[[], list[int]]:
    wait = transport.channel.start_all_gather_int(number)
    _count_all_gather(transport, [INT_BYTES] * transport.world_size)
    return wait


def start_all_gather_bytes(
    transport: Transport, data: bytes, sizes: Sequence[int] = ()
) -> Callable[[], list[bytes]]:
    """Start an all-gather of byte strings, which are equally long unless `sizes` lists them."""
    sizes = sizes or [len(data)] * transport.world_size
    wait = transport.channel.start_all_gather_bytes(data, sizes)
    _count_all_gather(transport, sizes)
    return wait


def all_gather_bytes(transport: Transport, data: bytes, max_bytes: int) -> list[bytes]:
    sizes = all_gather_int(transport, len(data))
    _require_sizes(transport, sizes, max_bytes)
    return start_all_gather_bytes(transport, data, sizes)()


def all_gather_text(transport: Transport, text: str) -> list[str]:
    """All-gather a string. If every rank has the same, this takes one 8-byte collective."""
    data = text.encode(errors="replace")[:_MAX_TEXT_BYTES]
    digest = int.from_bytes(hashlib.sha256(data).digest()[:_TEXT_DIGEST_BYTES])
    headers = all_gather_int(transport, digest << _TEXT_SIZE_BITS | len(data))
    parts = [data] * transport.world_size
    if len(set(headers)) > 1:
        sizes = [header % (1 << _TEXT_SIZE_BITS) for header in headers]
        _require_sizes(transport, sizes, _MAX_TEXT_BYTES)
        parts = start_all_gather_bytes(transport, data, sizes)()
    return [part.decode(errors="replace") for part in parts]


def all_gather_json(transport: Transport, value: Any) -> list[Any]:
    """All-gather a value as JSON. Under HSDP the result lists each shard's replicas in turn."""
    values = [json.loads(text) for text in all_gather_text(transport, json.dumps(value))]
    if transport.shard_transport:
        by_shard = all_gather_json(transport.shard_transport, values)
        return [item for replicas in by_shard for item in replicas]
    return values


def broadcast_bytes(transport: Transport, data: bytes, root: int, max_bytes: int) -> bytes:
    """Return the `data` of rank `root` on every rank."""
    sizes = all_gather_int(transport, len(data))
    _require_sizes(transport, sizes, max_bytes)
    if not sizes[root]:
        return b""
    buffer = bytearray(data if transport.rank == root else sizes[root])
    received = transport.broadcast_tensor(root, torch.frombuffer(buffer, dtype=torch.uint8))
    return transport.channel.copy_to_host(received)


def _count_all_gather(transport: Transport, sizes: Sequence[int]) -> None:
    """Call it after the transfer has started, since it may wait for the topology."""
    peers = transport.channel.peers
    outgoing = dict.fromkeys(peers, sizes[transport.rank])
    traffic.count_all_to_all(transport, outgoing, {peer: sizes[peer] for peer in peers})


def _require_sizes(transport: Transport, sizes: Sequence[int], max_bytes: int) -> None:
    for global_rank, size in zip(transport.global_ranks, sizes, strict=True):
        if size > max_bytes:
            raise ExchangeError(
                f"Rank {global_rank} announced {size:,} bytes, and the limit is {max_bytes:,}. "
                "The link is faulty, or the ranks are out of step: restart from a checkpoint."
            )
