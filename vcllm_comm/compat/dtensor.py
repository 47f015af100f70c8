"""A DTensor's local shard and its offset. A plain tensor counts as a single shard."""

from typing import Any

import torch


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def get_local_shard(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor).data


def get_shard_offset(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.__create_chunk_list__()[0].offsets) if is_sharded(tensor) else ()
