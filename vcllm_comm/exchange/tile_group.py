"""Shards that are encoded in one batch, and their tiles' memory offsets."""

from collections.abc import Sequence

import numpy as np
import torch

from ..codec.encoder import Encoder
from ..kernels.batch import Shapes, TileOffsetCache, TileOffsets
from .plan import Shard, Tensors

GROUP_CACHE_SIZE = 4096


class TileGroup:
    def __init__(self, shards: Sequence[Shard], encoder: Encoder) -> None:
        self.shards = shards
        shapes = tuple(map(self.get_tile_shapes, shards))
        self.batch = encoder.get_batch(shapes, tuple(map(encoder.compute_shard_size, shapes)))
        self.size = sum(shard.size for shard in shards)
        self.tiles = tiles = [tile for shard in shards for tile in shard.tiles]
        indices = {name: i for i, name in enumerate(dict.fromkeys(tile.name for tile in tiles))}
        self.names = list(indices)
        self.name_indices = np.array([indices[tile.name] for tile in tiles])
        regions = [tile.region.to_tile_spec(indices[tile.name]) for tile in tiles]
        self._offset_cache, self._residual_offset_cache = (
            TileOffsetCache(regions),
            TileOffsetCache(regions),
        )
        tile_shapes = (tile.region.shape for tile in tiles)
        self._separate_offset_cache = TileOffsetCache(
            [(i, 0, *shape, shape[1]) for i, shape in enumerate(tile_shapes)]
        )

    @staticmethod
    def get_tile_shapes(shard: Shard) -> Shapes:
        return tuple(tile.region.shape for tile in shard.tiles)

    def get_offsets(self, tensors: Tensors) -> TileOffsets:
        return self._offset_cache.get_offsets([tensors[name] for name in self.names])

    def get_separate_offsets(self, tiles: Sequence[torch.Tensor]) -> TileOffsets:
        """Return the tiles' offsets, when each tile is stored as a separate tensor in `tiles`."""
        return self._separate_offset_cache.get_offsets(tiles)

    def get_residual_offsets(self, residuals: Tensors) -> TileOffsets:
        return self._residual_offset_cache.get_offsets([residuals[name] for name in self.names])
