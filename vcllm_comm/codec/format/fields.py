"""The primitive fields of a packet: numbers, byte strings and deflated arrays."""

import struct
import zlib
from collections.abc import Iterable

import numpy as np

from ...errors import PacketError

_FLOAT = struct.Struct("<f")
_RAW_DEFLATE = -15
# zlib fits a Huffman table to each block, and this memLevel ends a block every 2,048 symbols.
_MEM_LEVEL = 5


def encode_number(value: int) -> bytes:
    """Encodes `value` as unsigned LEB128."""
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def encode_real(value: float) -> bytes:
    return _FLOAT.pack(value)


def encode_blob(data: bytes) -> bytes:
    return encode_number(len(data)) + data


def encode_deflated(arrays: Iterable[np.ndarray], strategy: int) -> bytes:
    """Deflates the arrays' bytes into one blob. Returns b"" if there are no bytes."""
    data = b"".join(array.tobytes() for array in arrays)
    if not data:
        return b""
    compressor = zlib.compressobj(1, zlib.DEFLATED, _RAW_DEFLATE, _MEM_LEVEL, strategy)
    return encode_blob(compressor.compress(data) + compressor.flush())


def require_well_formed(condition: object, reason: str) -> None:
    if not condition:
        raise PacketError(f"The packet is malformed: {reason}.")


class Reader:
    """Reads fields in order. Raises PacketError at the end of the data or for an invalid field."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    @property
    def remaining_bytes(self) -> int:
        return len(self._data)

    def read_bytes(self, size: int) -> bytes:
        require_well_formed(size <= self.remaining_bytes, "it ends too early")
        data = self._data[:size]
        self._data = self._data[size:]
        return bytes(data)

    def read_number(self, name: str, max_value: int, min_value: int = 0) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (digit,) = self.read_bytes(1)
            value |= (digit & 0x7F) << shift
            if digit < 0x80:
                break
        require_well_formed(
            digit < 0x80 and min_value <= value <= max_value,
            f"{name} is not from {min_value} to {max_value}",
        )
        return value

    def read_real(self) -> float:
        return _FLOAT.unpack(self.read_bytes(_FLOAT.size))[0]

    def read_blob(self) -> bytes:
        return self.read_bytes(self.read_number("a field's length", self.remaining_bytes))

    def read_deflated(self, sizes: list[int]) -> list[np.ndarray]:
        """Reads a blob from `encode_deflated`, and splits it into uint8 arrays of `sizes`."""
        total = sum(sizes)
        data = b""
        if total:
            inflater = zlib.decompressobj(_RAW_DEFLATE)
            try:
                data = inflater.decompress(self.read_blob(), total + 1)
            except zlib.error as error:
                raise PacketError(f"The packet is malformed: {error}.") from error
            require_well_formed(
                len(data) == total and inflater.eof, "a deflated field has the wrong size"
            )
        return np.split(np.frombuffer(bytearray(data), np.uint8), np.cumsum(sizes, dtype=int))[:-1]
