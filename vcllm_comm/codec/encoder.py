"""Encodes and decodes batches of tiles as fixed-size packets.

With quant, neither direction synchronises with the host.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from .. import kernels
from ..errors import PacketError
from ..kernels import columns
from ..kernels.batch import (
    Analysis,
    Batch,
    Feedback,
    NoiseShaping,
    Shapes,
    TileOffsets,
    count_max_fixed_bytes,
    get_cached_batch,
)
from .engines.base import LevelCodec
from .rate import RateHistory

Noise = Literal["even", "relative", "centred"]
EVEN: Noise = "even"
"""Quantisation error has the same RMS throughout a packet."""
RELATIVE: Noise = "relative"
"""Quantisation error is proportional to each row's and column's RMS."""
CENTRED: Noise = "centred"
"""Like RELATIVE, but a column's RMS excludes its mean, which can dominate in an embedding."""

# A line (a row or column) gets a scale only if `bits` times its length is at least this.
_MIN_BITS_PER_SCALED_LINE = 8
# Minimum bytes for a tile's values, in addition to its header and directory entries.
_MIN_TILE_BYTES = 64
# Bytes that a shard reserves for each tile's first lanes, and for rate control's safety margin.
_LANE_END_BYTES = 10
_MARGIN_BYTES = 32
# Values get at least this fraction of `bits`, however many headers their shard has.
_MIN_VALUE_BITS_FRACTION = 0.85
# Bits reserved for a line with a scale, for a line with only a zero/nonzero mark, and per value.
_SCALE_BITS = 6.0
_MARK_BITS = 1.75
_MIN_LEVEL_BITS = 0.25
# A scale typically costs 4 bits, which would be half of `bits` in an adapter's short lines. So a
# shard grows to hold the scales of short lines, up to _MAX_GROWTH times `bits`.
_TYPICAL_SCALE_BITS = 4.0
_SHORT_LINE_LENGTH = 16
_MAX_GROWTH = 1.35


@dataclass(frozen=True)
class Encoder:
    """Divides a budget of `bits` per value among the tiles of each packet."""

    codec: LevelCodec
    bits: float
    noise: Noise = EVEN

    @property
    def device(self) -> torch.device:
        return self.codec.device

    @property
    def shaping(self) -> NoiseShaping:
        has_uniform_noise = self.noise == EVEN
        if has_uniform_noise:
            min_scaled_length = columns.MAX_SIDE + 1
        else:
            min_scaled_length = math.ceil(_MIN_BITS_PER_SCALED_LINE / self.bits)
        return NoiseShaping(
            float(self.bits), min_scaled_length, has_uniform_noise, self.noise == CENTRED
        )

    def compute_shard_size(self, shapes: Shapes) -> int:
        """Returns the size in bytes of a packet sent between ranks.

        That is `bits` per value, or more if the headers of tiny tiles, or the scales and
        zero/nonzero marks of thin tiles' lines, require it.
        """
        sides = np.array(shapes, np.int64)
        value_counts = sides.prod(1)
        is_scaled = sides[:, ::-1] >= self.shaping.min_scaled_length
        line_bits = (sides * np.where(is_scaled, _SCALE_BITS, _MARK_BITS)).sum(1)
        value_bits = _MIN_VALUE_BITS_FRACTION * self.bits * value_counts
        header_bytes = count_max_fixed_bytes(shapes, self.codec.max_rank) + _LANE_END_BYTES * len(
            shapes
        )

        def compute_size(bits: np.ndarray) -> float:
            return header_bytes + _MARGIN_BYTES + math.fsum(bits) // 8

        requested_size = self.bits * value_counts.sum() / 8
        min_size = compute_size(np.maximum(value_bits, line_bits + _MIN_LEVEL_BITS * value_counts))
        short_line_counts = (sides * is_scaled * (sides[:, ::-1] <= _SHORT_LINE_LENGTH)).sum(1)
        size_with_scales = compute_size(value_bits + _TYPICAL_SCALE_BITS * short_line_counts)
        return (
            int(max(requested_size, min_size, min(size_with_scales, _MAX_GROWTH * requested_size)))
            // 4
            * 4
        )

    def compute_packet_size(self, shapes: Shapes, overhead: int = 0) -> int:
        """Returns a packet's size in bytes.

        Together with `overhead` bytes, that is `bits` per value, or more for tiny tiles.
        """
        budget = int(self.bits * sum(map(math.prod, shapes)) / 8) - overhead
        min_size = count_max_fixed_bytes(shapes, self.codec.max_rank) + _MIN_TILE_BYTES * len(
            shapes
        )
        return max(budget, min_size) // 4 * 4

    def get_batch(self, shapes: tuple[Shapes, ...], sizes: tuple[int, ...]) -> Batch:
        return get_cached_batch(shapes, sizes, self.codec.max_rank, self.device)

    def encode(
        self,
        batch: Batch,
        source: TileOffsets,
        feedback: Feedback | None = None,
        rate_history: RateHistory | None = None,
        overwrite_source: bool = False,
    ) -> tuple[torch.Tensor, Analysis]:
        """Returns the batch's packets, concatenated, and its analysis.

        With `overwrite_source`, the decoded values replace `source`. A codec with
        `waits_for_host` takes one packet at a time. If the codec raises, `source` and the
        error-feedback residuals are unchanged.
        """
        analysis = kernels.get_kernels(self.device).analyse_tiles(
            batch, source, feedback, self.shaping
        )
        return self.encode_analysed(
            analysis, source, feedback, rate_history, overwrite_source
        ), analysis

    def encode_analysed(
        self,
        analysis: Analysis,
        source: TileOffsets,
        feedback: Feedback | None = None,
        rate_history: RateHistory | None = None,
        overwrite_source: bool = False,
    ) -> torch.Tensor:
        """Like `encode`, for a caller that has already computed the tiles' `analysis`."""
        batch = analysis.encoded.batch
        device_kernels = kernels.get_kernels(self.device)
        packets = torch.empty(batch.size, dtype=torch.uint8, device=self.device)
        self.codec.encode(analysis, packets, self.bits, rate_history or RateHistory())
        device_kernels.finish_encoding(analysis, source, feedback, overwrite_source, packets)
        device_kernels.add_checksums(batch, packets, None)
        return packets


def decode_packets(
    codec: LevelCodec,
    batch: Batch,
    packets: torch.Tensor,
    target: TileOffsets,
    target_scale: float = 0.0,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sets `target` to `target_scale * target` plus the packets' decoded values.

    Returns each packet's checksum errors, for `validate_checksums`. With `weights`, each packet
    holds all of the target's tiles, and their weighted sum is added. Equal packets decode to
    identical bits on every device and engine.
    """
    encoded, checksum_errors = codec.decode(batch, packets)
    if weights is None:
        weights = torch.ones(1, dtype=torch.float32, device=codec.device)
    kernels.get_kernels(codec.device).reconstruct_tiles(
        encoded, target, target_scale, weights, checksum_errors
    )
    return checksum_errors


def validate_checksums(checksum_error: int, fingerprint_error: int) -> None:
    """Raises PacketError unless both checksum errors from `decode_packets` are zero."""
    if checksum_error:
        raise PacketError("The packet is damaged: its checksum does not match.")
    if fingerprint_error:
        raise PacketError(
            "The packet decodes to other values here than on its sender. "
            "Run `vcllm-comm doctor` on both machines."
        )


@contextmanager
def use_codec_context(device: torch.device) -> Iterator[None]:
    """Enables inference mode and makes `device` current, regardless of the caller's settings."""
    device_context = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with device_context, torch.inference_mode():
        yield
