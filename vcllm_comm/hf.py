"""Hugging Face transformers: a callback for Trainer, packed models, and a compressed cache."""

try:
    from transformers.utils.versions import require_version

    require_version("transformers>=5.27")
except ImportError as error:
    raise ImportError(
        "vcllm_comm.hf needs transformers 5.27 or later: pip install 'transformers>=5.27'"
    ) from error

from .inference.cache import CompressedCache
from .inference.packed import load_packed, load_tokenizer
from .trainers.hf_callback import CompressionCallback

__all__ = ["CompressedCache", "CompressionCallback", "load_packed", "load_tokenizer"]
