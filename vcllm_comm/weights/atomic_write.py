"""Creates a file or directory atomically, and never overwrites an existing one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path. Rename it to `target` on success, and remove it on an exception."""
    if os.path.lexists(target):
        raise FileExistsError(f"{target} exists already. Remove it, or choose another name.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {target.parent}. Create it first.")
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as directory:
        temporary_path = Path(directory, "draft")
        yield temporary_path
        for path in (temporary_path, *temporary_path.rglob("*")):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        # Reserve `target`. This raises if another process has created it since the first check.
        if temporary_path.is_dir():
            target.mkdir(exist_ok=False)
        else:
            target.touch(exist_ok=False)
        try:
            temporary_path.replace(target)
        finally:
            # If the rename failed, remove the reservation.
            if temporary_path.is_dir():
                target.rmdir()
            elif temporary_path.exists():
                target.unlink()
