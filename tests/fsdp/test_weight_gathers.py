"""`weight_bits` under FSDP2, and the statistics that count weight gathers."""

import logging
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import Shard

from fsdp_helpers import IrregularModel, gather_and_flatten, shard_model
from helpers import (
    CODECS,
    all_equal,
    compute_batch_loss,
    compute_snr_db,
    create_mlp,
    gather_full_tensor,
    parametrize_codec,
    random_tensor,
    record_weights,
    train_steps,
)
from support.faults import fail_encoder, inject_on_rank, zero_decoder_output
from support.ranks import read_bytes_at_barrier, run_ranks
from vcllm_comm import ExchangeError
from vcllm_comm.fsdp import register
from vcllm_comm.methods.every_step import reducer, weight_gathers

VARIANTS = {
    "plain": {},
    "bf16": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
    "by columns": {"shard_placement_fn": lambda p: Shard(1) if p.shape[1:] == (96,) else None},
}


def record_gathered_weights(codec):
    forward_weights = []
    for name, options in VARIANTS.items():
        model, reference = shard_model(IrregularModel(), **options), IrregularModel()
        register(model, bits=4, weight_bits=6, codec=codec, exclude=["first.*"])
        layers = {"last": model.last, "first": model.first, "rest.frozen": model.rest["frozen"]}
        recorded_weights = {key: record_weights(layer) for key, layer in layers.items()}
        compute_batch_loss(model, 0).backward()
        for key, ((forward, bias), (backward, _)) in recorded_weights.items():
            reference_layer = reference.get_submodule(key)
            assert torch.equal(forward, backward) and torch.equal(
                bias, reference_layer.bias.to(bias)
            ), name
            snr = compute_snr_db(reference_layer.weight.to(bias), forward)
            assert snr == float("inf") if key == "first" else 26 < snr < 45, (name, key, snr)
            forward_weights.append(forward.flatten())
        for key, value in model.state_dict().items():
            assert torch.equal(gather_full_tensor(value), reference.state_dict()[key]), name
        with torch.no_grad():
            model.eval()(random_tensor(4, 96))
        assert torch.equal(
            recorded_weights["last"][-1][0], reference.last.weight.to(bias).float()
        ), name
    return torch.cat(forward_weights)


@parametrize_codec
def test_gathered_weights_match_across_ranks_and_passes_and_shards_are_unchanged(codec):
    assert all_equal(run_ranks(record_gathered_weights, 3, codec))


def train_and_count_bytes():
    outcomes = []
    for options in (None, {"codec": "quant"}, *({"weight_bits": 6, "codec": c} for c in CODECS)):
        model = shard_model(create_mlp(256))
        model[2].requires_grad_(False)
        state = register(model, **options) if options else None
        optimizer = torch.optim.SGD(model.parameters(), 5.0)
        initial_bytes = read_bytes_at_barrier()
        with mock.patch.object(logging.getLogger("vcllm_comm"), "warning") as warning:
            for step in range(8):
                optimizer.zero_grad()
                loss = compute_batch_loss(model, step, 256)
                loss.backward()
                optimizer.step()
        warnings = [call.args[0] % call.args[1:] for call in warning.mock_calls]
        sent_bytes = read_bytes_at_barrier() - initial_bytes
        outcomes.append((loss.item(), sent_bytes, state.stats() if state else None, warnings))
    return outcomes


def test_overall_ratio_matches_network_bytes_and_uncompressed_gathers_warn(network_namespace):
    (reference_loss, reference_bytes, *_), without_weight_bits, *with_weight_bits = run_ranks(
        train_and_count_bytes, 2, isolated=True
    )[0]
    for loss, sent_bytes, stats, _ in (without_weight_bits, *with_weight_bits):
        assert loss == pytest.approx(reference_loss, rel=0.01)
        assert stats.overall_ratio == pytest.approx(reference_bytes / sent_bytes, rel=0.08)
        assert repr(stats).startswith("Stats(overall_ratio=")
    _, _, stats, warnings = without_weight_bits
    assert stats.overall_ratio < 2 < 12 < stats.compression_ratio
    assert len(warnings) == 1 and "weight_bits=6" in warnings[0]
    assert all(
        reference_bytes > 5 * sent_bytes and not warnings
        for _, sent_bytes, _, warnings in with_weight_bits
    )


