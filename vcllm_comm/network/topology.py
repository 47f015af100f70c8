"""The machine and the device type of each rank in a group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch

from .channel import Channel
from .machines import Machines, get_machine_id


@dataclass(frozen=True)
class Topology:
    machine_ids: Sequence[int]
    """A number that identifies each rank's machine."""
    has_cpu: bool
    """Whether any rank's tensors are on a CPU."""
    has_other_machines: bool = False
    """Whether the job has machines with no rank in this group."""
    is_single_machine: bool = False
    """Whether the ranks act as one machine of a run with a coordinator, whatever their hosts."""

    @cached_property
    def machines(self) -> Machines:
        if self.is_single_machine:
            return Machines([0] * len(self.machine_ids), has_other_machines=True)
        return Machines(self.machine_ids, self.has_other_machines)

    @property
    def spans_machines(self) -> bool:
        return len(set(self.machine_ids)) > 1


def start_topology_exchange(channel: Channel, device: torch.device) -> Callable[[], Topology]:
    """Start an all-gather of the topology, and return a wait for it, which caches its result."""
    wait_for_numbers = channel.start_all_gather_int(get_machine_id() << 1 | (device.type == "cpu"))

    @cache
    def wait() -> Topology:
        numbers = wait_for_numbers()
        return Topology([number >> 1 for number in numbers], any(number & 1 for number in numbers))

    return wait
