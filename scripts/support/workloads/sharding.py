"""A workload under FSDP2."""

from dataclasses import replace

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from .training import Workload


def shard_workload(workload: Workload, replica_count: int = 1) -> Workload:
    """Shard each block of the model and then the root, and create an optimizer for the shards."""
    model = workload.model
    shape = (replica_count, dist.get_world_size() // replica_count)
    mesh = init_device_mesh(workload.device.type, shape, mesh_dim_names=("replicas", "shards"))
    mesh = mesh if replica_count > 1 else mesh["shards"]
    stacks = (
        submodule
        for submodule in model.modules()
        if isinstance(submodule, nn.ModuleList | nn.Sequential)
    )
    for module in (*next(stacks), model):
        fully_shard(module, mesh=mesh)
    return replace(workload, optimizer=workload.create_optimizer(model))
