"""Error feedback conserves the gradients' sum, and its residuals stay bounded."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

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
)
from support.ranks import run_ranks


def sum_many_steps(options):
    model, state = create_hooked_model(FixedGradientModel((96, 96), (96, 96)), **options)
    sent = received = 0
    for step in range(40):
        local_gradients = random_tensor(2, 96, 96, seed=3 * step + dist.get_rank())
        sent += local_gradients.flatten() / dist.get_world_size()
        received += flatten_tensors(reduce_gradients(model, *local_gradients))
    assert state.stats().compression_ratio > 8
    residuals = get_residuals(state)
    return (
        sent,
        received,
        flatten_tensors(residuals[name] for name in sorted(residuals)) if residuals else 0,
    )


@pytest.mark.parametrize(
    ("options", "min_snr_db"), [({}, 100), ({"state_dtype": "bfloat16"}, 45)], ids=["fp32", "bf16"]
)
@parametrize_codec
def test_residuals_hold_the_error_of_both_phases(options, min_snr_db, codec):
    options = options | {"codec": codec}
    sent, received, residuals = zip(*run_ranks(sum_many_steps, 3, options), strict=True)
    assert 15 < compute_snr_db(sum(sent), received[0]) < 30
    assert compute_snr_db(sum(sent), received[0] + sum(residuals)) > min_snr_db


def test_compression_error_is_lost_without_error_feedback():
    sent, received, residuals = zip(
        *run_ranks(sum_many_steps, 2, {"error_feedback": False}), strict=True
    )
    assert residuals == (0, 0)
    assert compute_snr_db(sum(sent), received[0]) < 10


def measure_residual_size():
    size_ratios = []
    for dtype in ("float32", "bfloat16"):
        model, state = create_hooked_model(create_mlp(), state_dtype=dtype)
        compute_batch_loss(model, 0).backward()
        residual_bytes = sum(residual.nbytes for residual in get_residuals(state).values())
        size_ratios.append(
            residual_bytes / sum(parameter.nbytes for parameter in model.parameters())
        )
    return size_ratios


def test_state_is_one_copy_of_the_gradients_or_half():
    assert run_ranks(measure_residual_size, 2)[0] == pytest.approx([1, 0.5], abs=0.02)


MAX_RESIDUAL_BY_BITS = {0.5: 30, 1: 5, 2: 2, 4: 0.5, 8: 0.1}


def track_residual_norm(codec):
    """Constant, full-rank gradients are the worst case: errors accumulate in one direction."""
    bits = list(MAX_RESIDUAL_BY_BITS)[dist.get_rank()]
    single_rank_group, _ = dist.new_subgroups(1)  # One bit rate per rank, run in parallel.
    model, state = create_hooked_model(
        FixedGradientModel((64, 96)), {"process_group": single_rank_group}, bits=bits, codec=codec
    )
    mean_gradient = random_tensor(64, 96)
    residual_norms = []
    for step in range(1000):
        reduce_gradients(model, mean_gradient + 0.3 * random_tensor(64, 96, seed=step + 1))
        residual_norms.append(state.stats().carried_error / mean_gradient.norm().item())
    assert state.stats().bits_per_value == pytest.approx(bits, abs=0.05)
    return residual_norms


@parametrize_codec
def test_residual_stays_bounded_over_1000_steps(codec):
    norms_by_rate = run_ranks(track_residual_norm, len(MAX_RESIDUAL_BY_BITS), codec)
    for (bits, max_norm), residual_norms in zip(
        MAX_RESIDUAL_BY_BITS.items(), norms_by_rate, strict=True
    ):
        assert max(residual_norms) < max_norm, bits
        assert sum(residual_norms[-400:]) < 1.1 * sum(residual_norms[200:600]), bits


def reduce_with_spike(codec):
    model, _ = create_hooked_model(FixedGradientModel((96, 96)), codec=codec)
    deviations = []
    for step, scale in enumerate([1, 1, 1e6, *[1] * 12]):
        (mean,) = reduce_gradients(model, scale * random_tensor(96, 96, seed=step))
        deviations.append(mean.std().item())
    return deviations[3:]


@parametrize_codec
def test_spike_residual_does_not_dominate_later_steps(codec):
    deviations, _ = run_ranks(reduce_with_spike, 2, codec)
    assert max(deviations) < 4
    assert deviations[-1] < 1.2


class UnevenGradientModel(nn.Module):
    """Three separate regressions: an embedding, a layer, and a layer with 1e-4 times the loss."""

    def __init__(self):
        super().__init__()
        self.embedding, self.unscaled, self.downscaled = (
            nn.Parameter(torch.zeros(128, 64)) for _ in range(3)
        )

    def forward(self, rows, inputs, target):
        embeddings = functional.embedding(rows, self.embedding)
        unscaled_loss, downscaled_loss = (
            (inputs @ (weight - target).T).square().mean()
            for weight in (self.unscaled, self.downscaled)
        )
        return (embeddings - target[rows]).square().mean() + unscaled_loss + 1e-4 * downscaled_loss


def train_uneven_model(start_step, codec):
    model, state = create_hooked_model(
        UnevenGradientModel(), bits=1, start_step=start_step, codec=codec
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.03, eps=1e-12)
    target = random_tensor(128, 64)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(200):
        rows = torch.randint(100, (256,), generator=generator)
        if step % 10 == 0 and dist.get_rank() == 1:
            rows[0] = 100
        optimizer.zero_grad()
        model(rows, torch.randn(32, 64, generator=generator), target).backward()
        optimizer.step()
    assert start_step or state.stats().compression_ratio > 25
    return {name: weight.detach() for name, weight in model.module.named_parameters()}


@parametrize_codec
def test_rare_rows_and_small_gradients_train_and_unused_rows_stay_zero(codec):
    uncompressed_weights, weights = (
        run_ranks(train_uneven_model, 2, start, codec)[0] for start in (200, 0)
    )
    target = random_tensor(128, 64)
    uncompressed_snr_db, compressed_snr_db = (
        compute_snr_db(target[100], result["embedding"][100])
        for result in (uncompressed_weights, weights)
    )
    # One row of 64 values ends 2.5 to 6 dB below the uncompressed run, depending on the target.
    assert compressed_snr_db > max(6, uncompressed_snr_db - 6)
    assert not weights["embedding"][101:].any()
    # The two layers have different owners, which changes the SNR by up to 2 dB either way.
    assert compute_snr_db(target, weights["downscaled"]) > max(
        30, compute_snr_db(target, weights["unscaled"]) - 2.5
    )
