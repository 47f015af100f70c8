import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deepspeed_helpers as ds
from helpers import (
    CODECS,
    CPU,
    FixedGradientModel,
    all_equal,
    compute_snr_db,
    create_hooked_model,
    flatten_tensors,
    get_residuals,
    parametrize_backend,
    parametrize_codec,
    random_tensor,
    reduce_gradients,
    simulate_nccl,
)
from support import releases
from support.ranks import run_ranks
from vcllm_comm import Config
from vcllm_comm.codec.tensor import open_encoder
from vcllm_comm.exchange.plan import TensorSpec
from vcllm_comm.exchange.tile_group import GROUP_CACHE_SIZE
from vcllm_comm.methods.every_step import step as step_module
from vcllm_comm.methods.every_step.adaptive import AdaptivePolicy
from vcllm_comm.methods.every_step.residual_store import ResidualStore
from vcllm_comm.methods.every_step.step import StepTracker


def simulate_steps(policy, step_count, compressed_seconds, uncompressed_seconds):
    """Return the mean step time, given the times of a compressed and an uncompressed step."""
    total = 0
    for _ in range(step_count):
        seconds = compressed_seconds if policy.should_compress else uncompressed_seconds
        total += seconds
        policy.record_time(seconds)
    return total / step_count


@pytest.mark.parametrize(
    ("compressed_seconds", "uncompressed_seconds"), [(1, 30), (1, 1.5), (1, 1), (1.5, 1), (30, 1)]
)
def test_trial_steps_cost_about_one_percent(compressed_seconds, uncompressed_seconds):
    policy = AdaptivePolicy()
    simulate_steps(policy, 5, compressed_seconds, uncompressed_seconds)
    assert policy.prefers_compression == (compressed_seconds <= uncompressed_seconds)
    assert simulate_steps(policy, 10_000, compressed_seconds, uncompressed_seconds) < 1.015


def test_slower_link_is_detected_quickly_and_faster_link_eventually():
    policy = AdaptivePolicy()
    simulate_steps(policy, 30, compressed_seconds=1, uncompressed_seconds=0.1)
    simulate_steps(policy, 6, compressed_seconds=1.2, uncompressed_seconds=5)
    assert policy.prefers_compression
    simulate_steps(policy, 400, compressed_seconds=1, uncompressed_seconds=0.1)
    assert not policy.prefers_compression


def test_one_slow_step_does_not_change_the_choice():
    policy = AdaptivePolicy()
    simulate_steps(policy, 10, compressed_seconds=1, uncompressed_seconds=3)
    policy.record_time(100)
    assert simulate_steps(policy, 10, compressed_seconds=1, uncompressed_seconds=3) == 1


def force_adaptive_choices(choices):
    """Replace the adaptive policy with one that follows `choices`, regardless of step times."""
    policy = SimpleNamespace(prefers_compression=True)
    choices = iter(choices)

    def choose_next(_):
        policy.should_compress = next(choices)

    policy.record_time = choose_next
    policy.record_time(0)
    return mock.patch.object(step_module, "AdaptivePolicy", lambda: policy)


def toggle_compression(codec, on_nccl):
    choices = [True] * 3 + [False] * 2 + [True] * 2 + [False] * 3
    with force_adaptive_choices(choices), simulate_nccl(on_nccl):
        model, state = create_hooked_model(
            FixedGradientModel((96, 96), (96, 96)), adaptive=True, codec=codec
        )
    sent = received = 0
    nonzero_residual_counts = []
    for step in range(9):
        local_gradients = random_tensor(2, 96, 96, seed=3 * step + dist.get_rank())
        if step == 3:
            local_gradients[0, 5] = 0  # This row must keep its residual for one step.
        means = reduce_gradients(model, *local_gradients)
        assert step != 3 or not means[0][5].any()
        sent = sent + local_gradients.flatten() / 3
        received = received + flatten_tensors(means)
        nonzero_residual_counts.append(
            flatten_tensors(get_residuals(state).values()).count_nonzero().item()
        )
    assert (
        nonzero_residual_counts[2] > 18000
        and nonzero_residual_counts[3:5] == [96, 0]
        and nonzero_residual_counts[6] > 18000
        and nonzero_residual_counts[7:] == [0, 0]
    )
    assert state.stats().compressed_steps == 5 and 1.9 < state.stats().compression_ratio < 2.25
    return sent, received


