"""For any shapes, world size and bit rate, each entry's sum over steps approaches its true sum."""

import functools
import math
import random
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import vcllm_comm
from helpers import (
    CODECS,
    CPU,
    FixedGradientModel,
    create_hooked_model,
    flatten_tensors,
    gather_full_tensor,
    get_residuals,
    random_tensor,
    reduce_gradients,
)
from support.ranks import run_ranks
from vcllm_comm.exchange.operations import ReduceScatter
from vcllm_comm.exchange.plan import create_sorted_specs
from vcllm_comm.methods.every_step.optimizers import MUON_BITS
from vcllm_comm.methods.every_step.reducer import GradientReducer
from vcllm_comm.network import connect

STEPS = 50
SIDES = (1, 2, 3, 5, 7, 8, 9, 17, 31, 64, 97, 130, 513, 4099, 5000)
# The maximum error in an entry's sum. An entry that was never sent would be off by about STEPS.
MAX_SUM_ERROR_BY_BITS = {1: 25, 2: 15, 4: 1.5, 8: 0.3}


def draw_cases(count):
    """Yield `count` cases of shapes, bits and codec, which are the same on every rank."""
    generator = random.Random(dist.get_world_size())
    for index in range(count):
        shapes = []
        while sum(map(math.prod, shapes)) < 6000:
            shape = tuple(generator.choices(SIDES, k=generator.randint(1, 4)))
            if math.prod(shape) < 20_000:
                shapes.append(shape)
        yield shapes, generator.choice([*MAX_SUM_ERROR_BY_BITS]), CODECS[index % 2]


@functools.cache
def draw_constant_mean(shape):
    return 1 + random_tensor(*shape)


def create_gradients(shapes, step, rank):
    """Return gradients with a constant mean, so errors accumulate, and of full matrix rank."""
    seed = 1 + 8 * step + rank
    return [draw_constant_mean(shape) + 0.2 * random_tensor(*shape, seed=seed) for shape in shapes]


def check_sums(shapes, bits, codec, exchange, local_range=slice(None)):
    """`exchange` takes this rank's gradients, and returns their flattened mean."""
    ranks = range(dist.get_world_size())
    sum_error = 0
    for step in range(STEPS):
        by_rank = [create_gradients(shapes, step, rank) for rank in ranks]
        sum_error += sum(map(flatten_tensors, by_rank)) / len(ranks) - exchange(
            by_rank[dist.get_rank()]
        )
    assert (sum_error[local_range].abs() < MAX_SUM_ERROR_BY_BITS[bits]).all(), (
        shapes,
        bits,
        codec,
        sum_error[local_range].max(),
    )


def check_under_ddp(shapes, bits, codec):
    model, state = create_hooked_model(FixedGradientModel(*shapes), bits=bits, codec=codec)
    check_sums(
        shapes,
        bits,
        codec,
        lambda local_gradients: flatten_tensors(reduce_gradients(model, *local_gradients)),
    )
    return state.stats()


def check_under_fsdp(shapes, bits, codec):
    model = fully_shard(FixedGradientModel(*shapes))
    state = vcllm_comm.fsdp.register(model, bits=bits, codec=codec)

    def exchange(local_gradients):
        return flatten_tensors(map(gather_full_tensor, reduce_gradients(model, *local_gradients)))

    check_sums(shapes, bits, codec, exchange)
    return state.stats()


