"""Keeps a model's matrices compressed on its device, and decodes them into two reused buffers."""

import bisect
import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import ConfigError
from .compressed_tensor import CompressedPart, CompressedTensor, DecodeBatch, DecodeKey
from .lazy import AccessType

# Consecutive matrices are decoded together, up to this fraction of the model and this many values.
# A GPU needs large batches for full occupancy, and a CPU gains nothing from them.
_MAX_MODEL_FRACTION = 1 / 32
_MAX_UNIT_VALUES = {"cpu": 1 << 21, "cuda": 1 << 26}
# Each matrix starts on a multiple of this many values, as an allocated one would.
_ALIGNMENT = 256


@dataclass(eq=False)
class _DecodeUnit:
    """The parts that are decoded into one buffer together."""

    index: int
    decode_key: DecodeKey
    parts: list[tuple[CompressedPart, int]] = field(default_factory=list)
    value_count: int = 0
    decode_batch: DecodeBatch | None = None


class _Band(NamedTuple):
    unit: _DecodeUnit
    offset: int
    first_row: int
    row_count: int


@dataclass(eq=False)
class _Buffer:
    memory: torch.Tensor
    unit: _DecodeUnit | None = None
    decoded_event: Any = None
    """On a GPU, the event that is recorded once `unit` has been decoded into the buffer."""
    read_event: Any = None
    """On a GPU, the event that is recorded after the last read of the buffer."""


