"""Selects which of a model's tensors to compress, and compresses them."""

from collections.abc import Sequence

import torch

from ..codec.encoder import CENTRED
from ..codec.tensor import encode_tensor, open_encoder
from ..config import Config
from ..exchange.plan import TensorSpec, select_compressed_specs


def should_compress(
    name: str, shape: tuple[int, ...], dtype: torch.dtype | None, exclude: Sequence[str]
) -> bool:
    """Whether to compress a tensor. Never a vector: norm scales etc. are small and sensitive."""
    is_vector = sum(side > 1 for side in shape) < 2
    return bool(
        dtype
        and not is_vector
        and select_compressed_specs([TensorSpec(name, shape, dtype)], exclude)
    )


def compress_weight(weight: torch.Tensor, config: Config) -> bytes:
    """Like `compress` with relative noise, but with one tile per part, for decoding in bands."""
    return encode_tensor(open_encoder(config, weight.device, CENTRED), weight, max_tiles=1)
