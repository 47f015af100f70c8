import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import vcllm_comm
from helpers import (
    CPU,
    FixedGradientModel,
    all_equal,
    compute_snr_db,
    create_hooked_model,
    parametrize_codec,
    random_tensor,
    reduce_gradients,
)
from support.ranks import run_ranks
from support.workloads.gpt import GPT
from vcllm_comm import Config, ConfigError, EngineError
from vcllm_comm.codec.encoder import Encoder
from vcllm_comm.codec.engines.video.software import SoftwareEngine
from vcllm_comm.exchange import plan
from vcllm_comm.exchange.operations import AllReduce
from vcllm_comm.exchange.plan import Planner, TensorSpec
from vcllm_comm.exchange.reducer import Reducer
from vcllm_comm.network import connect
from vcllm_comm.network.machines import Machines

CASES = [
    ((300, 257), torch.float32),
    ((50021,), torch.bfloat16),
    ((16, 8, 7, 7), torch.float16),
    ((2,), torch.float32),
    ((0,), torch.float32),
]


def create_contribution(shape, dtype, rank):
    return (random_tensor(*shape, seed=rank) + random_tensor(*shape, seed=99)).to(dtype)


def reduce_each_case(codec):
    tensors = [create_contribution(*case, dist.get_rank()) for case in CASES]
    tensors[0] = tensors[0].T.contiguous().T
    for tensor in tensors:
        assert vcllm_comm.all_reduce(tensor, codec=codec) is tensor
    return tensors


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
@parametrize_codec
def test_all_ranks_get_a_bit_identical_mean(world_size, codec):
    results = run_ranks(reduce_each_case, world_size, codec)
    for case, tensors in zip(CASES, zip(*results, strict=True), strict=True):
        assert all_equal(tensors)
        mean = (
            sum(create_contribution(*case, rank).double() for rank in range(world_size))
            / world_size
        )
        if mean.numel() < 4096 or world_size == 1:
            torch.testing.assert_close(tensors[0], mean.to(case[1]))
        else:
            assert 17 < compute_snr_db(mean, tensors[0]) < 30


def reduce_in_a_subgroup():
    group = dist.new_group([0, 2])
    tensor = random_tensor(100, 100, seed=dist.get_rank())
    if dist.get_rank() == 1:
        with pytest.raises(ConfigError, match="not in the group"):
            vcllm_comm.all_reduce(tensor, group)
        return None
    return vcllm_comm.all_reduce(tensor, group, bits=6)


def test_a_subgroup_needs_only_its_members():
    first, _, third = run_ranks(reduce_in_a_subgroup, 3)
    assert torch.equal(first, third)
    assert (
        compute_snr_db(
            (random_tensor(100, 100, seed=0) + random_tensor(100, 100, seed=2)) / 2, first
        )
        > 25
    )


@torch.inference_mode()
def reduce_extremes(codec):
    tensor = random_tensor(100, 100).clamp(-1, 1).half() * 65000
    assert compute_snr_db(tensor, vcllm_comm.all_reduce(tensor.clone(), codec=codec)) > 17
    if dist.get_rank():
        tensor[1, 2], tensor[80, 3] = math.inf, math.nan
    return vcllm_comm.all_reduce(tensor, codec=codec)


@parametrize_codec
def test_non_finite_values_reach_every_rank_and_large_ones_do_not_overflow(codec):
    for result in run_ranks(reduce_extremes, 2, codec):
        assert result[1, 2].isposinf() and result[80, 3].isnan()
        assert (~result.isfinite()).sum() == 2


def count_codec_work():
    transport = connect.create_transport(None, CPU)
    tensors = {"x": random_tensor(512, 768, seed=transport.rank)}
    operation = AllReduce.from_tensors(tensors)
    reducer = Reducer(operation.specs, Config(bits=3, error_feedback=False), transport)
    reducer.connect(transport)
    reducer.submit(operation, tensors)
    reducer.flush().result()
    ranks = range(transport.world_size)
    assert (
        compute_snr_db(
            sum(random_tensor(512, 768, seed=rank) for rank in ranks) / len(ranks), tensors["x"]
        )
        > 11
    )
    names = ("bytes_sent", "values_encoded", "values_decoded")
    return [transport.counters[name] / tensors["x"].numel() for name in names]


