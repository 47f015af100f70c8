"""Elects one rank on each disk to write a framework's files, so that every disk has them all."""

import uuid
from collections import Counter
from contextlib import suppress

import torch
from fsspec.core import url_to_fs

from ..compat import distributed as compat
from ..errors import StateError
from ..network import connect, control
from ..network.store_barrier import wait_for_all_ranks

_MARKER_PREFIX = ".vcllm_writer_"
_TIMEOUT_SECONDS = 60


class WriterElection:
    """The constructor is a collective. The methods use only the job's store."""

    def __init__(self, device: torch.device) -> None:
        job = connect.create_transport(None, device)
        self._rank, self._name = job.rank, control.all_gather_text(job, uuid.uuid4().hex[:8])[0]
        self._first_local_rank = job.machines.get_local_ranks(job.rank)[0]
        self._store = compat.create_prefix_store(job.job_group, f"vcllm_comm/{self._name}")
        self._key_counts: Counter[str] = Counter()

    def elect_writer(self, directory: str, step: int) -> bool:
        """Return whether this rank writes to `directory`. Rank 0 always does, without waiting.

        Another machine's first rank does if it is the first to create this save's marker file.
        """
        if self._rank != self._first_local_rank:
            return False
        name, (file_system, path) = self._create_unique_key(f"save{step}"), url_to_fs(directory)
        marker = f"{path}/{_MARKER_PREFIX}{self._name}_{name}"
        if self._rank:
            self._store.wait([name])
        try:
            file_system.makedirs(path, exist_ok=True)
            if file_system.exists(marker):
                return False
            with file_system.open(marker, "xb"):
                pass
        except FileExistsError:
            return False
        finally:
            self._store.set(name, "")
        for entry in file_system.ls(path, detail=False):
            if _MARKER_PREFIX in entry.rpartition("/")[2] and entry != marker:
                with suppress(FileNotFoundError):
                    file_system.rm_file(entry)
        return True

    def wait_for_local_ranks(self, rank_count: int, step: int, call_name: str) -> None:
        """Raise unless `rank_count` local ranks make this call, where a collective would hang."""
        name = self._create_unique_key(f"machine{self._first_local_rank}_step{step}")
        if not wait_for_all_ranks(self._store, name, rank_count, _TIMEOUT_SECONDS):
            raise StateError(
                f"Only some ranks of this machine called {call_name}. Under local_steps each holds "
                "a part of the shared model, so call it on every rank."
            )

    def _create_unique_key(self, name: str) -> str:
        self._key_counts[name] += 1
        return f"{name}_{self._key_counts[name]}"
