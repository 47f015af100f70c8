"""Counts a transport's bytes, inside this rank's machine and between machines."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .transport import Transport


def count_all_to_all(
    transport: "Transport", outgoing: Mapping[int, int], incoming: Mapping[int, int]
) -> None:
    """Count a transfer of `outgoing` and `incoming` bytes by rank."""
    local_ranks = transport.machines.get_local_ranks(transport.rank)
    local_sent = sum(outgoing.get(rank, 0) for rank in local_ranks)
    local_received = sum(incoming.get(rank, 0) for rank in local_ranks)
    transport.counters.add(
        bytes_sent=sum(outgoing.values()) - local_sent,
        bytes_received=sum(incoming.values()) - local_received,
        local_bytes_sent=local_sent - outgoing.get(transport.rank, 0),
    )


def compute_ring_bytes(transport: "Transport", byte_count: int) -> float:
    """Return this rank's fraction of what its machine sends to ring all-reduce `byte_count`."""
    local_count = len(transport.machines.get_local_ranks(transport.rank))
    if local_count == transport.world_size:
        return 0.0
    return 2 * (1 - 1 / transport.world_size) * byte_count / local_count


def count_ring(
    transport: "Transport", byte_count: int, legs: int, is_plugin_traffic: bool = True
) -> None:
    """Count a ring collective: an all-gather or reduce-scatter has one leg, an all-reduce two.

    `is_plugin_traffic` is False for a collective that the framework runs itself.
    """
    total_bytes = (1 - 1 / transport.world_size) * byte_count * legs
    remote_bytes = compute_ring_bytes(transport, byte_count) * legs / 2
    names = ("bytes_sent", "bytes_received") if is_plugin_traffic else ("other_bytes_sent",)
    transport.counters.add(
        local_bytes_sent=total_bytes - remote_bytes, **dict.fromkeys(names, remote_bytes)
    )
