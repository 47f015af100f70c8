"""The plugin's private gloo connections, on machines whose host name resolves to loopback."""

import os
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch.distributed as dist

from helpers import all_equal, create_hooked_model, create_mlp, flatten_tensors, train_steps
from local_helpers import Job
from support.network import Network
from support.ranks import run_ranks
from vcllm_comm import ExchangeError
from vcllm_comm.compat import distributed as compat
from vcllm_comm.network import groups

THREE_MACHINES = Network((1, 1, 1))


def simulate_nccl_job(master_address):
    """Simulate an NCCL job: the user's group works, but gives no address for gloo to listen on."""
    del os.environ["GLOO_SOCKET_IFNAME"]
    # A machine's host name resolves to loopback, so rank 0 reaches the rendezvous on loopback.
    os.environ["MASTER_ADDR"] = master_address if dist.get_rank() else "127.0.1.1"
    stack = ExitStack()
    stack.enter_context(mock.patch.object(compat, "is_on_gloo", return_value=False))
    return stack


def run_local_steps():
    job = Job.start()
    job.train(range(7))
    assert job.state.stats().compression_ratio > 15
    return job.finish()


def connect_in_nccl_job():
    with simulate_nccl_job("10.0.0.1"):
        return run_local_steps()


def connect_in_gloo_job():
    del os.environ["GLOO_SOCKET_IFNAME"]
    model, state = create_hooked_model(create_mlp(), codec="quant")
    train_steps(model, range(2))
    assert state.stats().compression_ratio > 12
    return flatten_tensors([*model.parameters(), run_local_steps()])


@pytest.mark.parametrize("connect", [connect_in_nccl_job, connect_in_gloo_job])
def test_machines_connect_without_gloo_socket_ifname(network_namespace, connect):
    assert all_equal(run_ranks(connect, 3, network=THREE_MACHINES))


def fail_to_connect():
    start_time = time.monotonic()
    with (
        simulate_nccl_job("10.0.0.1"),
        mock.patch.object(groups, "find_local_address", return_value="127.0.0.1"),
        pytest.raises(ExchangeError, match=r"set GLOO_SOCKET_IFNAME.*rank \d: on 127\.0\.0\.1"),
    ):
        Job.start()
    return time.monotonic() - start_time


def test_bad_address_raises_on_all_ranks_before_the_timeout(network_namespace):
    assert max(run_ranks(fail_to_connect, 3, network=THREE_MACHINES, timeout_seconds=300)) < 150
