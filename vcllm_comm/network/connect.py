"""Creates transports. Every rank of the group must call these functions, in the same order."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ..compat import distributed as compat
from ..stats import Counters
from . import control, groups
from .channel import Channel
from .failures import translate_errors
from .streams import StageTimer
from .topology import Topology, start_topology_exchange
from .transport import Transport

_CPU = torch.device("cpu")
# A communicator takes seconds to create, so a group's transports share those inside its machines.
_LOCAL_GROUPS: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = (
    weakref.WeakKeyDictionary()
)


def create_transport(
    group: dist.ProcessGroup | None,
    device: torch.device,
    shard_group: dist.ProcessGroup | None = None,
    timer: StageTimer | None = None,
) -> Transport:
    """Return a transport in the user's `group`. With `timer`, it adds to those statistics.

    `shard_group` has the ranks with the model's other shards or experts. The exchange of the
    topology overlaps with the first control message, so it adds no round trip.
    """
    channel = Channel.from_group(group, device)
    if device.type == "cuda":
        device = torch.empty(0, device=device).device
    timer = timer or StageTimer(device, Counters())
    get_topology = start_topology_exchange(channel, device)
    if shard_group is None:
        return Transport(channel, device, get_topology, timer)
    has_other_machines = get_topology().spans_machines
    shard_channel = Channel.from_group(shard_group, device)
    shard_topology = start_topology_exchange(shard_channel, device)()
    shard_topology = replace(shard_topology, has_other_machines=has_other_machines)
    shard_transport = Transport(shard_channel, device, lambda: shard_topology, timer)
    return Transport(channel, device, get_topology, timer, shard_transport)


def create_exchange_transport(parent: Transport, overlap: bool) -> Transport:
    """Return `parent` with the connections that a reducer's rounds need.

    On gloo with `overlap`, they are private, so that a background thread may use them. On NCCL,
    collectives from two threads can deadlock, so the rounds stay in the user's group. A machine's
    ranks get a second communicator there, since each runs one collective at a time.
    """
    channel, local_channel, topology = parent.channel, None, parent.topology
    if channel.is_gloo and overlap:
        channel = _create_gloo_channel(parent, range(parent.world_size), channel.device)
    elif not channel.is_gloo and parent.machines.has_two_levels:
        local_channel = _create_local_channel(parent)
    else:
        return parent
    shards = parent.shard_transport
    return Transport(channel, parent.device, lambda: topology, parent.timer, shards, local_channel)


def create_gloo_transport(
    parent: Transport, ranks: Sequence[int], shard_transport: Transport | None = None
) -> Transport:
    """Return a transport on private gloo connections, which a thread may use even beside NCCL.

    Every rank of `parent` must call this, and those in `ranks` must pass the same list.
    """
    machine_ids = [parent.topology.machine_ids[rank] for rank in ranks]
    topology = replace(parent.topology, machine_ids=machine_ids)
    channel = _create_gloo_channel(parent, ranks, _CPU)
    return Transport(channel, parent.device, lambda: topology, parent.timer, shard_transport)


def create_peer_transport(parent: Transport, group: Any, device: torch.device | None) -> Transport:
    """Return a transport with `parent`'s counters, on a gloo `group` of one rank a machine."""
    ranks, device = range(group.size()), device or parent.device
    channel = Channel(group, parent.job_group, _CPU, group.rank(), ranks, True, is_private=True)
    topology = Topology(ranks, parent.topology.has_cpu)
    return Transport(channel, device, lambda: topology, StageTimer(device, parent.counters))


def create_single_machine_transport(parent: Transport) -> Transport:
    """Return `parent` as one machine of a larger run, wherever its ranks are."""
    topology = replace(parent.topology, is_single_machine=True)
    return Transport(parent.channel, parent.device, lambda: topology, parent.timer)


def _create_gloo_channel(parent: Transport, ranks: Sequence[int], device: torch.device) -> Channel:
    parent.channel.release_groups_at_exit()
    group = groups.create_gloo_group(parent, ranks)
    global_ranks = [parent.global_ranks[rank] for rank in ranks]
    return Channel(
        group, parent.job_group, device, parent.global_rank, global_ranks, True, is_private=True
    )


def _create_local_channel(parent: Transport) -> Channel:
    """Both communicators are used from one thread, in an order that is the same on every rank."""
    ranks = parent.machines.get_local_ranks(parent.rank)
    groups_by_layout = _LOCAL_GROUPS.setdefault(parent.job_group, {})
    layout = tuple(parent.topology.machine_ids)
    if layout not in groups_by_layout:
        group = groups_by_layout[layout] = groups.create_backend_group(parent, ranks)
        # The first collective makes the connections, which backward should not wait for.
        data = torch.zeros(len(ranks), device=parent.device)
        with translate_errors(parent.global_rank):
            compat.average_chunks(group, data, data[ranks.index(parent.rank)].view(1))
        data.cpu()
        control.all_gather_int(parent, 0)
    global_ranks = [parent.global_ranks[rank] for rank in ranks]
    group, device = groups_by_layout[layout], parent.channel.device
    return Channel(group, parent.job_group, device, parent.global_rank, global_ranks, False)
