"""Each slice's step scale, from 0 for plain averaging to 1 for the full outer step.

docs/design.md derives the rule.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from ...codec.matrices import infer_matrix_shape
from ...exchange.plan import Tensors, TensorSpec

STEP_SCALE_DTYPE = np.dtype([("scale", "<f4"), ("cooldown_syncs", "u1"), ("is_measured", "?")])
"""A slice's step scale, the number of syncs for which it must stay zero, and whether it comes from
a measured overshoot."""

SAMPLE_COUNT = 4096
"""The maximum number of values in a slice's update direction."""

# A direction spans about ten updates, so an oscillation over several syncs counts as overshoot too.
_DIRECTION_DECAY = 0.9
# A step may pass the minimum along its direction by this fraction of the distance to it.
_TARGET_OVERSHOOT = 0.1
_MAX_GAIN_FACTOR = 3.0
_ASCENT_GAIN_FACTOR = 0.5
_MAX_ADAPTER_RANK = 128
_INITIAL_ADAPTER_SCALE = 0.25
# Compression delivers an edit over several syncs. After this many bits per value, little remains.
_COOLDOWN_BITS = 6


def create_initial_scales(specs: Sequence[TensorSpec]) -> np.ndarray:
    """Scales start at 1, since plain averaging does badly in a model's decisive first syncs.

    Low-rank adapters start lower: they learn most before their first sync, and a full step would
    overshoot.
    """
    rows = []
    for spec in specs:
        short_side, long_side = sorted(infer_matrix_shape(spec.shape))
        is_adapter = 1 < short_side <= min(_MAX_ADAPTER_RANK, long_side / 8)
        rows.append((_INITIAL_ADAPTER_SCALE if is_adapter else 1, 0, False))
    return np.array(rows, STEP_SCALE_DTYPE)


def sample_tensors(tensors: Tensors) -> np.ndarray:
    """Return a row of evenly spaced values for each tensor, zero-padded to `SAMPLE_COUNT`."""
    rows = np.zeros((len(tensors), SAMPLE_COUNT), np.float32)
    samples = [tensor.view(-1)[:: _compute_stride(tensor.numel())] for tensor in tensors.values()]
    if samples:
        host_samples = torch.cat(samples).cpu().split([*map(len, samples)])
        for row, sample in zip(rows, host_samples, strict=True):
            row[: len(sample)] = sample.numpy()
    return rows


def _compute_stride(size: int) -> int:
    """A stride that is coprime with `size` visits every column."""
    return next(n for n in itertools.count(-(-size // SAMPLE_COUNT)) if math.gcd(n, size) == 1)


def accumulate_directions(
    directions: np.ndarray, update_samples: np.ndarray, step_scales: np.ndarray
) -> np.ndarray:
    is_active = step_scales["cooldown_syncs"] == 0
    return (_DIRECTION_DECAY * directions + update_samples) * is_active[:, None]


def adapt_scales(
    step_scales: np.ndarray,
    projections_before: np.ndarray,
    projections_after: np.ndarray,
    full_gain: float,
) -> np.ndarray:
    """Rescale each gain by the secant through the projections before and after the last step.

    A projection is the inner product of the mean pseudo-gradient with the update direction that
    followed that step.
    """
    with np.errstate(all="ignore"):
        step_fraction = 1 - projections_after / projections_before
    target_fraction = 1 + _TARGET_OVERSHOOT
    factor = target_fraction / np.fmax(step_fraction, target_fraction / _MAX_GAIN_FACTOR)
    factor = np.select(
        [projections_before > 0, projections_before < 0], [factor, _ASCENT_GAIN_FACTOR], 1
    )
    gain_range = max(1.0, full_gain - 1)
    gain = (1 + gain_range * step_scales["scale"].astype(float)) * factor
    result = step_scales.copy()
    result["is_measured"] = projections_before != 0
    result["scale"] = ((gain - 1) / gain_range).clip(0, 1)
    return result


def apply_cooldown(
    step_scales: np.ndarray, is_edited: np.ndarray, is_stepped: np.ndarray, bits: float
) -> np.ndarray:
    """Set the scale to zero for slices that a script edited, or that no optimizer step changed."""
    result = step_scales.copy()
    remaining_syncs = np.maximum(step_scales["cooldown_syncs"].astype(int) - 1, ~is_stepped)
    syncs_after_edit = 1 + math.ceil(_COOLDOWN_BITS / bits)
    result["cooldown_syncs"] = np.where(is_edited, syncs_after_edit, remaining_syncs)
    result["scale"] *= result["cooldown_syncs"] == 0
    result["is_measured"] &= result["cooldown_syncs"] == 0
    return result
