import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
)
from torch.nn import functional

import vcllm_comm
from helpers import CODECS, CPU, compute_snr_db, create_mlp, flatten_gradients, random_tensor
from support.ranks import read_bytes_at_barrier, run_ranks
from vcllm_comm.codec.fixed_size import SlotCoder
from vcllm_comm.pipeline import CompressedStage

WIDTH = 128


def run_schedule_step(stage_class, schedule, uncompressed=False, **options):
    """Return this rank's gradients and stats, and the bytes that all ranks sent in step 2."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    stage_count = world_size * (2 if schedule is ScheduleInterleaved1F1B else 1)
    modules = nn.ModuleList(
        create_mlp(WIDTH, stage_count)[2 * i : 2 * i + 2]
        for i in range(rank, stage_count, world_size)
    )
    stages = [
        stage_class(module, rank + i * world_size, stage_count, CPU, **options)
        for i, module in enumerate(modules)
    ]
    runner = schedule(
        stages if stage_count > world_size else stages[0], 2 * world_size, functional.mse_loss
    )
    inputs = random_tensor(2 * world_size, 256, WIDTH)
    stage_inputs = [inputs] if rank == 0 else []
    with stages[0].exact() if uncompressed else contextlib.nullcontext():
        for _ in range(2):
            modules.zero_grad()
            start_bytes = read_bytes_at_barrier()
            runner.step(*stage_inputs, target=inputs.roll(1, 2))
    stats = stage_class is CompressedStage and stages[0].stats()
    return flatten_gradients(modules), stats, read_bytes_at_barrier() - start_bytes


def compare_schedules():
    for schedule in (ScheduleGPipe, Schedule1F1B, ScheduleInterleaved1F1B):
        expected, _, uncompressed_bytes = run_schedule_step(PipelineStage, schedule)
        actual, stats, compressed_bytes = run_schedule_step(
            CompressedStage, schedule, codec="quant"
        )
        assert 14 < compute_snr_db(expected, actual) < 50, schedule
        assert stats.bits_per_value == 4 and stats.compression_ratio == 8
        assert 0.02 < stats.relative_error < 0.15 and uncompressed_bytes > 6.5 * compressed_bytes
    expected = run_schedule_step(PipelineStage, Schedule1F1B)[0]
    assert torch.equal(
        run_schedule_step(CompressedStage, Schedule1F1B, uncompressed=True)[0], expected
    )
    _, stats, _ = run_schedule_step(CompressedStage, ScheduleGPipe, bits=2, gradient_bits=6)
    return stats.bits_per_value


def test_schedules_match_uncompressed_gradients_with_an_eighth_of_the_bytes(network_namespace):
    assert run_ranks(compare_schedules, 3, isolated=True) == [2, 4, 6]


class FirstStage(nn.Module):
    def forward(self, inputs):
        return inputs.bfloat16(), inputs.argmax(-1).repeat(1, 64), inputs[:, 0].clone()


class LastStage(nn.Module):
    def forward(self, *inputs):
        return inputs


def run_inference():
    rank = dist.get_rank()
    inputs = random_tensor(4, 64, WIDTH)
    stage_inputs = [inputs] if rank == 0 else []
    with pytest.raises(vcllm_comm.ConfigError, match="bits differs"):
        CompressedStage(FirstStage(), rank, 2, CPU, bits=3 + rank)
    stage = CompressedStage((FirstStage, LastStage)[rank](), rank, 2, CPU)
    with torch.no_grad():
        outputs = ScheduleGPipe(stage, 2).step(*stage_inputs)
    if rank:
        assert all(map(torch.equal, outputs, FirstStage()(inputs)))

    layers = create_mlp(WIDTH, 2)
    stage = CompressedStage(layers[2 * rank : 2 * rank + 2], rank, 2, CPU)
    schedule = ScheduleGPipe(stage, 2, functional.mse_loss)
    for run_schedule, is_lossy in (
        (schedule.step, True),
        (schedule.eval, False),
        (schedule.step, True),
    ):
        outputs = run_schedule(*stage_inputs, target=inputs)
        assert not rank or (compute_snr_db(layers(inputs), outputs) < 100) == is_lossy


def test_inference_and_evaluation_are_uncompressed():
    run_ranks(run_inference, 2)


@given(
    shape=st.sampled_from([(4096,), (8, 512), (3, 50, 96), (2, 300, 64), (20000, 8)]),
    bits=st.sampled_from([0.5, 1, 4, 8]),
    codec=st.sampled_from(CODECS),
    exponent=st.sampled_from([1, 5]),
)
def test_a_tensor_always_fits_its_slot(shape, bits, codec, exponent):
    coder = SlotCoder(vcllm_comm.Config(bits=bits, codec=codec), CPU)
    for tensor in (
        torch.zeros(shape),
        random_tensor(*shape) ** exponent,
        random_tensor(*shape, seed=1),
    ):
        slot = coder.encode(tensor, rate_key=0)
        assert len(slot) == max(1024, math.ceil(bits * tensor.numel() / 8))
        assert (coder.decode(slot, tensor) - tensor).norm() <= 1.001 * tensor.norm()


def test_overflow_propagates_even_if_its_indices_exceed_the_slot():
    coder = SlotCoder(vcllm_comm.Config(bits=0.5), CPU)
    tensor = random_tensor(200, 200) * 3e38
    slot = coder.encode(tensor, rate_key=0)
    assert not coder.decode(slot, tensor).isfinite().all()
    slot[20] ^= 1
    with pytest.raises(vcllm_comm.PacketError, match="checksum"):
        coder.decode(slot, tensor)


@pytest.mark.parametrize("codec", CODECS)
def test_later_tokens_affect_earlier_ones_only_as_noise(codec):
    """The codec is not causal, as the docs warn, but its error does not reveal the next token."""
    tokens = random_tensor(8, 64, 12) @ random_tensor(12, WIDTH, seed=1) + random_tensor(
        8, 64, WIDTH, seed=2
    )
    other = tokens.clone()
    other[:, 32:] = tokens.roll(1, 0)[:, 32:] * 1.1

    def compute_error(tensor):
        coder = SlotCoder(vcllm_comm.Config(bits=4, codec=codec), CPU)
        return coder.decode(coder.encode(tensor, rate_key=0), tensor) - tensor

    first, second = compute_error(tokens)[:, :32], compute_error(other)[:, :32]
    assert not torch.equal(first, second)
    assert (first - second).norm() < 1.5 * first.norm() < 0.06 * tokens[:, :32].norm()
    assert functional.cosine_similarity(first.flatten(), tokens[:, 1:33].flatten(), 0).abs() < 0.02
