"""A coordinator and machines as separate processes, which can be killed or suspended."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch

from vcllm_comm import cli

from .ranks import start_fork_server

TOKEN = "a secret for tests"
Row = dict[str, Any]


class Process:
    """Runs `function(report, *arguments)`. Each call of `report` adds a row with its keywords."""

    def __init__(
        self, path_stem: Path, token: str, function: Callable[..., None], *arguments: Any
    ) -> None:
        self._rows_path, self._log_path = (
            path_stem.with_suffix(".rows"),
            path_stem.with_suffix(".log"),
        )
        self._rows_path.touch()
        self._log_path.touch()
        start_fork_server()
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_run_process, args=(self._rows_path, self._log_path, token, function, arguments)
        )
        self._process.start()

    @property
    def rows(self) -> list[Row]:
        return [*map(json.loads, self._rows_path.read_text().split("\n")[:-1])]

    @property
    def log(self) -> str:
        return self._log_path.read_text()

    def send_signal(self, signal_number: int) -> None:
        assert self._process.pid
        if self._process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal_number)

    def wait_for_row(self, predicate: Callable[[Row], object], timeout_seconds: float = 90) -> Row:
        """Return the first row reported after this call for which `predicate` is true."""
        start_index = len(self.rows)
        deadline = time.monotonic() + timeout_seconds
        while not (matching_rows := [*filter(predicate, self.rows[start_index:])]):
            assert time.monotonic() < deadline and self._process.exitcode is None, self.log
            time.sleep(0.1)
        return matching_rows[0]

    def wait_for_exit(self, timeout_seconds: float = 90) -> int:
        self._process.join(timeout_seconds)
        assert self._process.exitcode is not None, (
            f"The process did not exit in {timeout_seconds} s.\n{self.log}"
        )
        return self._process.exitcode


class Cluster:
    def __init__(self, directory: Path, run_coordinator: Callable[..., None] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        self.directory = directory
        self.processes: list[Process] = []
        self.coordinator = self.start_process(run_coordinator or _run_coordinator)

    def start_process(
        self, function: Callable[..., None], *arguments: Any, token: str = TOKEN
    ) -> Process:
        """`function` gets `report`, the coordinator's address, and `arguments`."""
        stem = self.directory / str(len(self.processes))
        self.processes.append(Process(stem, token, function, self.address, *arguments))
        return self.processes[-1]

    def restart_coordinator(self, after_seconds: float) -> None:
        self.coordinator.send_signal(signal.SIGKILL)
        time.sleep(after_seconds)
        self.coordinator = self.start_process(_run_coordinator)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.send_signal(signal.SIGKILL)


def _run_coordinator(_report: Callable[..., None], address: str) -> None:
    cli.main(["coordinator", "--bind", address])


def _run_process(
    rows_path: Path,
    log_path: Path,
    token: str,
    function: Callable[..., None],
    arguments: tuple[Any, ...],
) -> None:
    for stream in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), stream)
    os.environ["VCLLM_TOKEN"] = token
    torch.set_num_threads(1)
    with rows_path.open("a", buffering=1) as file:

        def report_row(**row: object) -> None:
            print(json.dumps(row | {"at": time.time()}), file=file)

        try:
            function(report_row, *arguments)
        except Exception:
            traceback.print_exc()
            sys.exit(1)
