"""Train a GPT under DeepSpeed, with the compression that its JSON's "vcllm" block sets.

torchrun --standalone --nproc-per-node 2 scripts/examples/train_deepspeed.py
"""

import argparse
import sys
from pathlib import Path

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from support.workloads import engine as loop
from support.workloads import job
from support.workloads.training import are_replicas_identical, compute_held_out_loss

_DEFAULT_CONFIG = Path(__file__).parents[2] / "configs/deepspeed/zero2-weights.json"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--config", type=Path, default=_DEFAULT_CONFIG, help=f"default: {_DEFAULT_CONFIG.name}"
    )
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # From DeepSpeed's launcher.
    return job.parse_arguments(parser)


def run_training(arguments: argparse.Namespace, device: torch.device) -> None:
    settings = loop.read_settings(arguments.config)
    workload = job.create_workload(
        arguments, device, settings.get("train_micro_batch_size_per_gpu")
    )
    engine = loop.build_engine(workload, settings, vcllm_comm.deepspeed.initialize)
    seconds = job.run_with_progress(
        loop.train_engine(workload, engine, arguments.seed), workload.steps
    )
    if engine.vcllm is not None:
        engine.vcllm.synchronize()

    rows = {"held-out loss": f"{compute_held_out_loss(workload):.4f}", "seconds": f"{seconds:.0f}"}
    with loop.gather_parameters(engine):
        rows["identical replicas"] = "yes" if are_replicas_identical(workload.model) else "NO"
    if engine.vcllm is not None:
        stats = engine.vcllm.stats()
        rows["bits a value"] = f"{stats.bits_per_value:.2f}"
        rows["MB sent by rank 0"] = f"{stats.bytes_sent / 1e6:.1f}"
        rows["MB uncompressed"] = f"{stats.uncompressed_bytes / 1e6:.1f}"
    job.print_on_rank_zero(
        "\n"
        + tabulate(
            rows.items(), tablefmt="plain", colalign=("left", "right"), disable_numparse=True
        )
    )
    if engine.vcllm is not None:
        job.print_on_rank_zero(
            "\nThese totals exclude DeepSpeed's uncompressed traffic, such as weights."
        )


def main() -> None:
    arguments = parse_arguments()
    # Import before the process group exists, or the import would pin it. See train_ddp.py.
    loop.import_deepspeed()
    with job.open_process_group() as device:
        run_training(arguments, device)


if __name__ == "__main__":
    main()
