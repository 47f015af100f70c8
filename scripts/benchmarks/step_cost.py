"""Prints what a step costs on a GPU and on CPUs. It needs Triton and Linux, but no GPU.

It takes about ten minutes. Keep the machine idle.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch.distributed as dist

from benchmarks.link import TimedTraining, time_methods
from benchmarks.methods import UNCOMPRESSED
from benchmarks.report import format_table
from benchmarks.runner import create_parser, parse_positive_int
from support.network import Network
from support.workloads.language import SIZES, read_text

LAYOUTS = [(2, 1), (8, 1), (64, 1), (2, 8), (8, 8)]
_COLUMNS = {
    "operations": "Device operations",
    "collectives": "Collectives",
    "host_waits": "Host waits",
    "host_ms": "Host time, ms",
    "scratch_mb": "Scratch, MB",
}
_COLD_STEPS_PER_TURN = 3
_DIRECTORY = Path(__file__).parent


def count_operations(_: argparse.Namespace) -> str:
    rows = []
    for machine_count, gpu_count in LAYOUTS:
        flags = "--machines", machine_count, "--gpus", gpu_count
        counts = _run_python(_DIRECTORY / "count_ops.py", *flags)
        rows.append([f"{machine_count} x {gpu_count}", *(f"{counts[k]:.0f}" for k in _COLUMNS)])
    return format_table(["Machines x GPUs", *_COLUMNS.values()], rows)


def count_memory_traffic(_: argparse.Namespace) -> str:
    byte_count = _run_python(_DIRECTORY / "memory_traffic.py")["bytes_per_value"]
    return f"The kernels read and write {byte_count} bytes of device memory per value."


def time_overhead(arguments: argparse.Namespace) -> str:
    job = arguments.size, arguments.turns, Network((1, 1)), read_text(arguments.text)
    quant, noop = (row["seconds"] for row in time_methods(["quant-2", "noop"], *job))
    return f"A quant step takes {quant / noop:.2f} times as long as one with the no-op hook."


def time_cold_start(arguments: argparse.Namespace) -> str:
    """Launch with torchrun, since forked ranks would inherit the compiled kernels."""
    flags = ["--size", arguments.size, "--turns", arguments.turns]
    if arguments.text:
        flags += ["--text", arguments.text]
    with tempfile.TemporaryDirectory() as cache:
        launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
        adaptive, uncompressed = _run_python(*launcher, __file__, *flags, NUMBA_CACHE_DIR=cache)
    return (
        f"With a cold cache, adaptive's first {arguments.turns * _COLD_STEPS_PER_TURN} steps take "
        f"{adaptive / uncompressed:.2f} times as long as uncompressed DDP's."
    )


def _time_cold_start_on_rank(size: str, text: bytes, turn_count: int) -> None:
    dist.init_process_group("gloo")
    trainings = [TimedTraining(method, size, text) for method in ("adaptive", UNCOMPRESSED)]
    for _ in range(turn_count):
        for training in trainings:
            training.run_steps(_COLD_STEPS_PER_TURN)
    if dist.get_rank() == 0:
        print(json.dumps([sum(training.step_seconds) for training in trainings]))
    dist.destroy_process_group()


def _run_python(*arguments: object, **environment: str) -> Any:
    """Return the JSON on the last line of the process's output."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if result.returncode:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


PARTS = {
    "counts": count_operations,
    "traffic": count_memory_traffic,
    "links": time_overhead,
    "first_use": time_cold_start,
}


def main() -> None:
    parser = create_parser(__doc__, has_output=False)
    parser.add_argument("--size", choices=SIZES, default="wide", help="default: wide")
    parser.add_argument("--turns", type=parse_positive_int, default=20, help="default: 20")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if dist.is_torchelastic_launched():
        _time_cold_start_on_rank(arguments.size, read_text(arguments.text), arguments.turns)
        return
    for part in arguments.parts:
        print(PARTS[part](arguments), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
