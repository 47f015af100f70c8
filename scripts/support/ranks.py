"""Runs a function on real gloo ranks, optionally in a network namespace that counts their bytes."""

import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from . import relay
from .network import (
    Machine,
    Network,
    connect_machines,
    create_relayed_machines,
    read_sent_bytes,
    unshare_network,
)

PRELOADED = ["torch._dynamo"]
"""Modules that the fork server imports once, so that each rank of each run need not."""


class RankError(RuntimeError):
    pass


def run_ranks(
    function: Callable[..., Any],
    world_size: int,
    *args: Any,
    isolated: bool = False,
    network: Network | None = None,
    timeout_seconds: float = 120,
    before_forking: Callable[[], object] = tuple,
) -> list[Any]:
    """Return each rank's `function(*args)`. `timeout_seconds` is the process group's timeout.

    `before_forking` runs once for all the ranks, which suits slow imports.
    """
    context = multiprocessing.get_context("forkserver")
    start_fork_server()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        job = (function, args, world_size, directory, timeout_seconds)
        host = context.Process(target=_run_host, args=(job, isolated, network, before_forking))
        host.start()
        try:
            host.join()
        finally:
            if host.is_alive() and host.pid:
                with suppress(ProcessLookupError):
                    os.killpg(host.pid, signal.SIGKILL)
        results = [directory / f"{rank}.pt" for rank in range(world_size)]
        errors = [path.read_text() for path in sorted(directory.glob("*.error"))]
        if errors or host.exitcode:
            raise RankError("\n".join(errors) or "A rank was killed.")
        return [torch.load(path, weights_only=False) if path.exists() else None for path in results]


def read_loopback_bytes() -> int:
    """Return the bytes sent on this namespace's loopback interface, TCP and IP headers included."""
    return read_sent_bytes("lo")


def read_bytes_at_barrier() -> int:
    """Return the bytes sent on gloo's interface, between two barriers. Call it on every rank."""
    dist.barrier()
    count = read_sent_bytes(os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
    dist.barrier()
    return count


def start_fork_server() -> None:
    forkserver.set_forkserver_preload([*PRELOADED, f"{__package__}.warm"])
    # The server's imports ignore this process's `sys.path`.
    directories = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[1])]
    # Importing Inductor checks if CUDA is available. Unless that check uses NVML, it initialises
    # CUDA, which no forked rank can then use.
    environment = {"PYTHONPATH": os.pathsep.join(directories), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    with mock.patch.dict(os.environ, environment):
        forkserver.ensure_running()


def _run_host(
    job: tuple[Any, ...],
    isolated: bool,
    network: Network | None,
    before_forking: Callable[[], object],
) -> None:
    _, _, world_size, directory, _ = job
    os.setpgrp()
    machine_by_rank: list[Machine | None] = [None] * world_size
    if isolated or network:
        try:
            unshare_network()
            if network:
                sizes = network.ranks_by_machine
                create_machines = (
                    connect_machines if network.round_trip_ms is None else create_relayed_machines
                )
                machines = create_machines(len(sizes), network.megabits)
                machine_by_rank = [machines[i] for i, size in enumerate(sizes) for _ in range(size)]
        except OSError as error:
            (directory / "host.error").write_text(
                f"Cannot create a network namespace to count bytes in: {error}. "
                "Run as root, or allow unprivileged user namespaces."
            )
            return
    before_forking()
    gc.freeze()
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=_run_rank, args=(rank, machine, *job))
        for rank, machine in enumerate(machine_by_rank)
    ]
    for process in processes:
        process.start()
    if network and network.round_trip_ms is not None:
        tunnels = {relayed_machine.address: relayed_machine.tunnel for relayed_machine in machines}
        delay_seconds = network.round_trip_ms / 2000
        threading.Thread(
            target=relay.forward_packets, args=(tunnels, delay_seconds), daemon=True
        ).start()
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        wait(running)
        if any(process.exitcode for process in processes):
            os.killpg(0, signal.SIGKILL)


def _run_rank(
    rank: int,
    machine: Machine | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    world_size: int,
    directory: Path,
    timeout_seconds: float,
) -> None:
    os.environ["LOCAL_WORLD_SIZE"] = str(world_size)
    if machine:
        machine.enter_namespace()
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo",
            init_method=(directory / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout_seconds),
        )
        # No rank may exit while others are still connecting.
        dist.barrier()
        torch.save(function(*args), directory / f"{rank}.pt")
    except BaseException:
        (directory / f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
