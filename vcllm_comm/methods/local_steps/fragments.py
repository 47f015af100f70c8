"""Partitions the model into fragments that are synced in rotation, and each one among routes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...codec.tiling import TILE_VALUES
from ...config import Config
from ...exchange.plan import TensorSpec

# In a smaller packet, the codec's and the network's headers would take a large fraction.
_MIN_PACKET_BYTES = 8192


@dataclass(frozen=True)
class ParameterSlice:
    """A range of a parameter's rows, or the whole parameter if `rows` is None."""

    name: str
    rows: range | None = None

    def select_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.rows is None else tensor[self.rows.start : self.rows.stop]

    def to_spec(self, parameter_spec: TensorSpec) -> TensorSpec:
        if self.rows is None:
            return parameter_spec
        return replace(parameter_spec, shape=(len(self.rows), *parameter_spec.shape[1:]))


Fragment = list[list[ParameterSlice]]
"""A fragment's slices, by route. A route has at most one slice of each parameter."""


def compute_fragment_count(config: Config, value_count: int, machine_count: int) -> int:
    """Fragments are synced one at a time, and each sync lasts `sync_delay` steps."""
    max_count = config.local_steps // config.sync_delay
    bytes_per_peer = value_count * config.bits / 8 / machine_count
    return max(1, min(max_count, int(bytes_per_peer / _MIN_PACKET_BYTES)))


def partition_parameters(
    specs: Sequence[TensorSpec], fragment_count: int, route_count: int
) -> list[Fragment]:
    """Divide `specs` evenly among fragments and routes. A tensor is split only for balance."""
    partitions: list[list[ParameterSlice]] = [[] for _ in range(fragment_count * route_count)]
    partition_size = max(1, sum(spec.size for spec in specs)) / len(partitions)
    block_size = max(TILE_VALUES, partition_size / 8)
    offset = 0
    for spec in specs:
        if not spec.size:
            continue
        row_count = spec.shape[0] if spec.shape else 1
        row_size = spec.size // row_count
        # Multiples of eight rows keep each slice's address aligned for a GPU's vectorized loads.
        rows_per_block = 8 * math.ceil(row_count / math.ceil(spec.size / block_size) / 8)
        row_ranges: dict[int, range] = {}
        for start in range(0, row_count, rows_per_block):
            stop = min(row_count, start + rows_per_block)
            index = int((offset + (start + stop) * row_size / 2) / partition_size)
            first_row = row_ranges[index].start if index in row_ranges else start
            row_ranges[index] = range(first_row, stop)
        is_split = len(row_ranges) > 1
        for index, rows in row_ranges.items():
            partitions[index].append(ParameterSlice(spec.name, rows if is_split else None))
        offset += spec.size
    starts = range(0, len(partitions), route_count)
    return [partitions[start : start + route_count] for start in starts]
