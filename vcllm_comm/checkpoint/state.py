"""One rank's saved state, in the format that docs/formats.md specifies."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch

from ..errors import StateError

VERSION = 4
EVERY_STEP, LOCAL_STEPS = "every_step", "local_steps"
LAYOUT_KEY_PREFIX = "layout "
"""Prefix of the key that lists a rank's `machine_layout`, for readers that see only the keys."""

# The schema: each stored key, and the field that it fills. A stored key never changes.
_HEADER_FIELDS = {
    "method": "method",
    "run": "run",
    "step": "step",
    "shapes": "shapes",
    "details": "details",
    "trainer_step": "trainer_step",
}
_RANK_LAYOUT_KEY = "place"
_RANK_LAYOUT_FIELDS = {
    "rank": "rank",
    "world_size": "world_size",
    "shards": "shard_count",
    "members": "member_ranks",
    "seat": "replica_index",
    "seats": "replica_count",
}


class Block(NamedTuple):
    """A named tensor, or a rectangle of one."""

    tensor_type: str
    name: str
    offset: tuple[int, ...]
    """The rectangle's start on the leading axes. Omitted axes start at 0."""
    values: torch.Tensor

    @property
    def key(self) -> str:
        return f"{self.tensor_type}/{self.name}@{','.join(map(str, self.offset))}"

    @classmethod
    def from_key(cls, key: str, values: torch.Tensor) -> Self:
        tensor_type, _, rest = key.partition("/")
        name, _, offset = rest.rpartition("@")
        return cls(
            tensor_type, name, tuple(map(int, filter(None, offset.split(",")))), values.detach()
        )

    def copy_from(self, sources: Iterable["Block"]) -> bool:
        """Copy the overlap with each of `sources`. Return whether they cover this block."""
        copied_count = 0
        for source in sources:
            target, overlap = self.values, source.values
            if target.dim() != overlap.dim():
                return False
            for axis in range(target.dim()):
                target_start, source_start = (
                    (*block.offset[axis:], 0)[0] for block in (self, source)
                )
                start = max(target_start, source_start)
                length = max(
                    0,
                    min(target_start + target.shape[axis], source_start + overlap.shape[axis])
                    - start,
                )
                target = target.narrow(axis, (start - target_start) * bool(length), length)
                overlap = overlap.narrow(axis, (start - source_start) * bool(length), length)
            copied_count += target.copy_(overlap).numel()
        return copied_count == self.values.numel()


@dataclass(frozen=True)
class RankLayout:
    """A rank's position in its job."""

    rank: int
    world_size: int
    shard_count: int = 1
    """The number of ranks that divide one replica, under HSDP or for MoE's experts."""
    member_ranks: Sequence[int] = ()
    """Under `local_steps`, the ranks whose states together hold this machine's whole state."""
    replica_index: int = 0
    replica_count: int = 1
    """The number of this machine's ranks with equal weights, which `replica_index` indexes."""

    @property
    def machine_layout(self) -> tuple[int, ...]:
        return (self.shard_count, *self.member_ranks)

    def select_source_ranks(
        self, saved_ranks: Sequence[int], get_machine_layout: Callable[[int], Sequence[int]]
    ) -> list[int]:
        """Return the ranks whose states this rank loads, from the sorted `saved_ranks`."""
        if not saved_ranks or not self.member_ranks:
            # Each saved residual goes to exactly one rank, so their sum is preserved.
            return [rank for rank in saved_ranks if rank % self.world_size == self.rank] or [
                *saved_ranks[:1]
            ]
        first_rank = self.member_ranks[0]
        shard_count, *members = get_machine_layout(
            first_rank if first_rank in saved_ranks else saved_ranks[first_rank % len(saved_ranks)]
        )
        if (shard_count, len(members)) == (self.shard_count, len(self.member_ranks)):
            members = [members[self.member_ranks.index(self.rank)]]
        elif self.replica_count > 1:
            members = members[self.replica_index :: self.replica_count]
        return [rank for rank in members if rank in saved_ranks]


@dataclass
class RankState:
    method: str
    run: str
    """The run's id. It is empty before the first step, and in legacy formats."""
    step: int
    layout: RankLayout
    shapes: Mapping[str, Sequence[int]]
    """Each trainable parameter's unsharded shape."""
    details: dict[str, Any]
    """Method-specific values, which must be JSON-serialisable."""
    blocks: list[Block] = field(default_factory=list)
    trainer_step: int | None = None

    def get_tensors(self, tensor_type: str) -> dict[str, torch.Tensor]:
        return {
            block.name: block.values for block in self.blocks if block.tensor_type == tensor_type
        }

    def to_dict(self) -> dict[str, Any]:
        header = {key: getattr(self, name) for key, name in _HEADER_FIELDS.items()}
        header[_RANK_LAYOUT_KEY] = {
            key: getattr(self.layout, name) for key, name in _RANK_LAYOUT_FIELDS.items()
        }
        # Each rank has its own key, since torch.distributed.checkpoint keeps one copy of each key.
        part = {
            "header": json.dumps(header),
            LAYOUT_KEY_PREFIX + " ".join(map(str, self.layout.machine_layout)): True,
            "tensors": {block.key: block.values for block in self.blocks},
        }
        return {"format": VERSION, "vcllm": self.method, f"rank{self.layout.rank}": part}

    @classmethod
    def from_part(cls, part: Mapping[str, Any]) -> Self:
        """Read what `to_dict` put under a rank's key."""
        header = json.loads(part["header"])
        stored_layout = header[_RANK_LAYOUT_KEY]
        stored_layout["members"] = tuple(stored_layout["members"])
        layout = RankLayout(
            **{name: stored_layout[key] for key, name in _RANK_LAYOUT_FIELDS.items()}
        )
        values = {name: header[key] for key, name in _HEADER_FIELDS.items()}
        # torch.distributed.checkpoint drops an empty dict.
        blocks = [Block.from_key(*item) for item in part.get("tensors", {}).items()]
        return cls(**values, layout=layout, blocks=blocks)

    def require_compatible(
        self, method: str, shapes: Mapping[str, Sequence[int]], frozen_shapes: Any
    ) -> None:
        """Raise unless `method` matches, and every parameter that either side trains is in both."""
        if self.method != method:
            remedy = "Set that" if self.method == LOCAL_STEPS else "Remove local_steps"
            preposition = "with" if self.method == LOCAL_STEPS else "without"
            raise StateError(
                f"The state is from a run {preposition} local_steps. {remedy}, or start anew."
            )
        require_valid(type(self.step) is int and self.step >= 0, "step")
        # Format 1 did not list frozen parameters.
        saved_shapes = {**self.details.get("frozen", shapes), **self.shapes}
        model_shapes = {**frozen_shapes, **shapes}
        for name in {**self.shapes, **shapes}:
            if model_shapes.get(name) != saved_shapes.get(name):
                raise StateError(
                    f"The state is from another model: {name} is "
                    f"{saved_shapes.get(name, 'absent')} there and "
                    f"{model_shapes.get(name, 'absent')} here. Load this model's state."
                )


def require_valid(condition: object, description: str) -> None:
    if not condition:
        raise StateError(f"The saved {description} is damaged or missing. Use another checkpoint.")


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous CPU copy, which shares no storage with `tensor`."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
