"""`stats()`: byte counts, per-layer values and memory use."""

import json

import pytest
import torch

from helpers import (
    CPU,
    FixedGradientModel,
    create_hooked_model,
    parametrize_codec,
    random_tensor,
    reduce_gradients,
)
from support import usage
from support.ranks import read_bytes_at_barrier, run_ranks
from support.workloads import language
from support.workloads.training import train_workload


def count_bytes():
    workload = language.create_gpt_workload("wide", language.read_text(None), 3, CPU)
    model, state = create_hooked_model(workload.model)
    before = read_bytes_at_barrier(), state.stats().bytes_sent
    list(train_workload(workload, model, seed=0))
    return (
        read_bytes_at_barrier() - before[0],
        state.stats().bytes_sent - before[1],
        workload.value_count,
    )


def test_reported_bytes_match_the_interface_counter(network_namespace):
    (interface_bytes, first, value_count), (_, second, _) = run_ranks(count_bytes, 2, isolated=True)
    assert first + second == pytest.approx(interface_bytes, rel=0.05)
    assert 8 * interface_bytes / 2 / 3 / value_count < 2.3


def reduce_dissimilar_layers(codec):
    model, state = create_hooked_model(
        FixedGradientModel((96, 96), (128, 96), (96, 96), (9,)), exclude=["*.2"], codec=codec
    )
    low_rank = random_tensor(128, 1) @ random_tensor(1, 96) + 0.01 * random_tensor(128, 96)
    reduce_gradients(
        model, random_tensor(96, 96), low_rank, random_tensor(96, 96), random_tensor(9)
    )
    return state.stats()


@parametrize_codec
def test_layer_stats_and_as_dict(codec):
    for stats in run_ranks(reduce_dissimilar_layers, 2, codec):
        assert stats.layers.keys() == {"weights.0", "weights.1"}
        full_rank, low_rank = stats.layers["weights.0"], stats.layers["weights.1"]
        assert (full_rank.values, low_rank.values) == (96 * 96, 128 * 96)
        assert 3 * low_rank.relative_error < stats.relative_error < full_rank.relative_error < 0.5
        assert full_rank.carried_error**2 + low_rank.carried_error**2 == pytest.approx(
            stats.carried_error**2
        )

        numbers = json.loads(json.dumps(stats.as_dict("vcllm/", layers=True)))
        assert all(type(value) in (int, float) for value in numbers.values())
        assert numbers["vcllm/relative_error/weights.1"] == low_rank.relative_error
        assert numbers["vcllm/bytes_sent"] == stats.as_dict()["bytes_sent"] == stats.bytes_sent
        assert len(numbers) == len(stats.as_dict()) + 6


def measure_stats_memory(state_dtype):
    """Return the memory that `stats` allocates, as a multiple of the residual's size."""
    usage.disable_malloc_caching()
    _, state = create_hooked_model(
        FixedGradientModel((4096, 2048)), codec="quant", state_dtype=state_dtype
    )
    residual = random_tensor(4096, 2048).to(getattr(torch, state_dtype))
    state._reducer.residuals.load_state_dict({"weights.0": residual})
    state.stats()
    usage.reset_peak()
    baseline_mb = usage.read_memory_mb()
    norm = state.stats().carried_error
    copies = (usage.read_memory_mb("VmHWM") - baseline_mb) / (residual.nbytes / 1e6)
    assert norm == pytest.approx(residual.double().norm().item(), rel=1e-4)
    return copies


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
def test_stats_does_not_copy_the_residuals(state_dtype):
    assert run_ranks(measure_stats_memory, 1, state_dtype)[0] < 0.25