def check_with_uneven_shards(shapes, bits, codec):
    """As under ZeRO 1 and 2, where an owner's shard may end a few values into a tensor."""
    generator = random.Random(repr(shapes))
    world_size = dist.get_world_size()
    starts = [0, *torch.tensor([*map(math.prod, shapes)]).cumsum(0).tolist()]
    split_points = (
        min(starts[-1], abs(generator.choice(starts) + generator.randint(-9, 9)))
        for _ in range(world_size)
    )
    boundaries = [0, *sorted(split_points)[1:], starts[-1]]
    ownership = {
        f"{index:03}": [min(max(boundary, start), end) - start for boundary in boundaries]
        for index, (start, end) in enumerate(pairwise(starts))
    }
    specs = create_sorted_specs(dict(zip(ownership, create_gradients(shapes, 0, 0), strict=True)))
    config = vcllm_comm.Config(bits=bits, codec=codec)
    reducer = GradientReducer(
        specs, config, connect.create_transport(None, CPU), ownership=ownership
    )
    reducer.connect(reducer.transport)

    def exchange(local_gradients):
        reducer.steps.begin()
        reducer.exchange_and_check(
            ReduceScatter(specs), dict(zip(ownership, local_gradients, strict=True))
        )
        reducer.steps.end(applied=True)
        return flatten_tensors(local_gradients)

    check_sums(shapes, bits, codec, exchange, slice(*boundaries[dist.get_rank() :][:2]))
    return reducer.get_stats()


def check_random_shapes(check):
    stats = [check(*case) for case in draw_cases(4)]
    return sum(case_stats.bytes_sent for case_stats in stats), sum(
        case_stats.uncompressed_bytes for case_stats in stats
    )


@pytest.mark.parametrize(
    ("check", "world_size"),
    [
        (check_under_ddp, 2),
        (check_under_ddp, 4),
        (check_under_fsdp, 3),
        (check_with_uneven_shards, 2),
        (check_with_uneven_shards, 5),
    ],
)
def test_each_entrys_sum_approaches_its_true_sum(check, world_size):
    sent, uncompressed = map(
        sum, zip(*run_ranks(check_random_shapes, world_size, check), strict=True)
    )
    assert uncompressed > 4 * sent


def send_constant_signs():
    """Equal magnitudes all round to zero together, and a small packet cannot hold a lane."""
    for shape in [(128, 128), (64, 65), (5000,), (2048, 4), (300, 700)]:
        for bits in (0.5, 1):
            model, state = create_hooked_model(FixedGradientModel(shape), bits=bits, codec="quant")
            signs = random_tensor(*shape).sign()
            received = sum(reduce_gradients(model, signs)[0] for _ in range(100))
            assert (received / signs).min() > 50, (shape, bits)
            residual = get_residuals(state)["weights.0"]
            dist.all_reduce(residual)
            assert (100 * signs - received - residual).abs().max() < 0.1, (shape, bits)
            assert state.stats().compression_ratio > 12


@pytest.mark.parametrize("world_size", [2, 3])
def test_constant_signs_are_all_delivered_and_no_residual_is_dropped(world_size):
    run_ranks(send_constant_signs, world_size)


def choose_bits():
    def get_selected_bits(optimizer_class, is_created_first, **options):
        module = FixedGradientModel((96, 96))
        optimizer = optimizer_class(module.parameters()) if is_created_first else None
        model, state = create_hooked_model(module, codec="quant", **options)
        optimizer = optimizer or optimizer_class(module.parameters())
        reduce_gradients(model, random_tensor(96, 96))
        assert state.stats().bits_per_value == pytest.approx(state.config.bits, abs=0.1)
        return state.config.bits

    muon, adam = torch.optim.Muon, torch.optim.AdamW
    unrelated_optimizer = muon(FixedGradientModel((96, 96)).parameters())
    assert get_selected_bits(muon, True) == get_selected_bits(muon, False) == MUON_BITS
    assert (
        get_selected_bits(muon, True, bits=2) == get_selected_bits(adam, True) == 2
        and unrelated_optimizer
    )


def test_default_bits_depend_on_the_optimizer():
    run_ranks(choose_bits, 2)


def reduce_once():
    for shapes, _, codec in draw_cases(6):
        for shape in [(5000,), (4099,), (4097, 1), *shapes]:
            by_rank = [
                2 + random_tensor(*shape, seed=rank).tanh() for rank in range(dist.get_world_size())
            ]
            mean = vcllm_comm.all_reduce(by_rank[dist.get_rank()].clone(), bits=4, codec=codec)
            assert (mean - sum(by_rank) / len(by_rank)).abs().max() < 0.8, (shape, codec)


@pytest.mark.parametrize("world_size", [2, 3])
def test_all_reduce_omits_no_entry(world_size):
    run_ranks(reduce_once, world_size)
