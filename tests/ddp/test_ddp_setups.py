"""Every set-up that plain DDP supports either works with the hook, or raises immediately."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from helpers import (
    all_equal,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_gradients,
    flatten_tensors,
    parametrize_backend,
    parametrize_codec,
    random_tensor,
    simulate_nccl,
    train_steps,
)
from support.faults import corrupt_received_packet, inject_on_rank
from support.ranks import run_ranks
from vcllm_comm.ddp import futures

SMALL_BUCKETS = {"bucket_cap_mb": 0.03}


def create_model_with_wrapped_hook(wrap, codec="quant"):
    model = DistributedDataParallel(create_mlp(), **SMALL_BUCKETS)
    state = vcllm_comm.HookState(model, vcllm_comm.Config(codec=codec))
    model.register_comm_hook(state, lambda state, bucket: wrap(vcllm_comm.hook(state, bucket)))
    return model, state


def wait_for_future(future):
    future.wait()
    return future


def wait_for_chained_future(future):
    return wait_for_future(future.then(lambda done: done.value()))


def wait_with_wait_all(future):
    torch.futures.wait_all([future])
    return future


def wait_in_a_wrapper(on_nccl):
    for wrap in (wait_for_future, wait_for_chained_future, wait_with_wait_all):
        with simulate_nccl(on_nccl):
            model, _ = create_model_with_wrapped_hook(wrap)
        with (
            mock.patch.object(futures, "_TIMEOUT_SECONDS", 0.5),
            pytest.raises(RuntimeError, match=r"Return future.then\(callback\)"),
        ):
            train_steps(model, range(3))


@parametrize_backend
def test_wrapping_hook_that_waits_raises(on_nccl):
    run_ranks(wait_in_a_wrapper, 2, on_nccl)


def chain_in_a_wrapper(codec):
    reference, _ = create_hooked_model(create_mlp(), codec=codec)
    model, state = create_model_with_wrapped_hook(
        lambda future: future.then(lambda done: done.value().mul_(2)), codec
    )
    train_steps(reference, range(3), torch.optim.SGD(reference.parameters(), 2.0))
    train_steps(model, range(3))
    assert torch.equal(flatten_tensors(model.parameters()), flatten_tensors(reference.parameters()))
    with (
        inject_on_rank(1, corrupt_received_packet()),
        pytest.raises(RuntimeError, match="checksum"),
    ):
        train_steps(model, [3])
    train_steps(model, [3])
    assert state.stats().compression_ratio > 12


@parametrize_codec
def test_wrapping_hook_that_chains_propagates_results_and_errors(codec):
    run_ranks(chain_in_a_wrapper, 2, codec)


def copy_a_model():
    model, state = create_hooked_model(create_mlp())
    averaged_model = torch.optim.swa_utils.AveragedModel(model)
    train_steps(model, range(2))
    averaged_model.update_parameters(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert all_equal(
        [flatten_tensors(ddp_model.parameters()) for ddp_model in (model, averaged_model, *copies)]
    )

    reference = DistributedDataParallel(copy.deepcopy(model.module))
    copy_state = vcllm_comm.register(copies[1])
    copy_state.load_state_dict(state.state_dict())
    for ddp_model in (model, reference, *copies):
        train_steps(ddp_model, [2])
    assert torch.equal(
        flatten_tensors(copies[0].parameters()), flatten_tensors(reference.parameters())
    )
    assert torch.equal(flatten_tensors(copies[1].parameters()), flatten_tensors(model.parameters()))
    assert copy_state.stats().compression_ratio > 12
    with pytest.raises(AttributeError, match="Register the model's copy"):
        copy.deepcopy(state).stats()


def test_a_hooked_model_can_be_copied_pickled_and_averaged():
    run_ranks(copy_a_model, 2)


class SparseAndComplexModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = create_mlp()
        self.table, self.bag = (
            nn.Embedding(50, 96, sparse=True),
            nn.EmbeddingBag(9, 96, sparse=True),
        )
        self.phases = nn.Parameter(torch.randn(96, 96, dtype=torch.complex64) / 10)

    def forward(self, inputs):
        rows = torch.arange(2 + 3 * dist.get_rank())
        hidden = inputs + self.table(rows).sum(0) / 10 + self.bag(rows[None]) / 10
        return self.layers((hidden.to(torch.complex64) @ self.phases).abs())


def reduce_sparse_and_complex_parameters(codec, on_nccl):
    reference = DistributedDataParallel(SparseAndComplexModel(), **SMALL_BUCKETS)
    with simulate_nccl(on_nccl):
        model, state = create_hooked_model(
            SparseAndComplexModel(), SMALL_BUCKETS, codec=codec, exclude=["table.weight"]
        )
    for step in range(3):
        for ddp_model in (reference, model):
            ddp_model.zero_grad()
            ddp_model(
                random_tensor(32, 96, seed=3 * step + dist.get_rank())
            ).square().mean().backward()
        for name in ("table.weight", "bag.weight", "phases"):
            actual, expected = (
                ddp_model.module.get_parameter(name).grad for ddp_model in (model, reference)
            )
            assert actual.is_sparse == expected.is_sparse
            torch.testing.assert_close(actual.to_dense(), expected.to_dense())
    assert (
        8
        < compute_snr_db(
            flatten_gradients(reference.module.layers), flatten_gradients(model.module.layers)
        )
        < 60
    )
    assert state.stats().compression_ratio > 1.8


@pytest.mark.parametrize(("codec", "on_nccl"), [("h264", False), ("quant", True)])
def test_sparse_and_complex_gradients_are_uncompressed(codec, on_nccl):
    run_ranks(reduce_sparse_and_complex_parameters, 3, codec, on_nccl)


def train_a_replicated_module():
    ddp_model, _ = create_hooked_model(create_mlp(), exclude=["0.weight"])
    model = replicate(create_mlp())
    state = vcllm_comm.register(model, exclude=["0.weight"])
    for module in (ddp_model, model):
        train_steps(module, range(3))
    assert state.stats().compression_ratio > 2.5
    return [flatten_tensors(module.parameters()) for module in (ddp_model, model)]


def test_replicate_trains_as_ddp_does():
    first, second = run_ranks(train_a_replicated_module, 2)
    assert all_equal(first + second)


def switch_process_group(codec):
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2])]
    model, state = create_hooked_model(create_mlp(), bits=4, codec=codec)
    train_steps(model, range(2))
    group = groups[dist.get_rank() // 2]
    model._update_process_group(group)
    reference = DistributedDataParallel(copy.deepcopy(model.module), process_group=group)
    for ddp_model in (model, reference):
        ddp_model.zero_grad()
        ddp_model(random_tensor(32, 96, seed=dist.get_rank())).square().mean().backward()
    assert compute_snr_db(flatten_gradients(reference), flatten_gradients(model)) > 12
    assert state.stats().steps == 3 and state.stats().compression_ratio > 6
    return flatten_gradients(model)


@parametrize_codec
def test_hook_uses_updated_process_group(codec):
    first, second, third = run_ranks(switch_process_group, 3, codec)
    assert torch.equal(first, second) and not torch.equal(first, third)
