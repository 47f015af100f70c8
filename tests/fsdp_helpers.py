"""Small models under FSDP2."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from helpers import flatten_tensors, gather_full_tensor


def create_hybrid_mesh(replica_count, shard_count):
    return init_device_mesh(
        "cpu", (replica_count, shard_count), mesh_dim_names=("replicas", "shards")
    )


def shard_model(model, **options):
    for module in (*(child for child in model.children() if isinstance(child, nn.Linear)), model):
        fully_shard(module, **options)
    return model


def gather_and_flatten(tensors):
    return flatten_tensors(gather_full_tensor(tensor) for tensor in tensors if tensor is not None)


class IrregularModel(nn.Module):
    """Has dimensions that are not divisible by 3 ranks, and tied, frozen and unused layers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(96, 101), nn.Linear(101, 96)
        self.rest = nn.ModuleDict(
            {name: nn.Linear(96, 96) for name in ("unused", "frozen", "a", "b")}
        )
        self.rest["frozen"].requires_grad_(False)
        self.rest["b"].weight = self.rest["a"].weight

    def forward(self, inputs):
        hidden = self.last(self.first(inputs).tanh())
        return self.rest["b"](self.rest["a"](self.rest["frozen"](hidden))).float()
