"""The ranks of one machine, which hold equal weights under `local_steps`."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..compat import distributed as compat
from ..compat import foreach
from . import control
from .failures import translate_errors
from .transport import Transport
from .validation import is_equal_on_all_ranks

# PyTorch keeps a group until it is destroyed, which all ranks must do in the same order, and so not
# from a finalizer. States therefore share reference-counted groups, which `close` destroys.
_GROUPS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_REFERENCE_COUNTS: Counter[Any] = Counter()


class MachineGroup:
    """Collectives on the job's own backend. `machines` lists each one's ranks in `transport`."""

    def __init__(self, transport: Transport, machines: Sequence[Sequence[int]]) -> None:
        self._transport = transport
        self.ranks = next(ranks for ranks in machines if transport.rank in ranks)
        self.size, self.replica_index = len(self.ranks), self.ranks.index(transport.rank)
        self._groups, self._layout = _GROUPS.setdefault(transport.job_group, {}), str(machines)
        exists = self._layout in self._groups
        exists_on_all_ranks = is_equal_on_all_ranks(transport, exists) and exists
        if transport.shard_transport:
            exists_on_all_ranks = all(
                control.all_gather_int(transport.shard_transport, exists_on_all_ranks)
            )
        if not exists_on_all_ranks:
            self._groups[self._layout] = self._create_group(machines)
        self.group: Any = self._groups[self._layout]
        _REFERENCE_COUNTS[self.group] += 1

    def average_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.size == 1:
            return
        for tensor in tensors:
            values = tensor.coalesce().values() if tensor.is_sparse else tensor
            self._count_bytes(2 * values.nbytes)
        foreach.multiply(tensors, 1 / self.size)
        with translate_errors(self._transport.global_rank):
            compat.all_reduce_coalesced(self.group, tensors)

    def broadcast_from_each(self, tensors_by_replica: Sequence[Sequence[torch.Tensor]]) -> None:
        """Broadcast each list of tensors from the rank with that replica index."""
        if self.size == 1:
            return
        for replica_index, tensors in enumerate(tensors_by_replica):
            self._count_bytes(sum(tensor.nbytes for tensor in tensors))
            with translate_errors(self._transport.global_rank):
                compat.broadcast_coalesced(self.group, tensors, replica_index)

    def all_gather_objects(self, items: Sequence[Any]) -> Iterator[Any]:
        """Yield every rank's items. They are sent one at a time, since they may be large."""
        if self.size == 1:
            yield from items
            return
        counts = [0] * self.size
        dist.all_gather_object(counts, len(items), self.group)
        for replica_index, count in enumerate(counts):
            for index in range(count):
                objects = [items[index] if replica_index == self.replica_index else None]
                dist.broadcast_object_list(objects, group=self.group, group_src=replica_index)
                yield objects[0]

    def close(self) -> None:
        group, self.group = self.group, None
        _REFERENCE_COUNTS[group] -= 1
        if not _REFERENCE_COUNTS[group]:
            del _REFERENCE_COUNTS[group]
            if self._groups.get(self._layout) is group:
                del self._groups[self._layout]
            compat.destroy_group(group)

    def _count_bytes(self, byte_count: int) -> None:
        self._transport.counters.add(local_bytes_sent=byte_count * (1 - 1 / self.size))

    def _create_group(self, machines: Sequence[Sequence[int]]) -> Any:
        transport = self._transport
        # `use_local_synchronization` needs the members to have created equally many groups, so it
        # is used only if `transport` lacks some of the job's ranks.
        is_partial = transport.world_size < dist.get_world_size()
        groups = {
            tuple(ranks): compat.create_subgroup(
                transport.job_group,
                transport.device,
                [transport.global_ranks[rank] for rank in ranks],
                is_partial,
            )
            for ranks in ([self.ranks] if is_partial else machines)
        }
        return groups[tuple(self.ranks)]
