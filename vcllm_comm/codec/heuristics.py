"""Classifies a tensor by its values, since a file or state dict does not record its role."""

import torch
from torch.nn import functional

_SAMPLED_ROWS = 128
_SAMPLED_COLUMNS = 2048
_SAMPLED_VALUES = 1 << 22
# Rows of trained weights have a mean squared cosine of about 0.001, and gradients' of about 0.1.
_MAX_ROW_SIMILARITY = 0.01
# Below this standard deviation of log2 of the line norms, relative noise is effectively even.
_MIN_LOG_NORM_STD = 0.25
# Relative noise is largest on an isolated outlier: a value above this fraction of the norm.
_MAX_PEAK_FRACTION = 0.5
_MAX_DISTINCT_TABLE_VALUES = 64
_MIN_ISOLATED_ZERO_FRACTION = 0.01
_MIN_AUTOCORRELATION = 0.7


def is_weight_like(tensor: torch.Tensor) -> bool:
    """Whether a matrix's row or column norms vary, and its rows are nearly orthogonal."""
    if tensor.dim() < 2 or min(len(tensor), tensor.numel() // len(tensor)) < _SAMPLED_ROWS // 4:
        return False
    rows = tensor.detach()[:: max(1, len(tensor) // _SAMPLED_ROWS)][:_SAMPLED_ROWS]
    rows = rows.flatten(1)[:, :_SAMPLED_COLUMNS].cpu().double()
    if not (rows.isfinite().all() and rows.any(0).all() and rows.any(1).all()):
        return False
    if rows.abs().max() > _MAX_PEAK_FRACTION * rows.norm():
        return False
    log_norm_std = max(rows.norm(dim=axis).log2().std() for axis in (0, 1))
    rows = functional.normalize(rows, dim=1, eps=1e-300)
    rows = functional.normalize(functional.normalize(rows - rows.mean(0), dim=0), dim=1)
    row_count, width = rows.shape
    row_similarity = ((rows @ rows.T).square().sum() - row_count) / (
        row_count * (row_count - 1)
    ) - 1 / width
    return bool(log_norm_std > _MIN_LOG_NORM_STD and row_similarity < _MAX_ROW_SIMILARITY)


def is_table_like(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a mask, lookup table or pruned weight, which noise would corrupt.

    Masks have few distinct values, or infinite ones. Pruned weights have isolated zeros. Position
    tables change little from one row or column to the next.
    """
    values = tensor.detach().squeeze()
    if not values.isfinite().all():
        return True
    matrix = values.flatten(1)
    sampled_rows = matrix[:: max(1, matrix.numel() // _SAMPLED_VALUES)]
    is_zero = sampled_rows == 0
    is_isolated_zero = is_zero & ~is_zero.all(0) & ~is_zero.all(1, keepdim=True)
    if is_isolated_zero.float().mean() > _MIN_ISOLATED_ZERO_FRACTION:
        return True
    sample = sampled_rows.flatten()[:: sampled_rows.numel() // 4096 | 1]
    if len(sample.unique()) <= _MAX_DISTINCT_TABLE_VALUES:
        return bool(matrix.min() < matrix.max())
    block = matrix[: max(2, _SAMPLED_VALUES // matrix.shape[1])].float()
    return values.dim() == 2 and any(_is_smooth(view) for view in (block, block.T))


def _is_smooth(matrix: torch.Tensor) -> bool:
    if len(matrix) < _SAMPLED_ROWS // 4:
        return False
    centred = matrix - matrix.mean(0)
    return bool((centred[1:] * centred[:-1]).sum() > _MIN_AUTOCORRELATION * centred.square().sum())
