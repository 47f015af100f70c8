"""Experts, Muon, hpZ and ZeRO-3's weight gathers, compared with unpatched DeepSpeed."""

import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed_helpers import (
    ACCUMULATION,
    BF16,
    FP32_ACCUMULATION,
    WIDTH,
    DeepSpeedResults,
    Model,
    build_engine,
    create_batch,
    create_zero_config,
    gather_weights,
    train_engine,
)
from helpers import CODECS, all_equal, compute_snr_db, flatten_tensors, record_weights
from support.ranks import read_bytes_at_barrier
from vcllm_comm.deepspeed import internals

QUANT = {"codec": "quant", "bits": 4}


def measure_weight_change(engine, steps=range(3), **options):
    start = gather_weights(engine)
    train_engine(engine, steps, **options)
    return gather_weights(engine) - start


class RoutedModel(Model):
    """Each rank uses a different expert. `use_all_experts` gives the idle one a zero gradient."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH + 30 * i) for i in range(2))

    def forward(self, inputs, use_all_experts=False):
        active, idle = (self.experts[(dist.get_rank() + i) % 2] for i in range(2))
        loss = super().forward(inputs) + active(inputs).float().square().mean()
        return loss + 0 * idle(inputs).float().sum() if use_all_experts else loss


def use_different_experts(stage, settings):
    """Unpatched ZeRO-1 and 2 mismatch these ranks' buckets, so ZeRO-0 is the reference."""
    expected = measure_weight_change(
        build_engine(create_zero_config(0) | settings, None, RoutedModel()), use_all_experts=True
    )
    engine = build_engine(
        create_zero_config(stage, reduce_bucket_size=20_000) | settings, QUANT, RoutedModel()
    )
    actual = measure_weight_change(engine)
    assert 18 < compute_snr_db(expected, actual) < 60 and engine.vcllm.stats().compression_ratio > 3
    return actual


class RecomputedModel(Model):
    def forward(self, inputs):
        hidden = checkpoint(self.middle, self.first(inputs).tanh(), use_reentrant=True)
        return self.last(hidden).square().mean()


def train_with_recomputation():
    expected = measure_weight_change(build_engine(create_zero_config(2), None, RecomputedModel()))
    engine = build_engine(create_zero_config(2), QUANT, RecomputedModel())
    actual = measure_weight_change(engine)
    value_count = sum(p.numel() for p in engine.module.parameters() if p.requires_grad)
    assert compute_snr_db(expected, actual) > 18
    assert engine.vcllm.stats().uncompressed_bytes == pytest.approx(3 * 2 * value_count, rel=0.01)
    return actual


def get_fp32_mean(stage):
    """The mean of 1 and 1 + 1/128 is not representable in bfloat16."""
    from deepspeed.utils import safe_get_full_grad

    settings = (
        create_zero_config(stage) | BF16 | FP32_ACCUMULATION | {"communication_data_type": "fp32"}
    )
    engine = build_engine(settings, {"exclude": ["*.bias"]})
    engine.module.last.bias.register_hook(
        lambda grad: torch.full_like(grad, 1 + dist.get_rank() / 128)
    )
    engine.backward(engine(create_batch(engine, 0)))
    return safe_get_full_grad(engine.module.last.bias).unique().tolist()


@torch.compiler.set_stance("force_eager")  # DeepSpeed would spend minutes compiling.
def use_muon(stage):
    settings = create_zero_config(stage, reduce_scatter=False) | {
        "optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}
    }
    baseline, uncompressed = (
        measure_weight_change(build_engine(settings, block), [0])
        for block in (None, {"start_step": 9})
    )
    engine = build_engine(settings, QUANT)
    actual = measure_weight_change(engine, [0])
    assert compute_snr_db(baseline, uncompressed) > 25 and compute_snr_db(baseline, actual) > 3
    assert train_engine(engine, [1]) > train_engine(engine, range(2, 9))
    assert engine.vcllm.stats().compression_ratio > 4
    return actual


