"""`register`, for a training loop that uses Hugging Face Accelerate."""

from .trainers.accelerate import register

__all__ = ["register"]
