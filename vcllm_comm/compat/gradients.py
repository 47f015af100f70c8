"""Inspects a gradient that may be dense, sparse or sharded, without communicating."""

import torch

from .dtensor import get_local_shard


def get_version(gradient: torch.Tensor) -> int:
    """Return the gradient's version counter, which changes with each in-place write."""
    return gradient._version


def is_zero(gradient: torch.Tensor) -> bool:
    shard = get_local_shard(gradient)
    return not (shard._values() if shard.is_sparse else shard).any()
