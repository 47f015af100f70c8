"""Lists the files of a model that is to be packed, and checks that they are complete."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from ..errors import ConfigError
from . import safetensors_file
from .safetensors_file import TensorEntry


def scan_source(source: Path) -> tuple[dict[str, Path], dict[str, list[TensorEntry]]]:
    """Return every file by its name relative to `source`, and each safetensors file's entries."""
    files = _list_files(source)
    entries = {
        name: _read_entries(path) for name, path in files.items() if _is_weight_file(source, path)
    }
    if not entries:
        raise ConfigError(
            f"{source} contains no .safetensors file. Save the model with save_pretrained first."
        )
    if "config.json" in files and b'"quantization_config"' in files["config.json"].read_bytes():
        raise ConfigError(
            f"{source} is quantised already, and compressing its scales would corrupt it. "
            "Pack the unquantised model instead."
        )
    _require_every_shard(files, entries)
    return files, entries


def _list_files(source: Path) -> dict[str, Path]:
    """Return the files by relative name. Skip hidden directories, such as .git and .cache."""
    if source.is_file():
        return {source.name: source}
    if not source.is_dir():
        raise FileNotFoundError(f"There is no {source}. Name a .safetensors file or a directory.")

    def raise_error(error: OSError) -> None:
        raise error

    files: dict[str, Path] = {}
    for directory, subdirectories, names in os.walk(source, onerror=raise_error, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        paths = (Path(directory, name) for name in names)
        files |= {path.relative_to(source).as_posix(): path for path in paths}
    return dict(sorted(files.items()))


def _require_every_shard(files: dict[str, Path], entries: dict[str, list[TensorEntry]]) -> None:
    """Raise ConfigError if a shard or tensor is missing, as after an interrupted download."""
    expected_tensors: dict[str, set[str]] = defaultdict(set)
    for name, path in files.items():
        if match := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", name):
            stem, _, suffix, shard_count = match.groups()
            # A few models number their shards from zero.
            first_number = 0 if f"{stem}00000{suffix}" in files else 1
            for number in range(first_number, int(shard_count) + first_number):
                expected_tensors.setdefault(f"{stem}{number:05}{suffix}", set())
        if name.endswith(".json") and ".safetensors.index." in name:
            try:
                for tensor, shard in json.loads(path.read_bytes())["weight_map"].items():
                    expected_tensors[PurePosixPath(name).parent.joinpath(shard).as_posix()].add(
                        tensor
                    )
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise ConfigError(f"{path} is corrupt. Download or save it again.") from error
    for shard, tensors in expected_tensors.items():
        if shard not in entries:
            raise ConfigError(f"The model's shard {shard} is missing. Download or save it again.")
        if missing_tensors := tensors - {entry.name for entry in entries[shard]}:
            raise ConfigError(
                f"{shard} lacks {min(missing_tensors)}, which the model's index assigns to it. "
                "Download or save the model again."
            )


def _is_weight_file(source: Path, path: Path) -> bool:
    return path == source or path.suffix == ".safetensors"


def _read_entries(path: Path) -> list[TensorEntry]:
    try:
        with path.open("rb") as file:
            entries = safetensors_file.read_header(file)
            header_size = file.tell()
        if header_size + sum(entry.size for entry in entries) != path.stat().st_size:
            raise ValueError("its size does not match its header")
    except ValueError as error:
        raise ConfigError(f"Cannot pack {path}: {error}. Download or save it again.") from error
    return entries
