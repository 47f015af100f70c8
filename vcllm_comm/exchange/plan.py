"""Derives tiles, rounds and owners from only the tensors' names and shapes.

A framework's buckets change between steps and restarts; a plan does not.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from itertools import chain, groupby, pairwise, zip_longest
from typing import NamedTuple, Self

import numpy as np
import torch

from ..codec import matrices, tiling
from ..codec.tiling import DTYPES, Region
from ..compat.modules import strip_checkpoint_prefix
from ..config import Config
from ..network.machines import Machines

# More rounds overlap encoding with transfers, and cost more launches and round trips.
_ROUNDS_PER_MODEL, _ROUNDS_PER_BUCKET = 8, 2
_MIN_TILE_VALUES = 1 << 14
_PLAN_CACHE_SIZE = 1024
# A tile's headers take 30 bytes, so a smaller tensor would gain little.
_MIN_TENSOR_VALUES = 32

Tensors = Mapping[str, torch.Tensor]
Ownership = Mapping[str, Sequence[int]]
"""Shard boundaries by tensor name: rank r owns the flat values from boundary r up to r + 1."""


class Limits(NamedTuple):
    min_shard_values: int
    """Smaller shards cost more in launches and headers than the overlap gains."""
    max_batch_values: int
    """The maximum values in one encoder batch, if that may use all of the scratch memory."""
    max_buffer_values: int = 1 << 25
    """The maximum values in an uncompressed collective's buffer, on the same condition."""

    def compute_max_shard_values(self, encoded_count: int, buffered_count: int) -> int:
        """Return the maximum values in a shard.

        In each round a rank encodes `encoded_count` shards, and buffers `buffered_count` shards for
        an uncompressed collective.
        """
        # Shards smaller than a tile leave owners idle, so allow a tile even if a round then needs
        # several batches.
        min_values = min(tiling.TILE_VALUES, self.max_buffer_values // max(1, 2 * buffered_count))
        return max(
            min_values,
            int(
                1
                / (encoded_count / self.max_batch_values + buffered_count / self.max_buffer_values)
            ),
        )


# A launch of rANS takes as long for a few lanes as for enough to fill a GPU, so batches are large.
LIMITS = {"cpu": Limits(1 << 20, 1 << 22), "cuda": Limits(1 << 23, 100_000_000, 200_000_000)}
# Scratch bytes per value: a fixed amount, an amount per bit for the packets in flight, and extra
# amounts for int4 residuals and for video frames.
_BYTES_PER_VALUE = 7.5
_BYTES_PER_BIT = 0.75
_BYTES_FOR_INT4 = 4
_BYTES_FOR_FRAMES = 24


def compute_limits(device_type: str, config: Config, is_video: bool) -> Limits:
    """Return a device's limits, which keep a GPU's scratch memory under a gigabyte."""
    if device_type == "cpu":
        return LIMITS["cpu"]
    limits = LIMITS["cuda"]
    default_bytes_per_value = _BYTES_PER_VALUE + _BYTES_PER_BIT * Config.bits
    bytes_per_value = _BYTES_PER_VALUE + _BYTES_PER_BIT * max(config.bits, config.weight_bits or 0)
    bytes_per_value += (
        _BYTES_FOR_INT4 * (config.state_dtype == "int4") + _BYTES_FOR_FRAMES * is_video
    )
    # Weights are gathered on another stream, while gradients are encoded.
    stream_count = 1 + (config.weight_bits is not None)
    return limits._replace(
        max_batch_values=int(
            limits.max_batch_values
            * min(1, default_bytes_per_value / bytes_per_value)
            / stream_count
        ),
        max_buffer_values=limits.max_buffer_values // stream_count,
    )


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def from_tensor(cls, name: str, tensor: torch.Tensor) -> Self:
        return cls(name, tuple(tensor.shape), tensor.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def matches_any_pattern(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches `name`, with or without activation checkpointing's prefix."""
    return any(
        fnmatchcase(candidate, pattern)
        for pattern in patterns
        for candidate in (name, strip_checkpoint_prefix(name))
    )


def select_compressed_specs(
    specs: Iterable[TensorSpec], exclude: Sequence[str]
) -> list[TensorSpec]:
    """Return the specs to compress, or none if together they have too few values.

    Small tensors can be compressed because they share packets, each as a separate tile.
    """
    eligible_specs = [
        spec
        for spec in specs
        if spec.size >= _MIN_TENSOR_VALUES
        and spec.dtype in DTYPES
        and not matches_any_pattern(spec.name, exclude)
    ]
    return (
        eligible_specs
        if sum(spec.size for spec in eligible_specs) >= tiling.MIN_COMPRESSED_VALUES
        else []
    )


@dataclass(frozen=True)
class TileRef:
    """A rectangle of a named tensor."""

    name: str
    region: Region

    def get_view(self, tensors: Tensors) -> torch.Tensor:
        return self.region.get_view(tensors[self.name])


@dataclass(frozen=True, eq=False)
class Shard:
    """The whole tiles that one rank averages in one round. Each rank's copy is one packet.

    Shards compare by identity, so that they are cheap cache keys.
    """

    key: str
    dtype: torch.dtype
    tiles: tuple[TileRef, ...]

    @cached_property
    def size(self) -> int:
        return sum(tile.region.size for tile in self.tiles)

    @cached_property
    def spans(self) -> list[TileRef]:
        """The tiles merged into a few rectangles per tensor, for work that needs no tiles."""
        return [
            TileRef(name, region)
            for name, tensor_tiles in groupby(self.tiles, lambda tile: tile.name)
            for region in tiling.merge_regions(tile.region for tile in tensor_tiles)
        ]


@dataclass(frozen=True, eq=False)
class Round:
    """The part of the model that one collective transfers, once all tensors in `names` are ready.

    Rounds compare by identity, as shards do.
    """

    names: tuple[str, ...]
    is_uncompressed: bool
    shards: tuple[Shard, ...] = ()
    """One shard per owner, in rank order. Empty for an uncompressed all-reduce."""


class Planner:
    """Builds and caches the plans for one group of ranks."""

    def __init__(self, machines: Machines, limits: Limits, ownership: Ownership) -> None:
        self.plan_all_reduce = lru_cache(_PLAN_CACHE_SIZE)(_AllReducePlanner(machines, limits))
        self.plan_sharded = lru_cache(_PLAN_CACHE_SIZE)(
            _ShardedPlanner(machines, limits, ownership)
        )


@dataclass(frozen=True)
class _AllReducePlanner:
    machines: Machines
    limits: Limits

    def __call__(
        self, specs: Sequence[TensorSpec], exclude: Sequence[str], prefix: str = ""
    ) -> list[Round]:
        """Plan an all-reduce of `specs`, which are in the order they are likely to be ready.

        `prefix` starts each shard's key, so that different plans keep separate rate biases.
        """
        compressed, uncompressed = _partition_specs(specs, exclude)
        rank_count = self.machines.rank_count
        values_per_rank = math.ceil(sum(spec.size for spec in compressed) / rank_count)
        # Cap a tile at half of `values_per_rank`, so that owners' loads stay balanced at any world
        # size.
        max_tile_values = max(_MIN_TILE_VALUES, min(tiling.TILE_VALUES, values_per_rank // 2))
        tiles_by_dtype = {
            dtype: [
                TileRef(spec.name, region)
                for spec in dtype_specs
                for region in matrices.split_into_tiles(spec.shape, None, max_tile_values)
            ]
            for dtype, dtype_specs in _group_by_dtype(compressed).items()
        }
        total_load = sum(
            tile.region.memory_cost for tiles in tiles_by_dtype.values() for tile in tiles
        )
        target_shard_values = total_load // rank_count // _ROUNDS_PER_MODEL
        max_shard_values = self.limits.compute_max_shard_values(
            *self.machines.count_max_shards(range(rank_count))
        )
        target_shard_values = max(self.limits.min_shard_values, target_shard_values)

        rounds: list[Round] = []
        loads = np.zeros(rank_count)
        for dtype, tiles in tiles_by_dtype.items():
            sizes = [tile.region.memory_cost for tile in tiles]
            # Use rounds of similar size, since the launch count does not depend on a round's size.
            round_count = max(
                sum(sizes) // (target_shard_values * rank_count),
                math.ceil(sum(sizes) / max_shard_values / rank_count),
            )
            for round_slice in split_by_size(sizes, math.ceil(sum(sizes) / round_count)):
                # In this order a machine's ranks get equal chunks, however coarse the tiles are.
                assignments = zip(
                    self.machines.sort_owners_by_delegate(),
                    _assign_tiles(tiles[round_slice], loads),
                    strict=True,
                )
                shards = tuple(
                    Shard(f"{prefix}round{len(rounds)}_owner{owner}", dtype, tuple(owner_tiles))
                    for owner, owner_tiles in sorted(assignments)
                )
                rounds.append(Round(_list_tensor_names(shards), False, shards))
        for dtype_specs in _group_by_dtype(uncompressed).values():
            for round_slice in split_by_size(
                [spec.size for spec in dtype_specs], self.limits.max_batch_values // 2
            ):
                rounds.append(Round(tuple(spec.name for spec in dtype_specs[round_slice]), True))
        return rounds


@dataclass(frozen=True)
class _ShardedPlanner:
    machines: Machines
    limits: Limits
    ownership: Ownership

    def __call__(
        self, specs: Sequence[TensorSpec], exclude: Sequence[str], role: str
    ) -> list[Round]:
        """Plan rounds whose owners a framework chose. Each `role` has separate rate biases."""
        rounds = []
        for is_uncompressed, selected_specs in zip(
            (False, True), _partition_specs(specs, exclude), strict=True
        ):
            for dtype, dtype_specs in _group_by_dtype(selected_specs).items():
                max_shard_values = self._compute_max_shard_values(dtype_specs, is_uncompressed)
                tile_values = max(_MIN_TILE_VALUES, min(tiling.TILE_VALUES, max_shard_values))
                tiles_by_spec = [
                    _split_by_owner(spec, self.ownership[spec.name], is_uncompressed, tile_values)
                    for spec in dtype_specs
                ]
                tiles_by_owner = [[*chain(*parts)] for parts in zip(*tiles_by_spec, strict=True)]
                sizes = [
                    [
                        tile.region.size if is_uncompressed else tile.region.memory_cost
                        for tile in tiles
                    ]
                    for tiles in tiles_by_owner
                ]
                target_shard_values = max(
                    self.limits.min_shard_values, max(map(sum, sizes)) // _ROUNDS_PER_BUCKET
                )
                # A slice from `split_by_size` can exceed its target size by up to one tile.
                shard_values = min(
                    target_shard_values, max(max_shard_values // 2, max_shard_values - tile_values)
                )
                # Each round has a non-empty shard for every owner that has tiles remaining.
                slices_by_owner = (
                    split_by_size(owner_sizes, shard_values) for owner_sizes in sizes
                )
                for round_slices in zip_longest(*slices_by_owner, fillvalue=slice(0)):
                    round_tiles = [
                        tuple(owner_tiles[tile_slice])
                        for owner_tiles, tile_slice in zip(
                            tiles_by_owner, round_slices, strict=True
                        )
                    ]
                    shards = tuple(
                        Shard(_format_shard_key(role, tiles), dtype, tiles) for tiles in round_tiles
                    )
                    rounds.append(Round(_list_tensor_names(shards), is_uncompressed, shards))
        return rounds

    def _compute_max_shard_values(self, specs: Sequence[TensorSpec], is_uncompressed: bool) -> int:
        if is_uncompressed:
            # Two rounds are in flight, each with a buffer to send and one to receive.
            return self.limits.max_buffer_values // (4 * self.machines.rank_count)
        values_by_owner = sum(np.diff(self.ownership[spec.name]) for spec in specs)
        encoded_count, buffered_count = self.machines.count_max_shards(
            np.flatnonzero(values_by_owner)
        )
        return self.limits.compute_max_shard_values(encoded_count, 2 * buffered_count)


def create_sorted_specs(tensors: Tensors) -> tuple[TensorSpec, ...]:
    """Return the specs sorted by name, since a framework's order of tensors may change."""
    return tuple(TensorSpec.from_tensor(name, tensors[name]) for name in sorted(tensors))


def compute_shard_boundaries(
    size: int, shard_length: int, world_size: int, offset: int = 0
) -> list[int]:
    """Return a tensor's shard boundaries, in a flat buffer of `shard_length` values per rank.

    The tensor has `size` values, and starts at `offset` in the buffer.
    """
    return [min(size, max(0, rank * shard_length - offset)) for rank in range(world_size + 1)]


def _partition_specs(
    specs: Sequence[TensorSpec], exclude: Sequence[str]
) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Split `specs` into those to compress and those to send uncompressed."""
    compressed = dict.fromkeys(select_compressed_specs(specs, exclude))
    return [*compressed], [spec for spec in specs if spec not in compressed]


def _split_by_owner(
    spec: TensorSpec, boundaries: Sequence[int], is_uncompressed: bool, max_tile_values: int
) -> list[list[TileRef]]:
    def split_range(start: int, end: int) -> list[Region]:
        if not is_uncompressed:
            return matrices.split_into_tiles(spec.shape, (start, end), max_tile_values)
        lengths = (
            (offset, min(max_tile_values, end - offset))
            for offset in range(start, end, max_tile_values)
        )
        return [Region(offset, 1, length, length) for offset, length in lengths]

    return [
        [TileRef(spec.name, region) for region in split_range(*bounds)]
        for bounds in pairwise(boundaries)
    ]


def _list_tensor_names(shards: Iterable[Shard]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tile.name for shard in shards for tile in shard.tiles))


def _format_shard_key(role: str, tiles: Sequence[TileRef]) -> str:
    return f"{role}:{tiles[0].name}@{tiles[0].region.start}" if tiles else ""


def _group_by_dtype(specs: Iterable[TensorSpec]) -> dict[torch.dtype, list[TensorSpec]]:
    groups = defaultdict(list)
    for spec in specs:
        groups[spec.dtype].append(spec)
    return groups


def split_by_size(sizes: Sequence[int], target_size: int) -> Iterator[slice]:
    """Yield consecutive slices of `sizes`, each ending once its sum reaches `target_size`."""
    start = total = 0
    for end, size in enumerate(sizes, start=1):
        total += size
        if total >= target_size or end == len(sizes):
            yield slice(start, end)
            start, total = end, 0


def _assign_tiles(tiles: Sequence[TileRef], loads: np.ndarray) -> list[Sequence[TileRef]]:
    """Assign consecutive `tiles` to each owner so as to balance `loads`, and update `loads`."""
    sizes = np.array([tile.region.size for tile in tiles])
    deficits = np.maximum((loads.sum() + sizes.sum()) / len(loads) - loads, 0)
    ends = np.searchsorted(
        sizes.cumsum() - sizes / 2, deficits.cumsum() * sizes.sum() / deficits.sum()
    )
    slices = [slice(*bounds) for bounds in pairwise([0, *ends])]
    loads += [sizes[tile_slice].sum() for tile_slice in slices]
    return [tiles[tile_slice] for tile_slice in slices]
