"""Tests and times one GPU, and writes a JSON report. It takes ten minutes at most, offline.

It runs the gpu tests, times each kernel beside the GPU's copy rate, and times real training steps
of a Llama beside PyTorch's no-op and bf16 hooks. Attach the file to a bug report.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "scripts"), str(ROOT)]

import torch  # noqa: E402

from benchmarks import gpu_timings  # noqa: E402
from benchmarks.report import Row, format_table  # noqa: E402
from vcllm_comm.cli.selftest import describe_machine  # noqa: E402

# The tests go first, since their workers compile the kernels in parallel.
_MAX_TIME_FRACTION = {"tests": 0.55, "kernels": 0.25, "training": 1.0}
SECTIONS = tuple(_MAX_TIME_FRACTION)
_EXIT_SECONDS = 10
_LOG_TAIL_CHARACTERS = 4000
_GIGABYTES_PER_TEST_WORKER = 8
_CORES_PER_TEST_WORKER = 2
_LISTED_KERNEL_COUNT = 12


def main() -> None:
    arguments = _parse_arguments()
    if arguments.table:
        print(format_report(json.loads(arguments.table.read_text())))
        return
    if not (arguments.tiny or torch.cuda.is_available()):
        raise SystemExit("PyTorch sees no GPU. Pass --tiny to try this script on the CPU.")
    device = torch.device("cpu") if arguments.tiny else torch.device("cuda", 0)
    if arguments.child_output:
        rows = []
        for row in _measure_section(arguments.sections[0], device):
            rows.append(row)
            arguments.child_output.write_text(json.dumps(rows))
        return

    started = time.monotonic()
    report: Row = {"format": 1, "machine": describe_machine(device), "errors": {}}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for section in arguments.sections:
        print(f"{time.monotonic() - started:3.0f} s: {section} ...", flush=True)
        remaining = arguments.seconds - (time.monotonic() - started) - _EXIT_SECONDS
        timeout = max(1, min(remaining, _MAX_TIME_FRACTION[section] * arguments.seconds))
        report[section], error = _run_section(section, device, timeout)
        if error:
            report["errors"][section] = error
        report["seconds"] = round(time.monotonic() - started)
        arguments.out.write_text(json.dumps(report, indent=1) + "\n")
    print(f"\n{format_report(report)}\n\nWrote {arguments.out}.")
    if report["errors"]:
        raise SystemExit(
            f"These sections failed: {', '.join(report['errors'])}. See the report's errors."
        )


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu.json"), help="%(default)s")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--seconds", type=float, default=600, help="the time limit; default: 600")
    parser.add_argument("--tiny", action="store_true", help="run small sizes on the CPU")
    parser.add_argument("--table", type=Path, help="only print the tables of this report")
    parser.add_argument("--child-output", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def _measure_section(section: str, device: torch.device) -> Iterator[Row]:
    if device.type == "cpu":
        value_counts, model_names = [1e6], ["tiny"]
    else:
        value_counts, model_names = gpu_timings.choose_sizes(torch.cuda.mem_get_info(device)[0])
    if section == "kernels":
        return (gpu_timings.time_kernels(device, count) for count in value_counts)
    return gpu_timings.time_training(device, model_names)


def _run_section(section: str, device: torch.device, timeout: float) -> tuple[Any, str]:
    """Return a section's result and error. A subprocess isolates a CUDA fault or a hang."""
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "output")
        if section == "tests":
            arguments = ["-m", "pytest", "-m", "gpu", "--tb=short", f"--junitxml={output}"]
            arguments += _choose_test_workers(device)
        else:
            arguments = [__file__, "--sections", section, f"--child-output={output}"]
            if device.type == "cpu":
                arguments.append("--tiny")
        error = _run_python(arguments, timeout, Path(directory, "log"))
        if not output.exists():
            return None, error
        if section == "tests":
            return _read_tests(output), error
        return json.loads(output.read_text()), error


