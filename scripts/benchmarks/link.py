"""Step time on two machines, over links with a limited rate or added latency. Linux only.

Writes link.json, .md and .png. Run it again to resume. Keep the machine idle.
"""

import argparse
import math
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch.distributed as dist

from benchmarks.losses import Run, create_workload, tabulate_losses
from benchmarks.methods import HOOK_METHODS, METHODS, UNCOMPRESSED
from benchmarks.report import Plot, Row, filter_rows, format_table, write_report
from benchmarks.runner import Case, Runner, create_parser, parse_positive_int, run_isolated
from support.network import Network
from support.ranks import read_bytes_at_barrier
from support.workloads.language import SIZES

Curve = dict[float, float]
"""Seconds per step by the link's Mbit/s, in ascending order. 0 is an unlimited link, and last."""

DEFAULT_METHODS = ["noop", "powersgd-16", "vcllm-2", "quant-2"]
LINKS = [100, 250, 500, 1000, 10_000]
PARTS = ["step_times", "losses", "latency"]
LOSS_METHODS = ["powersgd-16", "quant-2"]
# Each entry is a model size (None for --size), and a method to time beside its baseline.
LATENCY_RUNS = [(None, "quant-2"), *(("small", m) for m in ("quant-2", "buckets-2", "fsdp-2"))]

_WARMUP_STEPS = 3
_SCHEDULE_STEPS = 500
_MAX_STEPS_PER_TURN = 5


class TimedTraining:
    def __init__(self, method: str, size: str, text: bytes, max_steps: int = 0) -> None:
        workload = create_workload(Run(size, method, 0, 2, max(_SCHEDULE_STEPS, max_steps)), text)
        self._steps = METHODS[method].start(workload, 0).steps
        self.value_count = workload.value_count
        self.step_seconds: list[float] = []
        self.bytes_sent = 0

    def run_steps(self, step_count: int) -> None:
        bytes_before = read_bytes_at_barrier()
        for _ in range(step_count):
            started = time.perf_counter()
            next(self._steps)
            self.step_seconds.append(time.perf_counter() - started)
        self.bytes_sent += read_bytes_at_barrier() - bytes_before


def time_methods(
    methods: Sequence[str], size: str, turn_count: int, network: Network, text: bytes
) -> list[Row]:
    return run_isolated(_time_on_rank, 2, methods, size, turn_count, text, network=network)


def _time_on_rank(methods: Sequence[str], size: str, turn_count: int, text: bytes) -> list[Row]:
    """Interleave the methods in turns of about a second, so that load affects them equally."""
    max_steps = _WARMUP_STEPS + turn_count * _MAX_STEPS_PER_TURN
    trainings = {name: TimedTraining(name, size, text, max_steps) for name in methods}
    steps_per_turn = {}
    for name, training in trainings.items():
        training.run_steps(_WARMUP_STEPS)
        message = [max(1, min(_MAX_STEPS_PER_TURN, round(1 / training.step_seconds[-1])))]
        dist.broadcast_object_list(message)
        steps_per_turn[name] = message[0]
        training.step_seconds.clear()
        training.bytes_sent = 0
    for _ in range(turn_count):
        for name, training in trainings.items():
            training.run_steps(steps_per_turn[name])
    return [
        {
            "method": name,
            "steps": len(run.step_seconds),
            "seconds": round(fmean(run.step_seconds), 4),
            "median_seconds": round(median(run.step_seconds), 4),
            "wire_bits": round(8 * run.bytes_sent / len(run.step_seconds) / run.value_count, 4),
        }
        for name, run in trainings.items()
    ]


def time_with_latency(
    method: str, size: str, turn_count: int, round_trip_ms: float, text: bytes
) -> list[Row]:
    """Time `method` and its baseline through the relay, with no delay (`prompt`) and with it."""
    methods = [METHODS[method].baseline, method]
    direct_rows, delayed_rows = (
        time_methods(methods, size, turn_count, Network((1, 1), round_trip_ms=delay), text)
        for delay in (0, round_trip_ms)
    )
    return [
        {"method": name, "prompt": direct["median_seconds"], "late": delayed["median_seconds"]}
        for name, direct, delayed in zip(methods, direct_rows, delayed_rows, strict=True)
    ]


