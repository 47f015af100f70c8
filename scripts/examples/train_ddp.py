"""Train a GPT with compressed gradients, then uncompressed, and compare the two.

torchrun --standalone --nproc-per-node 2 scripts/examples/train_ddp.py
"""

import argparse
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# DDP imports this later, and it then pins the process group, whose threads can abort the exit.
import torch.distributed.nn
from tabulate import tabulate
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from support.workloads import job
from support.workloads.job import print_on_rank_zero
from support.workloads.training import are_replicas_identical, compute_held_out_loss, train_workload


@dataclasses.dataclass(frozen=True)
class Outcome:
    loss: float
    seconds: float
    has_identical_replicas: bool
    value_count: int
    stats: vcllm_comm.Stats | None


def parse_arguments() -> tuple[argparse.Namespace, vcllm_comm.Config]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="a JSON file like those in configs/")
    parser.add_argument("--bits", type=float, help="overrides the config's")
    parser.add_argument("--local-steps", type=int, help="overrides the config's; try 10")
    link = parser.add_mutually_exclusive_group()
    link.add_argument(
        "--project", type=float, default=100, help="project times to this Mbit/s; default: 100"
    )
    link.add_argument("--shaped", type=float, help="the Mbit/s that the link is limited to")
    arguments = job.parse_arguments(parser)
    if not arguments.project > 0:
        parser.error("--project must be above 0")
    try:
        config = vcllm_comm.Config()
        if arguments.config:
            config = vcllm_comm.Config.from_file(arguments.config)
        flags = {"bits": arguments.bits, "local_steps": arguments.local_steps}
        overrides: dict[str, Any] = {
            name: value for name, value in flags.items() if value is not None
        }
        config = dataclasses.replace(config, **overrides)
    except vcllm_comm.ConfigError as error:
        parser.error(str(error))
    return arguments, config


def run_training(
    arguments: argparse.Namespace, device: torch.device, config: vcllm_comm.Config | None
) -> Outcome:
    workload = job.create_workload(arguments, device)
    model = DistributedDataParallel(workload.model)

    state = None
    if config is None:
        print_on_rank_zero("\nUncompressed, from the same weights and batches")
    else:
        settings = dataclasses.asdict(config)
        state = vcllm_comm.register(model, optimizer=workload.optimizer, **settings)
        period = f", every {config.local_steps} steps" if config.local_steps > 1 else ""
        print_on_rank_zero(
            f"Compressed to {config.bits:g} bits by {state.stats().engine}{period}: "
            f"{workload.value_count:,} parameters, {dist.get_world_size()} ranks on {device.type}"
        )

    def run_steps() -> Iterator[float]:
        yield from train_workload(workload, model, arguments.seed)
        if state:
            state.synchronize()

    seconds = job.run_with_progress(run_steps(), workload.steps)
    return Outcome(
        compute_held_out_loss(workload),
        seconds,
        are_replicas_identical(workload.model),
        workload.value_count,
        state.stats() if state else None,
    )


def print_comparison(compressed: Outcome, baseline: Outcome, arguments: argparse.Namespace) -> None:
    stats = compressed.stats
    assert stats is not None
    sent = [stats.bytes_sent, stats.uncompressed_bytes]
    rows = {
        "": ["compressed", "uncompressed"],
        "held-out loss": [f"{outcome.loss:.4f}" for outcome in (compressed, baseline)],
        "bits a value, sent": [
            f"{8 * size / stats.steps / baseline.value_count:.2f}" for size in sent
        ],
        "MB sent by rank 0": [f"{size / 1e6:.1f}" for size in sent],
        "seconds": [f"{outcome.seconds:.0f}" for outcome in (compressed, baseline)],
        "identical replicas": [
            "yes" if outcome.has_identical_replicas else "NO" for outcome in (compressed, baseline)
        ],
    }
    seconds = [compressed.seconds, baseline.seconds]
    if arguments.shaped:
        link = f"Measured on a link shaped to {arguments.shaped:g} Mbit/s"
    else:
        bytes_per_second = arguments.project * 1e6 / 8
        seconds = [
            duration + size / bytes_per_second for duration, size in zip(seconds, sent, strict=True)
        ]
        rows["seconds, projected"] = [f"{duration:.0f}" for duration in seconds]
        link = f"Projected to {arguments.project:g} Mbit/s from these bytes and times, not measured"
    table = [(name, *cells) for name, cells in rows.items()]
    print_on_rank_zero(
        "\n"
        + tabulate(
            table, tablefmt="plain", colalign=("left", "right", "right"), disable_numparse=True
        )
    )
    print_on_rank_zero(
        f"\nLoss {compressed.loss / baseline.loss - 1:+.2%}, on "
        f"{stats.compression_ratio:.1f}x fewer bytes than a ring all-reduce.\n"
        f"{link}: {seconds[1] / seconds[0]:.1f}x the speed."
    )


def main() -> None:
    arguments, config = parse_arguments()
    with job.open_process_group() as device:
        print_comparison(
            run_training(arguments, device, config),
            run_training(arguments, device, None),
            arguments,
        )


if __name__ == "__main__":
    main()
