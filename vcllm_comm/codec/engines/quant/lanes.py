"""Buffers for entropy-coding a batch's lanes, and the choice of coder for a device."""

from types import ModuleType
from typing import NamedTuple, Self

import torch

from .... import kernels
from ....kernels import columns
from ....kernels.batch import Batch
from ..registry import CODEC_IDS
from . import tables

SIDE, TRIAL_LEVELS, LEVELS = range(3)
"""The `symbol_set` of `scan_symbols`: side information, a trial's levels or the final levels."""
QUANT_ID = CODEC_IDS["quant"]
"""quant's codec ID. Only packets with this ID hold their levels in lanes."""


class Lanes(NamedTuple):
    choices: torch.Tensor
    """The rANS table of each segment of each lane. A lane of levels uses its first throughout."""
    widths: torch.Tensor
    """The width in bits of each lane's escaped symbols."""
    counts: torch.Tensor
    words: torch.Tensor
    """The encoded 16-bit words: a row per lane, filled backwards from its end, and a spare row."""
    packet_costs: torch.Tensor
    """For each packet: estimated costs of side information and levels, and the words written."""

    @classmethod
    def empty(cls, batch: Batch) -> Self:
        lane_count = batch.lane_count
        return cls(
            batch.allocate_table(
                lane_count, columns.LANE_SYMBOLS // columns.SEGMENT_SYMBOLS, torch.uint8
            ),
            batch.allocate_table(lane_count, 1, torch.int32),
            batch.allocate_table(lane_count, 1, torch.int32),
            batch.allocate_table(lane_count + 1, tables.MAX_LANE_WORDS, torch.int16),
            batch.allocate_table(batch.packet_count, tables.COST_COLUMNS, torch.int64).zero_(),
        )


def load_entropy_coder(device: torch.device) -> ModuleType:
    """Returns the CPU or CUDA entropy coder's module.

    Both have `scan_symbols`, `update_rate_control`, `encode_lanes`, `write_packets` and
    `read_packets`, and write the same bytes.
    """
    return kernels.import_device_module(f"{__package__}.on_cpu", f"{__package__}.on_cuda", device)
