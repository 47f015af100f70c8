"""Small models that train with `local_steps`."""

import copy
import io
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from helpers import compute_batch_loss, create_mlp, flatten_tensors

WIDTH = 368
"""Three layers of this width are large enough for three fragments."""


def assign_machines(machines):
    os.environ["GROUP_RANK"] = machines[dist.get_rank()]


def save_and_reload(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@dataclass
class Job:
    model: DistributedDataParallel
    optimizer: torch.optim.Optimizer
    state: vcllm_comm.LocalState
    width: int

    @classmethod
    def start(cls, module=None, ddp_options=None, width=WIDTH, **options):
        model = DistributedDataParallel(module or create_mlp(width), **(ddp_options or {}))
        optimizer = torch.optim.SGD(model.parameters(), 5.0, momentum=0.5)
        options = {"local_steps": 6, "codec": "quant"} | options
        return cls(
            model, optimizer, vcllm_comm.register(model, optimizer=optimizer, **options), width
        )

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            loss = compute_batch_loss(self.model, step, self.width)
            loss.backward()
            self.optimizer.step()
        return loss.item()

    def get_weights(self):
        return flatten_tensors(self.model.parameters())

    def finish(self):
        self.state.synchronize()
        return self.get_weights()

    def save(self):
        """Return rank 0's model state, as scripts save it, and this rank's other states."""
        local_states = save_and_reload([self.state.state_dict(), self.optimizer.state_dict()])
        model_states = [copy.deepcopy(self.model.state_dict())]
        dist.broadcast_object_list(model_states)
        return *model_states, *local_states

    def load(self, checkpoint):
        model_state, vcllm_state, optimizer_state = copy.deepcopy(checkpoint)
        self.model.load_state_dict(model_state)
        self.optimizer.load_state_dict(optimizer_state)
        self.state.load_state_dict(vcllm_state)
        return self


def create_sharded_job(
    replica_count, shard_count, module=None, width=WIDTH, fsdp_options=None, **options
):
    from fsdp_helpers import create_hybrid_mesh, shard_model

    model = shard_model(
        module or create_mlp(WIDTH),
        mesh=create_hybrid_mesh(replica_count, shard_count),
        **(fsdp_options or {}),
    )
    optimizer = torch.optim.SGD(model.parameters(), 5.0, momentum=0.5)
    options = {"local_steps": 6, "codec": "quant"} | options
    return Job(
        model, optimizer, vcllm_comm.fsdp.register(model, optimizer=optimizer, **options), width
    )
