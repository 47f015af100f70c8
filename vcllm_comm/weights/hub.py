"""Fetches a model from the Hugging Face Hub by its name."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from ..errors import ConfigError

# A repository often duplicates the weights in subdirectories and in other formats.
_DOWNLOAD_PATTERNS = [
    "model*.safetensors",
    "*.json",
    "*.txt",
    "*.model",
    "*.jinja",
    "*.md",
    "LICENSE*",
]


@contextmanager
def resolve_model_path(source: str) -> Iterator[Path]:
    """Yield `source` as a path if it exists or is not a valid Hub name, or else download it."""
    if Path(source).exists() or not re.fullmatch(
        r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors)", source
    ):
        yield Path(source)
        return
    try:
        from huggingface_hub import snapshot_download

        cache_directory = Path(
            snapshot_download(source, allow_patterns=_DOWNLOAD_PATTERNS, ignore_patterns=["*/*"])
        )
    except Exception as error:  # The Hub client and its HTTP library raise many exception types.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"{source} is not a local path, and downloading it from the Hugging Face Hub failed "
            f"({cause}). Check the name. "
            "Downloads need the hf extra, and a gated model needs `hf auth login`."
        ) from error
    # The cache may also hold files that other programs have fetched.
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, Path(source).name)
        directory.mkdir()
        for path in cache_directory.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in _DOWNLOAD_PATTERNS):
                (directory / path.name).symlink_to(path)
        yield directory
