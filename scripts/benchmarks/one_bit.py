"""Runs DeepSpeed 0.19.6's 1-bit backend on a CPU. Bytes and loss are comparable, speed is not."""

from typing import Any, Self
from unittest import mock

import numpy as np
import torch


class _NumpyPackbits:
    """Replaces DeepSpeed's packbits op, which has no CPU build."""

    def load(self) -> Self:
        return self

    def packbits(self, values: torch.Tensor, count: int, rank: int) -> torch.Tensor:
        return torch.from_numpy(np.packbits(values.numpy() >= 0))

    def unpackbits(self, packed: torch.Tensor, count: int, rank: int) -> torch.Tensor:
        return torch.from_numpy(np.unpackbits(packed.numpy())).float().mul_(2).sub_(1)


def patch_for_cpu() -> None:
    from deepspeed.runtime.comm import compressed

    original_all_gather = compressed.dist.all_gather

    def gather_as_vector(results: Any, tensor: torch.Tensor, **options: Any) -> Any:
        """All-gather the tensor as a vector, since gloo rejects a scalar."""
        return original_all_gather(results, tensor.reshape(-1), **options)

    mock.patch.object(compressed, "PackbitsBuilder", _NumpyPackbits).start()
    mock.patch.object(compressed.dist, "all_gather", gather_as_vector).start()
