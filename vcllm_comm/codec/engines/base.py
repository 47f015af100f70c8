"""The interface of a codec. Scaling, prediction and feedback are shared by all codecs."""

from typing import Protocol

import torch

from ...kernels.batch import Analysis, Batch, EncodedTiles
from ..rate import RateHistory


class LevelCodec(Protocol):
    """Encodes an analysis into packets, and decodes packets into symbols. Thread-safe."""

    name: str
    backend: str
    device: torch.device
    max_rank: int
    """The highest rank of a tile's low-rank prediction."""
    waits_for_host: bool
    """True if encoding and decoding block the host.

    Such a codec encodes one packet at a time, on a separate thread where that helps.
    """

    def encode(
        self, analysis: Analysis, packets: torch.Tensor, bits: float, rate_history: RateHistory
    ) -> None:
        """Chooses quantiser steps at which the levels fit, and writes every byte of `packets`.

        Updates `analysis.encoded` to what receivers will decode. Raises EngineError on failure.
        """

    def decode(self, batch: Batch, packets: torch.Tensor) -> tuple[EncodedTiles, torch.Tensor]:
        """Returns the symbols, and each packet's checksum errors.

        The checksum column is final. The fingerprint column is completed when the values are
        reconstructed. Every codec must also read quant's packets, since a sender falls back to
        quant on failure.
        """

    def require_decoder(self) -> None:
        """Raises EngineError if this machine cannot decode the codec. Opens no encoder."""

    def close(self) -> None:
        """Releases encoders and decoders. The next call opens them again."""


def describe_codec(codec: LevelCodec) -> str:
    return f"{codec.backend} {codec.name}"
