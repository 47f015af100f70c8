"""Encodes levels as video. NVENC's QP is fixed per session, so a gain controls the rate."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from .... import kernels
from ....errors import EngineError, PacketError
from ....kernels import columns as c
from ....kernels import rules
from ....kernels.batch import Analysis, Batch, EncodedTiles
from ....kernels.transfers import fetch_arrays, upload_array
from ...format.fields import Reader
from ...rate import RateHistory, build_rate_curve, estimate_bits
from ..payloads import compute_side_end, count_levels, get_level_views, iterate_payloads
from ..quant.codec import QuantCodec
from ..registry import CODEC_IDS
from .engine import VideoEngine
from .payload import Video

# x264's bits per value for Gaussian noise, by its RMS in quantiser steps. Other engines and data
# differ from this by a bias, which is measured on each packet.
_BITS_BY_RMS = {
    0.15: 0, 0.2: 0.04, 0.25: 0.14, 0.3: 0.3, 0.4: 0.67, 0.5: 1.0, 0.6: 1.27, 0.8: 1.7, 1: 2.03,
    1.4: 2.55, 2: 3.1, 4: 4.2, 8: 5.4, 16: 6.8, 32: 8.6, 64: 10, 1024: 18,
}  # fmt: skip
# Above this RMS, levels overflow 8-bit samples so often that the outliers cost too many bits.
_MAX_LOG_RMS = math.log2(56)
# In a smaller payload, a picture's headers would dominate, so quant encodes the levels.
_MIN_PAYLOAD_BYTES = 512
_MAX_TRIALS = 8
# As fractions of a packet: the goal's margin below its size, and how much may stay unused.
_MARGIN = 0.015
_INITIAL_SLACK = 0.03
_RUNNING_SLACK = 0.07
_BIAS_SMOOTHING = 0.5


class _Trial(NamedTuple):
    target_bits: float
    """The bits that the rate curve predicts at this trial's quantiser steps."""
    float_headers: np.ndarray
    video: Video | None
    data: bytes


