"""Residuals stored as int4, and the fraction of the residuals that each rank stores."""

import os

import pytest
import torch
import torch.distributed as dist

from helpers import (
    FixedGradientModel,
    all_equal,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    get_residuals,
    parametrize_codec,
    random_tensor,
    reduce_gradients,
    train_steps,
)
from support.ranks import run_ranks


def count_residual_bytes(state):
    storage = state._reducer.residuals._storage
    tiles = [tile for by_region in storage._device_tiles.values() for tile in by_region.values()]
    return sum(
        tensor.untyped_storage().nbytes() for tensor in (*tiles, *storage._host_residuals.values())
    )


def measure_bytes_per_value(state_dtype):
    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)
    local_gradients = random_tensor(8, 128, 128, seed=dist.get_rank())
    saved = None
    bytes_per_value = []
    for _ in ("fresh", "resumed"):
        model, state = create_hooked_model(
            FixedGradientModel(*[(128, 128)] * 8), codec="quant", state_dtype=state_dtype
        )
        if saved:
            state.load_state_dict(saved)
        reduce_gradients(model, *local_gradients)
        saved = state.state_dict()
        bytes_per_value.append(count_residual_bytes(state) / local_gradients.numel())
    return bytes_per_value


@pytest.mark.parametrize(("state_dtype", "size"), [("float32", 4), ("int4", 18 / 32)])
def test_two_ranks_on_a_machine_each_store_half_of_the_residuals(state_dtype, size):
    assert run_ranks(measure_bytes_per_value, 4, state_dtype) == [[size / 2] * 2] * 4


def sum_means(settings):
    model, state = create_hooked_model(FixedGradientModel((131, 257)), **settings)
    row_scales = torch.logspace(-3, 0, 131)[:, None]
    expected = actual = 0
    for step in range(40):
        by_rank = [row_scales * random_tensor(131, 257, seed=2 * step + rank) for rank in range(2)]
        expected += sum(by_rank) / 2
        actual += reduce_gradients(model, by_rank[dist.get_rank()])[0]
    assert state.stats().compression_ratio > 12
    return compute_snr_db(expected / row_scales, actual / row_scales)


@parametrize_codec
def test_int4_residuals_keep_every_rows_sum_accurate(codec):
    with_feedback, without_feedback = (
        run_ranks(sum_means, 2, {"codec": codec} | settings)[0]
        for settings in ({"state_dtype": "int4"}, {"error_feedback": False})
    )
    assert with_feedback > without_feedback + 8


def resume_training(codec):
    (model, state), (resumed, resumed_state), (_, fp32_state) = (
        create_hooked_model(create_mlp(), codec=codec, state_dtype=state_dtype)
        for state_dtype in ("int4", "int4", "float32")
    )
    train_steps(model, range(3))
    resumed.load_state_dict(model.state_dict())
    for target in (resumed_state, fp32_state):
        target.load_state_dict(state.state_dict())
    assert fp32_state.stats().carried_error == pytest.approx(state.stats().carried_error, rel=1e-4)
    for target in (model, resumed):
        train_steps(target, range(3, 6))
    assert resumed_state.stats().compression_ratio > 10
    return flatten_tensors(model.parameters()), flatten_tensors(resumed.parameters())


@parametrize_codec
def test_resume_is_bit_identical_and_state_loads_as_another_dtype(codec):
    assert all_equal(
        [
            weights
            for rank_weights in run_ranks(resume_training, 2, codec)
            for weights in rank_weights
        ]
    )


def run_overflowing_step():
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    gradient = random_tensor(200, 200)
    model, state = create_hooked_model(
        FixedGradientModel((200, 200)), codec="quant", state_dtype="int4", grad_scaler=scaler
    )
    scaler.scale(model(gradient)).backward()
    scaler.update(1.0)
    before = flatten_tensors(get_residuals(state).values())
    gradient[5, 5] = torch.inf if dist.get_rank() else 0
    assert not reduce_gradients(model, gradient)[0].isfinite().all()
    return before, flatten_tensors(get_residuals(state).values())


def test_skipped_step_leaves_residuals_unchanged():
    for before, after in run_ranks(run_overflowing_step, 2):
        assert before.any() and torch.equal(before, after)
