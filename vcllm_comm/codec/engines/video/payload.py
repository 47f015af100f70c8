"""A video packet's payload: pictures, and the outliers that 8-bit samples cannot hold."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from ....kernels.transfers import upload_array
from ...format.fields import (
    Reader,
    encode_blob,
    encode_deflated,
    encode_number,
    require_well_formed,
)
from . import frames
from .bitstream import require_one_picture
from .engine import FrameShape, VideoEngine

_FRAME_UNIT = 64
_MIN_FRAME_UNITS = 4
_MAX_FRAME_UNITS = 64
_MAX_SAMPLE = 127


@dataclass(frozen=True)
class Outliers:
    """Levels too large for 8 bits (int32), and their ascending positions (int64).

    The frames hold zeros at those positions.
    """

    positions: np.ndarray
    levels: np.ndarray

    @classmethod
    def extract_from(cls, levels: torch.Tensor) -> Self:
        if max(map(abs, torch.stack(levels.aminmax()).tolist())) <= _MAX_SAMPLE:
            return cls(np.zeros(0, np.int64), np.zeros(0, np.int32))
        if levels.is_cpu:  # NumPy is many times quicker than PyTorch on a CPU.
            positions = torch.from_numpy(np.flatnonzero(np.abs(levels.numpy()) > _MAX_SAMPLE))
        else:
            positions = (levels.abs() > _MAX_SAMPLE).nonzero()[:, 0]
        outlier_levels = levels[positions].int().cpu().numpy()
        levels.index_fill_(0, positions, 0)
        return cls(positions.cpu().numpy(), outlier_levels)

    def insert_into(self, levels: torch.Tensor) -> torch.Tensor:
        if len(self.levels):
            positions, outlier_levels = (
                upload_array(array, levels.device) for array in (self.positions, self.levels)
            )
            levels.index_copy_(0, positions, outlier_levels.to(levels.dtype))
        return levels

    def to_bytes(self) -> bytes:
        gaps = np.diff(self.positions, prepend=-1) - 1
        planes = [_to_byte_planes(gaps, "<u8"), _to_byte_planes(self.levels, "<i4")]
        return encode_number(len(gaps)) + encode_deflated(planes, zlib.Z_RLE)

    @classmethod
    def read(cls, reader: Reader, level_count: int) -> Self:
        count = reader.read_number("the outlier count", level_count)
        gap_planes, level_planes = reader.read_deflated([8 * count, 4 * count])
        gaps = _from_byte_planes(gap_planes, "<u8")
        # The sum is in floating point, so that a huge gap cannot wrap around.
        require_well_formed(
            gaps.sum(dtype=np.float64) + count <= level_count, "an outlier lies past the end"
        )
        positions = np.cumsum(gaps.astype(np.int64) + 1) - 1
        return cls(positions, _from_byte_planes(level_planes, "<i4"))


@dataclass(frozen=True)
class Video:
    frame_shape: FrameShape
    pictures: Sequence[bytes]
    outliers: Outliers

    @classmethod
    def encode(cls, engine: VideoEngine, qp: int, levels: torch.Tensor) -> Self:
        """Encodes `levels` as pictures and outliers, and zeroes the outliers in `levels`."""
        outliers = Outliers.extract_from(levels)
        samples = frames.pack_frames(levels.to(torch.int8), engine.frame_shape)
        return cls(engine.frame_shape, engine.encode(samples, qp), outliers)

    def decode(
        self, engine: VideoEngine, count: int, dtype: torch.dtype, is_sender: bool = False
    ) -> torch.Tensor:
        """Returns `count` levels. Checks each picture's headers first, even on the sender."""
        for picture in self.pictures:
            require_one_picture(picture, engine.codec, self.frame_shape)
        if is_sender:
            samples = engine.reconstruct(self.pictures)
        else:
            samples = engine.decode(self.pictures, self.frame_shape)
        return self.outliers.insert_into(frames.unpack_frames(samples, count).to(dtype))

    def to_bytes(self) -> bytes:
        sides = (encode_number(side // _FRAME_UNIT) for side in self.frame_shape)
        return b"".join([*sides, *map(encode_blob, self.pictures), self.outliers.to_bytes()])

    @classmethod
    def read(cls, reader: Reader, level_count: int) -> Self:
        height, width = (
            _FRAME_UNIT * reader.read_number("a frame's side", _MAX_FRAME_UNITS, _MIN_FRAME_UNITS)
            for _ in range(2)
        )
        pictures = [
            reader.read_blob() for _ in range(frames.count_frames(level_count, (height, width)))
        ]
        return cls((height, width), pictures, Outliers.read(reader, level_count))


def _to_byte_planes(values: np.ndarray, dtype: str) -> np.ndarray:
    """Groups the values' bytes by significance, since the high bytes then mostly form runs."""
    return values.astype(dtype).view(np.uint8).reshape(-1, np.dtype(dtype).itemsize).T


def _from_byte_planes(planes: np.ndarray, dtype: str) -> np.ndarray:
    return planes.reshape(np.dtype(dtype).itemsize, -1).T.copy().view(dtype)[:, 0]
