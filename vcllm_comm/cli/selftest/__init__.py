"""`vcllm-comm selftest`: tests this machine offline, and prints results to put in a bug report."""

import argparse
import importlib.metadata
import platform
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import __version__
from ..doctor import select_device
from . import engines, timing, training
from .results import FAILED, CheckResult

_PACKAGES = ("torch", "triton", "numba", "av", "pynvvideocodec", "deepspeed")
_TIMED_VALUES = {"cuda": 1e9, "cpu": 2e7}


def add_command(commands: Any) -> None:
    parser = commands.add_parser("selftest", help="check, train and time on this machine")
    parser.add_argument("--gpu", type=int, default=0, help="the GPU to test; default: 0")
    parser.add_argument(
        "--values",
        type=float,
        help="to time; default: 1e9 on a GPU, or what fits, and 2e7 on a CPU",
    )
    parser.set_defaults(run=run_selftest)


def run_selftest(arguments: argparse.Namespace) -> int:
    device = select_device(arguments.gpu)
    start_time = time.monotonic()
    if arguments.values is not None and not 1 <= arguments.values < float("inf"):
        raise SystemExit("--values must be a number above 0, such as 1e9.")
    value_count = arguments.values or _TIMED_VALUES[device.type]
    print(describe_machine(device), flush=True)
    sections: dict[str, Callable[[], Iterator[CheckResult]]] = {
        "Engines, against the CPU's reference": lambda: engines.check_engines(device),
        "Training through the hook, on two ranks": lambda: training.check_training(device),
        "Compressing a step at bits=2, as one of two ranks": lambda: timing.time_compressors(
            device, value_count
        ),
    }
    failure_count = sum(_run_section(title, section) for title, section in sections.items())
    outcome = f"{failure_count} FAILED" if failure_count else "Nothing failed"
    print(f"\n{outcome}, in {time.monotonic() - start_time:.0f} s.")
    return int(failure_count > 0)


def _run_section(title: str, section: Callable[[], Iterator[CheckResult]]) -> int:
    """Print a section's results, and return the number of failures. An exception counts as one."""
    print(f"\n{title}", flush=True)
    results: list[CheckResult] = []
    try:
        results.extend(section())
    except Exception as error:
        traceback.print_exc()
        results.append(CheckResult("stopped", FAILED, f"{type(error).__name__}: {error}"))
    for subject, outcome, detail in results:
        print(f"  {subject:26}{outcome:13}{detail}", flush=True)
    return sum(result.outcome == FAILED for result in results)


def describe_machine(device: torch.device) -> str:
    lines = [
        f"vcllm-comm {__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{name} {_get_package_version(name)}" for name in _PACKAGES),
    ]
    if device.type != "cuda":
        return "\n".join([*lines, "No GPU"])
    properties = torch.cuda.get_device_properties(device)
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    lines.append(
        f"{properties.name}, sm{properties.major}{properties.minor}, "
        f"{properties.total_memory / 1e9:.0f} GB, one of "
        f"{torch.cuda.device_count()}; CUDA {torch.version.cuda}, NCCL {nccl}"
    )
    return "\n".join(lines)


def _get_package_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"