def check_weight_gathers(codec, options):
    engine = build_engine(create_zero_config(3, **options), {"weight_bits": 6, "codec": codec})
    expected = Model()
    recorded = {name: record_weights(getattr(engine.module, name)) for name in ("middle", "frozen")}
    assert torch.equal(gather_weights(engine), flatten_tensors(expected.parameters()))
    train_engine(engine, range(3))
    for name, records in recorded.items():
        assert len(records) == 6 and all(
            torch.equal(records[i][0], records[i + 1][0]) for i in (0, 2, 4)
        )
        assert 26 < compute_snr_db(getattr(expected, name).weight, records[0][0]) < 45
        assert torch.equal(records[0][1], getattr(expected, name).bias)
    # Each step regroups the parameters, until DeepSpeed has traced one.
    assert all_equal([weight for weight, _ in recorded["frozen"]])
    engine.eval()
    with torch.no_grad():
        engine(create_batch(engine, 0))
    assert torch.equal(recorded["frozen"][-1][0], expected.frozen.weight)
    assert engine.vcllm.stats().compression_ratio > 4
    return flatten_tensors(weight for weight, _ in recorded["middle"])


def count_traffic(stage):
    results = []
    for block in (None, {"codec": "quant"}, {"codec": "quant", "weight_bits": 6}):
        engine = build_engine(create_zero_config(stage), block)
        before = read_bytes_at_barrier()
        with mock.patch.object(logging.getLogger("vcllm_comm"), "warning") as warning:
            train_engine(engine, range(4))
        messages = [call.args[0] % call.args[1:] for call in warning.mock_calls]
        results.append((read_bytes_at_barrier() - before, block and engine.vcllm.stats(), messages))
    return results


def is_gather_group_reused():
    engine = build_engine(create_zero_config(3), QUANT)
    with mock.patch.object(dist, "get_backend", return_value="nccl"):
        return internals.get_reduction_group(engine) is engine.module.first.weight.ds_process_group


UNEVEN = {"1": (1, {}), "2": (2, {}), "1, bf16": (1, BF16), "2, accumulation": (2, ACCUMULATION)}
GATHERS = {"h264": {}, "quant": {"stage3_max_reuse_distance": 0}}


@pytest.fixture(scope="module")
def outcomes(network_namespace):
    cases = {f"uneven {name}": (use_different_experts, *case) for name, case in UNEVEN.items()}
    cases["recompute"] = (train_with_recomputation,)
    for stage in range(4):
        cases[f"muon {stage}"] = (use_muon, stage)
        if stage > 1:
            cases[f"fp32 {stage}"] = (get_fp32_mean, stage)
            cases[f"traffic {stage}"] = (count_traffic, stage)
    cases |= {f"gathers {codec}": (check_weight_gathers, codec, GATHERS[codec]) for codec in CODECS}
    return DeepSpeedResults(cases | {"group": (is_gather_group_reused,)}, isolated=True)


@pytest.mark.parametrize("name", [*(f"uneven {name}" for name in UNEVEN), "recompute"])
def test_ranks_may_use_different_parameters_under_zero(outcomes, name):
    assert all_equal(outcomes[name])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_mean_in_fp32_is_not_rounded_to_bf16(outcomes, stage):
    assert outcomes[f"fp32 {stage}"] == [[1 + 1 / 256]] * 2


@pytest.mark.parametrize("stage", range(4))
def test_muon_receives_full_matrices(outcomes, stage):
    assert all_equal(outcomes[f"muon {stage}"])


@pytest.mark.parametrize("codec", CODECS)
def test_all_ranks_and_both_passes_see_the_same_gathered_weights(outcomes, codec):
    assert all_equal(outcomes[f"gathers {codec}"])


