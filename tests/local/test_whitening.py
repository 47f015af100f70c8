"""Whitening raises a pseudo-gradient's small singular values, and lowers its dominant ones."""

import pytest
import torch

from helpers import random_tensor
from vcllm_comm.methods.local_steps.whitening import boost_matrices


def create_spectral_components(row_count, column_count):
    """Return a rank-3 matrix with singular values of 1, and its complement with 0.05."""
    left, _, right = torch.linalg.svd(random_tensor(row_count, column_count), full_matrices=False)
    return left[:, :3] @ right[:3], 0.05 * left[:, 3:] @ right[3:]


def boost_copy(gradient, step_scale=1.0, boost=1.0):
    result = gradient.clone()
    boost_matrices([result], [step_scale], boost)
    return result


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("magnitude", [1e-20, 1, 1e12])
@pytest.mark.parametrize("shape", [(400, 300), (100, 300), (8, 500)])
def test_singular_values_end_near_their_mean(shape, magnitude, device):
    gradient = sum(create_spectral_components(*shape))
    result = boost_copy(magnitude * gradient.to(device), boost=3).cpu() / magnitude / 3
    values, mean = torch.linalg.svdvals(result), torch.linalg.svdvals(gradient).mean()
    assert 0.5 * mean < values.min() and values.max() < 1.6 * mean
    assert (result * gradient).sum().item() == pytest.approx(result.square().sum().item(), rel=1e-3)


def test_lower_step_scale_reduces_boost_before_whitening():
    gradient = random_tensor(40, 50)
    whitened = boost_copy(gradient)
    assert torch.equal(boost_copy(gradient, step_scale=0.0, boost=3), gradient)
    assert torch.allclose(boost_copy(gradient, 0.5, 3), 2 * whitened, atol=1e-5)
    assert torch.allclose(boost_copy(gradient, 0.125, 1), gradient.lerp(whitened, 0.5), atol=1e-5)


def test_zero_rows_and_matrices_stay_zero():
    gradient = random_tensor(40, 50) * (torch.arange(40) % 2)[:, None]
    assert not boost_copy(gradient)[::2].any() and not boost_copy(0 * gradient).any()


def test_non_finite_input_gives_non_finite_output():
    gradient = random_tensor(40, 50)
    gradient[3, 4] = torch.inf
    assert not boost_copy(gradient).isfinite().all()
