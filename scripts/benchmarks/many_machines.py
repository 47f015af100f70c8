"""vcllm-comm with its default settings on 2 to 16 machines, beside tuned peers. Linux only.

Writes many_machines.json, .md and .png. Run it again to resume.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.losses import Hyperparameters, Run, get_loss, write_loss_report
from benchmarks.methods import UNCOMPRESSED
from benchmarks.report import Row, filter_rows, group_rows
from benchmarks.runner import Case, Runner, create_parser

_ISOLOCO = {"outer_lr": 2.4, "outer_momentum": 0.5}
_DILOCO = {"outer_lr": 0.7, "outer_momentum": 0.3}
_SPARSELOCO = {"over_senders": 1, "outer_lr": 0.7, "beta": 0.6}
_EIGHT_MACHINE_METHODS: Sequence[tuple[str, Hyperparameters]] = (
    ("quant-2", {}),
    ("quant-0.75", {}),
    ("powersgd-4", {}),
    ("local-2", {}),
    ("local-0.5", {}),
    ("local-2", {"local_steps": 30}),
    ("local-2", {"local_steps": 100}),
    ("control", {}),
    ("isoloco", _ISOLOCO),
    ("isoloco", _ISOLOCO | {"local_steps": 50}),
    ("diloco-fp16", _DILOCO),
    ("sparseloco", _SPARSELOCO),
    ("sparseloco-1", _SPARSELOCO | {"beta": 0.8}),
)


class Setting(NamedTuple):
    workload: str
    rank_count: int
    step_count: int
    learning_rates: Sequence[float]
    """Uncompressed DDP runs with each, and the other methods use its best."""
    methods: Sequence[tuple[str, Hyperparameters]] = (("local-2", {}),)

    def create_case(self, method: str, seed: int, rates: Hyperparameters) -> Case:
        """A GPT's global batch is 24 sequences on up to four ranks, and 48 on more."""
        run = Run(self.workload, method, seed, self.rank_count, self.step_count, rates)
        return run.to_case((24 if self.rank_count <= 4 else 48) // self.rank_count)


SETTINGS = {
    "eight": Setting("small", 8, 400, (0.0027, 0.004), _EIGHT_MACHINE_METHODS),
    "sixteen": Setting("small", 16, 400, (0.004,)),
    "lora": Setting("lora8", 2, 40, (0.0003, 0.001, 0.003)),
    "digits": Setting("digits", 8, 200, (0.03, 0.1)),
    "every-step": Setting("small", 2, 500, (0.004,), [("quant-0.75", {})]),
    "long": Setting("small", 2, 5000, (0.004,)),
}


def select_tuned_rows(rows: Sequence[Row]) -> list[Row]:
    """Keep only the best learning rate of each uncompressed baseline."""
    groups = group_rows(
        filter_rows(rows, method=UNCOMPRESSED), "workload", "ranks", "steps", "seed"
    )
    baselines = [min(group, key=get_loss) for group in groups]
    return baselines + [row for row in rows if row["method"] != UNCOMPRESSED]


def main() -> None:
    parser, methods = create_parser(__doc__), list(dict(_EIGHT_MACHINE_METHODS))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seed", type=int, default=1, help="default: 1, since tuning used 0")
    arguments = parser.parse_args()
    runner = Runner(arguments.out / "many_machines.json", arguments.text)
    for name in arguments.settings:
        setting, seed = SETTINGS[name], arguments.seed
        baselines = runner.run_cases(
            setting.create_case(UNCOMPRESSED, seed, {"lr": lr}) for lr in setting.learning_rates
        )
        best_rates = min(baselines, key=get_loss)["rates"]
        runner.run_cases(
            setting.create_case(method, seed, best_rates | rates)
            for method, rates in setting.methods
            if method in arguments.methods
        )
    write_loss_report(runner.path, select_tuned_rows(runner.rows))


if __name__ == "__main__":
    main()
