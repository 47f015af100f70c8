"""Stacked experts, convolutions, fused heads and adapters are encoded as 2-D matrices."""

import pytest
import torch
import torch.distributed as dist

from helpers import (
    FixedGradientModel,
    compute_snr_db,
    create_hooked_model,
    flatten_tensors,
    parametrize_codec,
    random_tensor,
    reduce_gradients,
)
from support.ranks import run_ranks
from vcllm_comm.codec.matrices import infer_matrix_shape


@pytest.mark.parametrize(
    ("shape", "sides"),
    [
        ((4096, 1024), (4096, 1024)),
        ((1, 197, 768), (197, 768)),
        ((8, 28672, 4096), (28672, 4096)),  # Mixtral's experts.
        ((256, 2048, 7168), (2048, 7168)),
        ((4, 8, 192, 256), (192, 256)),  # Layers of experts.
        ((64, 8, 2048), (8, 2048)),  # Experts' adapters.
        ((3, 768, 768), (768, 768)),  # Queries, keys and values.
        ((768, 12, 64), (768, 768)),  # Features, heads and head size.
        ((512, 256, 3, 3), (512, 2304)),
        ((64, 3, 7, 7), (64, 147)),
        ((768, 3, 16, 16), (768, 768)),  # A patch embedding.
        ((256, 128, 1, 1), (256, 128)),
        ((384, 80, 3), (384, 240)),
        ((8, 64, 32, 3, 3), (64, 288)),  # Experts that are convolutions.
        ((768,), (1, 768)),
    ],
)
def test_matrix_shape_of_each_tensor_shape(shape, sides):
    assert infer_matrix_shape(shape) == sides


def compare_fused_and_separate(codec):
    snr_differences = []
    for stack, rows, columns, shape in [
        ((8,), 96, 128, (8, 96, 128)),
        ((2, 3), 64, 96, (2, 3, 64, 96)),
        ((1,), 64, 288, (64, 32, 3, 3)),
        ((1,), 128, 128, (128, 4, 32)),
    ]:
        low_rank = random_tensor(*stack, rows, 4, seed=1) @ random_tensor(
            *stack, 4, columns, seed=2
        )
        scales = random_tensor(*stack, 1, 1, seed=3).exp()
        by_rank = [
            (low_rank + 0.05 * random_tensor(*low_rank.shape, seed=seed)) * scales
            for seed in (4, 5)
        ]
        local_gradient = by_rank[dist.get_rank()]
        snrs_db = []
        for tensors in ([local_gradient.view(shape)], local_gradient.view(-1, rows, columns)):
            model, state = create_hooked_model(
                FixedGradientModel(*(tensor.shape for tensor in tensors)), codec=codec
            )
            snrs_db.append(
                compute_snr_db(
                    flatten_tensors([sum(by_rank) / 2]),
                    flatten_tensors(reduce_gradients(model, *tensors)),
                )
            )
            assert state.stats().compression_ratio > 15
        assert snrs_db[0] > 30
        snr_differences.append(snrs_db[0] - snrs_db[1])
    return snr_differences


@parametrize_codec
def test_fused_matrices_compress_as_well_as_separate_ones(codec):
    assert min(run_ranks(compare_fused_and_separate, 2, codec)[0]) > -1


def reduce_adapters(codec):
    for rank, width in [(4, 128), (4, 576), (8, 576), (16, 576), (64, 576)]:
        shapes = [(rank, width), (width, rank), (width,)] * 6
        scales = torch.logspace(-6, 2, len(shapes))
        by_rank = [
            [
                scale * random_tensor(*shape, seed=seed)
                for scale, shape in zip(scales, shapes, strict=True)
            ]
            for seed in range(2)
        ]
        model, state = create_hooked_model(FixedGradientModel(*shapes), bits=2, codec=codec)
        means = reduce_gradients(model, *by_rank[dist.get_rank()])
        assert state.stats().compression_ratio > 32 / 2.8, (rank, width)
        for mean, first, second in zip(means, *by_rank, strict=True):
            assert compute_snr_db((first + second) / 2, mean) > 4, (rank, width, mean.shape)


@parametrize_codec
def test_adapters_and_biases_share_packets_with_separate_scales(codec):
    run_ranks(reduce_adapters, 2, codec)
