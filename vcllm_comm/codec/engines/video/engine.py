"""The interface of a video engine, which turns 8-bit frames into bitstreams and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

FrameShape = tuple[int, int]
"""Height and width."""

GREY = 128
"""The sample that stands for zero, and that fills the chroma planes."""

MAX_DECODER_SHAPES = 3
"""The maximum frame shapes to cache decoders for. Packets set the shape, so it needs a limit."""


class VideoEngine(ABC):
    """An intra-only, constant-QP coder. Thread-safe."""

    backend: str
    frame_shape: FrameShape
    """The frame size that `encode` takes. `decode` accepts any engine's size."""

    def __init__(self, codec: str, device: torch.device) -> None:
        self.codec = codec
        self.device = device

    def __str__(self) -> str:
        return f"{self.backend} {self.codec}"

    @abstractmethod
    def encode(self, frames: torch.Tensor, qp: int) -> list[bytes]:
        """Encodes uint8 frames (count, height, width) as one self-contained Annex-B picture each.

        Raises EngineError if the encoder fails.
        """

    @abstractmethod
    def decode(self, pictures: Sequence[bytes], shape: FrameShape) -> torch.Tensor:
        """Return the pictures' luma as new uint8 frames on `device`.

        Raises PacketError if a picture is unreadable or not of this shape.
        """

    def reconstruct(self, pictures: Sequence[bytes]) -> torch.Tensor:
        """Returns the decoded frames of pictures that `encode` has just returned.

        By default this decodes them. NVENC can report its own reconstruction, but copies it on
        the default stream, where it would wait for the backward pass.
        """
        return self.decode(pictures, self.frame_shape)

    @abstractmethod
    def require_decoder(self) -> None:
        """Raises EngineError if this machine cannot decode the codec."""

    @abstractmethod
    def close(self) -> None:
        """Release encoders and decoders. The next call opens them again."""

    def _check_frames(self, frames: torch.Tensor) -> None:
        if frames.dtype != torch.uint8 or frames.shape[1:] != self.frame_shape:
            raise ValueError(
                f"{self} encodes uint8 frames of {self.frame_shape}, "
                f"not {frames.dtype} of {tuple(frames.shape[1:])}."
            )


def map_in_threads[T](function: Callable[[int], T], count: int, thread_count: int) -> list[T]:
    if min(thread_count, count) <= 1:
        return [function(index) for index in range(count)]
    # A pool per call leaves no threads to outlive the program, or to be lost in a forked child.
    with ThreadPoolExecutor(thread_count, "vcllm-frames") as pool:
        return list(pool.map(function, range(count)))
