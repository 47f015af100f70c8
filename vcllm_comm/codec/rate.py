"""Rate control's inputs: a codec's rate curve, and the bias that persists between steps."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from ..kernels import columns

_LOG_RMS = columns.CURVE_START + np.arange(columns.CURVE_POINTS) / columns.CURVE_POINTS_PER_OCTAVE


@dataclass
class RateHistory:
    """The rate bias of a series of packets: how far recent ones exceeded the curve's estimate.

    Video stores it in bits per value, and updates it in `encode`. quant stores it as a fraction of
    the levels' bit budget, and leaves the next value on the device, in `Analysis.rate_state`, to
    avoid a host synchronisation.
    """

    bias: float | None = None


def build_rate_curve(
    bits: Mapping[float, float], roundings: Mapping[float, float], device: torch.device
) -> torch.Tensor:
    """Returns a codec's rate curve, interpolated from two tables keyed by the levels' RMS.

    `bits` holds the bits per value for Gaussian noise, starting at 0. In `roundings`, 0.5 rounds
    to the nearest level, and less leaves a dead zone around zero.
    """
    rows = [
        np.interp(_LOG_RMS, np.log2([*curve]), [*curve.values()]) for curve in (bits, roundings)
    ]
    return torch.from_numpy(np.array(rows, np.float32)).to(device)


def estimate_bits(curve: np.ndarray, rms: np.ndarray) -> np.ndarray:
    return np.interp(np.log2(rms), _LOG_RMS, curve[0])
