"""Machines that fail, join and run at different speeds, as real processes."""

import signal
import time
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from torch import nn

import vcllm_comm
from helpers import flatten_tensors, random_tensor
from support.elastic import Cluster
from support.faults import corrupt_received_packet
from vcllm_comm import Config, ConfigError
from vcllm_comm.network.validation import compute_checksums

WIDTH = 96
SCHEDULER_STEPS = 100_000


def train(report, address, directory, seed, case=None):
    """Train until `directory` has a file `stop`. Other flag files inject a NaN or save."""
    case = case or {}
    torch.manual_seed(seed)
    layers = (
        nn.Linear(WIDTH, case.get("width", 4 * WIDTH)),
        nn.LazyBatchNorm1d(),
        nn.LazyLinear(WIDTH),
    )
    model = nn.Sequential(*layers)
    model(torch.randn(2, WIDTH))
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.5, SCHEDULER_STEPS)
    options = {"local_steps": 10, "coordinator": address} | case.get("options", {})
    state = vcllm_comm.register(model, optimizer=optimizer, **options)
    if "resume" in case:
        state.load_state_dict(torch.load(case["resume"]))
    target = random_tensor(WIDTH, WIDTH, seed=1) / WIDTH**0.5
    with corrupt_received_packet(6) if case.get("corrupts_packets") else nullcontext():
        while not (directory / "stop").exists():
            inputs = torch.randn(64, WIDTH)
            optimizer.zero_grad()
            loss = (model(inputs) - inputs @ target).square().mean()
            loss.backward()
            if (flag := directory / f"inject_nan{seed}").exists():
                flag.unlink()
                model[0].weight.grad[0, 0] = torch.nan
            optimizer.step()
            scheduler.step()
            if (flag := directory / f"save{seed}").exists():
                torch.save(state.state_dict(), directory / f"state{seed}.pt")
                flag.unlink()
            stats = state.stats()
            report(
                frozen=model[0].bias[0].item(),
                step=state.step, loss=loss.item(), machines=stats.machines,
                scheduler_step=scheduler.last_epoch, received=stats.bytes_received,
            )  # fmt: skip
            time.sleep(case.get("step_delay", 0.02))
    state.synchronize()
    ratio = state.stats().compression_ratio
    report(
        sums=compute_checksums([flatten_tensors(model.state_dict().values())]),
        step=state.step,
        ratio=ratio,
    )
    state.close()


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:

        def add_machine(seed, **case):
            return cluster.start_process(train, tmp_path, seed, case)

        cluster.add_machine = add_machine
        yield cluster


def has_machine_count(machine_count):
    return lambda row: row["machines"] == machine_count


def is_trained(row):
    return row["loss"] < 0.1


def stop_and_compare(cluster, machines):
    (cluster.directory / "stop").touch()
    for machine in machines:
        assert machine.wait_for_exit() == 0, machine.log
    final_rows = [machine.rows[-1] for machine in machines]
    assert len({machine.rows[-2]["frozen"] for machine in machines}) == 1
    assert all(
        (row["sums"], row["step"]) == (final_rows[0]["sums"], final_rows[0]["step"])
        for row in final_rows
    )
    assert max(row["ratio"] for row in final_rows) > 5


def test_run_survives_joins_kills_and_nan_weights(cluster):
    first = cluster.add_machine(0)
    while "Waiting for min_machines=2" not in first.log:
        assert first.rows == [] and "Error" not in first.log, first.log
        time.sleep(0.1)
    second = cluster.add_machine(1, corrupts_packets=True)
    step_before_join = second.wait_for_row(is_trained)["step"]

    # A joining machine adopts the run's weights and step, and takes part even if it is slow.
    third = cluster.add_machine(2, step_delay=0.1)
    third.wait_for_row(
        lambda row: has_machine_count(3)(row) and row["scheduler_step"] > step_before_join
    )
    assert is_trained(third.rows[0]) and third.rows[0]["step"] > step_before_join
    assert "joined" in first.log
    assert is_trained(first.wait_for_row(has_machine_count(3)))

    first.send_signal(signal.SIGKILL)
    assert is_trained(second.wait_for_row(has_machine_count(2))) and "lost" in second.log

    (cluster.directory / "inject_nan1").touch()
    second.wait_for_row(lambda row: row["loss"] != row["loss"])
    second.wait_for_row(is_trained)
    assert "no longer finite" in second.log and all(row["loss"] < 0.3 for row in third.rows)

    cluster.restart_coordinator(after_seconds=1)
    fourth = cluster.add_machine(3)
    assert is_trained(fourth.wait_for_row(has_machine_count(3)))
    stop_and_compare(cluster, [second, third, fourth])


