import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import vcllm_comm
from fsdp_helpers import IrregularModel, gather_and_flatten, shard_model
from helpers import (
    CODECS,
    FixedGradientModel,
    compute_batch_loss,
    compute_snr_db,
    create_mlp,
    flatten_tensors,
    get_residuals,
    parametrize_codec,
    random_tensor,
    train_steps,
)
from support.faults import corrupt_received_packet, inject_on_rank
from support.ranks import read_bytes_at_barrier, run_ranks
from vcllm_comm import ConfigError, ExchangeError
from vcllm_comm.network.channel import Channel


def shard_by_columns(parameter):
    return Shard(1) if parameter.shape[1:] == (96,) else None


VARIANTS = {
    "plain": {},
    "bf16": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
    "fp16 sums": {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float16)},
    "by columns": {"shard_placement_fn": shard_by_columns},
    "accumulated": {},
    "no sync": {},
}


def compare_with_plain_fsdp():
    snr_by_variant = {}
    for name, options in VARIANTS.items():
        gradients = []
        for is_compressed in (False, True):
            model = shard_model(IrregularModel(), **options)
            state = (
                vcllm_comm.fsdp.register(model, bits=4, codec="quant") if is_compressed else None
            )
            for step in range(2 if name in ("accumulated", "no sync") else 1):
                model.set_requires_gradient_sync(step == 1 or name != "no sync")
                (100 * compute_batch_loss(model, step)).backward()
            gradients.append(gather_and_flatten(p.grad for p in model.parameters()))
        stats = state.stats()
        assert stats.compression_ratio > 3 and stats.exact_fallbacks == 0, name
        assert stats.steps == 1 + (name == "accumulated"), name
        snr_by_variant[name] = compute_snr_db(*gradients)
    return snr_by_variant


def test_gradients_match_plain_fsdp_within_quantisation_noise():
    for name, snr in run_ranks(compare_with_plain_fsdp, 3)[0].items():
        assert 18 < snr < 60, name


def train_and_count_bytes():
    outcomes = []
    for options in (None, *({"bits": 3, "codec": codec} for codec in CODECS)):
        model = shard_model(create_mlp(256))
        if options:
            vcllm_comm.fsdp.register(model, **options)
        optimizer = torch.optim.SGD(model.parameters(), 5.0)
        initial_bytes = read_bytes_at_barrier()
        for step in range(12):
            optimizer.zero_grad()
            loss = compute_batch_loss(model, step, 256)
            loss.backward()
            optimizer.step()
        outcomes.append((loss.item(), read_bytes_at_barrier() - initial_bytes))
    return outcomes


def test_training_matches_plain_fsdp_with_fewer_bytes(network_namespace):
    (reference_loss, reference_bytes), *by_codec = run_ranks(
        train_and_count_bytes, 2, isolated=True
    )[0]
    for final_loss, sent_bytes in by_codec:
        assert final_loss == pytest.approx(reference_loss, rel=0.005)
        assert reference_bytes > 1.8 * sent_bytes


def accumulate_gradients(codec):
    model = fully_shard(FixedGradientModel((96, 96), (97, 64)))
    state = vcllm_comm.fsdp.register(model, bits=2, codec=codec)
    sent = 0
    for step in range(10):
        gradients = [
            random_tensor(*p.shape, seed=7 * step + dist.get_rank()) for p in model.parameters()
        ]
        model(*gradients).backward()
        sent += flatten_tensors(gradients) / 2
    assert state.stats().compression_ratio > 12
    residuals = get_residuals(state)
    return (
        sent,
        gather_and_flatten(p.grad for p in model.parameters()),
        flatten_tensors(residuals[n] for n in sorted(residuals)),
    )


@parametrize_codec
def test_residuals_equal_the_compression_error(codec):
    sent, received, residuals = zip(*run_ranks(accumulate_gradients, 2, codec), strict=True)
    assert compute_snr_db(sum(sent), received[0]) < 30
    assert compute_snr_db(sum(sent), received[0] + sum(residuals)) > 100


def resume_training(codec):
    def create_job():
        model = shard_model(create_mlp())
        return model, vcllm_comm.fsdp.register(model, codec=codec)

    model, state = create_job()
    train_steps(model, range(3))
    weights = [p.detach().clone() for p in model.parameters()]
    file = io.BytesIO()
    torch.save(state.state_dict(), file)
    train_steps(model, range(3, 6))
    final_weights = [gather_and_flatten(model.parameters())]
    for should_load_state in (True, False):
        model, state = create_job()
        for parameter, saved in zip(model.parameters(), weights, strict=True):
            parameter.detach().copy_(saved)
        if should_load_state:
            state.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        train_steps(model, range(3, 6))
        assert state.stats().compression_ratio > 8
        final_weights.append(gather_and_flatten(model.parameters()))
    return final_weights


