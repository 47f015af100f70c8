"""`close` and garbage collection free a state's threads, sockets and encoder sessions."""

import gc
import os
import time

import pytest
import torch

from helpers import compute_batch_loss
from local_helpers import Job, assign_machines
from support.ranks import run_ranks
from vcllm_comm.codec.engines.select import select_codec


def count_resources():
    engine = select_codec("auto", "h264", torch.device("cpu"), None).engine
    file_count = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    thread_count = len(os.listdir("/proc/self/task"))  # noqa: PTH208
    return file_count, thread_count, sum(map(len, engine._idle.values()))


def wait_for_baseline(baseline):
    deadline = time.monotonic() + 10
    while any(
        count > baseline_count
        for count, baseline_count in zip(count_resources(), baseline, strict=True)
    ):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def close_and_collect_states(local_steps):
    def create_trained_job():
        job = Job.start(width=96, local_steps=local_steps, codec="h264")
        job.train(range(7))
        return job

    assign_machines("aab")
    gc.disable()
    baseline = count_resources()
    job = create_trained_job()
    assert all(
        count > baseline_count
        for count, baseline_count in zip(count_resources(), baseline, strict=True)
    )
    for _ in range(2):
        job.state.close()
    assert wait_for_baseline(baseline)
    assert job.state.stats().compression_ratio > 3
    with torch.no_grad():
        assert compute_batch_loss(job.model, 0).isfinite()
    with pytest.raises(RuntimeError, match="This state was closed"):
        job.train([7])

    # Collected states leave one process group for each machine, which later states reuse.
    create_trained_job().finish()
    gc.collect()
    time.sleep(0.5)
    baseline = (*count_resources()[:2], 0)
    for _ in range(3):
        create_trained_job().finish()
    gc.collect()
    assert wait_for_baseline(baseline)


@pytest.mark.parametrize("local_steps", [1, 6])
def test_threads_sockets_and_encoders_are_freed(local_steps):
    run_ranks(close_and_collect_states, 3, local_steps)
