"""Encodes tensors into slots: buffers whose size sender and receiver both know in advance.

A slot holds a packet's length, the packet, and zero padding.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch

from ..config import MAX_BITS, Config
from .engines.base import describe_codec
from .format.fields import require_well_formed
from .format.packet import StoredTensor
from .rate import RateHistory
from .tensor import decompress, encode_tensor, open_encoder
from .tiling import DTYPES, MIN_COMPRESSED_VALUES

_LENGTH_BYTES = 4
# In a smaller slot, headers and scales may not fit, whatever the rate.
_MIN_SLOT_BYTES = 1024


class SlotCoder:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._bits = config.bits
        self._encoder = open_encoder(config.to_blocking_config(), device)
        self.engine_name = describe_codec(self._encoder.codec)
        self._rate_histories: defaultdict[Hashable, RateHistory] = defaultdict(RateHistory)
        self._latest: tuple[torch.Tensor, torch.Tensor] | None = None

    def compute_slot_bytes(self, tensor: torch.Tensor) -> int:
        """Returns the size of the tensor's slot, or 0 if the tensor is sent uncompressed."""
        if tensor.dtype not in DTYPES or tensor.numel() < MIN_COMPRESSED_VALUES:
            return 0
        return max(_MIN_SLOT_BYTES, math.ceil(self._bits * tensor.numel() / 8))

    def encode(self, tensor: torch.Tensor, rate_key: Hashable) -> torch.Tensor:
        """Encodes `tensor` into a slot. Tensors with the same `rate_key` share a rate bias."""
        slot = np.zeros(self.compute_slot_bytes(tensor), np.uint8)
        data = self._encode_to_fit(
            _flatten_tokens(tensor), len(slot) - _LENGTH_BYTES, self._rate_histories[rate_key]
        )
        slot_data = len(data).to_bytes(_LENGTH_BYTES, "little") + data
        slot[: len(slot_data)] = np.frombuffer(slot_data, np.uint8)
        self._latest = tensor.detach(), torch.from_numpy(slot)
        return self._latest[1].to(tensor.device)

    def decode(self, slot: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        slot_data = slot.cpu().numpy().data
        size = int.from_bytes(slot_data[:_LENGTH_BYTES], "little")
        data = slot_data[_LENGTH_BYTES : _LENGTH_BYTES + size]
        tensor = decompress(data, device=like.device, max_values=like.numel())
        require_well_formed(
            tensor.numel() == like.numel(), f"it does not have {like.numel()} values"
        )
        return tensor.view(like.shape)

    def compute_relative_error(self) -> float:
        """Returns the relative error of the last tensor encoded, by decoding its slot."""
        if self._latest is None:
            return 0.0
        original, slot = self._latest
        error = (self.decode(slot, original).double() - original).norm()
        return (error / original.double().norm()).nan_to_num(0).item()

    def _encode_to_fit(
        self, tensor: torch.Tensor, max_bytes: int, rate_history: RateHistory
    ) -> bytes:
        encoder = replace(self._encoder, bits=min(MAX_BITS, 8 * max_bytes / tensor.numel()))
        data = encode_tensor(encoder, tensor, rate_history)
        if len(data) <= max_bytes:
            return data
        # The positions of the non-finite values exceed `max_bytes`. Send an all-NaN tensor, since a
        # loss scaler only needs to see one non-finite value.
        return StoredTensor(tensor.dtype, tuple(tensor.shape), math.nan).to_bytes()


def _flatten_tokens(tensor: torch.Tensor) -> torch.Tensor:
    """Views (batch, tokens, channels) as one row per token, which gives the best prediction."""
    return tensor.flatten(0, 1) if tensor.dim() == 3 else tensor
