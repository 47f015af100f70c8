"""The measurement and columns that the loss benchmarks share: held-out loss against wire bits."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import torch

from support.network import Network
from support.ranks import read_bytes_at_barrier
from support.workloads import language
from support.workloads.training import Workload, are_replicas_identical, compute_held_out_loss

from .methods import METHODS
from .report import Plot, Row, filter_rows, format_table, group_rows, write_report
from .runner import Case, run_isolated

Hyperparameters = Mapping[str, float]

_PYTHIA = "EleutherAI/pythia-14m"
_LORA_RANK = 8
_HEADER = ["Method", "Wire bits", "Fewer bytes", "Loss", "Over uncompressed", "Range", "Seeds"]


@dataclass(frozen=True)
class Run:
    """One training run. The field names are keys in the stored results."""

    workload: str
    method: str
    seed: int
    ranks: int
    steps: int
    rates: Hyperparameters | None = None
    """`lr`, and keywords for the method's `start`. None keeps the workload's learning rate."""

    def to_case(self, sequence_count: int | None = None, **key: object) -> Case:
        """`sequence_count` overrides a GPT's batch size per rank, and `key` adds stored fields."""
        key |= {name: value for name, value in asdict(self).items() if value is not None}
        return Case(key, lambda text: [measure_run(self, text, sequence_count)])


def measure_run(run: Run, text: bytes, sequence_count: int | None = None) -> Row:
    if run.workload in ("pythia", "lora8"):
        from huggingface_hub import snapshot_download

        # The ranks' namespace has no network, so download the model first.
        snapshot_download(_PYTHIA, allow_patterns=["*.json", "*.safetensors"])
    machine_count = METHODS[run.method].machine_count
    network = Network((run.ranks // machine_count,) * machine_count) if machine_count > 1 else None
    return run_isolated(train_on_rank, run.ranks, run, text, sequence_count, network=network)


def train_on_rank(run: Run, text: bytes, sequence_count: int | None = None) -> Row:
    method = METHODS[run.method]
    workload = create_workload(run, text, sequence_count)
    value_count = workload.value_count
    options = dict(run.rates or {})
    if "lr" in options:
        workload.optimizer.param_groups[0]["lr"] = options.pop("lr")
    training = method.start(workload, run.seed, **options)

    bytes_before = read_bytes_at_barrier()
    for step, _ in enumerate(training.steps, start=1):
        if step == method.uncounted_steps:
            bytes_before = read_bytes_at_barrier()
    training.finalize()
    bytes_per_rank = (read_bytes_at_barrier() - bytes_before) / (run.ranks // method.machine_count)
    bytes_per_step = bytes_per_rank / (run.steps - method.uncounted_steps)

    is_identical = True
    if training.gather_weights:
        with training.gather_weights():
            is_identical = are_replicas_identical(training.workload.model)
    return {
        "loss": round(compute_held_out_loss(training.workload), 5),
        "wire_bits": round(8 * bytes_per_step / value_count, 4),
        "identical": is_identical,
    }


def create_workload(run: Run, text: bytes, sequence_count: int | None = None) -> Workload:
    torch.manual_seed(run.seed)
    cpu = torch.device("cpu")
    if run.workload == "digits":
        from support.workloads.digits import create_digits_workload

        return create_digits_workload(run.steps)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if run.workload == "pythia":
        return language.create_fine_tuning_workload(
            _PYTHIA, language.read_text(None), run.steps, cpu
        )
    if run.workload == "lora8":
        return language.create_lora_workload(
            _PYTHIA, language.read_text(None), run.steps, _LORA_RANK
        )
    if run.workload == "mixture":
        return language.create_mixtral_workload(text, run.steps)
    return language.create_gpt_workload(run.workload, text, run.steps, cpu, sequence_count)


def get_loss(row: Row) -> float:
    """Return the row's loss, or infinity if the run diverged, so that it sorts last."""
    return row["loss"] if math.isfinite(row["loss"]) else math.inf


def tabulate_losses(rows: Sequence[Row]) -> tuple[dict[str, str], Plot]:
    """Compare each method with its baseline on the same seeds, by workload, ranks and steps.

    `rows` must hold at most one run of a baseline for each seed. Methods that are not in `METHODS`
    are skipped, as are runs without a baseline.
    """
    tables = {}
    panels: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for setting_rows in group_rows(rows, "workload", "ranks", "steps"):
        title = "{workload}, {ranks} ranks, {steps} steps".format(**setting_rows[0])
        lines = []
        for runs in group_rows(setting_rows, "method", "rates"):
            method = METHODS.get(runs[0]["method"])
            if method is None:
                continue
            pairs = [
                (run, baseline)
                for run in runs
                for baseline in filter_rows(setting_rows, method=method.baseline, seed=run["seed"])
            ]
            if not pairs:
                continue
            rates = [f"{name}={value:g}" for name, value in runs[0].get("rates", {}).items()]
            label = method.label + (f" ({', '.join(rates)})" if rates else "")
            wire_bits = fmean(run["wire_bits"] for run, _ in pairs)
            ratio = fmean(baseline["wire_bits"] for _, baseline in pairs) / wire_bits
            gaps = [100 * (run["loss"] / baseline["loss"] - 1) for run, baseline in pairs]
            lines.append(
                [
                    label + ("" if all(run["identical"] for run in runs) else " (replicas differ)"),
                    f"{wire_bits:.3f}",
                    f"{ratio:.1f}x",
                    f"{fmean(run['loss'] for run, _ in pairs):.4f}",
                    f"{fmean(gaps):+.2f}%",
                    f"{min(gaps):+.2f} to {max(gaps):+.2f}",
                    len(gaps),
                ]
            )
            panels.setdefault(title, {})[label] = [(wire_bits, fmean(gaps))]
        if lines:
            tables[title] = format_table(_HEADER, lines)
    return tables, Plot("Wire bits", "Held-out loss over uncompressed, %", panels)


def write_loss_report(results_path: Path, rows: Sequence[Row]) -> None:
    write_report(results_path, *tabulate_losses(rows))