def test_suspended_machine_is_excluded_and_replays_missed_syncs(cluster):
    *others, suspended = [cluster.add_machine(seed) for seed in range(3)]
    suspended.wait_for_row(lambda row: has_machine_count(3)(row) and is_trained(row))
    suspended.send_signal(signal.SIGSTOP)
    step = others[0].wait_for_row(has_machine_count(2))["step"]
    others[0].wait_for_row(lambda row: row["step"] > step + 20)
    bytes_before = suspended.rows[-1]["received"]
    suspended.send_signal(signal.SIGCONT)
    resumed_row = suspended.wait_for_row(lambda row: row["step"] > step + 20)
    assert is_trained(resumed_row)
    assert resumed_row["received"] - bytes_before < 8 * 2 * 4 * WIDTH**2 / 2
    suspended.wait_for_row(has_machine_count(3))
    stop_and_compare(cluster, [*others, suspended])


def test_any_checkpoint_resumes_the_run_and_mismatched_machines_are_rejected(cluster):
    pair = [cluster.add_machine(seed) for seed in range(2)]
    pair[1].wait_for_row(is_trained)
    mismatched_machines = {
        "VCLLM_TOKEN is not": cluster.start_process(train, cluster.directory, 5, token="wrong"),
        "needs its secret": cluster.start_process(train, cluster.directory, 5, token=""),
        "bits is 4.0 here and 2.0 there": cluster.add_machine(5, options={"bits": 4}),
        "the value count is": cluster.add_machine(5, width=200),
    }
    for expected_message, mismatched in mismatched_machines.items():
        assert (
            mismatched.wait_for_exit() == 1
            and expected_message in mismatched.log
            and not mismatched.rows
        )
    assert "joined" not in pair[1].log
    (cluster.directory / "save1").touch()
    step = pair[1].wait_for_row(lambda _: not (cluster.directory / "save1").exists())["step"]
    for machine in pair:
        machine.send_signal(signal.SIGKILL)

    untrained = cluster.add_machine(7)
    resumed = cluster.add_machine(8, resume=cluster.directory / "state1.pt")
    untrained.wait_for_row(has_machine_count(2))
    assert is_trained(untrained.rows[0]) and step - 40 < untrained.rows[0]["step"] < step + 40
    assert all(a["step"] < b["step"] for a, b in pairwise(untrained.rows))
    stop_and_compare(cluster, [untrained, resumed])


def test_machine_of_a_newer_run_joins_the_older_run(cluster):
    single_machine_case = {"options": {"min_machines": 1}}
    older = cluster.add_machine(0, **single_machine_case)
    older.wait_for_row(is_trained)
    older.send_signal(signal.SIGSTOP)
    newer = cluster.add_machine(1, step_delay=0.3, **single_machine_case)
    assert not is_trained(newer.wait_for_row(lambda _: True))
    older.send_signal(signal.SIGCONT)
    newer.wait_for_row(has_machine_count(2))
    assert is_trained(newer.wait_for_row(has_machine_count(2))) and "a separate run" in newer.log
    assert is_trained(older.wait_for_row(has_machine_count(2)))
    stop_and_compare(cluster, [older, newer])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"coordinator": "host:1"}, "needs local_steps"),
        ({"local_steps": 10, "coordinator": "http://host:1"}, "HOST:PORT"),
        ({"local_steps": 10, "min_machines": 3}, "needs a coordinator"),
    ],
)
def test_invalid_settings_raise_config_error(options, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        Config(**options)
