"""Reads packets of the legacy versions 1 and 2, on the CPU. These versions are never written."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from ..engines.registry import CODEC_NAMES
from ..engines.video.engine import VideoEngine
from ..engines.video.payload import Outliers, Video
from .fields import Reader, require_well_formed
from .packet import apply_marks, read_dtype, read_marks

_RAW, _CONSTANT, _ENCODED, _ENCODED_WITH_NON_FINITE = range(4)
_MAX_TILE_VALUES = 1 << 22
_MAX_RANK = 255
_MAX_EXPONENT = 126
_FACTOR_RUN_LENGTH = 128
_LEVEL_RUN_LENGTH = 2048
# Code 0 marks a line of zeros. sqrt and ldexp are correctly rounded everywhere, which pow is not.
_SCALES = np.array([0.0, *(math.sqrt(math.ldexp(1.0, -n)) for n in range(81))], np.float32)


@dataclass
class _EncodedTile:
    shape: tuple[int, int]
    has_marks: bool
    exponent: int
    step: float
    unit: float
    weights: np.ndarray
    codes: list[np.ndarray] = field(default_factory=list)
    """Two arrays of scale codes: one for the rows, and one for the columns."""

    @property
    def nonzero_shape(self) -> list[int]:
        return [int(np.count_nonzero(axis)) for axis in self.codes]


def read_tiles(
    reader: Reader,
    version: int,
    dtype: torch.dtype,
    max_values: int,
    open_engine: Callable[[str], VideoEngine],
) -> tuple[list[tuple[int, int]], Iterator[torch.Tensor]]:
    """Returns the tiles' shapes and their values. `reader` must be just past the row width."""
    tiles: list[torch.Tensor | _EncodedTile] = []
    for _ in range(reader.read_number("the tile count", reader.remaining_bytes)):
        tiles.append(_read_tile(reader))
        max_values -= math.prod(tiles[-1].shape)
        require_well_formed(max_values >= 0, "its tiles do not fill its shape")
    encoded_tiles = [tile for tile in tiles if isinstance(tile, _EncodedTile)]
    codes = reader.read_deflated([side for tile in encoded_tiles for side in tile.shape])
    require_well_formed(all(axis.max() < len(_SCALES) for axis in codes), "a scale is out of range")
    for index, tile in enumerate(encoded_tiles):
        tile.codes = codes[2 * index : 2 * index + 2]

    sizes = [len(tile.weights) * side for tile in encoded_tiles for side in tile.nonzero_shape]
    if version == 1:
        factors = [axis.view(np.int8) for axis in reader.read_deflated(sizes)]
    else:
        factors = _split_by_sizes(_read_stream(reader, sum(sizes), _FACTOR_RUN_LENGTH), sizes)
    marks = read_marks(reader, [math.prod(tile.shape) * tile.has_marks for tile in encoded_tiles])
    counts = [math.prod(tile.nonzero_shape) * bool(tile.step) for tile in encoded_tiles]
    levels = _split_by_sizes(_read_levels(reader, sum(counts), version, open_engine), counts)
    require_well_formed(not reader.remaining_bytes, "it has trailing bytes")

    tile_fields = zip(factors[::2], factors[1::2], levels, marks, strict=True)
    values = (
        _reconstruct_tile(tile, *next(tile_fields), dtype)
        if isinstance(tile, _EncodedTile)
        else tile
        for tile in tiles
    )
    return [(tile.shape[0], tile.shape[1]) for tile in tiles], values


def _read_tile(reader: Reader) -> torch.Tensor | _EncodedTile:
    row_count = reader.read_number("a tile's height", _MAX_TILE_VALUES, min_value=1)
    shape = (
        row_count,
        reader.read_number("a tile's width", _MAX_TILE_VALUES // row_count, min_value=1),
    )
    tile_type = reader.read_number("a tile's kind", _ENCODED_WITH_NON_FINITE)
    if tile_type == _RAW:
        dtype = read_dtype(reader)
        data = bytearray(reader.read_bytes(math.prod(shape) * dtype.itemsize))
        return torch.frombuffer(data, dtype=dtype).view(shape)
    if tile_type == _CONSTANT:
        return torch.tensor(reader.read_real(), dtype=torch.float32, device="cpu").expand(shape)
    exponent = reader.read_bytes(1)[0] - _MAX_EXPONENT
    require_well_formed(exponent <= _MAX_EXPONENT, "a tile's exponent is out of range")
    rank = reader.read_number("a tile's rank", min(_MAX_RANK, *shape))
    step, unit = reader.read_real(), reader.read_real()
    require_well_formed(
        math.isfinite(step) and math.isfinite(unit), "a tile's step or unit is not finite"
    )
    weights = np.frombuffer(reader.read_bytes(2 * rank), "<u2")
    return _EncodedTile(shape, tile_type == _ENCODED_WITH_NON_FINITE, exponent, step, unit, weights)


def _read_levels(
    reader: Reader, count: int, version: int, open_engine: Callable[[str], VideoEngine]
) -> np.ndarray:
    if not count:
        return np.zeros(0, np.int32)
    name = CODEC_NAMES[reader.read_number("the codec", version)]
    if name != "quant":
        video = Video.read(reader, count)
        return video.decode(open_engine(name), count, torch.int32).cpu().numpy()
    levels = torch.from_numpy(_read_stream(reader, count, _LEVEL_RUN_LENGTH)).int()
    return Outliers.read(reader, count).insert_into(levels).numpy()


def _read_stream(reader: Reader, count: int, run_length: int) -> np.ndarray:
    from .legacy_streams import read_stream  # Numba is slow to import.

    return read_stream(reader, count, run_length) if count else np.zeros(0, np.int8)


def _split_by_sizes(values: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return np.split(values, np.cumsum(sizes, dtype=int))[:-1]


def _reconstruct_tile(
    tile: _EncodedTile,
    left: np.ndarray,
    right: np.ndarray,
    levels: np.ndarray,
    marks: np.ndarray,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Decodes one tile. The prediction is exact in fp64: its sums are integers under 2**38."""
    rank = len(tile.weights)
    row_count, column_count = tile.nonzero_shape
    weighted = left.reshape(rank, row_count).astype(np.float64) * tile.weights[:, None]
    product = (
        torch.from_numpy(weighted).T @ torch.from_numpy(right.reshape(rank, column_count)).double()
    )
    nonzero_values = product.float().mul_(tile.unit)
    tile_levels = (
        torch.from_numpy(levels).view(row_count, column_count)
        if tile.step
        else nonzero_values.new_zeros(())
    )
    nonzero_values.add_(tile_levels.float().mul_(tile.step))
    row_scales, column_scales = (torch.from_numpy(_SCALES[axis[axis > 0]]) for axis in tile.codes)
    nonzero_values.mul_(row_scales[:, None]).mul_(column_scales).mul_(
        math.ldexp(1.0, tile.exponent)
    )
    values = nonzero_values.clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    if nonzero_values.shape != tile.shape:
        values = nonzero_values.new_zeros(tile.shape)
        values.numpy()[np.ix_(*(axis > 0 for axis in tile.codes))] = nonzero_values.numpy()
    if tile.has_marks:
        apply_marks(values, torch.from_numpy(marks).view(tile.shape))
    return values
