"""Under DeepSpeed, masked and non-finite entries are preserved, and evaluation is never lossy."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deepspeed_helpers import (
    ACCUMULATION,
    BF16,
    FP32_ACCUMULATION,
    VIDEO,
    DeepSpeedResults,
    Model,
    build_engine,
    create_batch,
    create_zero_config,
    gather_weights,
    train_engine,
)
from helpers import compute_snr_db, flatten_tensors, random_tensor
from vcllm_comm.deepspeed import weight_deltas
from vcllm_comm.methods.every_step.optimizers import MUON_BITS

OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
# ZeRO-3 comes last, since it patches PyTorch for the rest of the process.
SETTINGS = {
    "ZeRO-0": create_zero_config(0),
    "ZeRO-0, bf16": create_zero_config(0) | BF16,
    "VcllmAdam": {"optimizer": {"type": "VcllmAdam", "params": {}}},
    "ZeRO-1": create_zero_config(1),
    "ZeRO-1, fp32 sums": create_zero_config(1) | BF16 | FP32_ACCUMULATION,
    "ZeRO-2": create_zero_config(2, reduce_bucket_size=15_000, round_robin_gradients=True),
    "ZeRO-2, offload": create_zero_config(2, **OFFLOAD),
    "ZeRO-3": create_zero_config(3),
    "ZeRO-3, offload": create_zero_config(3, **OFFLOAD),
}


def train_pruned_model(settings, block):
    model = Model()
    masks = [random_tensor(*p.shape) > 0 for p in model.parameters()]
    for parameter, mask in zip(model.parameters(), masks, strict=True):
        if parameter.requires_grad:
            parameter.register_hook(mask.mul)
    engine = build_engine(settings | ACCUMULATION, block, model)
    before = gather_weights(engine)
    train_engine(engine, range(3))
    has_moved = gather_weights(engine) != before
    mask = flatten_tensors(masks).bool()
    assert not has_moved[~mask].any() and has_moved[mask].float().mean() > 0.4
    return engine.vcllm.stats().compression_ratio


def overflow_one_entry(stage):
    from deepspeed.utils import safe_get_full_grad

    engine = build_engine(create_zero_config(stage), {})
    gradient_offset = torch.zeros(131, 131)
    gradient_offset[100, 7] = math.nan if dist.get_rank() else 0
    engine.module.middle.weight.register_hook(gradient_offset.add)
    engine.backward(engine(create_batch(engine, 0)))
    return (~safe_get_full_grad(engine.module.middle.weight).isfinite()).nonzero().tolist()


def check_evaluation(stage):
    from deepspeed.utils import safe_get_full_fp32_param

    engine = build_engine(create_zero_config(stage), {"weight_bits": 2})
    reference = Model()
    evaluators = {
        "no_grad": lambda model, inputs: torch.no_grad()(model)(inputs),
        "eval": lambda model, inputs: model.eval()(inputs),
        "submodule": lambda model, inputs: torch.no_grad()(model.first)(inputs),
    }
    if stage < 3:
        evaluators["state_dict"] = lambda model, _: flatten_tensors(model.state_dict().values())
    for step, (name, evaluator) in enumerate(evaluators.items()):
        engine.module.train()
        train_engine(engine, [step])
        for parameter, reference_parameter in zip(
            engine.module.parameters(), reference.parameters(), strict=True
        ):
            if parameter.requires_grad:
                reference_parameter.data = safe_get_full_fp32_param(parameter)
        assert (
            compute_snr_db(
                *(evaluator(model, create_batch(engine, 9)) for model in (reference, engine.module))
            )
            > 110
        ), name
    return engine.vcllm.stats().compression_ratio


def save_on_one_rank():
    with mock.patch.object(weight_deltas, "_TIMEOUT_SECONDS", 0.1):
        engine = build_engine(create_zero_config(2), {"weight_bits": 2})
    train_engine(engine, [0])
    if dist.get_rank() == 1:
        with pytest.warns(UserWarning, match="synchronize"):
            engine.module.state_dict()
    train_engine(engine, [1])
    return gather_weights(engine)


def get_default_muon_bits():
    muon = {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}}
    engine = build_engine(create_zero_config(2, reduce_scatter=False) | muon, {})
    train_engine(engine, [0])
    return engine.vcllm.stats().bits_per_value


@pytest.fixture(scope="module")
def outcomes():
    cases = {"one rank": (save_on_one_rank,), "muon": (get_default_muon_bits,)}
    cases |= {
        name: (train_pruned_model, settings, VIDEO if "sums" in name else {})
        for name, settings in SETTINGS.items()
    }
    cases |= {("overflow", stage): (overflow_one_entry, stage) for stage in range(4)}
    cases |= {("evaluate", stage): (check_evaluation, stage) for stage in (2, 3)}
    return DeepSpeedResults(cases)


@pytest.mark.parametrize("name", SETTINGS)
def test_pruned_weights_do_not_change(outcomes, name):
    assert min(outcomes[name]) > 6


@pytest.mark.parametrize("stage", range(4))
def test_non_finite_entry_does_not_spread(outcomes, stage):
    assert outcomes["overflow", stage] == 2 * [[[100, 7]]]


@pytest.mark.parametrize("stage", [2, 3])
def test_every_form_of_evaluation_uses_the_master_weights(outcomes, stage):
    assert min(outcomes["evaluate", stage]) > 6


def test_saving_on_one_rank_warns_and_training_continues(outcomes):
    assert torch.equal(*outcomes["one rank"])


def test_muon_gets_more_bits_by_default(outcomes):
    assert outcomes["muon"] == pytest.approx([MUON_BITS] * 2, abs=0.1)
