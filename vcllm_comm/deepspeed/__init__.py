"""The DeepSpeed plugin. Importing it does not import DeepSpeed."""

from .activation import enable, initialize
from .backend import CompressedBackend

__all__ = ["CompressedBackend", "enable", "initialize"]
