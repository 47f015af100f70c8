"""A small regression for the recipes. Replace it with your model and data."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import vcllm_comm

WIDTH, BATCH_SIZE, STEPS = 256, 32, 30
ON_CPU = not torch.cuda.is_available()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (self.layers(inputs) - inputs.flip(1)).square().mean()}


def create_examples() -> Any:
    inputs = torch.randn(16 * BATCH_SIZE * STEPS, WIDTH, generator=torch.Generator().manual_seed(0))
    return [{"inputs": row} for row in inputs]


def create_loader() -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(create_examples(), BATCH_SIZE)


def create_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 3e-3)


def print_report(model: nn.Module, state: vcllm_comm.SyncMethod) -> None:
    """Print this rank's loss on a fixed batch. Identical replicas print the same loss."""
    inputs = torch.randn(BATCH_SIZE, WIDTH, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        loss = model(inputs.to(next(model.parameters()).device))["loss"].item()
    stats = state.stats()
    summary = f"loss {loss}, {stats.steps} steps, {stats.compression_ratio:.1f}x fewer bytes"
    print(f"rank {dist.get_rank()}: {summary}\n", end="", flush=True)
