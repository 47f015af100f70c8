"""Train a GPT as a pipeline with compressed activations and gradients, then uncompressed.

torchrun --standalone --nproc-per-node 2 scripts/examples/train_pipeline.py
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # See train_ddp.py.
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.workloads import job, stages
from support.workloads.training import Batch
from vcllm_comm.pipeline import CompressedStage

SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}
_BATCH_SIZE = 8


def compute_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class PipelineTrainer:
    def __init__(self, arguments: argparse.Namespace, device: torch.device) -> None:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        self.workload = job.create_workload(arguments, device, _BATCH_SIZE)
        # Without dropout, so that a pair of runs differs only in compression.
        self._module = stages.split_into_stages(self.workload.model, world_size)[rank].eval()
        self.stage = CompressedStage(
            self._module, rank, world_size, device, bits=arguments.bits, codec=arguments.codec
        )
        self._schedule = SCHEDULES[arguments.schedule](self.stage, world_size, compute_loss)
        self._generator = torch.Generator().manual_seed(arguments.seed)

    def run_steps(self) -> Iterator[float]:
        optimizer = self.workload.create_optimizer(self._module)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, self.workload.compute_learning_rate_factor
        )
        for _ in range(self.workload.steps):
            optimizer.zero_grad()
            loss = self._run_schedule(
                self._schedule.step, self.workload.draw_batch(self._generator)
            )
            torch.nn.utils.clip_grad_norm_(self._module.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            yield loss

    @torch.no_grad()
    def compute_held_out_loss(self) -> float:
        batches = [batch for batch in self.workload.held_out if len(batch[0]) == _BATCH_SIZE]
        return sum(self._run_schedule(self._schedule.eval, batch) for batch in batches) / len(
            batches
        )

    def _run_schedule(self, step: Callable[..., object], batch: Batch) -> float:
        inputs, targets = (part.contiguous().to(self.stage.device) for part in batch)
        losses: list[torch.Tensor] = []
        stage_inputs = [inputs] if self.stage.is_first else []
        step(*stage_inputs, target=targets, losses=losses, return_outputs=False)
        mean = (
            torch.stack(losses).mean().detach()
            if losses
            else inputs.new_zeros((), dtype=torch.float32)
        )
        dist.broadcast(mean, dist.get_world_size() - 1)
        return mean.item()


def run_training(arguments: argparse.Namespace, device: torch.device, is_baseline: bool) -> float:
    """Return the held-out loss."""
    job.print_on_rank_zero(
        "\nUncompressed" if is_baseline else f"Compressed to {arguments.bits:g} bits each way"
    )
    trainer = PipelineTrainer(arguments, device)
    with trainer.stage.exact() if is_baseline else nullcontext():
        job.run_with_progress(trainer.run_steps(), trainer.workload.steps)
    if not is_baseline:
        stats = trainer.stage.stats()
        job.print_on_rank_zero(
            f"  activations took {stats.compression_ratio:.1f}x fewer bytes, "
            f"and the last had an error of {stats.relative_error:.2%}"
        )
    return trainer.compute_held_out_loss()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=float, default=4, help="default: 4")
    parser.add_argument("--codec", default="auto")
    parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b", help="default: 1f1b")
    arguments = job.parse_arguments(parser)
    with job.open_process_group() as device:
        compressed_loss, baseline_loss = (
            run_training(arguments, device, is_baseline) for is_baseline in (False, True)
        )
        job.print_on_rank_zero(
            f"\nHeld-out loss {compressed_loss:.5f}, against {baseline_loss:.5f}: "
            f"{compressed_loss / baseline_loss - 1:+.2%}"
        )


if __name__ == "__main__":
    main()
