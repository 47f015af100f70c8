"""Quantises prediction residuals with a dead zone, and entropy-codes them on their device."""

import torch

from .... import kernels
from ....kernels.batch import Analysis, Batch, EncodedTiles
from ...rate import RateHistory, build_rate_curve
from . import lanes, rate_control
from .lanes import Lanes

_BITS_BY_RMS = {
    0.2: 0, 0.29: 0.06, 0.34: 0.13, 0.375: 0.23, 0.43: 0.43, 0.51: 0.74, 0.59: 1.05, 0.75: 1.55,
    1: 2.06, 2: 3.09, 1024: 12.1,
}  # fmt: skip
# By the levels' RMS, the rounding offset whose dead zone minimises the error at that bit rate.
_ROUNDING_BY_RMS = {0.29: 0.1, 0.43: 0.19, 0.59: 0.28, 0.75: 0.36, 1: 0.42, 2: 0.46, 8: 0.5}
# The first packet of a series gets more rate trials. Later ones start from its bias.
_INITIAL_TRIAL_COUNT = 3
_TRIAL_COUNT = 2


class QuantCodec:
    name = "quant"
    backend = "software"
    waits_for_host = False
    # The rank is kept low, because the prediction's products take most of quant's time on a CPU.
    max_rank = 32

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._kernels = kernels.get_kernels(device)
        self._coder = lanes.load_entropy_coder(device)
        self._curve = build_rate_curve(_BITS_BY_RMS, _ROUNDING_BY_RMS, device)

    def encode(
        self, analysis: Analysis, packets: torch.Tensor, bits: float, rate_history: RateHistory
    ) -> None:
        """Launches every rate-control pass. Each kernel skips packets that are not pending."""
        encoded_lanes = Lanes.empty(analysis.encoded.batch)
        coder = self._coder
        bias = float(rate_history.bias or 0)
        trial_count = _INITIAL_TRIAL_COUNT if rate_history.bias is None else _TRIAL_COUNT
        coder.scan_symbols(analysis, encoded_lanes, lanes.SIDE)
        for stage in (rate_control.START, *[rate_control.TRIAL] * (trial_count - 1)):
            coder.update_rate_control(analysis, encoded_lanes, stage, self._curve, bias)
            coder.scan_symbols(analysis, encoded_lanes, lanes.TRIAL_LEVELS)
        for stage in (rate_control.LAST_TRIAL, rate_control.RETRY):
            coder.update_rate_control(analysis, encoded_lanes, stage, self._curve, bias)
            coder.scan_symbols(analysis, encoded_lanes, lanes.LEVELS)
            coder.encode_lanes(analysis, encoded_lanes, with_levels=True)
        self._coder.write_packets(analysis.encoded, encoded_lanes, lanes.QUANT_ID, packets)

    def encode_side(self, analysis: Analysis) -> Lanes:
        """Encodes only the side information, for a codec that appends the levels itself."""
        encoded_lanes = Lanes.empty(analysis.encoded.batch)
        self._coder.scan_symbols(analysis, encoded_lanes, lanes.SIDE)
        self._coder.update_rate_control(
            analysis, encoded_lanes, rate_control.START, self._curve, 0.0
        )
        self._coder.encode_lanes(analysis, encoded_lanes, with_levels=False)
        return encoded_lanes

    def pack_side(
        self, encoded: EncodedTiles, side: Lanes, codec_id: int, packets: torch.Tensor
    ) -> None:
        self._coder.write_packets(encoded, side, codec_id, packets)

    def decode(self, batch: Batch, packets: torch.Tensor) -> tuple[EncodedTiles, torch.Tensor]:
        encoded, checksum_errors = self._coder.read_packets(batch, packets)
        self._kernels.add_checksums(batch, packets, checksum_errors)
        return encoded, checksum_errors

    def require_decoder(self) -> None:
        """Does nothing: the constructor has loaded the kernels already."""

    def close(self) -> None:
        """Does nothing: quant has no encoder or decoder to release."""


def open_codec(name: str, device: torch.device) -> QuantCodec:
    return QuantCodec(device)