def measure_largest_batch():
    sizes = []

    def record_size(encoder, batch, *rest, encode=Encoder.encode):
        sizes.append(batch.value_counts.sum())
        return encode(encoder, batch, *rest)

    with mock.patch.dict(plan.LIMITS, cpu=plan.Limits(1 << 14, 1 << 15)):
        model, _ = create_hooked_model(FixedGradientModel(*[(128, 128)] * 5), codec="quant")
    with mock.patch.object(Encoder, "encode", record_size):
        reduce_gradients(model, *[random_tensor(128, 128)] * 5)
    return max(sizes)


def test_with_many_ranks_a_round_is_encoded_in_several_batches():
    assert max(run_ranks(measure_largest_batch, 5)) == 1 << 15


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_bytes_and_codec_work_per_rank_are_bounded(world_size):
    sent, encoded, decoded = torch.tensor(run_ranks(count_codec_work, world_size)).T
    assert 8 * sent.mean() == pytest.approx(3 * 2 * (world_size - 1) / world_size, rel=0.05)
    assert sent.max() < 1.25 * sent.mean()
    assert encoded.tolist() == pytest.approx([1] * world_size)
    assert decoded.max() < 2.5


@pytest.mark.parametrize("world_size", [1, 2, 3, 8, 32])
def test_plan_assigns_each_value_once_and_balances_owners(world_size):
    model = GPT(384, 4, 64)
    specs = [TensorSpec(name, tuple(p.shape), p.dtype) for name, p in model.named_parameters()]
    visits = {spec.name: torch.zeros(spec.shape, dtype=torch.int8) for spec in specs}
    loads = torch.zeros(world_size)
    planner = Planner(Machines(range(world_size)), plan.LIMITS["cpu"], {})
    for round_ in planner.plan_all_reduce(tuple(specs), ("head.*",)):
        for owner, shard in enumerate(round_.shards):
            loads[owner] += shard.size
            for tile in shard.tiles:
                assert tile.name in round_.names and tile.name != "head.weight"
                tile.get_view(visits).add_(1)
        if not round_.shards:
            for name in round_.names:
                visits[name] += 1
    assert all((count == 1).all() for count in visits.values())
    assert loads.max() < 1.5 * loads.mean()


def reduce_with_mismatched_settings():
    rank = dist.get_rank()
    tensor = torch.ones(5000)
    with pytest.raises(ConfigError, match=r"bits differs \(ranks 0, 2: 2.0; rank 1: 3.0\)"):
        vcllm_comm.all_reduce(tensor, bits=2 + rank % 2)
    with pytest.raises(ConfigError, match=r"shape differs \(rank 0: \[5000\]"):
        vcllm_comm.all_reduce(torch.ones(5000 + rank))
    with pytest.raises(ConfigError, match="bits must be from"):
        vcllm_comm.all_reduce(tensor, bits=99 if rank == 1 else 2)
    failure = EngineError("no encoder here")
    broken = mock.patch.object(SoftwareEngine, "encode", side_effect=failure)
    if rank == 2:
        broken.start()
    with pytest.raises(EngineError, match="no encoder here" if rank == 2 else "rank 2: no encoder"):
        vcllm_comm.all_reduce(tensor, codec="hevc")
    mock.patch.stopall()
    return vcllm_comm.all_reduce(tensor * rank * 3)


def test_mismatched_settings_raise_on_all_ranks_and_are_recoverable():
    assert all((result == 3).all() for result in run_ranks(reduce_with_mismatched_settings, 3))


def test_all_reduce_requires_a_process_group():
    with pytest.raises(ConfigError, match="torchrun"):
        vcllm_comm.all_reduce(torch.ones(3))
