"""Varies the data order by machine under a coordinator, where all have the same ranks and seed."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler

from ..compat.patching import PatchSet

_index_offset = 0


def apply_seed(seed: int) -> None:
    """Shift shuffled indices and the global generators by `seed`, which is one per machine."""
    global _index_offset
    _index_offset = seed
    patch_samplers()
    torch.manual_seed((torch.initial_seed() + seed) % (1 << 63))
    np.random.seed(np.random.randint(1 << 31) + seed)
    random.seed(random.getrandbits(31) + seed)


@functools.cache
def patch_samplers() -> None:
    """Patch the samplers early: a script's first epoch may begin before its model is registered."""
    patches = PatchSet()
    patches.wrap_method(RandomSampler, "__iter__", _iterate_random_sampler)
    patches.wrap_method(DistributedSampler, "__iter__", _iterate_distributed_sampler)


def _iterate_random_sampler(original: Callable[..., Iterator[int]], sampler: Any) -> Iterator[int]:
    return _add_index_offset(original(sampler), len(sampler.data_source))


def _iterate_distributed_sampler(
    original: Callable[..., Iterator[int]], sampler: Any
) -> Iterator[int]:
    return _add_index_offset(original(sampler), len(sampler.dataset) if sampler.shuffle else 0)


def _add_index_offset(indices: Iterator[int], size: int) -> Iterator[int]:
    """Add `_index_offset` modulo `size` as each index is read, unless `size` is 0."""
    return ((index + _index_offset) % size if size else index for index in indices)
