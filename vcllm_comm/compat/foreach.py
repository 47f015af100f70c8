"""In-place arithmetic on lists of tensors, in a few kernel launches. A list may be empty."""

from collections.abc import Sequence

import torch

TensorSequence = Sequence[torch.Tensor]


def copy(targets: TensorSequence, sources: TensorSequence) -> None:
    """Copy one pair of dtypes at a time: on CUDA, some releases assume the first target's dtype."""
    for dtypes in {
        (target.dtype, source.dtype) for target, source in zip(targets, sources, strict=True)
    }:
        pairs = [
            (target, source)
            for target, source in zip(targets, sources, strict=True)
            if (target.dtype, source.dtype) == dtypes
        ]
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def add(targets: TensorSequence, sources: TensorSequence, alpha: float = 1) -> None:
    if targets:
        torch._foreach_add_([*targets], [*sources], alpha=alpha)


def multiply(targets: TensorSequence, factor: float | Sequence[float]) -> None:
    if targets and factor != 1:
        torch._foreach_mul_([*targets], factor if isinstance(factor, float | int) else [*factor])


def compute_norms(tensors: TensorSequence, device: torch.device) -> torch.Tensor:
    """Return each tensor's norm, in fp32 or wider."""
    if not tensors:
        return torch.zeros(0, device=device)
    has_float64 = any(tensor.dtype == torch.float64 for tensor in tensors)
    dtype = torch.float64 if has_float64 else torch.float32
    return torch.stack(torch._foreach_norm([*tensors], 2, dtype=dtype))
