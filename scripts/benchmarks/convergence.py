"""Held-out loss against wire bits, for methods that compress every step. Linux only.

Writes convergence.json, .md and .png. Run it again to resume.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.losses import Run, write_loss_report
from benchmarks.methods import FRAMEWORK_METHODS, HOOK_METHODS, METHODS
from benchmarks.runner import Runner, create_parser, parse_positive_int

STEPS = {"small": 500, "digits": 300, "pythia": 40, "mixture": 300, "lora8": 60}
_VCLLM = ["quant-2", "vcllm-2", "quant-1"]
_PEERS = ["fp16", "int4", "powersgd-6", "powersgd-3", "sign", "paper"]
_ABLATIONS = ["state-int4", "no-prediction", "no-feedback"]
_SHARDED = ["zero2-3", "zero2-3-weights", "zero3-2-weights", "fsdp-2-weights", "muon-2"]
_ADAM = [name for name in METHODS if name.startswith(("vcllmadam", "onebit"))]
# Each entry is a workload, its methods, the seed count and the rank count.
SUITE = [
    ("small", [*_VCLLM, "quant-0.5", *_PEERS, *_ABLATIONS, "muon-4", "muon-5"], 3, 2),
    ("small", _SHARDED + _ADAM, 1, 2),
    ("small", ["hsdp-2"], 1, 4),
    ("digits", _VCLLM + _PEERS, 5, 2),
    ("pythia", ["quant-2", "vcllm-2", "powersgd-6", "sign"], 3, 2),
    ("mixture", ["quant-2"], 3, 2),
    ("lora8", ["quant-2"], 3, 2),
]


def parse_arguments() -> argparse.Namespace:
    parser, methods = create_parser(__doc__), HOOK_METHODS | FRAMEWORK_METHODS
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--methods", nargs="+", choices=methods, help="default: the suite's")
    parser.add_argument("--seeds", type=parse_positive_int, help="how many; default: the suite's")
    parser.add_argument("--ranks", type=parse_positive_int, default=2, help="with --methods")
    parser.add_argument("--steps", type=parse_positive_int, help="default: each workload's")
    arguments = parser.parse_args()
    if arguments.steps and arguments.steps < 3:
        parser.error("--steps must be 3 or more: PowerSGD's first two are uncompressed")
    for name in arguments.methods or ():
        if name in FRAMEWORK_METHODS and arguments.workloads != ["small"]:
            parser.error(f"{name} has the settings of one workload: add --workloads small")
        if arguments.ranks % METHODS[name].machine_count:
            parser.error(f"{name} has two machines: --ranks must be even")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    suite = SUITE
    if arguments.methods:
        suite = [(name, arguments.methods, 3, arguments.ranks) for name in arguments.workloads]
    runner = Runner(arguments.out / "convergence.json", arguments.text)
    runner.run_cases(
        Run(workload, name, seed, rank_count, arguments.steps or STEPS[workload]).to_case()
        for workload, methods, seed_count, rank_count in suite
        if workload in arguments.workloads
        for seed in range(arguments.seeds or seed_count)
        for method in methods
        for name in (METHODS[method].baseline, method)
    )
    write_loss_report(runner.path, runner.rows)


if __name__ == "__main__":
    main()
