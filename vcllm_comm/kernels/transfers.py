"""Moves small arrays between a GPU and the host."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

_NUMPY_DTYPES = {torch.float32: np.float32, torch.int32: np.int32}


def fetch_arrays(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    """Copies tensors to NumPy arrays with one GPU sync. Rows must be whole 32-bit words."""
    if not tensors:
        return []
    words = [tensor.view(torch.int32).view(-1) for tensor in tensors]
    data = torch.cat(words).cpu().numpy()
    ends = accumulate(tensor_words.numel() for tensor_words in words)
    return [
        data[end - tensor_words.numel() : end]
        .view(_NUMPY_DTYPES[tensor.dtype])
        .reshape(tensor.shape)
        for tensor, tensor_words, end in zip(tensors, words, ends, strict=True)
    ]


def upload_array(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copies an array to `device`, through pinned memory so that the host does not wait."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def get_current_stream(tensor: torch.Tensor) -> torch.cuda.Stream | None:
    """Returns the current stream of `tensor`'s GPU, or None if it is not a CUDA tensor."""
    return torch.cuda.current_stream(tensor.get_device()) if tensor.is_cuda else None


def to_memoryview(tensor: torch.Tensor) -> memoryview:
    """Returns a tensor's bytes: a view if it is contiguous and on the CPU, and otherwise a copy."""
    # A tensor of one value counts as contiguous with any stride, but `view` requires stride 1.
    values = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return values.view(torch.uint8).cpu().numpy().data
