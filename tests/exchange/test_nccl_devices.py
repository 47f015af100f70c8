"""The GPU to which PyTorch binds each of the plugin's NCCL communicators, with NCCL stubbed."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.distributed import distributed_c10d
from torch.testing._internal.distributed import fake_pg  # noqa: F401  Registers "fake".

from vcllm_comm.cli.selftest import training
from vcllm_comm.network import control, groups
from vcllm_comm.network.machine_group import MachineGroup

# Two machines of 8 GPUs each run 4 ranks on GPUs 4 to 7. This process is rank 6.
RANK = 6
LOCAL_RANK = 2
WORLD_SIZE = 8
DEVICE = torch.device("cuda", 6)


class StubNccl(Backend):
    Options = dist.ProcessGroupNCCL.Options

    def __init__(self, store, rank, size, options, device_id=None):
        super().__init__(rank, size)
        self._options = options
        self.device_id = device_id
        self.is_split = False
        instances.append(self)

    supports_splitting = True

    @property
    def options(self):
        return self._options

    def getBackendName(self):
        return "nccl2"

    def split(self, store, global_ranks, options):
        child = StubNccl(
            store, global_ranks.index(RANK), len(global_ranks), options, self.device_id
        )
        child.is_split = True
        return child

    def eager_connect_single_device(self, device):
        assert device == self.device_id

    def perform_nocolor_split(self, device):
        pass


instances = []


@pytest.fixture
def start_job():
    def start(backend, device_id=None):
        store = dist.HashStore()
        dist.init_process_group(
            backend, store=store, rank=RANK, world_size=WORLD_SIZE, device_id=device_id
        )

    with (
        mock.patch.object(distributed_c10d, "ProcessGroupNCCL2", StubNccl),
        mock.patch.object(torch.cuda, "device_count", return_value=8),
        mock.patch.object(torch.accelerator, "device_count", return_value=8),
        mock.patch.object(control, "all_gather_int", lambda _, number: [number]),
        mock.patch.dict(os.environ, LOCAL_RANK=str(LOCAL_RANK)),
    ):
        yield start
        dist.destroy_process_group()
    instances.clear()


def create_parent(start_job, layout):
    """Return the job's NCCL group, and its ranks on each machine."""
    if layout == "all ranks":
        start_job("nccl", DEVICE)
        return dist.group.WORLD, [[0, 1, 2, 3], [4, 5, 6, 7]]
    if layout == "subgroup":
        start_job("nccl", DEVICE)
    else:
        start_job("fake")
    return dist.new_group([0, 2, 4, 6], backend="nccl", device_id=DEVICE), [[0, 1], [2, 3]]


def create_stub_transport(parent):
    return SimpleNamespace(
        job_group=parent,
        device=DEVICE,
        channel=SimpleNamespace(device=DEVICE),
        rank=parent.rank(),
        global_rank=RANK,
        world_size=parent.size(),
        global_ranks=dist.get_process_group_ranks(parent),
        shard_transport=None,
    )


parametrize_layout = pytest.mark.parametrize(
    "layout", ["all ranks", "subgroup", "subgroup of an unbound job"]
)


@parametrize_layout
def test_the_communicator_inside_a_machine_is_bound_to_the_ranks_gpu(start_job, layout):
    parent, machines = create_parent(start_job, layout)
    backend = groups.create_backend_group(create_stub_transport(parent), machines[1])
    assert backend.device_id == DEVICE and backend.size() == len(machines[1])


@parametrize_layout
def test_the_group_of_local_steps_is_bound_to_the_ranks_gpu(start_job, layout):
    parent, machines = create_parent(start_job, layout)
    world_device = dist.group.WORLD.bound_device_id
    transport = create_stub_transport(parent)
    backend = MachineGroup(transport, machines).group.get_backend(DEVICE)
    assert backend.device_id == DEVICE and backend.size() == len(machines[1])
    # Ranks outside a subgroup make no call, so a split would wait for them forever.
    assert backend.is_split == (layout == "all ranks")
    assert dist.group.WORLD.bound_device_id == world_device


def test_selftest_binds_its_group_to_the_chosen_gpu(start_job):
    start_job("fake")
    with (
        mock.patch.object(training, "_create_network", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        training._compare_training("nccl", DEVICE)
    assert [backend.device_id for backend in instances] == [DEVICE]
