"""Counts a step's launches, host waits, collectives and memory, on meta tensors."""

import json
import sys

import pytest
import torch

from benchmarks import count_ops
from benchmarks.count_ops import LLAMA, LLAMA_MODULES, count_ddp_step, count_sharded_step
from helpers import ROOT
from launching import launch_command


@pytest.fixture(autouse=True)
def single_timed_step(monkeypatch):
    monkeypatch.setattr(count_ops, "_TIMED_STEPS", 1)


def assert_within_limits(counts, max_operations, max_collectives):
    assert (
        100 < counts["operations"] <= max_operations
        and 0 < counts["collectives"] <= max_collectives
    )
    assert 0 < counts["host_waits"] <= 3 and counts["waits_before_the_last_bucket"] == 0
    assert 100 < counts["scratch_mb"] < 1000 and counts["compiles_after_set_up"] == 0


@pytest.mark.parametrize(
    ("machine_count", "gpu_count"), [(2, 1), (8, 1), (64, 1), (8, 8), (64, 2), (64, 8)]
)
def test_llama_step_is_within_limits_on_any_topology(machine_count, gpu_count):
    counts = count_ddp_step(LLAMA, machine_count, gpu_count)
    assert_within_limits(counts, 1500, 80)
    bits = 8 * counts["bytes_sent"] * gpu_count / 1.2358e9
    assert bits == pytest.approx(4 * (machine_count - 1) / machine_count, rel=0.15)


def test_script_accepts_topology_flags():
    flags = "--machines", "2", "--gpus", "8"
    output = launch_command(sys.executable, ROOT / "scripts/benchmarks/count_ops.py", *flags)
    assert_within_limits(json.loads(output.splitlines()[-1]), 1500, 80)


@pytest.mark.parametrize("settings", [{"bits": 8}, {"state_dtype": "int4"}, {"dtype": torch.half}])
def test_other_settings_are_within_limits(settings):
    assert_within_limits(count_ddp_step([*LLAMA[:40], (1001, 333)], 8, **settings), 1500, 80)


@pytest.mark.parametrize(("machine_count", "gpu_count"), [(2, 1), (2, 8)])
def test_sharded_step_with_compressed_weights_is_within_limits(machine_count, gpu_count):
    assert_within_limits(count_sharded_step(LLAMA_MODULES, machine_count, gpu_count), 3000, 120)


def test_local_steps_amortise_one_exchange_over_the_sync_period():
    every_step, local = (count_ddp_step(LLAMA[1:19], 2, 2, local_steps=steps) for steps in (1, 10))
    assert local["bytes_sent"] == pytest.approx(every_step["bytes_sent"] / 10, rel=0.05)
    assert 0 < local["operations"] < every_step["operations"] and not local["compiles_after_set_up"]


def test_counts_do_not_grow_with_tensor_or_rank_count():
    few_tensors, many_tensors = (
        count_ddp_step([(960, 864)] * 10, 2),
        count_ddp_step([(96, 96)] * 900, 2),
    )
    eight_ranks = count_ddp_step([(96, 96)] * 900, 8)
    for name in ("operations", "host_waits", "collectives"):
        assert (
            few_tensors[name] == many_tensors[name] and eight_ranks[name] <= many_tensors[name] + 2
        )
