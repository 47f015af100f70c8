"""`CompressionCallback`, for PyTorch Lightning."""

from .trainers.lightning_callback import CompressionCallback

__all__ = ["CompressionCallback"]