def _choose_test_workers(device: torch.device) -> list[str]:
    if device.type == "cpu" or not importlib.util.find_spec("xdist"):
        return []
    by_memory = torch.cuda.get_device_properties(device).total_memory / 1e9
    by_cores = len(os.sched_getaffinity(0)) // _CORES_PER_TEST_WORKER
    worker_count = max(1, min(int(by_memory // _GIGABYTES_PER_TEST_WORKER), by_cores))
    return [f"--numprocesses={worker_count}", "--dist=worksteal"]


def _run_python(arguments: list[str], timeout: float, log: Path) -> str:
    """Return "" if the process succeeds, and otherwise the cause and the end of its output."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with log.open("w") as stream:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"},
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    cause = f"Stopped after {timeout:.0f} s. Raise --seconds."
    try:
        with suppress(subprocess.TimeoutExpired):
            exit_code = process.wait(timeout)
            cause = f"Exit code {exit_code}." if exit_code else ""
    finally:
        # On SIGINT, pytest still writes its results so far.
        for signal_number in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal_number)
                process.wait(_EXIT_SECONDS)
    if not cause:
        return ""
    return f"{cause}\n{log.read_text(errors='replace')[-_LOG_TAIL_CHARACTERS:]}"


def _read_tests(junit_path: Path) -> Row:
    passed = []
    failed = {}
    skipped = Counter[str]()
    for case in ElementTree.parse(junit_path).iterfind(".//testcase[@name]"):
        name = case.attrib["name"]
        if problems := [*case.iterfind("failure"), *case.iterfind("error")]:
            failed[name] = (problems[0].text or "")[-_LOG_TAIL_CHARACTERS:]
        elif (skip := case.find("skipped")) is not None:
            skipped[skip.attrib["message"]] += 1
        else:
            passed.append(name)
    return {"passed": sorted(passed), "failed": failed, "skipped": dict(skipped)}


def format_report(report: Row) -> str:
    formatters: dict[str, Callable[[Any], str]] = {
        "training": _format_training,
        "kernels": _format_kernels,
        "tests": _format_tests,
    }
    parts = (formatter(report[key]) for key, formatter in formatters.items() if report.get(key))
    return "\n\n".join(parts)


def _format_training(runs: Sequence[Row]) -> str:
    rates = [*runs[0]["step_ms"]]
    rows = (
        [
            run["model"],
            f"**{run['engine']}**" if "engine" in run else run["method"],
            *(f"{run['step_ms'][rate]:,.0f}" for rate in rates),
            f"{run['bytes_sent'] / 1e6:,.0f}",
            f"{run['peak_bytes'] / 1e9:.1f}",
        ]
        for run in runs
    )
    links = [f"{rate} Gbit/s, ms" if rate.isdigit() else f"{rate.title()}, ms" for rate in rates]
    return format_table(["Llama", "Hook", *links, "MB sent", "Peak GB"], rows, label_count=2)


def _format_kernels(runs: Sequence[Row]) -> str:
    """List the largest run's kernels, and every run's total."""
    largest = max(runs, key=lambda run: run["values"])

    def format_row(name: str, kernels: Sequence[Row]) -> list[str]:
        milliseconds = sum(kernel["ms"] for kernel in kernels)
        copied_bytes = milliseconds / 1e3 * largest["copy_bytes_per_second"] / largest["values"]
        launches = sum(kernel["launches"] for kernel in kernels)
        return [name, str(launches), f"{milliseconds:.1f}", f"{copied_bytes:.1f}"]

    kernels = largest["kernels"]
    rows = [
        format_row(f"`{kernel['name']}`", [kernel]) for kernel in kernels[:_LISTED_KERNEL_COUNT]
    ]
    rows += [format_row("Others", kernels[_LISTED_KERNEL_COUNT:]), format_row("**All**", kernels)]
    header = ["Kernel", "Launches", "ms", "Bytes per value, at the copy rate"]
    totals = ", and ".join(
        f"{run['step_ms']:,.1f} ms for {run['values'] / 1e6:,.0f}M values" for run in runs
    )
    summary = (
        f"A copy moves {largest['copy_bytes_per_second'] / 1e9:,.0f} GB/s. Encoding and decoding "
        f"take {totals}. The larger run's kernels:"
    )
    return f"{summary}\n\n{format_table(header, rows)}"


def _format_tests(tests: Row) -> str:
    skipped = sum(tests["skipped"].values())
    summary = (
        f"Of the `gpu` tests, {len(tests['passed'])} passed, {len(tests['failed'])} failed and "
        f"{skipped} were skipped."
    )
    return "\n".join([summary, *(f"- Failed: `{name}`" for name in tests["failed"])])


if __name__ == "__main__":
    main()
