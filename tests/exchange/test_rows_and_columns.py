"""Rows and columns whose gradients are zero, or far smaller than the others'."""

import pytest
import torch
import torch.distributed as dist

from helpers import (
    FixedGradientModel,
    compute_snr_db,
    create_hooked_model,
    parametrize_codec,
    random_tensor,
    reduce_gradients,
)
from support.ranks import run_ranks


def create_local_gradient(*shape, step=0):
    return random_tensor(*shape, seed=1 + 8 * step + dist.get_rank())


def compute_uncompressed_mean(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def zero_some_lines(codec):
    shapes = [(6000, 1), (3000, 2), (1500, 4), (900, 7), (96, 96), (2, 3000), (6, 64, 20)]
    for bits in (0.5, 2):
        model, state = create_hooked_model(FixedGradientModel(*shapes), bits=bits, codec=codec)
        # Every row and column has a gradient in the first step, so that it has a residual.
        reduce_gradients(model, *(create_local_gradient(*shape) for shape in shapes))
        masks = [
            (random_tensor(*shape[:-1], 1) > 0 if shape[-2] > 2 else True)
            & (random_tensor(shape[-1], seed=1) > -0.5 if shape[-1] > 2 else True)
            for shape in shapes
        ]
        masks = [mask.expand(shape) for mask, shape in zip(masks, shapes, strict=True)]
        for step in range(1, 4):
            local_gradients = [
                create_local_gradient(*mask.shape, step=step) * mask for mask in masks
            ]
            for mean, mask in zip(reduce_gradients(model, *local_gradients), masks, strict=True):
                assert mean[mask].any() and not mean[~mask].any(), (bits, mask.shape)
        assert state.stats().compression_ratio > 12


@parametrize_codec
def test_lines_without_a_gradient_stay_zero_at_any_width(codec):
    run_ranks(zero_some_lines, 3, codec)


def downscale_some_lines(codec):
    for shape, mask_shape in [((96, 96), (96, 1)), ((96, 96), (1, 96)), ((1024, 8), (1024, 1))]:
        model, state = create_hooked_model(FixedGradientModel(shape), codec=codec)
        is_downscaled = (random_tensor(*mask_shape) > 0).expand(shape)
        for step in range(8):
            local_gradient = create_local_gradient(*shape, step=step) * torch.where(
                is_downscaled & (step > 4), 1e-6, 1
            )
            (mean,) = reduce_gradients(model, local_gradient)
            expected = compute_uncompressed_mean(local_gradient)
            assert compute_snr_db(expected[is_downscaled], mean[is_downscaled]) > 2, (
                shape,
                mask_shape,
                step,
            )
        assert state.stats().compression_ratio > 11


@parametrize_codec
def test_residual_does_not_dominate_lines_whose_gradient_shrinks(codec):
    run_ranks(downscale_some_lines, 2, codec)


def reduce_sparse_gradients(used_fraction):
    shapes = [(4096, 64), (8, 96, 128)]
    snrs_db = []
    for codec in ("h264", "quant"):
        model, state = create_hooked_model(
            FixedGradientModel(*shapes), codec=codec, error_feedback=False
        )
        for step in range(3):
            local_gradients = [create_local_gradient(*shape, step=step) for shape in shapes]
            for gradient in local_gradients:
                gradient[round(used_fraction * len(gradient)) :] = 0
                gradient.copy_(gradient[torch.randperm(len(gradient), generator=torch.Generator())])
            means = reduce_gradients(model, *local_gradients)
        assert state.stats().compression_ratio > 15
        snrs_db.append(
            min(
                compute_snr_db(compute_uncompressed_mean(gradient_sent), mean)
                for gradient_sent, mean in zip(local_gradients, means, strict=True)
            )
        )
    return snrs_db


@pytest.mark.parametrize(("used_fraction", "min_snr_db"), [(0.125, 40), (0.5, 12)])
def test_bits_of_zero_rows_and_experts_are_reallocated(used_fraction, min_snr_db):
    video, quant = run_ranks(reduce_sparse_gradients, 2, used_fraction)[0]
    assert quant > min_snr_db and video > quant - 3
