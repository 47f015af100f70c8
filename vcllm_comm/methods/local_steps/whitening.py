"""Equalizes a matrix's singular values, so that the outer step can be large in weak directions."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from ...compat import foreach

# Muon's Newton-Schulz coefficients. Each iteration of this odd polynomial raises small singular
# values, and keeps the rest near 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ITERATION_COUNT = 4
# Above this many rows, singular values span a wider range and need one more iteration.
_LARGE_ROW_COUNT = 256
# At this step scale or above, a matrix is fully whitened.
_FULL_WHITENING_SCALE = 0.25
_MAX_BATCH_VALUES = 1 << 23


def boost_matrices(
    matrices: Sequence[torch.Tensor], step_scales: Sequence[float], boost: float
) -> None:
    """Replace each matrix with up to `boost` times its whitened copy, according to its step scale.

    As the scale falls, the gain is reduced before the whitening, since whitening also damps the
    directions that overshoot.
    """
    by_shape = defaultdict(list)
    for matrix, scale in zip(matrices, step_scales, strict=True):
        if scale:
            wide_matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
            by_shape[wide_matrix.shape].append((wide_matrix, scale))
    for shape, entries in by_shape.items():
        batch_size = max(1, _MAX_BATCH_VALUES // shape.numel())
        for start in range(0, len(entries), batch_size):
            targets, scales = zip(*entries[start : start + batch_size], strict=True)
            whitened = whiten_matrices(torch.stack(targets)).unbind()
            fractions = [min(1.0, scale / _FULL_WHITENING_SCALE) for scale in scales]
            gains = [1 + scale * (boost - 1) for scale in scales]
            foreach.multiply(
                whitened, [fraction * gain for fraction, gain in zip(fractions, gains, strict=True)]
            )
            foreach.multiply(targets, [1 - fraction for fraction in fractions])
            foreach.add(targets, whitened)


def whiten_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Project each matrix in a batch of wide matrices on its orthogonalized copy.

    The projection never has a larger norm than the matrix, or a negative inner product with it.
    """
    tiny = torch.finfo(matrices.dtype).tiny
    basis = matrices / matrices.abs().amax((1, 2), keepdim=True).clamp_(min=tiny)
    gram = basis @ basis.mT
    # The Gram matrix's norm bounds the largest singular value more tightly than the matrix's does.
    bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp_(min=1)
    dtype = torch.bfloat16 if _has_native_bfloat16(matrices.device) else matrices.dtype
    basis = basis.div_(bound.sqrt()).to(dtype)
    gram = gram.div_(bound).to(dtype)
    for iteration in range(_ITERATION_COUNT + (matrices.shape[1] > _LARGE_ROW_COUNT)):
        if iteration:
            gram = basis @ basis.mT
        powers = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        basis = torch.baddbmm(basis, powers, basis, beta=_LINEAR)
    basis = basis.to(matrices.dtype)
    inner_product = (basis * matrices).sum((1, 2), keepdim=True)
    squared_norm = (basis * basis).sum((1, 2), keepdim=True)
    return basis.mul_(inner_product / squared_norm.clamp_(min=tiny))


def _has_native_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
