"""A connection that closes in mid-message must end the wait, which gloo itself does not do."""

import os
import sys
import threading
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from helpers import CPU, IMPORT_ENVIRONMENT, run_command
from support.network import Network
from support.ranks import run_ranks
from vcllm_comm import ExchangeError
from vcllm_comm.network import connect, control, gloo_waits

BYTES_PER_SECOND = 1_000_000
MEGABITS = 8 * BYTES_PER_SECOND / 1e6
short_check_interval = mock.patch.object(gloo_waits, "_CHECK_SECONDS", 0.2)


def create_private_transport():
    transport = connect.create_exchange_transport(connect.create_transport(None, CPU), overlap=True)
    time.sleep(0.2)  # A saturated link would drop another rank's last set-up messages.
    return transport


def start_transfer(transport, operation, seconds):
    """Start a transfer that lasts `seconds`. `operation` is rank 0's: send, receive or sum."""
    data = torch.ones(seconds * BYTES_PER_SECOND, dtype=torch.uint8)
    if operation == "sum":
        return transport.start_all_reduce(data)
    peers = range(1, transport.world_size) if transport.rank == 0 else [0]
    sizes = dict.fromkeys(peers, len(data) // (transport.world_size - 1))
    if (operation == "send") == (transport.rank == 0):
        return transport.start_all_to_all(data, sizes, {})
    return transport.start_all_to_all(data[:0], {}, sizes)


def exit_during_transfer(operation):
    transport = create_private_transport()
    wait = start_transfer(transport, operation, seconds=40)
    if dist.get_rank():
        time.sleep(0.5)
        os._exit(0)
    with short_check_interval, pytest.raises(ExchangeError) as raised:
        wait()
    return str(raised.value)


@pytest.mark.parametrize("operation", ["send", "receive"])
def test_ranks_that_exit_in_a_transfer_are_reported_before_the_timeout(operation):
    network = Network((1, 1, 1), MEGABITS)
    message, *_ = run_ranks(exit_during_transfer, 3, operation, network=network, timeout_seconds=30)
    assert "lost touch with rank 1 or rank 2," in message and "Timed out" not in message


def abort_during_sum():
    transport = create_private_transport()
    wait = start_transfer(transport, "sum", seconds=4)
    # Abort in the reduce-scatter's last segment. Gloo itself detects an abort in an earlier one.
    time.sleep(1.3)
    transport.channel.abort_connections()
    with short_check_interval, pytest.raises(ExchangeError) as raised:
        wait()
    return str(raised.value)


def test_aborting_connections_ends_an_uncompressed_sum():
    messages = run_ranks(abort_during_sum, 2, network=Network((1, 1), MEGABITS), timeout_seconds=30)
    assert all("lost touch" in message and "Timed out" not in message for message in messages)


def run_slow_transfer():
    transport = create_private_transport()
    check = mock.Mock(wraps=gloo_waits._check_connections)
    with short_check_interval, mock.patch.object(gloo_waits, "_check_connections", check):
        received = start_transfer(transport, "receive", seconds=2)()
    control.all_gather_int(transport, 0)
    return int(received.sum()), check.call_count


def test_connection_checks_do_not_abort_a_slow_transfer():
    (received, check_count), _ = run_ranks(run_slow_transfer, 2, network=Network((1, 1), MEGABITS))
    assert received == 2 * BYTES_PER_SECOND and check_count > 2


def test_peer_closing_after_its_message_arrived_is_not_an_error():
    was_checked = threading.Event()

    def raise_connection_closed(*_):
        was_checked.set()
        raise RuntimeError("Connection closed by peer")

    group = mock.Mock(recv=raise_connection_closed)
    work = mock.Mock(wait=was_checked.wait)
    with mock.patch.object(gloo_waits, "_CHECK_SECONDS", 0.5):
        assert gloo_waits.Waiter().wait(group, [((1,), work)], {}) == {}


def test_abandoned_wait_thread_runs_no_later_work():
    wake = threading.Event()
    waiting_threads = {}

    def wait_for_work(name):
        waiting_threads[name] = threading.current_thread()
        if name == "interrupted":
            wake.wait()
        elif name == "next":
            wake.set()
            waiting_threads["interrupted"].join()

    def raise_for_peer_1(_, peer, __):
        if peer == 1:
            raise RuntimeError("Connection closed by peer")

    names = enumerate(["interrupted", "next", "last"], start=1)
    works = [((peer,), mock.Mock(wait=partial(wait_for_work, name))) for peer, name in names]
    with short_check_interval:
        assert [*gloo_waits.Waiter().wait(mock.Mock(recv=raise_for_peer_1), works, {})] == [(1,)]
    assert waiting_threads["last"] is waiting_threads["next"]


def arrive_late_at_debug_level_detail():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group()
    time.sleep(dist.get_rank())
    with short_check_interval:
        numbers = control.all_gather_int(connect.create_transport(group, CPU), dist.get_rank())
    dist.barrier(group)
    return numbers


def test_long_wait_passes_pytorchs_collective_mismatch_check():
    assert run_ranks(arrive_late_at_debug_level_detail, 2) == [[0, 1]] * 2


PENDING_SYNC_SCRIPT = """
import sys, time, torch.distributed as dist
from local_helpers import Job
from support import network

store = dist.FileStore(sys.argv[1], 2)
dist.init_process_group("gloo", store=store, rank=int(sys.argv[2]), world_size=2)
jobs = [Job.start(width=1024, bits=8, exclude=exclude) for exclude in ([], ["*.weight"])]
for job in jobs:
    job.train([0])
    job.state.synchronize()
network.limit_bandwidth(1)
for job in jobs:
    job.train([1, 2])
time.sleep(1.5)
print("busy", [job.state._schedule._background.is_busy for job in jobs])
store.set(f"printed{dist.get_rank()}", "")
store.wait(["printed0", "printed1"])
dist.destroy_process_group()
"""


def exit_during_sync(store):
    rank = str(dist.get_rank())
    return run_command(
        sys.executable, "-c", PENDING_SYNC_SCRIPT, store, rank, env=IMPORT_ENVIRONMENT, timeout=90
    )


def test_script_exits_with_compressed_and_uncompressed_syncs_in_flight(tmp_path):
    """The process group's timeout is 30 minutes, far above this test's 90 seconds."""
    for result in run_ranks(exit_during_sync, 2, tmp_path / "store", network=Network((1, 1))):
        assert result.returncode == 0, result.stdout
        assert "busy [True, True]" in result.stdout and "Traceback" not in result.stdout
