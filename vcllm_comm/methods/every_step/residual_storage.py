"""Memory for the residuals. A rank allocates it only for the tiles that it encodes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from wrapt import synchronized

from ... import kernels
from ...codec.tiling import Region
from ...exchange.plan import TileRef
from ...exchange.tile_group import TileGroup
from ...kernels.batch import TileOffsets
from ...kernels.columns import NIBBLE_BLOCK, NIBBLE_WORDS

_SUM_CHUNK_SIZE = 1 << 18


def get_compute_dtype(state_dtype: str) -> torch.dtype:
    """Return the dtype in which the kernels read and write the residuals."""
    return torch.float32 if state_dtype == "float32" else torch.bfloat16


class TileStorage:
    """Stores each tensor's residual as tiles on the device, plus a remainder on the host.

    A loaded residual stays on the host until a tile is first encoded, since the plan determines
    which tiles this rank encodes. The video encoding thread and the training thread both use this
    object, so every method that iterates over the tiles or changes them holds a lock.
    """

    def __init__(self, state_dtype: str, device: torch.device) -> None:
        self._is_packed = state_dtype == "int4"
        self._dtype = get_compute_dtype(state_dtype)
        self._device = device
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._device_tiles: defaultdict[str, dict[Region, torch.Tensor]] = defaultdict(dict)
        self._host_residuals: dict[str, torch.Tensor] = {}
        self._cached_offsets: WeakKeyDictionary[TileGroup, TileOffsets] = WeakKeyDictionary()

    @property
    def has_host_residuals(self) -> bool:
        return bool(self._host_residuals)

    @synchronized
    def get_device_tiles(self, name: str) -> list[TileRef]:
        """Return the tensor's tiles that have memory on the device."""
        return [TileRef(name, region) for region in self._device_tiles[name]]

    def is_on_host(self, name: str) -> bool:
        return name in self._host_residuals

    @synchronized
    def may_have_residual(self, tile: TileRef) -> bool:
        if tile.region in self._device_tiles[tile.name]:
            return True
        return self.is_on_host(tile.name) and bool(tile.get_view(self._host_residuals).any())

    @synchronized
    def get_tile_buffers(self, tiles: Sequence[TileRef]) -> list[torch.Tensor]:
        """Return each tile's residual as a flat device tensor, allocating it if necessary."""
        if new_tiles := [
            tile for tile in tiles if tile.region not in self._device_tiles[tile.name]
        ]:
            for tile in new_tiles:
                if any(map(tile.region.overlaps, self._device_tiles[tile.name])):
                    self.move_to_host(tile.name)
            for tile in tiles:
                if tile.region not in self._device_tiles[tile.name]:
                    self._device_tiles[tile.name][tile.region] = self._move_tile_to_device(tile)
            for name in {tile.name for tile in new_tiles} & self._host_residuals.keys():
                if not self._host_residuals[name].any():
                    del self._host_residuals[name]
        return [self._device_tiles[tile.name][tile.region] for tile in tiles]

    @contextmanager
    def open_group(self, group: TileGroup, write_back: bool = True) -> Iterator[TileOffsets]:
        """Yield the group's residual as floats. With int4, an exception discards any changes."""
        if not self._is_packed:
            yield self._get_offsets(group)
            return
        buffers = self.get_tile_buffers(group.tiles)
        device_kernels = kernels.get_kernels(self._device)
        lengths = [*map(len, buffers)]
        values = device_kernels.unpack_nibbles(torch.cat(buffers))
        yield group.get_separate_offsets(
            values.split([n // NIBBLE_WORDS * NIBBLE_BLOCK for n in lengths])
        )
        if write_back:
            torch.split_with_sizes_copy(device_kernels.pack_nibbles(values), lengths, out=buffers)

    @synchronized
    def free_tile(self, tile: TileRef) -> None:
        self._device_tiles[tile.name].pop(tile.region, None)
        self._cached_offsets.clear()

    @synchronized
    def move_to_host(self, name: str) -> None:
        """Move a tensor's residual to the host, so that it can be split into different tiles."""
        self.write(name, self.read(name))

    @synchronized
    def read(self, name: str) -> torch.Tensor:
        """Return a copy of a tensor's whole residual, on the CPU."""
        residual = torch.zeros(self.shapes[name], dtype=self._dtype)
        if self.is_on_host(name):
            residual.copy_(self._host_residuals[name])
        for region, stored in self._device_tiles[name].items():
            values = (
                kernels.get_kernels(self._device).unpack_nibbles(stored)
                if self._is_packed
                else stored
            )
            region.get_view(residual).copy_(values[: region.size].view(region.shape))
        return residual

    @synchronized
    def write(self, name: str, residual: torch.Tensor | None) -> None:
        """Replace a tensor's residual with a copy of `residual`, or with zeros if that is None."""
        if self._device_tiles.pop(name, None):
            self._cached_offsets.clear()
        self._host_residuals.pop(name, None)
        if residual is not None and residual.any():
            self._host_residuals[name] = torch.empty(residual.shape, dtype=self._dtype).copy_(
                residual
            )

    @synchronized
    def compute_host_squared_norm(self, name: str) -> float:
        if not self.is_on_host(name):
            return 0.0
        chunks = self._host_residuals[name].view(-1).split(_SUM_CHUNK_SIZE)
        return math.fsum(chunk.double().square_().sum().item() for chunk in chunks)

    @synchronized
    def _get_offsets(self, group: TileGroup) -> TileOffsets:
        """Return the offsets of the group's tiles, which are cached until any tile is freed.

        The training thread computes residual norms with separate `TileGroup` objects, so no
        group's offsets are used on two CUDA streams.
        """
        if group not in self._cached_offsets:
            self._cached_offsets[group] = group.get_separate_offsets(
                self.get_tile_buffers(group.tiles)
            )
        return self._cached_offsets[group]

    def _move_tile_to_device(self, tile: TileRef) -> torch.Tensor:
        region = tile.region
        size = -(-region.size // NIBBLE_BLOCK) * NIBBLE_BLOCK
        values = torch.zeros(size, dtype=self._dtype, device=self._device)
        if self.is_on_host(tile.name):
            values[: region.size].view(region.shape).copy_(tile.get_view(self._host_residuals))
            tile.get_view(self._host_residuals).zero_()
        return kernels.get_kernels(self._device).pack_nibbles(values) if self._is_packed else values