def create_cases(arguments: argparse.Namespace) -> Iterator[Case]:
    size, turn_count, delay = arguments.size, arguments.turns, arguments.round_trip
    methods = list(dict.fromkeys([*arguments.methods, UNCOMPRESSED, "fp16"]))
    for megabits in arguments.links:
        measure = partial(time_methods, methods, size, turn_count, Network((1, 1), megabits))
        yield Case({"part": "step_times", "size": size, "megabits": megabits}, measure)
    # These runs use an unlimited link, since the rate does not affect the loss.
    for method in (UNCOMPRESSED, *(name for name in LOSS_METHODS if name in methods)):
        yield Run(size, method, 0, 2, arguments.steps).to_case(part="losses", size=size)
    for workload, method in LATENCY_RUNS:
        key = {"workload": workload or size, "beside": method, "round_trip_ms": delay}
        measure = partial(time_with_latency, method, workload or size, turn_count, delay)
        yield Case({"part": "latency", "size": size} | key, measure)


def find_break_even(curve: Curve, peer_curve: Curve) -> float | None:
    """Return the link rate above which `peer_curve` is faster, interpolating in 1 / rate."""
    for slow, fast in pairwise(rate for rate in curve if rate):
        lead, lag = peer_curve[slow] - curve[slow], curve[fast] - peer_curve[fast]
        if lead > 0 and lag >= 0:
            return 1 / (1 / slow + (1 / fast - 1 / slow) * lead / (lead + lag))
    return None


def tabulate_results(rows: Sequence[Row]) -> tuple[dict[str, str], Plot]:
    tables, _ = tabulate_losses(filter_rows(rows, part="losses"))
    curves: dict[str, Curve] = {}
    for row in sorted(
        filter_rows(rows, part="step_times"), key=lambda r: r["megabits"] or math.inf
    ):
        curves.setdefault(row["method"], {})[row["megabits"]] = row["seconds"]
    lines, series = [], {}
    for method, curve in curves.items():
        label, break_even = METHODS[method].label, find_break_even(curve, curves["fp16"])
        seconds = [f"{curve[rate]:.2f}" if rate in curve else "" for rate in curves["fp16"]]
        lines.append([label, *seconds, f"{break_even:.0f}" if break_even else ""])
        if points := [point for point in curve.items() if point[0]]:
            series[label] = points
    if lines:
        rates = [f"{rate:,g}" if rate else "Unlimited" for rate in curves["fp16"]]
        header = ["Method", *rates, "Break-even with fp16"]
        tables["Seconds per step, by Mbit/s"] = format_table(header, lines)
    lines = []
    for row in filter_rows(rows, part="latency"):
        label, added_seconds = METHODS[row["method"]].label, row["late"] - row["prompt"]
        lines.append([label, row["workload"], row["round_trip_ms"], f"{added_seconds:.2f}"])
    if lines:
        header = ["Method", "Workload", "Round trip, ms", "Added seconds"]
        tables["Seconds that latency adds to a step"] = format_table(header, lines, 2)
    return tables, Plot("Mbit/s", "Seconds per step", {"Step time": series} if series else {})


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--size", choices=SIZES, default="wide", help="default: wide")
    parser.add_argument("--links", type=float, nargs="+", default=LINKS, help="Mbit/s; 0: no limit")
    parser.add_argument("--methods", nargs="+", choices=HOOK_METHODS, default=DEFAULT_METHODS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--round-trip", type=float, default=100, help="ms; default: 100")
    parser.add_argument("--turns", type=parse_positive_int, default=8, help="per method and link")
    parser.add_argument("--steps", type=parse_positive_int, default=500, help="for the losses")
    arguments = parser.parse_args()
    runner = Runner(arguments.out / "link.json", arguments.text)
    runner.run_cases(c for c in create_cases(arguments) if c.key["part"] in arguments.parts)
    write_report(runner.path, *tabulate_results(filter_rows(runner.rows, size=arguments.size)))


if __name__ == "__main__":
    main()
