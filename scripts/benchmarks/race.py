"""Held-out loss against wire bits on two machines, with every method tuned. Linux only.

Writes race.json, .md and .png. Run it again to resume.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.losses import Hyperparameters, Run, get_loss, write_loss_report
from benchmarks.methods import LOCAL_STEPS, UNCOMPRESSED
from benchmarks.report import Row, filter_rows, group_rows
from benchmarks.runner import Runner, create_parser, parse_positive_int

Grid = tuple[Sequence[float], float]
"""The values to try for one hyperparameter, and the initial one."""

STEPS = {"small": 500, "pythia": 100}
LR_GRIDS: dict[str, Grid] = {
    "small": ((0.0003, 0.0005, 0.0008, 0.0012, 0.0018, 0.0027, 0.004, 0.006, 0.009, 0.0135), 0.004),
    "pythia": ((1e-5, 3e-5, 5.5e-5, 1e-4, 1.8e-4, 3e-4, 1e-3), 1e-4),
}
_OUTER_LRS = (0.4, 0.7, 1.0, 1.4, 2.0, 2.8)
GRIDS: dict[str, dict[str, Grid]] = {
    UNCOMPRESSED: {},
    "local-2": {},
    "local-0.5": {},
    "diloco": {"outer_lr": (_OUTER_LRS, 0.7), "outer_momentum": ((0.2, 0.4, 0.6, 0.75, 0.9), 0.6)},
    "sparseloco": {
        "over_senders": ((0, 1), 0),
        "outer_lr": (_OUTER_LRS, 1.0),
        "beta": ((0.2, 0.4, 0.6, 0.8, 0.95, 1.0), 0.95),
    },
    "demo-8": {"beta": ((0.9, 0.99, 0.999), 0.999)},
}
"""The grids other than `lr`'s, for each method that is tuned."""
TUNED_AS = {
    "local-0.2": "local-0.5",
    "diloco-fp16": "diloco",
    "sparseloco-3": "sparseloco",
    "demo-32": "demo-8",
}
"""Methods that reuse another method's tuned hyperparameters."""

_MIN_IMPROVEMENT = 0.001


def is_better(candidate: Row, best: Row) -> bool:
    """A tie keeps the earlier hyperparameters, which are further from divergence."""
    return get_loss(candidate) < (1 - _MIN_IMPROVEMENT) * get_loss(best)


def tune_method(runner: Runner, workload: str, method: str, steps: int | None) -> Run:
    """Tune on seed 0 by coordinate descent: move along each grid while the loss improves.

    Hyperparameters other than `lr` are tuned on `small` only, as vcllm-comm's defaults were.
    """
    if method in TUNED_AS:
        return replace(tune_method(runner, workload, TUNED_AS[method], steps), method=method)
    grids = {"lr": LR_GRIDS[workload], **GRIDS[method]}
    best = {name: initial for name, (_, initial) in grids.items()}
    if workload != "small" and GRIDS[method]:
        best = {**(tune_method(runner, "small", method, steps).rates or {}), "lr": best["lr"]}
        grids = {"lr": grids["lr"]}
    run = Run(workload, method, 0, 2, steps or STEPS[workload])

    def measure_rates(rates: Hyperparameters) -> Row:
        return runner.run_cases([replace(run, rates=rates).to_case(part="losses")])[0]

    for name, (values, initial) in grids.items():
        index = values.index(initial)
        for direction in (values[index + 1 :], values[:index][::-1]):
            for value in direction:
                best_row = measure_rates(best)
                if not is_better(measure_rates(best | {name: value}), best_row):
                    break
                best = best | {name: value}
            if best[name] != initial:
                break
    return replace(run, rates=best)


def select_tuned_rows(rows: Sequence[Row]) -> list[Row]:
    """Keep each method's runs with the hyperparameters that were best on its first seed."""
    selected = []
    for runs in group_rows(filter_rows(rows, part="losses"), "workload", "steps", "method"):
        best, *candidates = filter_rows(runs, seed=runs[0]["seed"])
        for candidate in candidates:
            if is_better(candidate, best):
                best = candidate
        selected += filter_rows(runs, rates=best["rates"])
    return selected


def main() -> None:
    parser, methods = create_parser(__doc__), [*GRIDS, *TUNED_AS]
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", type=parse_positive_int, default=3, help="default: 3")
    parser.add_argument("--steps", type=parse_positive_int, help="default: each workload's")
    arguments = parser.parse_args()
    if arguments.steps and arguments.steps % LOCAL_STEPS:
        parser.error(f"--steps must be a multiple of {LOCAL_STEPS}, so that runs end with a sync")
    runner = Runner(arguments.out / "race.json", arguments.text)
    for workload in arguments.workloads:
        for method in (UNCOMPRESSED, *arguments.methods):
            run = tune_method(runner, workload, method, arguments.steps)
            seeds = range(arguments.seeds)
            runner.run_cases(replace(run, seed=seed).to_case(part="losses") for seed in seeds)
    write_loss_report(runner.path, select_tuned_rows(runner.rows))


if __name__ == "__main__":
    main()
