"""Serialises a whole tensor in the packet format that docs/formats.md specifies."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch

from ...errors import PacketError
from ...kernels.batch import Shapes, count_max_fixed_bytes
from ...kernels.columns import MAX_SIDE
from ..tiling import DTYPES, TILE_VALUES
from .fields import (
    Reader,
    encode_blob,
    encode_deflated,
    encode_number,
    encode_real,
    require_well_formed,
)

MAGIC = b"VCLM"
VERSION = 3
NON_FINITE = (math.nan, math.inf, -math.inf)
MAX_PART_VALUES = 1 << 23
MAX_PART_TILES = 1024
"""A tensor is encoded in parts, so that scratch memory does not grow with its size."""

_RAW, _CONSTANT, _ENCODED = range(3)
_MAX_DIMENSIONS = 64
_MAX_RANK = 64
_MAX_NUMBER = 2**63 - 1


@dataclass(frozen=True)
class PacketPart:
    """A group of a tensor's tiles, encoded as one wire packet: the format that ranks exchange."""

    shapes: Shapes
    size: int
    data: bytes
    """The wire packet, without its trailing zeros."""
    marks: np.ndarray | None = None
    """For each value of each tile: 0, or 1 + its index in NON_FINITE."""

    def to_bytes(self) -> bytes:
        sides = (encode_number(side) for shape in self.shapes for side in shape)
        marks = b"" if self.marks is None else encode_deflated([self.marks], zlib.Z_RLE)
        numbers = [
            encode_number(len(self.shapes)),
            *sides,
            encode_number(self.size // 4),
            encode_number(bool(marks)),
        ]
        return b"".join([*numbers, marks, encode_blob(self.data)])


@dataclass(frozen=True)
class StoredTiles:
    width: int
    """The tiles fill the tensor as rows of this many values."""
    max_rank: int
    parts: list[PacketPart]


@dataclass(frozen=True)
class StoredTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    values: bytes | float | StoredTiles
    """The raw bytes, the single value of a constant tensor, or the encoded tiles."""

    def to_bytes(self) -> bytes:
        numbers = [VERSION, DTYPES.index(self.dtype), len(self.shape) + 1, *self.shape]
        if isinstance(self.values, StoredTiles):
            tiles = self.values
            numbers += [_ENCODED, tiles.width, tiles.max_rank, len(tiles.parts)]
            fields = [part.to_bytes() for part in tiles.parts]
        elif isinstance(self.values, bytes):
            fields = [encode_number(_RAW), self.values]
        else:
            fields = [encode_number(_CONSTANT), encode_real(self.values)]
        return append_checksum(b"".join([MAGIC, *map(encode_number, numbers), *fields]))


def append_checksum(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4, "little")


def read_header(data: bytes, max_values: int) -> tuple[Reader, int, torch.dtype, tuple[int, ...]]:
    """Checks the CRC and reads the header. Returns (reader, version, dtype, shape)."""
    view = memoryview(data)
    if view[: len(MAGIC)] != MAGIC or len(data) < len(MAGIC) + 5:
        raise PacketError("These bytes are not a vcllm-comm packet, or are truncated.")
    if zlib.crc32(view[:-4]) != int.from_bytes(view[-4:], "little"):
        raise PacketError("The packet is truncated or damaged: its checksum does not match.")
    reader = Reader(view[len(MAGIC) : -4])
    version = reader.read_number("the version", _MAX_NUMBER)
    if not 1 <= version <= VERSION:
        raise PacketError(
            f"The packet has format {version}, and this vcllm-comm reads 1 to {VERSION}. "
            "Upgrade it."
        )
    dtype = read_dtype(reader)
    dimension_field = reader.read_number("the number of dimensions", _MAX_DIMENSIONS + 1)
    require_well_formed(
        dimension_field, "it holds tiles from a gradient exchange, not a whole tensor"
    )
    shape = tuple(
        reader.read_number("a dimension", _MAX_NUMBER) for _ in range(dimension_field - 1)
    )
    require_well_formed(math.prod(filter(None, shape)) <= _MAX_NUMBER, "the shape is too large")
    if math.prod(shape) > max_values:
        raise PacketError(
            f"The packet holds {math.prod(shape):,} values, over the limit of {max_values:,}. "
            "If you trust it, raise max_values."
        )
    return reader, version, dtype, shape


def read_values(
    reader: Reader, dtype: torch.dtype, value_count: int
) -> bytes | float | StoredTiles:
    """Reads the values after the header. Each size is checked before it is allocated."""
    value_type = reader.read_number("the kind", _ENCODED)
    values: bytes | float | StoredTiles
    if value_type == _ENCODED:
        width = read_width(reader)
        rank = reader.read_number("the highest rank", _MAX_RANK)
        values = StoredTiles(width, rank, [])
        for _ in range(reader.read_number("the part count", reader.remaining_bytes)):
            values.parts.append(_read_part(reader, rank, value_count))
            value_count -= sum(map(math.prod, values.parts[-1].shapes))
    else:
        values = (
            reader.read_bytes(value_count * dtype.itemsize)
            if value_type == _RAW
            else reader.read_real()
        )
    require_well_formed(not reader.remaining_bytes, "it has trailing bytes")
    return values


def read_dtype(reader: Reader) -> torch.dtype:
    return DTYPES[reader.read_number("the dtype", len(DTYPES) - 1)]


def read_width(reader: Reader) -> int:
    return reader.read_number("the row width", _MAX_NUMBER, min_value=1)


def read_marks(reader: Reader, sizes: list[int]) -> list[np.ndarray]:
    marks = reader.read_deflated(sizes)
    require_well_formed(
        all(tile_marks.max(initial=0) <= len(NON_FINITE) for tile_marks in marks),
        "a mark is out of range",
    )
    return marks


def compute_marks(values: torch.Tensor) -> torch.Tensor:
    return (values.isnan() + 2 * values.isposinf() + 3 * values.isneginf()).to(torch.uint8)


def apply_marks(values: torch.Tensor, marks: torch.Tensor) -> None:
    for mark, value in enumerate(NON_FINITE, start=1):
        values.masked_fill_(marks == mark, value)


def _read_part(reader: Reader, max_rank: int, max_values: int) -> PacketPart:
    shapes = []
    for _ in range(reader.read_number("a part's tile count", MAX_PART_TILES, min_value=1)):
        row_count = reader.read_number("a tile's height", MAX_SIDE, min_value=1)
        column_count = reader.read_number(
            "a tile's width", min(MAX_SIDE, TILE_VALUES // row_count), 1
        )
        shapes.append((row_count, column_count))
    value_count = sum(map(math.prod, shapes))
    fixed_size = count_max_fixed_bytes(tuple(shapes), max_rank)
    require_well_formed(
        value_count <= min(max_values, MAX_PART_VALUES), "its tiles do not fill its shape"
    )
    size = 4 * reader.read_number(
        "a part's size", 4 * fixed_size + value_count, min_value=-(-fixed_size // 4)
    )
    has_marks = reader.read_number("a part's flag", 1)
    marks = read_marks(reader, [value_count])[0] if has_marks else None
    return PacketPart(
        tuple(shapes), size, reader.read_bytes(reader.read_number("a part's length", size)), marks
    )
