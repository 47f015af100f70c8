"""Allocates a model's bits among the tiles of its matrices, by each tile's sensitivity to error."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from ..codec import tiling
from ..codec.engines.base import LevelCodec
from ..codec.format.packet import StoredTensor, StoredTiles
from ..config import MAX_BITS, MIN_BITS
from . import weighted

# No tile gets fewer bits than this fraction of the mean, since sensitivities are only estimates.
_MIN_BITS_FRACTION = 0.5
_BISECTION_COUNT = 50


class Sensitivity(NamedTuple):
    """An error in entry (i, j) of a matrix costs `rows[i] * columns[j]` times its square."""

    rows: torch.Tensor
    columns: torch.Tensor


class TrialResult(NamedTuple):
    """The results of encoding each tile of a matrix at the mean bit rate."""

    sizes: np.ndarray
    costs: np.ndarray
    """Each tile's cost per value, up to a factor that is common to all tiles."""


def can_allocate_bits(weight: torch.Tensor) -> bool:
    """Exclude thin matrices, which the codec reshapes, and non-finite ones, which need marks."""
    has_unchanged_rows = (
        weight.dim() == 2 and tiling.choose_matrix_width(weight.shape) == weight.shape[1]
    )
    return has_unchanged_rows and bool(weight.isfinite().all())


def run_trial_encoding(
    codec: LevelCodec, weight: torch.Tensor, sensitivity: Sensitivity, bits: float
) -> TrialResult:
    tiles = [*_iterate_tiles(weight, sensitivity)]
    costs = [weighted.encode_tile(codec, *tile, bits)[1] for tile in tiles]
    return TrialResult(np.array([tile.numel() for tile, _, _ in tiles]), np.array(costs))


def allocate_bits[Key](trials: Mapping[Key, TrialResult], bits: float) -> dict[Key, np.ndarray]:
    """Return each tile's bits, with a mean of `bits`. Equalising the costs minimises their sum."""
    if not trials:
        return {}
    sizes, costs = (np.concatenate(arrays) for arrays in zip(*trials.values(), strict=True))
    relative_bits = np.log2(np.maximum(costs, 1e-100)) / 2
    low, high = -relative_bits.max() - MAX_BITS, -relative_bits.min() + 2 * MAX_BITS
    for _ in range(_BISECTION_COUNT):
        shift = (low + high) / 2
        tile_bits = np.clip(
            relative_bits + shift, max(MIN_BITS, _MIN_BITS_FRACTION * bits), MAX_BITS
        )
        low, high = (shift, high) if tile_bits @ sizes < bits * sizes.sum() else (low, shift)
    ends = np.cumsum([len(trial.sizes) for trial in trials.values()])
    return dict(zip(trials, np.split(tile_bits, ends[:-1]), strict=True))


def encode_matrix(
    codec: LevelCodec, weight: torch.Tensor, sensitivity: Sensitivity, bits: np.ndarray
) -> bytes:
    """Return a packet in the format of `compress`, with one part per tile, at `bits[tile]`."""
    tiles = zip(_iterate_tiles(weight, sensitivity), bits.tolist(), strict=True)
    parts = [weighted.encode_tile(codec, *tile, tile_bits)[0] for tile, tile_bits in tiles]
    values = StoredTiles(weight.shape[1], codec.max_rank, parts)
    return StoredTensor(weight.dtype, tuple(weight.shape), values).to_bytes()


def _iterate_tiles(
    weight: torch.Tensor, sensitivity: Sensitivity
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    for region in tiling.split_into_tiles(weight.shape):
        top, left = divmod(region.start, region.stride)
        rows = sensitivity.rows[top : top + region.row_count]
        yield region.get_view(weight), rows, sensitivity.columns[left : left + region.column_count]
