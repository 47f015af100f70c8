"""The layout of a safetensors file. The safetensors library cannot write one incrementally."""

import json
import math
from dataclasses import dataclass
from typing import IO

import torch

_MAX_HEADER_BYTES = 100_000_000
_FLOAT_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_OTHER_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16,
    "I32": torch.int32, "I64": torch.int64, "F64": torch.float64, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None for a dtype that the codec does not support."""
    size: int
    """The number of bytes."""
    dtype_name: str

    def create_tensor(self, data: bytearray) -> torch.Tensor:
        dtype = self.dtype or _OTHER_DTYPES.get(self.dtype_name)
        if dtype is None:
            raise ValueError(f"{self.name} has the unknown dtype {self.dtype_name}")
        values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return values.view(self.shape)


def read_header(file: IO[bytes]) -> list[TensorEntry]:
    """Return the entries in data order. Raise ValueError if the header is invalid."""
    length_bytes = file.read(8)
    if len(length_bytes) < 8 or int.from_bytes(length_bytes, "little") > _MAX_HEADER_BYTES:
        raise ValueError("it has no safetensors header")
    text = file.read(int.from_bytes(length_bytes, "little"))
    entries = []
    position = 0
    try:
        tensors = {
            name: fields for name, fields in json.loads(text).items() if name != "__metadata__"
        }
        for name, fields in sorted(tensors.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = fields["data_offsets"]
            dtype = _FLOAT_DTYPES.get(fields["dtype"])
            shape = tuple(fields["shape"])
            has_valid_size = dtype is None or math.prod(shape) * dtype.itemsize == end - start
            if start != position or end < start or not has_valid_size:
                raise ValueError(f"{name} has invalid data_offsets [{start}, {end}]")
            entries.append(TensorEntry(name, shape, dtype, end - start, fields["dtype"]))
            position = end
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its safetensors header is corrupt: {error}") from error
    return entries
