"""A job for two torchrun nodes. Rank 0 prints its results as JSON."""

import json

import torch
import torch.distributed as dist

from helpers import compute_batch_loss, create_hooked_model, create_mlp
from support.workloads.training import are_replicas_identical

STEPS, WIDTH = 40, 384


def main():
    dist.init_process_group("gloo")
    # All ranks start with equal weights, and DDP's initial broadcast would dominate the byte count.
    model, _ = create_hooked_model(create_mlp(WIDTH, layers=4), {"init_sync": False}, codec="quant")
    optimizer = torch.optim.SGD(model.parameters(), 10.0)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        losses.append(compute_batch_loss(model, step, WIDTH))
        losses[-1].backward()
        optimizer.step()
    sums = torch.nn.ParameterList(
        p.detach().view(torch.int32).sum().double() for p in model.parameters()
    )
    results = {
        "identical": are_replicas_identical(sums),
        "first_loss": losses[0].item(),
        "last_loss": losses[-1].item(),
        "values": STEPS * sum(p.numel() for p in model.parameters()),
    }
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


main()