@parametrize_codec
@parametrize_backend
def test_toggling_compression_loses_no_residual(codec, on_nccl):
    sent, received = zip(*run_ranks(toggle_compression, 3, codec, on_nccl), strict=True)
    assert all_equal(received)
    assert compute_snr_db(sum(sent), received[0]) > 100


def create_residual_store(tensors):
    specs = [TensorSpec.from_tensor(name, tensor) for name, tensor in tensors.items()]
    return ResidualStore(specs, Config(), open_encoder(Config(codec="quant"), CPU), {})


def test_owner_residual_is_fully_released_with_many_ranks():
    tensors = {"x": random_tensor(96, 96)}
    residual = 0.3 * random_tensor(96, 96, seed=1)
    store = create_residual_store(tensors)
    store.load_state_dict({"x": residual})
    store.release_all(tensors, rank_count=64)
    assert compute_snr_db(residual, (tensors["x"] - random_tensor(96, 96)) / 64) > 100
    assert not store.state_dict()["x"].any()


def test_emptied_residuals_are_not_released_again_beyond_the_cache_size():
    tensors = {str(index): torch.ones(8, 8) for index in range(GROUP_CACHE_SIZE + 1)}
    store = create_residual_store(tensors)
    store.load_state_dict(tensors)
    for expected in (1, 0):
        store.release_all(tensors, rank_count=2)
        assert len(store.get_pending_tensors()) == expected
        store.process_results([tensor.numpy() for tensor in store.get_pending_tensors()])
        store.commit()


def train_with_unequal_step_times():
    """Rank 0 reaches the collective early, so its wait makes compression appear slow."""
    model, state = create_hooked_model(FixedGradientModel((96, 96)), adaptive=True, start_step=2)
    tracker = state._reducer.steps
    original_record = StepTracker._update_adaptive_policy

    def record_fake_time(self, policy, _):
        original_record(
            self, policy, (1 if dist.get_rank() else 9) if tracker.is_compressing else 3
        )

    choices = []
    with mock.patch.object(StepTracker, "_update_adaptive_policy", record_fake_time):
        for step in range(10):
            choices.append(tracker.is_compressing)
            reduce_gradients(model, random_tensor(96, 96, seed=step))
    assert state.stats().compression_ratio > 2.5
    return choices


def test_ranks_agree_despite_unequal_step_times():
    expected = [False] * 2 + [True] * 2 + [False] + [True] * 5
    assert run_ranks(train_with_unequal_step_times, 2) == [expected] * 2


def switch_under_zero(codec):
    weight_deltas = []
    for settings in (None, {"bits": 4, "weight_bits": 4, "adaptive": True, "codec": codec}):
        with force_adaptive_choices(itertools.cycle([True, True, False])):
            engine = ds.build_engine(ds.create_zero_config(2), settings)
        initial_weights = ds.gather_weights(engine)
        ds.train_engine(engine, range(6))
        weight_deltas.append(ds.gather_weights(engine) - initial_weights)
    stats = engine.vcllm.stats()
    assert stats.compressed_steps == 4 and stats.compression_ratio > 2
    assert compute_snr_db(*weight_deltas) > 20
    return ds.gather_weights(engine), ds.flatten_residuals(engine)


def switch_each_codec_under_zero():
    releases.load_release()
    return [switch_under_zero(codec) for codec in CODECS]


def test_adaptive_toggles_compression_under_deepspeed():
    for by_rank in zip(*run_ranks(switch_each_codec_under_zero, 2), strict=True):
        weights, residuals = zip(*by_rank, strict=True)
        assert all_equal(weights)
        assert not any(residual.any() for residual in residuals)
