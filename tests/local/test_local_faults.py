"""Under `local_steps`, a failure raises on every rank within one sync period."""

import copy
import os
import time
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from helpers import IMPORT_ENVIRONMENT, all_equal, create_mlp, parametrize_codec
from launching import TORCHRUN, launch_command
from local_helpers import Job, assign_machines
from support.faults import corrupt_received_packet, fail_encoder, inject_on_rank
from support.ranks import RankError, run_ranks
from vcllm_comm import ExchangeError

LONG_TIMEOUT_SECONDS = 300


def train_with_dead_machine():
    assign_machines("aabb")
    job = Job.start()
    job.train(range(3))
    # Saving waits for the pending sync. A rank that dies during one may not be named in the error.
    job.state.state_dict()
    dist.barrier()
    if dist.get_rank() >= 2:
        os._exit(0)
    start_time = time.monotonic()
    with pytest.raises(ExchangeError, match=r"lost touch with [^,]*rank [23]"):
        job.train(range(3, 9))
    with pytest.raises(ExchangeError, match="An earlier sync failed"):
        job.state.synchronize()
    return time.monotonic() - start_time


def test_dead_machine_is_reported_before_the_timeout():
    seconds = run_ranks(train_with_dead_machine, 4, timeout_seconds=LONG_TIMEOUT_SECONDS)
    assert max(seconds[:2]) < LONG_TIMEOUT_SECONDS / 5


def train_with_unresponsive_machine():
    job = Job.start()
    job.train([0])
    if dist.get_rank():
        time.sleep(8)
        return
    with pytest.raises(ExchangeError, match="lost touch with rank 1"):
        job.train(range(1, 7))


def test_unresponsive_machine_is_reported_after_the_timeout():
    run_ranks(train_with_unresponsive_machine, 2, timeout_seconds=5)


def fail_in_one_route():
    assign_machines("aabb")
    job = Job.start()
    with inject_on_rank(2, fail_encoder("quant", ZeroDivisionError)):
        job.train(range(3))
        job.optimizer.param_groups[0]["lr"] = 0
        before = job.get_weights()
        with pytest.raises(ExchangeError, match="rank 2: ZeroDivisionError"):
            job.train([3])
    assert torch.equal(job.get_weights(), before)


def test_failed_sync_leaves_weights_unchanged():
    run_ranks(fail_in_one_route, 4)


def train_with_corrupt_packets(codec):
    assign_machines("aabb")
    reference_job, job = Job.start(codec=codec), Job.start(codec=codec)
    initial_loss = reference_job.train([0])
    reference_job.train(range(1, 16))
    reference_job.finish()
    with inject_on_rank(2, corrupt_received_packet()):
        job.train(range(4))
    job.train(range(4, 16))
    job.state.state_dict()  # This waits for the pending sync.
    with inject_on_rank(1, corrupt_received_packet()):
        result = job.finish()
    assert initial_loss - job.train([16]) > 0.8 * (initial_loss - reference_job.train([16])) > 0
    assert job.state.stats().compression_ratio > 10
    with pytest.raises(ExchangeError, match="damaged"), ExitStack() as faults:
        for transfer_count in range(0, 12, 2):
            faults.enter_context(inject_on_rank(2, corrupt_received_packet(transfer_count)))
        job.train(range(17, 30))
    return result


@parametrize_codec
def test_corrupt_sync_is_retried_up_to_a_limit(codec):
    assert all_equal(run_ranks(train_with_corrupt_packets, 4, codec))


def use_sync_batch_norm():
    """SyncBatchNorm runs only on GPUs, so this layer returns the ranks of its group."""

    class GroupReportingNorm(nn.SyncBatchNorm):
        def forward(self, inputs):
            return dist.get_process_group_ranks(self.process_group or dist.group.WORLD)

    assign_machines("aab")
    model = DistributedDataParallel(create_mlp())
    layer = GroupReportingNorm(4, affine=False, track_running_stats=False)
    model.module.append(layer)
    optimizer = torch.optim.SGD(model.parameters())
    state = vcllm_comm.register(model, optimizer=optimizer, local_steps=4, codec="quant")
    group_ranks = [layer(None), copy.deepcopy(layer)(None)]
    state.close()
    return [*group_ranks, layer(None)]


def test_sync_batch_norm_uses_the_machine_group():
    all_ranks = [0, 1, 2]
    for machine_ranks, actual in zip(
        [[0, 1], [0, 1], [2]], run_ranks(use_sync_batch_norm, 3), strict=True
    ):
        assert actual == [machine_ranks, all_ranks, all_ranks]


def train_with_nan_weight():
    job = Job.start()
    job.train([0])
    if dist.get_rank():
        job.model.module[0].weight.data[5, 5] = torch.nan
    with pytest.raises(ExchangeError, match="no longer finite"):
        job.train(range(1, 7))
    return job.get_weights().isfinite().all()


def test_non_finite_weights_do_not_propagate():
    assert run_ranks(train_with_nan_weight, 2) == [True, False]


EARLY_EXIT_SCRIPT = """
import sys, time, torch.distributed as dist
from local_helpers import Job

dist.init_process_group("gloo")
job = Job.start()
job.train([0])
if dist.get_rank() == 0:
    job.train([1])  # Its first fragment now waits for a rank that will never send one.
    sys.exit()
time.sleep(1)
"""


def test_script_can_exit_with_a_pending_sync(tmp_path):
    (tmp_path / "train.py").write_text(EARLY_EXIT_SCRIPT)
    assert "Error" not in launch_command(*TORCHRUN, tmp_path / "train.py", env=IMPORT_ENVIRONMENT)


def join_with_uneven_ranks():
    assign_machines("aab")
    job = Job.start()
    with job.model.join():
        job.train(range(1 + dist.get_rank() % 2))


def test_join_rejects_uneven_inputs_within_a_machine():
    with pytest.raises(RankError, match="give a machine's ranks the same number"):
        run_ranks(join_with_uneven_ranks, 3)
