"""Train a GPT under FSDP2 with compressed gradients, then uncompressed.

torchrun --standalone --nproc-per-node 2 scripts/examples/train_fsdp.py
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed.nn  # See train_ddp.py.

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from support.workloads import job
from support.workloads.sharding import shard_workload
from support.workloads.training import compute_held_out_loss, train_workload


def run_training(arguments: argparse.Namespace, device: torch.device, is_baseline: bool) -> float:
    job.print_on_rank_zero(
        "\nUncompressed" if is_baseline else f"Compressed to {arguments.bits:g} bits"
    )
    workload = shard_workload(job.create_workload(arguments, device))
    if not is_baseline:
        state = vcllm_comm.fsdp.register(workload.model, bits=arguments.bits, codec=arguments.codec)
    job.run_with_progress(train_workload(workload, workload.model, arguments.seed), workload.steps)
    if not is_baseline:
        job.print_on_rank_zero(
            f"  gradients took {state.stats().compression_ratio:.1f}x fewer bytes"
        )
    return compute_held_out_loss(workload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=float, default=3, help="default: 3")
    parser.add_argument("--codec", default="auto")
    arguments = job.parse_arguments(parser)
    with job.open_process_group() as device:
        compressed_loss, baseline_loss = (
            run_training(arguments, device, is_baseline) for is_baseline in (False, True)
        )
        job.print_on_rank_zero(
            f"\nHeld-out loss {compressed_loss:.4f} against {baseline_loss:.4f}: "
            f"{compressed_loss / baseline_loss - 1:+.2%}."
        )


if __name__ == "__main__":
    main()
