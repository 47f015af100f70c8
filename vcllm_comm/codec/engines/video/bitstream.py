"""Checks a picture's Annex-B structure and declared size before any decoder sees it."""

import re

from ...format.fields import require_well_formed
from .engine import FrameShape

_START_CODE = re.compile(b"\0\0\1")
# NAL unit types: slices, self-contained (intra) slices, and the sequence parameter set.
_NAL_TYPES = {"h264": (range(1, 6), range(5, 6), 7), "hevc": (range(32), range(16, 22), 33)}
_H264_BASIC_PROFILES = (66, 77, 88)
_PARAMETER_BYTES_READ = 512
_MAX_PADDING = 64


def require_one_picture(data: bytes, codec: str, shape: FrameShape) -> None:
    """Raises PacketError unless `data` is one self-contained picture of about this `shape`.

    Decoders are reused, so a picture that refers to others could reveal another packet's values.
    """
    slice_types, intra_types, parameter_set_type = _NAL_TYPES[codec]
    header_size, read_size = (1, _read_h264_size) if codec == "h264" else (2, _read_hevc_size)
    picture_count = parameter_set_count = 0
    for start in _START_CODE.finditer(data):
        body = start.end() + header_size
        if body >= len(data):
            break
        nal_type = data[start.end()] & 0x1F if codec == "h264" else data[start.end()] >> 1 & 0x3F
        if nal_type in slice_types:
            require_well_formed(
                nal_type in intra_types and parameter_set_count, "a picture refers to others"
            )
            picture_count += data[body] >> 7  # In both codecs, this bit marks a first slice.
        elif nal_type == parameter_set_type:
            parameter_set_count += 1
            declared_shape = read_size(_BitReader(data[body : body + _PARAMETER_BYTES_READ]))
            fits = all(
                0 <= declared - expected <= _MAX_PADDING
                for declared, expected in zip(declared_shape, shape, strict=True)
            )
            require_well_formed(
                fits, f"a picture declares the size {declared_shape}, in a frame of {shape}"
            )
    require_well_formed(picture_count == 1, f"one frame's bytes hold {picture_count} pictures")


class _BitReader:
    def __init__(self, escaped: bytes) -> None:
        data = escaped.replace(b"\0\0\3", b"\0\0")
        self._value = int.from_bytes(data)
        self._remaining_bits = 8 * len(data)

    def read_bits(self, count: int) -> int:
        require_well_formed(count <= self._remaining_bits, "a picture's parameters end too early")
        self._remaining_bits -= count
        value, self._value = divmod(self._value, 1 << self._remaining_bits)
        return value

    def read_golomb(self) -> int:
        zero_count = self._remaining_bits - self._value.bit_length()
        require_well_formed(zero_count < 32, "a picture's parameter is out of range")
        return self.read_bits(2 * zero_count + 1) - 1


def _read_h264_size(bits: _BitReader) -> FrameShape:
    profile = bits.read_bits(24) >> 16
    bits.read_golomb()
    if profile not in _H264_BASIC_PROFILES:
        require_well_formed(
            [bits.read_golomb() for _ in range(3)] == [1, 0, 0], "a picture is not 8-bit 4:2:0"
        )
        require_well_formed(not bits.read_bits(2) & 1, "a picture has scaling matrices")
    bits.read_golomb()
    order_type = bits.read_golomb()
    require_well_formed(order_type in (0, 2), "a picture has a cycle of references")
    for _ in range(2 if order_type == 0 else 1):
        bits.read_golomb()
    bits.read_bits(1)
    width, height = 16 * (bits.read_golomb() + 1), 16 * (bits.read_golomb() + 1)
    require_well_formed(bits.read_bits(1), "a picture is interlaced")
    return height, width


def _read_hevc_size(bits: _BitReader) -> FrameShape:
    require_well_formed(not bits.read_bits(8) & 0b1110, "a picture has temporal layers")
    bits.read_bits(96)  # Profile, tier and level.
    bits.read_golomb()
    require_well_formed(bits.read_golomb() == 1, "a picture is not 4:2:0")
    width, height = bits.read_golomb(), bits.read_golomb()
    return height, width
