"""`pack` and `unpack`: a model's files to one archive, and back."""

import json
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import torch

from ..codec.heuristics import is_table_like
from ..codec.tensor import open_encoder
from ..config import Config
from ..kernels.transfers import to_memoryview
from ..parameters import check_patterns
from . import bit_allocation, safetensors_file, sources
from .archive import CHUNK_BYTES, MANIFEST, VERSION, Archive
from .atomic_write import write_atomically
from .bit_allocation import Sensitivity
from .safetensors_file import TensorEntry
from .selection import compress_weight, should_compress

if TYPE_CHECKING:
    from tqdm import tqdm

ProgressFactory = Callable[..., "tqdm"]
"""Creates a `tqdm` bar from a stage's `desc` and `total`, in bytes of the unpacked model."""
SensitivityFunction = Callable[[], Mapping[str, Sensitivity]]
"""Returns the sensitivities of a model's matrices, by name."""


def pack_model(
    source: Path,
    target: Path,
    config: Config,
    device: torch.device,
    progress: ProgressFactory,
    measure: SensitivityFunction = dict,
) -> int:
    """Pack `source` into `target`, and return the unpacked size in bytes.

    Bits are allocated by sensitivity among the matrices that `measure` returns.
    """
    files, entries = sources.scan_source(source)
    check_patterns(
        config.exclude, [entry.name for file_entries in entries.values() for entry in file_entries]
    )

    size = sum(path.stat().st_size for path in files.values())
    with (
        write_atomically(target) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
        ExitStack() as exit_stack,
    ):
        encoder = _WeightEncoder(config, device, measure())
        encoder.allocate_bits(
            {files[name]: file_entries for name, file_entries in entries.items()}, progress
        )
        bar = exit_stack.enter_context(progress(desc="Packing", total=size))
        manifest_files = []
        for name, path in files.items():
            with path.open("rb") as file:
                non_tensor_bytes = path.stat().st_size - sum(
                    entry.size for entry in entries.get(name, ())
                )
                is_text = name in entries or name.endswith((".json", ".txt"))
                parts = [
                    _write_uncompressed_part(
                        archive, file, non_tensor_bytes, bar, should_deflate=is_text
                    )
                ]
                for entry in entries.get(name, ()):
                    start = file.tell()
                    is_compressible = encoder.should_compress(entry)
                    if is_compressible and not is_table_like(weight := _read_tensor(file, entry)):
                        parts.append(
                            _write_compressed_part(
                                archive, entry, encoder.encode(path, entry, weight)
                            )
                        )
                        bar.update(entry.size)
                    else:
                        file.seek(start)
                        # Older models save their attention masks, which are large and regular.
                        is_mask = is_compressible or entry.dtype_name in ("BOOL", "U8")
                        parts.append(
                            _write_uncompressed_part(
                                archive, file, entry.size, bar, should_deflate=is_mask
                            )
                        )
            manifest_files.append({"name": name, "parts": parts})
        manifest = {"format": VERSION, "bits": config.bits, "is_folder": source.is_dir()}
        archive.writestr(
            MANIFEST, json.dumps(manifest | {"files": manifest_files}), zipfile.ZIP_DEFLATED
        )
    return size


def unpack_model(
    source: Path, target: Path, device: torch.device, progress: ProgressFactory
) -> int:
    with (
        Archive(source) as archive,
        write_atomically(target) as temporary_path,
        ExitStack() as exit_stack,
    ):
        size = sum(part.size for parts in archive.files.values() for part in parts)
        bar = exit_stack.enter_context(progress(desc="Unpacking", total=size))
        for name, parts in archive.files.items():
            path = temporary_path / name if archive.is_directory else temporary_path
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                for chunk in (
                    c for part in parts for c in archive.iterate_unpacked_chunks(part, device)
                ):
                    bar.update(file.write(chunk))
    return size


class _WeightEncoder:
    def __init__(
        self, config: Config, device: torch.device, sensitivities: Mapping[str, Sensitivity]
    ) -> None:
        self._config = config
        self._device = device
        self._sensitivities = sensitivities
        self._codec = open_encoder(config, device).codec
        self._tile_bits: dict[tuple[Path, str], np.ndarray] = {}

    def should_compress(self, entry: TensorEntry) -> bool:
        return should_compress(entry.name, entry.shape, entry.dtype, self._config.exclude)

    def allocate_bits(
        self, files: Mapping[Path, list[TensorEntry]], progress: ProgressFactory
    ) -> None:
        """Trial-encode each matrix of known sensitivity, and allocate bits by the tiles' costs."""
        total = sum(
            e.size
            for file_entries in files.values()
            for e in file_entries
            if self._has_sensitivity(e)
        )
        if not total:
            return
        bar = progress(desc="Allocating bits", total=total)
        trials = {}
        for path, entries in files.items():
            with path.open("rb") as file:
                safetensors_file.read_header(file)
                for entry in entries:
                    if not self._has_sensitivity(entry):
                        file.seek(entry.size, os.SEEK_CUR)
                        continue
                    weight = _read_tensor(file, entry)
                    if bit_allocation.can_allocate_bits(weight) and not is_table_like(weight):
                        trials[path, entry.name] = bit_allocation.run_trial_encoding(
                            self._codec, weight, self._sensitivities[entry.name], self._config.bits
                        )
                    bar.update(entry.size)
        bar.close()
        self._tile_bits = bit_allocation.allocate_bits(trials, self._config.bits)

    def encode(self, path: Path, entry: TensorEntry, weight: torch.Tensor) -> bytes:
        if (bits := self._tile_bits.get((path, entry.name))) is None:
            return compress_weight(weight.to(self._device), self._config)
        return bit_allocation.encode_matrix(
            self._codec, weight, self._sensitivities[entry.name], bits
        )

    def _has_sensitivity(self, entry: TensorEntry) -> bool:
        shape = tuple(map(len, self._sensitivities.get(entry.name, ())))
        return self.should_compress(entry) and shape == entry.shape


def _write_uncompressed_part(
    archive: zipfile.ZipFile, file: IO[bytes], size: int, bar: "tqdm", should_deflate: bool
) -> dict[str, Any]:
    name = str(len(archive.filelist))
    info = zipfile.ZipInfo(name)
    info.compress_type = zipfile.ZIP_DEFLATED if should_deflate else zipfile.ZIP_STORED
    with archive.open(info, "w", force_zip64=size >= 1 << 30) as member:
        _copy_bytes(file, member, size, bar)
    return {"member": name, "size": size, "is_coded": False}


def _read_tensor(file: IO[bytes], entry: TensorEntry) -> torch.Tensor:
    tensor = torch.empty(entry.shape, dtype=entry.dtype)
    if file.readinto(to_memoryview(tensor)) != entry.size:  # type: ignore[attr-defined]
        raise EOFError(f"{entry.name} is truncated")
    return tensor


def _write_compressed_part(
    archive: zipfile.ZipFile, entry: TensorEntry, data: bytes
) -> dict[str, Any]:
    name = str(len(archive.filelist))
    archive.writestr(zipfile.ZipInfo(name), data)
    return {"member": name, "size": entry.size, "is_coded": True}


def _copy_bytes(source: IO[bytes], target: IO[bytes], size: int, bar: "tqdm") -> None:
    while size > 0:
        if not (chunk := source.read(min(size, CHUNK_BYTES))):
            raise EOFError("a file is truncated")
        size -= target.write(chunk)
        bar.update(len(chunk))