class WeightStore:
    """`matrices` are in order of use. Those named in `table_names` may be decoded in bands."""

    def __init__(
        self,
        matrices: Mapping[str, CompressedTensor],
        table_names: Collection[str],
        device: torch.device,
    ) -> None:
        self._matrices = matrices
        self._table_names = table_names
        self._lock = threading.RLock()
        self._device: torch.device | None = None
        self._last_access: tuple[_DecodeUnit, AccessType] | None = None
        self._synchronize_stream: Callable[[], object] | None = None
        self.move_to(device)

    def move_to(self, device: torch.device) -> None:
        if device.type not in _MAX_UNIT_VALUES:
            raise ConfigError(f"Packed weights run on a CPU or a CUDA device, not on {device}.")
        with self._lock:
            if device != self._device:
                if self._synchronize_stream is not None:
                    self._synchronize_stream()
                self._build_layout(device)
                self._device = device

    def verify_fingerprints(self) -> None:
        """Decode every matrix once, which checks each packet against its encoder's fingerprint."""
        for name in self._matrices:
            for _ in self.iterate_bands(name, "forward"):
                pass

    def count_legacy_matrices(self) -> int:
        return sum(matrix.is_legacy for matrix in self._matrices.values())

    def iterate_bands(
        self, name: str, access_type: AccessType, rows: Sequence[int] | None = None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        matrix = self._matrices[name]
        if matrix.decode_key is None:
            assert self._device is not None
            yield 0, matrix.decompress_unparsed(self._device)
            return
        bands = [band for band in self._bands[name] if rows is None or _has_any_row(band, rows)]
        width = matrix.shape[1]
        # Hold the lock while the caller uses a band, or another thread could overwrite it.
        with self._lock:
            for unit, offset, first_row, row_count in bands:
                buffer = self._acquire_buffer(unit)
                values = buffer.memory.view(matrix.dtype)[offset : offset + row_count * width]
                with self._order_buffer_access(buffer):
                    yield first_row, values.view(row_count, width)
                if self._stream:
                    self._prefetch_next_unit(unit, access_type)

    @contextmanager
    def _order_buffer_access(self, buffer: _Buffer) -> Iterator[None]:
        """Order the caller's stream after the buffer's decoding, and before its next one."""
        if not self._stream:
            yield
            return
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(buffer.decoded_event)
        # The last reader may have had another stream, and the new event must cover it too.
        stream.wait_event(buffer.read_event)
        try:
            yield
        finally:
            buffer.read_event = stream.record_event()

    def _acquire_buffer(self, unit: _DecodeUnit) -> _Buffer:
        """Return a buffer that contains `unit`, and move it to index 0. Prefetches use index 1."""
        if self._buffers[0].unit is not unit:
            self._buffers.reverse()
            self._fill_buffer(self._buffers[0], unit)
        return self._buffers[0]

    def _fill_buffer(self, buffer: _Buffer, unit: _DecodeUnit) -> None:
        if buffer.unit is unit:
            return
        assert unit.decode_batch is not None
        buffer.unit = None
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if self._stream:
                self._stream.wait_event(buffer.read_event)
            unit.decode_batch.decode(buffer.memory.view(unit.decode_key.dtype))
            if self._stream:
                buffer.decoded_event = self._stream.record_event()
        buffer.unit = unit

    def _prefetch_next_unit(self, unit: _DecodeUnit, access_type: AccessType) -> None:
        """Start decoding the unit that followed `unit` last time, or else the adjacent unit."""
        access = unit, access_type
        if access == self._last_access:
            return
        if self._last_access:
            self._successors[self._last_access] = unit
        self._last_access = access
        adjacent_index = (unit.index + (-1 if access_type == "backward" else 1)) % len(self._units)
        next_unit = self._successors.get(access, self._units[adjacent_index])
        if next_unit is not unit:
            self._fill_buffer(self._buffers[1], next_unit)

    def _build_layout(self, device: torch.device) -> None:
        parsed = {name: matrix for name, matrix in self._matrices.items() if matrix.decode_key}
        sizes = {name: math.prod(matrix.shape) for name, matrix in parsed.items()}
        max_batched_values = min(
            sum(sizes.values()) * _MAX_MODEL_FRACTION, _MAX_UNIT_VALUES[device.type]
        )
        max_values = max(
            [
                max_batched_values,
                *(size for name, size in sizes.items() if name not in self._table_names),
            ]
        )
        self._units: list[_DecodeUnit] = []
        self._bands = {
            name: [*self._assign_to_units(matrix, max_values)] for name, matrix in parsed.items()
        }
        for unit in self._units:
            unit.decode_batch = DecodeBatch(unit.parts, unit.decode_key, device)

        size = max(
            (unit.value_count * unit.decode_key.dtype.itemsize for unit in self._units), default=0
        )
        # Buffers created under inference_mode could not be used for training afterwards.
        with torch.inference_mode(False):
            memories = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(2)]
        self._buffers = [*map(_Buffer, memories)]
        self._successors: dict[tuple[_DecodeUnit, AccessType], _DecodeUnit] = {}
        self._last_access = None
        self._stream = create_side_stream(device)
        if self._stream:
            for buffer in self._buffers:
                # The event also orders the side stream after the packets' upload.
                buffer.read_event = torch.cuda.current_stream(device).record_event()
            # A prefetch is usually in flight, so synchronise before any memory is freed.
            self._synchronize_stream = finalizer = weakref.finalize(self, self._stream.synchronize)
            finalizer.atexit = False

    def _assign_to_units(self, matrix: CompressedTensor, max_values: float) -> Iterator[_Band]:
        """Append `matrix` to the last unit, starting new units at `max_values`. Yield its bands."""
        assert matrix.decode_key is not None
        width = matrix.shape[1]
        for parts in _split_into_bands(matrix, max_values):
            value_count = sum(part.value_count for part in parts)
            start = parts[0].regions[0].start
            last_unit = self._units[-1] if self._units else None
            if (
                last_unit is None
                or last_unit.decode_key != matrix.decode_key
                or last_unit.value_count + value_count > max_values
            ):
                last_unit = _DecodeUnit(len(self._units), matrix.decode_key)
                self._units.append(last_unit)
            last_unit.parts += [(part, last_unit.value_count - start) for part in parts]
            yield _Band(last_unit, last_unit.value_count, start // width, value_count // width)
            last_unit.value_count += -(-value_count // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class PackedSource:
    """One of a store's matrices, for a LazyWeight."""

    store: WeightStore
    name: str
    shape: tuple[int, ...]

    def iterate_bands(
        self, access_type: AccessType, rows: Sequence[int] | None = None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        return self.store.iterate_bands(self.name, access_type, rows)

    def move_to(self, device: torch.device) -> None:
        self.store.move_to(device)


def create_side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Return a new stream on a GPU. The gradient codec's stream would block on the network."""
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def _split_into_bands(matrix: CompressedTensor, max_values: float) -> list[list[CompressedPart]]:
    """Group the parts of `matrix` into bands of whole rows, of up to `max_values` if possible."""
    width = matrix.shape[1]
    row_groups = [[matrix.parts[0]]]
    sizes = [matrix.parts[0].value_count]
    for part in matrix.parts[1:]:
        if matrix.width == width and part.regions[0].start % width == 0:
            row_groups.append([])
            sizes.append(0)
        row_groups[-1].append(part)
        sizes[-1] += part.value_count
    bands: list[list[CompressedPart]] = []
    remaining_values = 0.0
    for row_group, size in zip(row_groups, sizes, strict=True):
        if size > remaining_values:
            bands.append([])
            remaining_values = max_values
        bands[-1] += row_group
        remaining_values -= size
    return bands


def _has_any_row(band: _Band, rows: Sequence[int]) -> bool:
    index = bisect.bisect_left(rows, band.first_row)
    return index < len(rows) and rows[index] < band.first_row + band.row_count