@pytest.mark.parametrize("stage", [2, 3])
def test_overall_ratio_matches_interface_bytes_and_uncompressed_weights_warn(outcomes, stage):
    (baseline, _, _), gradients_only, with_weight_bits = outcomes[f"traffic {stage}"][0]
    assert gradients_only[1].overall_ratio == pytest.approx(baseline / gradients_only[0], rel=0.1)
    assert with_weight_bits[1].overall_ratio == pytest.approx(
        baseline / with_weight_bits[0], rel=0.25
    )
    assert (
        len(gradients_only[2]) == 1
        and "weight_bits" in gradients_only[2][0]
        and not with_weight_bits[2]
    )
    assert with_weight_bits[0] < gradients_only[0] / 2


def test_on_nccl_zero_3_shares_the_communicator_of_its_gathers(outcomes):
    assert outcomes["group"] == [True, True]


class MoeModel(Model):
    def __init__(self, expert_parallel_size):
        from deepspeed.moe.layer import MoE

        super().__init__()
        expert = nn.Linear(WIDTH, WIDTH)
        self.mixture = MoE(WIDTH, expert, 4, expert_parallel_size, capacity_factor=4, use_rts=False)

    def forward(self, inputs):
        return super().forward(inputs + 4 * self.mixture(inputs)[0])


def build_moe_engine(settings, block, expert_parallel_size):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    model = MoeModel(expert_parallel_size)
    groups = split({"params": [p for p in model.parameters() if p.requires_grad], "name": "all"})
    return build_engine(settings, block, model, optimizer=torch.optim.SGD(groups, lr=1.0))


def train_moe(stage, block, expert_parallel_size, directory):
    def flatten_experts(engine):
        return flatten_tensors(engine.module.mixture.deepspeed_moe.experts.parameters())

    results = []
    for engine_block in (None, QUANT | block):
        engine = build_moe_engine(create_zero_config(stage), engine_block, expert_parallel_size)
        start = flatten_experts(engine)
        results.append((measure_weight_change(engine, range(2)), flatten_experts(engine) - start))
    assert all(15 < compute_snr_db(*pair) < 60 for pair in zip(*results, strict=True))
    stats = engine.vcllm.stats()
    assert any("experts" in name for name in stats.layers) == (expert_parallel_size < 4)
    assert stats.steps == 2 and stats.compression_ratio > 3
    if block:
        engine.save_checkpoint(directory)
        resumed = build_moe_engine(create_zero_config(stage), QUANT | block, expert_parallel_size)
        resumed.load_checkpoint(directory)
        assert resumed.vcllm.stats().carried_error == pytest.approx(stats.carried_error)
    return flatten_experts(engine)


def use_hpz():
    settings = create_zero_config(3, zero_hpz_partition_size=2, stage3_max_reuse_distance=0)
    expected = measure_weight_change(build_engine(settings))
    engine = build_engine(settings, QUANT | {"weight_bits": 8})
    recorded = record_weights(engine.module.middle)
    actual = measure_weight_change(engine)
    assert (
        torch.equal(recorded[-2][0], recorded[-1][0]) and 18 < compute_snr_db(expected, actual) < 60
    )
    assert engine.vcllm.stats().other_bytes_sent > 0 and engine.vcllm.stats().compression_ratio > 3
    return actual


def test_deepspeeds_moe_and_hpz_on_four_ranks(tmp_path):
    mixtures = [(0, {}, 2), (2, {"weight_bits": 6}, 2), (1, {}, 4)]
    cases = {stage: (train_moe, stage, *rest, tmp_path) for stage, *rest in mixtures}
    outcomes = DeepSpeedResults(cases | {"hpZ": (use_hpz,)}, 4)
    for stage, _, expert_parallel_size in mixtures:
        by_rank = outcomes[stage]
        assert all_equal(by_rank[::expert_parallel_size]) and not all_equal(by_rank[:2])
    assert all_equal(outcomes["hpZ"])
