"""HSDP on two machines of two ranks. Start-up is slow, so one job runs every case."""

import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import vcllm_comm
from fsdp_helpers import IrregularModel, create_hybrid_mesh, gather_and_flatten, shard_model
from helpers import (
    CODECS,
    FixedGradientModel,
    all_equal,
    compute_batch_loss,
    compute_snr_db,
    create_mlp,
    flatten_tensors,
    get_residuals,
    random_tensor,
    train_steps,
)
from support.faults import corrupt_received_packet, inject_on_rank
from support.network import Network
from support.ranks import read_bytes_at_barrier, run_ranks
from vcllm_comm import ConfigError, ExchangeError
from vcllm_comm.fsdp import register

POLICIES = {
    "plain": {},
    "bf16": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
    "fp16 sums": {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float16)},
    "accumulated": {},
}


def compare_with_plain_hsdp(mesh):
    for name, options in POLICIES.items():
        gradients = []
        for is_compressed in (False, True):
            model = shard_model(IrregularModel(), mesh=mesh, **options)
            state = register(model, bits=4, codec="quant") if is_compressed else None
            for step in range(3 if name == "accumulated" else 1):
                model.set_requires_all_reduce(name != "accumulated" or step == 2)
                (100 * compute_batch_loss(model, step)).backward()
            gradients.append(gather_and_flatten(p.grad for p in model.parameters()))
        assert 18 < compute_snr_db(*gradients) < 60, name
        assert state.stats().steps == 1 and state.stats().compression_ratio > 3, name
    return gradients[1]


def train_and_count_bytes(mesh):
    outcomes = []
    with mock.patch.object(logging.getLogger("vcllm_comm"), "warning") as warning:
        for codec in (None, *CODECS):
            model = shard_model(create_mlp(256), mesh=mesh)
            state = register(model, bits=2, codec=codec) if codec else None
            optimizer = torch.optim.SGD(model.parameters(), 5.0)
            initial_bytes = read_bytes_at_barrier()
            for step in range(8):
                optimizer.zero_grad()
                loss = compute_batch_loss(model, step, 256)
                loss.backward()
                optimizer.step()
            outcomes.append((loss.item(), read_bytes_at_barrier() - initial_bytes))
    (reference_loss, reference_bytes), *by_codec = outcomes
    for final_loss, sent_bytes in by_codec:
        assert (
            final_loss == pytest.approx(reference_loss, rel=0.01)
            and reference_bytes > 10 * sent_bytes
        )
    stats = state.stats()
    assert stats.overall_ratio == pytest.approx(reference_bytes / sent_bytes, rel=0.25)
    assert stats.other_bytes_sent == 0 < stats.local_bytes_sent and not warning.called
    assert (
        sum(map(torch.numel, get_residuals(state).values()))
        == len(gather_and_flatten(model.parameters())) // 2
    )
    return gather_and_flatten(model.parameters())


def resume_training(mesh):
    def create_job(mesh):
        model = shard_model(create_mlp(128), mesh=mesh)
        return model, register(model, codec="quant", weight_bits=6, state_dtype="int4")

    def train_model(model, steps):
        for step in steps:
            model.zero_grad()
            compute_batch_loss(model, step, 128).backward()
            torch.optim.SGD(model.parameters(), 1.0).step()

    (model, state), (resumed, resumed_state) = create_job(mesh), create_job(mesh)
    train_model(model, range(2))
    resumed.load_state_dict(model.state_dict())
    saved = state.state_dict()
    resumed_state.load_state_dict(saved)
    for module in (model, resumed):
        train_model(module, range(2, 4))
    assert torch.equal(
        gather_and_flatten(model.parameters()), gather_and_flatten(resumed.parameters())
    )
    assert resumed_state.stats().compression_ratio > 6
    with pytest.warns(UserWarning, match="another shape of device mesh"):
        create_job(None)[1].load_state_dict(saved)
    return gather_and_flatten(model.parameters())


def overflow_in_one_shard(mesh):
    model = fully_shard(FixedGradientModel((192, 96)), mesh=mesh)
    scaler = torch.amp.GradScaler("cpu")
    state = register(model, grad_scaler=scaler, codec="quant")
    scaler.scale(model(random_tensor(192, 96))).backward()
    scaler.update(scaler.get_scale())
    initial_residuals = flatten_tensors(get_residuals(state).values())
    gradient = random_tensor(192, 96, seed=1)
    model.zero_grad()
    gradient[190, 0] = torch.inf if dist.get_rank() == 0 else 1
    scaler.scale(model(gradient)).backward()
    assert initial_residuals.any() and torch.equal(
        flatten_tensors(get_residuals(state).values()), initial_residuals
    )
    return torch.tensor(state.step)


def inject_faults(mesh):
    model = shard_model(create_mlp(), mesh=mesh)
    with pytest.raises(ConfigError, match="bits differs"):
        register(model, bits=2 + dist.get_rank() % 2)
    with pytest.raises(ConfigError, match="bits must be"):
        register(model, bits=99 if dist.get_rank() == 3 else 2)
    register(model, codec="quant")
    train_steps(model, [0])
    with (
        inject_on_rank(3, corrupt_received_packet()),
        pytest.raises(ExchangeError, match=r"rank 3: PacketError: From rank 1: .*checksum"),
    ):
        train_steps(model, [1])
    with pytest.raises(ExchangeError, match="An earlier reduction failed"):
        train_steps(model, [2])
    return torch.ones(1)


def reduce_on_degenerate_meshes(_):
    gradients = []
    for mesh in (create_hybrid_mesh(4, 1), create_hybrid_mesh(1, 4)):
        for is_compressed in (False, True):
            model = shard_model(create_mlp(), mesh=mesh)
            state = (
                vcllm_comm.fsdp.register(model, bits=4, codec="quant") if is_compressed else None
            )
            compute_batch_loss(model, 0).backward()
            gradients.append(gather_and_flatten(p.grad for p in model.parameters()))
        assert 18 < compute_snr_db(*gradients[-2:]) < 60 and state.stats().compression_ratio > 2
    return flatten_tensors(gradients)


CASES = [
    compare_with_plain_hsdp,
    train_and_count_bytes,
    resume_training,
    overflow_in_one_shard,
    reduce_on_degenerate_meshes,
    inject_faults,
]


def run_cases():
    mesh = create_hybrid_mesh(2, 2)
    return {case.__name__: case(mesh) for case in CASES}


def test_hsdp_compresses_between_machines_and_replicas_stay_equal(network_namespace):
    by_rank = run_ranks(run_cases, 4, network=Network((2, 2)))
    for name in by_rank[0]:
        assert all_equal([results[name] for results in by_rank]), name
