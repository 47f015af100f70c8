"""Which ranks share a machine. Inside a machine, tensors are sent uncompressed."""

import os
import socket
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

# These are torchrun's, Lightning's, DeepSpeed's and Slurm's.
_NODE_RANK_VARIABLES = ("GROUP_RANK", "NODE_RANK", "CROSS_RANK", "SLURM_NODEID")


def get_machine_name() -> str:
    """Return this machine's name, with its launcher's node number: hosts may share a name."""
    node = next(filter(None, map(os.environ.get, _NODE_RANK_VARIABLES)), "")
    return f"{socket.gethostname()}/{node}"


def get_machine_id() -> int:
    """Return a 32-bit hash of the name. Two machines whose hashes collide do not compress."""
    return zlib.crc32(get_machine_name().encode())


class Machines:
    """Groups ranks by machine. On each, one delegate per owner encodes and decodes its shard."""

    def __init__(self, names: Sequence[Hashable], has_other_machines: bool = False) -> None:
        """`names` gives each rank's machine. Set `has_other_machines` if the job has more."""
        # A job on one machine still asked for compression, so treat each rank as a machine.
        if len(set(names)) == 1 and not has_other_machines:
            names = range(len(names))
        by_name: defaultdict[Hashable, list[int]] = defaultdict(list)
        for rank, name in enumerate(names):
            by_name[name].append(rank)
        self._machines = [*by_name.values()]
        self._local_ranks = [by_name[name] for name in names]
        self._local_indices = [ranks.index(rank) for rank, ranks in enumerate(self._local_ranks)]
        self.count, self.rank_count = len(by_name), len(names)
        self.has_two_levels = self.count < self.rank_count

    def get_local_ranks(self, rank: int) -> list[int]:
        """Return the ranks on `rank`'s machine, itself included."""
        return self._local_ranks[rank]

    def get_delegated_owners(self, rank: int) -> list[int]:
        """Return the owners for which `rank` is the delegate, which include `rank` itself."""
        size, index = len(self._local_ranks[rank]), self._local_indices[rank]
        return [
            owner
            for owner, owner_index in enumerate(self._local_indices)
            if owner_index % size == index
        ]

    def get_delegates(self, owner: int) -> list[int]:
        """Return the ranks on other machines that encode `owner`'s shard, in order."""
        delegates = (ranks[self._local_indices[owner] % len(ranks)] for ranks in self._machines)
        return sorted(rank for rank in delegates if rank != owner)

    def get_remote_delegate(self, rank: int, owner: int) -> int:
        """Return the delegate for `owner` on the other of two machines."""
        (remote_ranks,) = (ranks for ranks in self._machines if rank not in ranks)
        return remote_ranks[self._local_indices[owner] % len(remote_ranks)]

    def sort_owners_by_delegate(self) -> list[int]:
        """Return all owners, with those that have the same delegates next to each other."""
        return sorted(range(self.rank_count), key=self._local_indices.__getitem__)

    def count_max_shards(self, owners: Iterable[int]) -> tuple[int, int]:
        """Return how many shards of `owners` a rank may encode at once, and reduce at once."""
        indices = [self._local_indices[owner] for owner in owners]
        max_delegated = {
            size: max(Counter(index % size for index in indices).values(), default=0)
            for size in set(map(len, self._machines))
        }
        max_reduced = max(size * count * (size > 1) for size, count in max_delegated.items())
        return max(1, self.count - 1, max(max_delegated.values()) - 1), max_reduced
