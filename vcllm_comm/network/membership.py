"""The machines that take part in a run under `local_steps`, and the transports between them."""

from dataclasses import dataclass
from typing import Protocol

from ..errors import ConfigError
from . import connect
from .machine_group import MachineGroup
from .transport import Transport
from .validation import is_equal_on_all_ranks


@dataclass(frozen=True)
class SyncGroup:
    """The machines that sync together in one generation of the membership.

    A machine's ranks divide the work of a sync: *route* i connects the i-th rank of every machine.
    Routes use gloo even in an NCCL job: their packets are small, a background thread can wait for
    them, and no training kernel or collective queues behind a slow link.
    """

    generation: int
    machine_count: int
    weight: float
    """This machine's weight in the mean, scaled so that the machines' weights average 1."""
    cross_machine: Transport
    """The ranks of this rank's route."""
    all_ranks: Transport


class Membership(Protocol):
    machine: MachineGroup
    route_count: int
    """The rank count of the smallest machine. A larger machine's extra ranks have no route."""

    def get_sync_group(self) -> SyncGroup: ...

    def abort_connections(self) -> None:
        """Close the connections between machines, so that no peer keeps waiting for this rank."""

    def close(self) -> None: ...


class FixedMembership:
    """The job's ranks, for its lifetime. All create it together."""

    def __init__(self, transport: Transport) -> None:
        job_ranks = range(transport.world_size)
        machines = sorted({tuple(transport.machines.get_local_ranks(rank)) for rank in job_ranks})
        if transport.shard_transport and not is_equal_on_all_ranks(
            transport.shard_transport, machines
        ):
            raise ConfigError(
                "The shard groups lie unevenly on the machines. For local_steps, make the mesh's "
                "shard dimension divide the ranks of a machine, or a multiple of them."
            )
        self.machine = MachineGroup(transport, machines)
        # With a coordinator, only the machine's first rank syncs.
        self.route_count = 1 if transport.topology.is_single_machine else min(map(len, machines))
        route_index = self.machine.replica_index
        if route_index < self.route_count:
            route_ranks = [ranks[route_index] for ranks in machines]
        else:
            route_ranks = [transport.rank]
        cross_machine = connect.create_gloo_transport(transport, route_ranks)
        if shards := transport.shard_transport:
            shards = connect.create_gloo_transport(shards, range(shards.world_size))
        all_ranks = connect.create_gloo_transport(transport, job_ranks, shards)
        # Machines are weighted by their rank counts, as in DDP.
        weight = self.machine.size * len(machines) / transport.world_size
        self._group = SyncGroup(0, len(machines), weight, cross_machine, all_ranks)
        self._transports = [*filter(None, (cross_machine, all_ranks, all_ranks.shard_transport))]

    def get_sync_group(self) -> SyncGroup:
        return self._group

    def abort_connections(self) -> None:
        for transport in self._transports:
            transport.channel.abort_connections()

    def close(self) -> None:
        for transport in self._transports:
            transport.close()
        self.machine.close()
