"""Reads packed models, in the format that docs/formats.md specifies."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

import torch

from ..codec.tensor import decompress
from ..errors import PacketError
from ..kernels.transfers import to_memoryview

VERSION = 1
MANIFEST = "vcllm.json"
CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class ArchivePart:
    """A byte range of an unpacked file: its header, one tensor, or a whole file with no tensors."""

    member: str
    size: int
    is_compressed: bool


class Archive:
    """An open packed model. Any corruption or format error raises PacketError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._verified_parts: set[ArchivePart] = set()
        self._file = path.open("rb")
        try:
            with self.convert_read_errors():
                self._zip = zipfile.ZipFile(self._file)
                manifest = self._read_manifest()
                self.is_directory = bool(manifest["is_folder"])
                self.files = {
                    _validate_relative_path(file_entry["name"]): [
                        *map(_parse_part, file_entry["parts"])
                    ]
                    for file_entry in manifest["files"]
                }
                if not self.files:
                    raise ValueError("it lists no file")
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def compute_checksum(self) -> int:
        """Return a CRC-32 of the members' CRCs, which identifies the archive's contents."""
        return zlib.crc32(repr([member.CRC for member in self._zip.infolist()]).encode())

    @contextmanager
    def convert_read_errors(self) -> Iterator[None]:
        """Convert any Exception to PacketError, since zipfile raises many types on corruption."""
        with self.add_path_to_errors():
            try:
                yield
            except PacketError:
                raise
            except Exception as error:
                cause = str(error) or type(error).__name__
                raise PacketError(
                    f"it is corrupt, or not a packed model ({cause}). Copy or pack it again."
                ) from error

    @contextmanager
    def add_path_to_errors(self) -> Iterator[None]:
        """Add the archive's path to the message of a PacketError."""
        try:
            yield
        except PacketError as error:
            raise PacketError(f"Cannot unpack {self.path}: {error}") from error.__cause__

    def read_stored_bytes(self, part: ArchivePart) -> bytes:
        """Return the stored bytes of `part`, after verifying their checksum."""
        return b"".join(self._iterate_stored_chunks(part))

    def iterate_unpacked_chunks(
        self, part: ArchivePart, device: torch.device
    ) -> Iterator[bytes | memoryview]:
        """Yield the unpacked bytes of `part`, decoding on `device` if it is compressed."""
        if not part.is_compressed:
            yield from self._iterate_stored_chunks(part)
            return
        data = self.read_stored_bytes(part)
        with self.add_path_to_errors():
            tensor = decompress(data, device=device, max_values=part.size // 2)
            if tensor.nbytes != part.size:
                raise PacketError(
                    f"a tensor has {tensor.nbytes} bytes, expected {part.size}. Pack it again."
                )
        yield to_memoryview(tensor)

    def verify_unread_parts(self) -> None:
        """Verify the checksum of each part that has not been read yet."""
        for part in {
            part for parts in self.files.values() for part in parts
        } - self._verified_parts:
            for _ in self._iterate_stored_chunks(part):
                pass

    def _iterate_stored_chunks(self, part: ArchivePart) -> Iterator[bytes]:
        with self.convert_read_errors():
            if not part.is_compressed and self._zip.getinfo(part.member).file_size != part.size:
                raise ValueError(
                    f"member {part.member!r} does not have the expected {part.size} bytes"
                )
            with self._zip.open(part.member) as member:
                yield from iter(lambda: member.read(CHUNK_BYTES), b"")
        self._verified_parts.add(part)

    def _read_manifest(self) -> dict[str, Any]:
        if MANIFEST not in self._zip.namelist():
            raise ValueError(f"it has no {MANIFEST}")
        manifest = json.loads(self._zip.read(MANIFEST))
        if manifest["format"] != VERSION:
            raise PacketError(
                f"it has format {manifest['format']}, and this vcllm-comm reads {VERSION}. "
                "Upgrade it."
            )
        return manifest


def _parse_part(part_entry: dict[str, Any]) -> ArchivePart:
    return ArchivePart(
        str(part_entry["member"]), int(part_entry["size"]), bool(part_entry["is_coded"])
    )


def _validate_relative_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"it names {name!r}, which is outside its directory")
    return path
