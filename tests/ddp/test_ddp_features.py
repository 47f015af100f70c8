"""The hook in combination with other features of DDP and PyTorch."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from helpers import (
    FixedGradientModel,
    all_equal,
    compute_batch_loss,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    random_tensor,
    reduce_gradients,
    train_steps,
)
from support import usage
from support.ranks import run_ranks
from vcllm_comm.exchange import plan


def join_unevenly(divide_by_initial_world_size):
    """Train on five batches on rank 0, and eight on rank 1."""
    weight_deltas = []
    for is_hooked in (False, True):
        model = DistributedDataParallel(create_mlp(), bucket_cap_mb=0.03)
        state = vcllm_comm.register(model, bits=4) if is_hooked else None
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with model.join(divide_by_initial_world_size):
            for step in range(5 + 3 * dist.get_rank()):
                optimizer.zero_grad()
                with model.no_sync():
                    compute_batch_loss(model, step).backward()
                compute_batch_loss(model, step + 50).backward()
                optimizer.step()
        weight_deltas.append(
            flatten_tensors(model.parameters()) - flatten_tensors(create_mlp().parameters())
        )
    assert state.stats().steps == 8 and state.stats().compression_ratio > 6
    assert compute_snr_db(*weight_deltas) > 25
    return weight_deltas[1]


@pytest.mark.parametrize("divide_by_initial_world_size", [True, False])
def test_no_sync_and_uneven_inputs(divide_by_initial_world_size):
    assert all_equal(run_ranks(join_unevenly, 2, divide_by_initial_world_size))


def freeze_after_wrapping():
    model = DistributedDataParallel(create_mlp(), find_unused_parameters=True)
    layer = model.module[2].requires_grad_(False)
    state = vcllm_comm.register(model)
    for is_trained in (False, True):
        layer.requires_grad_(is_trained)
        train_steps(model, range(3))
        assert torch.equal(layer.weight, create_mlp()[2].weight) != is_trained
    assert state.stats().compression_ratio > 8
    return flatten_tensors(model.parameters())


def test_layer_frozen_after_wrapping_can_be_unfrozen():
    assert all_equal(run_ranks(freeze_after_wrapping, 2))


def average_prime_lengths(codec):
    shapes = [(4099,), (3,), (), (131, 257), (0, 4)]
    model, state = create_hooked_model(FixedGradientModel(*shapes), bits=4, codec=codec)
    gradients = [random_tensor(*shape) for shape in shapes]
    for _ in range(2):
        means = reduce_gradients(
            model, *(gradient * (1 + dist.get_rank()) for gradient in gradients)
        )
    assert (
        compute_snr_db(
            flatten_tensors(gradients) * (1 + dist.get_world_size()) / 2, flatten_tensors(means)
        )
        > 15
    )
    assert state.stats().bits_per_value < 4.2
    return flatten_tensors(means)


@pytest.mark.parametrize(("codec", "world_size"), [("h264", 5), ("h264", 8), ("quant", 8)])
def test_more_ranks_than_tiles_or_values(codec, world_size):
    assert all_equal(run_ranks(average_prime_lengths, world_size, codec))


def train_two_models():
    def get_random_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    separate_models = [create_hooked_model(create_mlp(), bits=bits)[0] for bits in (1, 4)]
    joint_models = [create_hooked_model(create_mlp(), bits=bits)[0] for bits in (1, 4)]
    initial_states = get_random_states()
    for step in range(3):
        for model in (*separate_models, *joint_models):
            model.zero_grad()
        for model in separate_models:
            compute_batch_loss(model, step).backward()
        sum(compute_batch_loss(model, step) for model in joint_models).backward()
    assert get_random_states() == initial_states
    return [
        flatten_tensors(p.grad for p in model.parameters())
        for model in (*separate_models, *joint_models)
    ]


def test_hooks_share_no_state_even_in_one_backward_pass():
    low_bits, high_bits, joint_low_bits, joint_high_bits = run_ranks(train_two_models, 2)[0]
    assert torch.equal(low_bits, joint_low_bits) and torch.equal(high_bits, joint_high_bits)
    assert 3 < compute_snr_db(high_bits, low_bits) < 20


def measure_scratch_memory(options):
    """Return a step's peak extra memory as a multiple of the model, which spans many batches."""
    usage.disable_malloc_caching()
    gradient = random_tensor(512, 256)
    tensor_count = 96
    with mock.patch.dict(plan.LIMITS, cpu=plan.Limits(1 << 17, 1 << 17)):
        ddp_options = {"gradient_as_bucket_view": True, "bucket_cap_mb": 1000}
        model, _ = create_hooked_model(
            FixedGradientModel(*[gradient.shape] * tensor_count), ddp_options, **options
        )
        for _ in range(3):
            usage.reset_peak()
            baseline_megabytes = usage.read_memory_mb()
            model(*[gradient] * tensor_count).backward()
    return (usage.read_memory_mb("VmHWM") - baseline_megabytes) / (
        tensor_count * gradient.nbytes / 1e6
    )


@pytest.mark.parametrize(
    "options", [{"codec": "h264"}, {"codec": "quant"}, {"start_step": 9}], ids=str
)
def test_a_step_makes_no_copy_of_the_model(options):
    assert max(run_ranks(measure_scratch_memory, 2, options)) < 0.4