class VideoCodec:
    max_rank = 48
    waits_for_host = True

    def __init__(self, engine: VideoEngine) -> None:
        self.engine = engine
        self.name = engine.codec
        self.backend = engine.backend
        self.device = engine.device
        self._quant = QuantCodec(self.device)

    def encode(
        self, analysis: Analysis, packets: torch.Tensor, bits: float, rate_history: RateHistory
    ) -> None:
        encoded = analysis.encoded
        side = self._quant.encode_side(analysis)
        start = compute_side_end(encoded.batch, side)
        budget_bytes = len(packets) - start
        qp = choose_qp(bits)
        should_use_video = budget_bytes >= _MIN_PAYLOAD_BYTES and self._can_fill_budget(
            analysis, qp, 8 * budget_bytes
        )
        best = (
            self._fit_to_budget(analysis, qp, 8 * budget_bytes, rate_history)
            if should_use_video
            else None
        )
        if best is not None and best.video is not None:
            self._reconstruct_levels(encoded, best.float_headers, best.video)
        if best is None or len(best.data) < budget_bytes / 2:
            self._quant.encode(analysis, packets, bits, RateHistory())
            return
        encoded.float_headers.copy_(upload_array(best.float_headers, self.device))
        self._quant.pack_side(encoded, side, CODEC_IDS[self.name], packets)
        data = upload_array(np.frombuffer(bytearray(best.data), np.uint8), self.device)
        packets[start : start + len(data)] = data

    def decode(self, batch: Batch, packets: torch.Tensor) -> tuple[EncodedTiles, torch.Tensor]:
        encoded, checksum_errors = self._quant.decode(batch, packets)
        for payload, levels in iterate_payloads(self.name, encoded, checksum_errors, packets):
            self._decode_levels(levels, Video.read(Reader(payload), sum(map(len, levels))))
        return encoded, checksum_errors

    def require_decoder(self) -> None:
        self.engine.require_decoder()

    def close(self) -> None:
        self.engine.close()

    def _reconstruct_levels(
        self, encoded: EncodedTiles, float_headers: np.ndarray, video: Video
    ) -> None:
        """Overwrites the levels in `encoded` with those that receivers will decode."""
        try:
            self._decode_levels(
                get_level_views(encoded, fetch_arrays([encoded.headers])[0], float_headers, 0),
                video,
                is_sender=True,
            )
        except PacketError as error:
            raise EngineError(
                f"{self.engine} wrote a picture that receivers would reject. {error}"
            ) from error

    def _decode_levels(
        self, levels: list[torch.Tensor], video: Video, is_sender: bool = False
    ) -> None:
        counts = [*map(len, levels)]
        decoded = video.decode(self.engine, sum(counts), torch.int16, is_sender)
        torch.split_with_sizes_copy(decoded, counts, out=levels)

    def _can_fill_budget(self, analysis: Analysis, qp: int, budget_bits: int) -> bool:
        """Whether 8-bit samples can fill `budget_bits`, which takes enough nonzero values."""
        headers, host_curve = fetch_arrays(
            [analysis.encoded.headers, _get_rate_curve(qp, self.device)]
        )
        nonzero_count = int(
            (headers[:, c.NONZERO_ROW_COUNT] * headers[:, c.NONZERO_COLUMN_COUNT]).sum(
                dtype=np.int64
            )
        )
        return bool(nonzero_count * estimate_bits(host_curve, np.exp2(_MAX_LOG_RMS)) >= budget_bits)

    def _fit_to_budget(
        self, analysis: Analysis, qp: int, budget_bits: int, rate_history: RateHistory
    ) -> _Trial:
        """Returns the largest trial within `budget_bits`. An accurate bias needs one trial."""
        batch = analysis.encoded.batch
        value_count = int(batch.value_counts.sum())
        goal_bits = budget_bits - _MARGIN * 8 * batch.size
        slack_bits = (
            (_INITIAL_SLACK if rate_history.bias is None else _RUNNING_SLACK) * 8 * batch.size
        )
        target_bits = max(goal_bits - (rate_history.bias or 0) * value_count, goal_bits / 8)
        trials: list[_Trial] = []
        under = over = (0.0, 0.0)
        while len(trials) < _MAX_TRIALS:
            trial = self._run_trial(analysis, qp, target_bits, trials)
            if trial is None:
                break
            trials.append(trial)
            used_bits = 8 * len(trial.data)
            if budget_bits - slack_bits <= used_bits <= budget_bits:
                break
            if used_bits > budget_bits:
                over = (trial.target_bits, used_bits)
            else:
                under = (trial.target_bits, used_bits)
            target_bits = rules.estimate_next_target(goal_bits, *under, *over)

        fitting = [candidate for candidate in trials if 8 * len(candidate.data) <= budget_bits]
        best = max(fitting, key=lambda candidate: len(candidate.data), default=None)
        if best is None:
            best = self._run_trial(analysis, qp, 0.0, [])
        assert best is not None
        bias = (8 * len(best.data) - best.target_bits) / value_count
        if rate_history.bias is not None and len(trials) == 1:
            bias = rate_history.bias + _BIAS_SMOOTHING * (bias - rate_history.bias)
        rate_history.bias = bias
        return best

    def _run_trial(
        self, analysis: Analysis, qp: int, target_bits: float, previous_trials: list[_Trial]
    ) -> _Trial | None:
        """Encodes once at `target_bits`.

        Returns None if the quantiser steps equal a previous trial's, as happens at _MAX_LOG_RMS.
        """
        encoded = analysis.encoded
        device_kernels = kernels.get_kernels(self.device)
        curve = _get_rate_curve(qp, self.device)
        analysis.rate_state[:, c.TARGET_BITS] = target_bits
        device_kernels.set_steps(analysis, curve, _MAX_LOG_RMS)
        headers, float_headers, tile_statistics, host_curve = fetch_arrays(
            [encoded.headers, encoded.float_headers, analysis.tile_statistics, curve]
        )
        if any(
            np.array_equal(float_headers[:, c.STEP], candidate.float_headers[:, c.STEP])
            for candidate in previous_trials
        ):
            return None
        levels = get_level_views(encoded, headers, float_headers, 0)
        if not levels:
            return _Trial(0.0, float_headers, None, b"")
        device_kernels.quantise_tiles(analysis)
        video = Video.encode(self.engine, qp, torch.cat(levels))
        rms = (tile_statistics[:, c.GAIN] * tile_statistics[:, c.PREDICTION_RESIDUAL_RMS])[
            count_levels(headers, float_headers) > 0
        ]
        return _Trial(
            float(estimate_bits(host_curve, rms) @ [*map(len, levels)]),
            float_headers,
            video,
            video.to_bytes(),
        )


def choose_qp(bits: float) -> int:
    """Returns the highest QP whose 8-bit samples can hold `bits`, to minimise rounding error."""
    for max_bits, qp in ((2.6, 26), (4.0, 22), (5.5, 13)):
        if bits <= max_bits:
            return qp
    return 5


@functools.cache
def _get_rate_curve(qp: int, device: torch.device) -> torch.Tensor:
    """Returns the rate curve at `qp`. It rounds to nearest, as the encoder has a dead zone."""
    step = 2 ** ((qp - 4) / 6)
    return build_rate_curve(
        {rms * step: bits for rms, bits in _BITS_BY_RMS.items()}, {1: 0.5}, device
    )
