"""Overflows, loss scales, and both ends of each dtype's range."""

import math

import pytest
import torch
import torch.distributed as dist

from helpers import (
    FixedGradientModel,
    compute_batch_loss,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    get_residuals,
    parametrize_codec,
    random_tensor,
    reduce_gradients,
    simulate_nccl,
    use_small_rounds,
)
from support.ranks import run_ranks


def train_with_a_scaler(codec, overflow_parameter, pass_count, on_nccl):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    with use_small_rounds(), simulate_nccl(on_nccl):
        model, state = create_hooked_model(create_mlp(), codec=codec)
    optimizer = torch.optim.SGD(model.parameters(), 1.0 / pass_count)
    for step in [0, 1, *([None] if overflow_parameter else []), 2, 3]:
        optimizer.zero_grad(set_to_none=step == 1)
        for index in range(pass_count):
            loss = compute_batch_loss(model, (step or 0) + 10 * index)
            if step is None and dist.get_rank() == 1 and index == pass_count - 1:
                loss = loss + math.inf * model.module.get_parameter(overflow_parameter).flatten()[0]
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert state.stats().compression_ratio > 8
    assert not state._reducer.residuals._backups
    return scaler.get_scale(), flatten_tensors(
        [*model.parameters(), *get_residuals(state).values()]
    )


def train_with_and_without_overflow(codec, overflow_parameter, *rest):
    return [
        train_with_a_scaler(codec, parameter_name, *rest)
        for parameter_name in (None, overflow_parameter)
    ]


@parametrize_codec
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("0.weight", 1, False), id="compressed"),
        pytest.param(("2.bias", 1, False), id="uncompressed"),
        pytest.param(("0.weight", 3, False), id="accumulating, no no_sync"),
        pytest.param(("0.weight", 1, True), id="as on NCCL"),
    ],
)
def test_overflow_on_one_rank_skips_the_step_and_restores_residuals(codec, case):
    """The loss scale halves too, and the residual must stay in unscaled units."""
    for clean, skipped in run_ranks(train_with_and_without_overflow, 2, codec, *case):
        assert (clean[0], skipped[0]) == (1024, 512)
        assert torch.equal(skipped[1], clean[1])


def share_a_scaler(optimizer_count, overflows):
    """Only the second model overflows. A shared optimizer then skips the first's step too."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    (first, state), (second, _) = (
        create_hooked_model(create_mlp(), codec="quant") for _ in range(2)
    )
    groups = [[*first.parameters()], [*second.parameters()]]
    groups = groups if optimizer_count == 2 else [groups[0] + groups[1]]
    optimizers = [torch.optim.SGD(group, 1.0) for group in groups]
    residuals = []
    for step in range(2):
        first.zero_grad()
        second.zero_grad()
        scaler.scale(compute_batch_loss(first, step)).backward()
        scaler.scale(
            compute_batch_loss(second, step) * (math.inf if step and overflows else 1)
        ).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        residuals.append(flatten_tensors(get_residuals(state).values()))
    assert state.stats().compression_ratio > 8
    return residuals


def check_shared_scaler():
    before, after = share_a_scaler(1, overflows=False)
    assert not torch.equal(before, after)
    assert torch.equal(share_a_scaler(1, overflows=True)[1], before)
    assert torch.equal(share_a_scaler(2, overflows=True)[1], after)


def test_step_skipped_for_another_models_overflow_is_rolled_back():
    run_ranks(check_shared_scaler, 2)


def compute_residuals_with_scaler(make_scaler):
    model, state = create_hooked_model(create_mlp(), codec="quant")
    for step in range(2):
        model.zero_grad()
        loss = compute_batch_loss(model, step)
        if make_scaler:
            loss = make_scaler(step).scale(loss)
        loss.backward()
    return flatten_tensors(get_residuals(state).values())


def find_each_scaler():
    class CustomScaler(torch.amp.GradScaler):
        def scale(self, outputs):
            self._lazy_init_scale_growth_tracker(outputs.device)
            return outputs * self._scale

    expected = compute_residuals_with_scaler(None)
    assert torch.equal(
        compute_residuals_with_scaler(lambda step: torch.amp.GradScaler("cpu", 4.0**step)), expected
    )
    assert torch.equal(compute_residuals_with_scaler(lambda _: CustomScaler("cpu")), expected)
    assert torch.equal(
        compute_residuals_with_scaler(lambda _: torch.amp.GradScaler("cpu", enabled=False)),
        expected,
    )
    assert torch.equal(compute_residuals_with_scaler(None), expected)


def test_the_scaler_of_each_backward_pass_is_found():
    run_ranks(find_each_scaler, 2)


def overflow_without_a_scaler(codec):
    model, state = create_hooked_model(FixedGradientModel((300, 300)), codec=codec)
    assert reduce_gradients(model, torch.full((300, 300), math.nan))[0].isnan().all()
    assert state.stats().carried_error == 0
    assert all(map(math.isfinite, state.stats().as_dict(layers=True).values()))
    return compute_snr_db(
        random_tensor(300, 300), reduce_gradients(model, random_tensor(300, 300))[0]
    )


@parametrize_codec
def test_non_finite_step_does_not_affect_the_next(codec):
    assert min(run_ranks(overflow_without_a_scaler, 2, codec)) > 6


def average_at_each_scale(dtype, codec):
    """The mean of many steps has a much higher SNR than one step only if error feedback works."""
    limits = torch.finfo(dtype)
    ratios = []
    for scale in (limits.smallest_normal * 8, limits.smallest_normal**0.6, limits.max / 4):
        model, state = create_hooked_model(FixedGradientModel((96, 96)).to(dtype), codec=codec)
        gradient = (random_tensor(96, 96).double().clamp(-4, 4) * scale).to(dtype)
        means = torch.stack([reduce_gradients(model, gradient)[0] for _ in range(20)]).double()
        assert means.isfinite().all()
        assert 0 < state.stats().relative_error < 1 and 0 < state.stats().carried_error < math.inf
        ratios.append(compute_snr_db(gradient, means.mean(0)))
    return ratios


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@parametrize_codec
def test_feedback_works_over_each_dtypes_whole_range(dtype, codec):
    assert min(min(ratios) for ratios in run_ranks(average_at_each_scale, 2, dtype, codec)) > 22


def average_the_largest_values(codec):
    model, _ = create_hooked_model(FixedGradientModel((96, 96)), bits=4, codec=codec)
    gradient = random_tensor(96, 96).sign() * torch.finfo(torch.float32).max
    return [compute_snr_db(gradient, reduce_gradients(model, gradient)[0]) for _ in range(3)]


@parametrize_codec
def test_compression_error_causes_no_overflow(codec):
    assert all(ratio > 5 for ratio in run_ranks(average_the_largest_values, 3, codec)[0])
