"""The loss of `small` on four machines, with and without one replaced every 100 steps."""

import signal
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

import vcllm_comm
from benchmarks.runner import create_parser
from support.elastic import Cluster
from support.workloads import language
from support.workloads.training import compute_held_out_loss

MACHINE_COUNT = 4
STEP_COUNT = 400
SEQUENCE_COUNT = 6
LEARNING_RATE = 0.004
REPLACEMENT_INTERVAL = 100


def train_machine(
    report: Callable[..., None], address: str, text: bytes, directory: Path, seed: int
) -> None:
    """The schedule follows all machines' total steps, so both runs see equally many tokens."""
    torch.manual_seed(0)
    workload = language.create_gpt_workload(
        "small", text, STEP_COUNT, torch.device("cpu"), SEQUENCE_COUNT
    )
    model, optimizer = workload.model, workload.optimizer
    generator = torch.Generator().manual_seed(seed)
    options = {"local_steps": 10, "coordinator": address, "min_machines": MACHINE_COUNT - 1}
    state = vcllm_comm.register(model, optimizer=optimizer, **options)  # type: ignore[arg-type]
    while (step := _count_mean_steps(directory)) < STEP_COUNT:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * workload.compute_learning_rate_factor(
            step
        )
        optimizer.zero_grad()
        model(*workload.draw_batch(generator)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        report(step=step)
    state.synchronize()
    report(step=step, loss=compute_held_out_loss(workload))
    state.close()


def _count_mean_steps(directory: Path) -> int:
    return sum(path.read_bytes().count(b"\n") for path in directory.glob("*.rows")) // MACHINE_COUNT


def measure_final_loss(text: bytes, replacement_steps: Iterable[int]) -> float:
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name)) as cluster:
        directory = Path(name)
        machines = [
            cluster.start_process(train_machine, text, directory, seed)
            for seed in range(MACHINE_COUNT)
        ]
        for step in replacement_steps:
            machines[1].wait_for_row(lambda row, step=step: row["step"] >= step, 600)  # type: ignore[misc]
            machines.pop(0).send_signal(signal.SIGKILL)
            machines.append(cluster.start_process(train_machine, text, directory, step))
        if any(machine.wait_for_exit(600) for machine in machines):
            raise SystemExit("\n".join(machine.log for machine in machines))
        return machines[0].rows[-1]["loss"]


def main() -> None:
    parser = create_parser(__doc__, has_output=False)
    text = language.read_text(parser.parse_args().text)
    baseline = measure_final_loss(text, ())
    loss = measure_final_loss(text, range(REPLACEMENT_INTERVAL, STEP_COUNT, REPLACEMENT_INTERVAL))
    print(f"Without churn: {baseline:.4f}. With churn: {loss:.4f} ({loss / baseline - 1:+.1%}).")


if __name__ == "__main__":
    main()