def inject_faults():
    for fault, expected_message in (
        (zero_decoder_output, "other values"),
        (fail_encoder, "EngineError"),
    ):
        model = shard_model(create_mlp())
        register(model, weight_bits=6, codec="quant")
        with inject_on_rank(1, fault("quant")):
            loss = compute_batch_loss(model, 0)
        with pytest.raises(ExchangeError, match=f"rank 1: .*{expected_message}"):
            loss.backward()

    model = shard_model(create_mlp())
    register(model, weight_bits=6, codec="quant")
    with (
        mock.patch.object(reducer, "_MAX_UNCHECKED_GATHERS", 4),
        inject_on_rank(1, zero_decoder_output("quant")),
        pytest.raises(ExchangeError, match="other values"),
    ):
        for step in range(2):
            compute_batch_loss(model, step)


def test_a_fault_in_a_gather_is_raised_on_every_rank_before_the_weights_change():
    run_ranks(inject_faults, 2)


def gather_only_in_backward():
    model = shard_model(create_mlp())
    register(model, weight_bits=6, codec="quant")
    recorded_weights = record_weights(model[2])
    with mock.patch.object(weight_gathers, "is_in_backward", return_value=True):
        train_steps(model, range(2), torch.optim.SGD(model.parameters(), 50.0))
        current_weight = gather_full_tensor(model[2].weight)
        compute_batch_loss(model, 2)
    return compute_snr_db(current_weight, recorded_weights[0][0]), compute_snr_db(
        current_weight, recorded_weights[-1][0]
    )


def test_packets_from_an_earlier_step_are_never_used():
    for stale_snr, current_snr in run_ranks(gather_only_in_backward, 2):
        assert stale_snr < 20 and current_snr > 26


def reshard_within_subgroups():
    model = create_mlp(128)
    for module in (model[2], model):
        fully_shard(module, reshard_after_forward=2)
    state = register(model, weight_bits=6, codec="quant")
    recorded_weights = record_weights(model[2])
    compute_batch_loss(model, 0, 128).backward()
    assert torch.equal(recorded_weights[0][0], recorded_weights[1][0]) and not torch.equal(
        recorded_weights[0][0], create_mlp(128)[2].weight
    )
    assert state.stats().other_bytes_sent > 0 and state.stats().compression_ratio > 4
    return gather_and_flatten(p.grad for p in model.parameters())


def test_backward_gather_within_subgroup_has_forward_weights():
    assert all_equal(run_ranks(reshard_within_subgroups, 4))


def evaluate_through_entry_points():
    reference, model = create_mlp(), create_mlp()
    for layer in model[::2]:
        fully_shard(layer)

    def predict(inputs):
        return nn.Sequential.forward(model, inputs)

    model.predict = predict
    register_fsdp_forward_method(fully_shard(model), "predict")
    state = register(model, codec="quant", weight_bits=4)
    inputs = random_tensor(8, 96)

    def is_lossy(entry_point):
        return not torch.equal(entry_point(inputs), reference(inputs))

    for entry_point in (model, model.predict):
        assert is_lossy(entry_point)
        entry_point(inputs).sum().backward()
        assert not is_lossy(torch.no_grad()(entry_point)) and not is_lossy(
            torch.inference_mode()(entry_point)
        )
        model.eval()
        assert not is_lossy(entry_point)
        model.train()
    # A script may train in evaluation mode, which is detected at its first backward pass.
    model.eval()(inputs).sum().backward()
    assert is_lossy(model) and not is_lossy(torch.no_grad()(model))
    assert state.stats().compression_ratio > 2


def test_evaluation_is_lossless_through_every_entry_point():
    run_ranks(evaluate_through_entry_points, 2)
