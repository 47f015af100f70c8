"""A workload, and the plain DDP loop that trains it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    """Takes a batch's inputs and targets, and returns the mean loss."""
    optimizer: torch.optim.Optimizer
    draw_batch: Callable[[torch.Generator], Batch]
    held_out: Sequence[Batch]
    steps: int
    warm_up_steps: int
    clip_norm: float | None

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def value_count(self) -> int:
        return sum(
            parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad
        )

    def create_optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        """Return an AdamW with `optimizer`'s settings, for a stage or shard of the model."""
        settings = {key: self.optimizer.defaults[key] for key in ("lr", "betas", "fused")}
        return torch.optim.AdamW(module.parameters(), **settings)

    def compute_learning_rate_factor(self, step: int) -> float:
        """Linear warm-up, then cosine decay to 0.1."""
        if step < self.warm_up_steps:
            return (step + 1) / self.warm_up_steps
        progress = (step - self.warm_up_steps) / max(1, self.steps - self.warm_up_steps)
        return 0.1 + 0.45 * (1 + math.cos(math.pi * progress))


def train_workload(workload: Workload, ddp_model: nn.Module, seed: int) -> Iterator[float]:
    """Yield this rank's loss after each step. A seed fixes the batches, so runs can be paired."""
    generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    schedule = torch.optim.lr_scheduler.LambdaLR(
        workload.optimizer, workload.compute_learning_rate_factor
    )
    ddp_model.train()
    for _ in range(workload.steps):
        workload.optimizer.zero_grad()
        loss = ddp_model(*(part.to(workload.device) for part in workload.draw_batch(generator)))
        loss.backward()
        if workload.clip_norm is not None:
            nn.utils.clip_grad_norm_(ddp_model.parameters(), workload.clip_norm)
        workload.optimizer.step()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def compute_held_out_loss(workload: Workload) -> float:
    """Return the mean loss on `held_out`, whose batches the ranks divide. Call it on every rank."""
    workload.model.eval()
    totals = torch.zeros(2, device=workload.device)
    batch_count = len(workload.held_out)
    world_size = dist.get_world_size()
    # A sharded forward pass is collective, so a rank with no batch left repeats one.
    for index in range(
        dist.get_rank(), math.ceil(batch_count / world_size) * world_size, world_size
    ):
        inputs, targets = workload.held_out[index % batch_count]
        loss = workload.model(inputs.to(workload.device), targets.to(workload.device))
        if index < batch_count:
            totals[0] += loss * len(inputs)
            totals[1] += len(inputs)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def are_replicas_identical(model: nn.Module) -> bool:
    """Whether every rank's parameters equal rank 0's. Call it on every rank."""
    mismatch_count = torch.zeros(1, device=next(model.parameters()).device)
    for parameter in model.parameters():
        first = parameter.detach().clone()
        dist.broadcast(first, 0)
        mismatch_count += not torch.equal(first, parameter)
    dist.all_reduce(mismatch_count)
    return not mismatch_count.item()