@parametrize_codec
def test_a_resumed_run_matches_bit_for_bit(codec):
    uninterrupted, resumed, without_state = run_ranks(resume_training, 2, codec)[0]
    assert torch.equal(uninterrupted, resumed) and not torch.equal(uninterrupted, without_state)


def overflow_in_one_shard(codec):
    model = fully_shard(FixedGradientModel((96, 96)))
    scaler = torch.amp.GradScaler("cpu")
    state = vcllm_comm.fsdp.register(model, grad_scaler=scaler, codec=codec)
    scaler.scale(model(random_tensor(96, 96))).backward()
    scaler.update(scaler.get_scale())
    initial_residuals = flatten_tensors(get_residuals(state).values())
    model.zero_grad()
    for micro_batch in range(3):
        gradient = random_tensor(96, 96, seed=micro_batch + 1)
        if (micro_batch, dist.get_rank()) == (1, 0):
            gradient[90, 0] = torch.inf
        scaler.scale(model(gradient)).backward()
    assert not gather_and_flatten(p.grad for p in model.parameters()).isfinite().all()
    assert initial_residuals.any() and torch.equal(
        flatten_tensors(get_residuals(state).values()), initial_residuals
    )


@parametrize_codec
def test_overflow_leaves_residuals_unchanged_on_every_rank(codec):
    run_ranks(overflow_in_one_shard, 2, codec)


def receive_corrupt_packet(codec):
    model = shard_model(create_mlp())
    vcllm_comm.fsdp.register(model, codec=codec)
    train_steps(model, [0])
    with (
        inject_on_rank(1, corrupt_received_packet()),
        pytest.raises(ExchangeError, match=r"rank 1: .*checksum"),
    ):
        train_steps(model, [1])


@parametrize_codec
def test_corrupt_packet_raises_on_every_rank(codec):
    run_ranks(receive_corrupt_packet, 2, codec)


def unfreeze_under_checkpointing(codec):
    gradients = []
    for is_compressed in (False, True):
        model = create_mlp()
        model[2].requires_grad_(False)
        for index in (0, 2, 4):
            model[index] = fully_shard(checkpoint_wrapper(model[index]))
        fully_shard(model)
        if is_compressed:
            state = vcllm_comm.fsdp.register(model, bits=4, codec=codec, exclude=["0.weight"])
        compute_batch_loss(model, 0).backward()
        model.requires_grad_(True).zero_grad()
        compute_batch_loss(model, 1).backward()
        gradients.append([gather_and_flatten([model[index].weight.grad]) for index in (0, 2)])
    (excluded, unfrozen), (expected_excluded, expected_unfrozen) = reversed(gradients)
    torch.testing.assert_close(excluded, expected_excluded)
    assert (
        15 < compute_snr_db(expected_unfrozen, unfrozen) < 60
        and state.stats().compression_ratio > 2
    )


@parametrize_codec
def test_exclude_and_unfreezing_work_under_activation_checkpointing(codec):
    run_ranks(unfreeze_under_checkpointing, 2, codec)


def check_unsupported_setups():
    register = vcllm_comm.fsdp.register
    with pytest.raises(TypeError, match="shard it with fully_shard"):
        register(create_mlp())
    model = shard_model(IrregularModel())
    with pytest.raises(ConfigError, match="bits differs"):
        register(model, bits=2 + dist.get_rank())
    state = register(model, exclude=["first.*"])
    layers = {name.rpartition(".")[0] for name in state.stats().layers}
    assert layers == {"last", "rest.a", "rest.b", "rest.unused"}
    with pytest.raises(ConfigError, match="registered already"):
        register(model)
    with pytest.raises(ConfigError, match=r"which FSDP cannot take\. Set sparse=False"):
        register(fully_shard(nn.Embedding(99, 96, sparse=True)))


def test_unsupported_setups_raise():
    run_ranks(check_unsupported_setups, 2)


class BranchingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(96, width) for width in (96, 200))

    def forward(self, branch):
        return self.branches[branch](random_tensor(4, 96)).sum()


def take_different_branches(has_tags):
    """Without tags, as on NCCL, only the first step is checked before its packets are sent."""
    model = fully_shard(BranchingModel())
    vcllm_comm.fsdp.register(model, codec="quant")
    with mock.patch.object(Channel, "has_tags", has_tags):
        if has_tags:
            model(0).backward()
        with pytest.raises(vcllm_comm.ExchangeError, match="use the same parameters") as raised:
            model(dist.get_rank()).backward()
    return str(raised.value)


@pytest.mark.parametrize("has_tags", [True, False], ids=["gloo", "as on NCCL"])
def test_error_names_parameters_that_differ_between_ranks(has_tags):
    for rank, message in enumerate(run_ranks(take_different_branches, 2, has_tags)):
        assert f"branches.{rank}.weight" in message
