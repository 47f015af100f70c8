"""Gradients and weights at each ZeRO stage, against unpatched DeepSpeed on the same batches."""

import pytest
import torch
import torch.distributed as dist

from deepspeed_helpers import (
    ACCUMULATION,
    BF16,
    FP16,
    FP32_ACCUMULATION,
    UNSCALED_FP16,
    VIDEO,
    WIDTH,
    DeepSpeedResults,
    Model,
    build_engine,
    create_batch,
    create_zero_config,
    flatten_residuals,
    gather_weights,
    get_residuals_by_name,
    train_engine,
)
from helpers import CODECS, all_equal, compute_snr_db, flatten_tensors, use_small_rounds
from support.ranks import read_bytes_at_barrier

CLIPPING = {"gradient_clipping": 0.05}
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
WEIGHT_BITS = {"weight_bits": 4}
STEPS = range(4)


def train_default(engine):
    train_engine(engine, STEPS)


def train_with_unused_layer(engine):
    for step in STEPS:
        train_engine(engine, [step], skip_middle=step % 2)


def train_with_loss_backward(engine):
    for step in STEPS:
        engine(create_batch(engine, step)).backward()
        engine.step()


def train_coalesced(engine):
    for step in STEPS:
        with engine.coalesce_grad_reduction():
            for micro in range(2):
                engine.backward(engine(create_batch(engine, 2 * step + micro)))
        engine.step()


def create_stage_cases(stage):
    """Map each case name to its DeepSpeed config, extra block settings and training loop."""
    fp16 = FP16 if stage else UNSCALED_FP16
    cases = {
        "fp32": (create_zero_config(stage), {}, train_default),
        "bf16, accumulation, clipping": (
            create_zero_config(stage) | BF16 | ACCUMULATION | CLIPPING,
            {},
            train_default,
        ),
        "fp16, accumulation": (create_zero_config(stage) | fp16 | ACCUMULATION, {}, train_default),
        "autocast": (create_zero_config(stage) | AUTOCAST, {}, train_default),
        "fp32 on the wire": (
            create_zero_config(stage) | BF16 | {"communication_data_type": "fp32"},
            {},
            train_default,
        ),
        "unmanaged accumulation": (
            create_zero_config(stage) | {"managed_gradient_accumulation": False},
            {},
            train_default,
        ),
        "an unused layer": (create_zero_config(stage), {}, train_with_unused_layer),
        "int4": (
            create_zero_config(stage) | fp16 | ACCUMULATION,
            {"state_dtype": "int4"},
            train_default,
        ),
        "no feedback": (create_zero_config(stage), {"error_feedback": False}, train_default),
    }
    if stage < 2:
        cases["predivide"] = (
            create_zero_config(stage) | {"gradient_predivide_factor": 4.0},
            {},
            train_default,
        )
    if stage:
        cases |= {
            "fp32 sums": (
                create_zero_config(stage) | BF16 | FP32_ACCUMULATION | ACCUMULATION | CLIPPING,
                {},
                train_default,
            ),
            "overlap, buckets": (
                create_zero_config(stage, overlap_comm=True, reduce_bucket_size=15_000),
                {},
                train_default,
            ),
            "no reduce_scatter": (
                create_zero_config(stage, reduce_scatter=False),
                {},
                train_default,
            ),
            "offload": (
                create_zero_config(stage, **OFFLOAD) | BF16 | ACCUMULATION,
                {},
                train_default,
            ),
            "loss.backward": (create_zero_config(stage), {}, train_with_loss_backward),
            "coalesced": (create_zero_config(stage), {}, train_coalesced),
        }
    if stage in (1, 2):
        cases |= {
            "shards": (
                create_zero_config(stage, round_robin_gradients=True),
                WEIGHT_BITS,
                train_default,
            ),
            "shards, fp16": (
                create_zero_config(stage) | FP16 | CLIPPING,
                WEIGHT_BITS,
                train_default,
            ),
            "shards, fp32 sums": (
                create_zero_config(stage) | BF16 | FP32_ACCUMULATION,
                WEIGHT_BITS,
                train_default,
            ),
            "shards, offload": (
                create_zero_config(stage, **OFFLOAD) | BF16,
                WEIGHT_BITS,
                train_default,
            ),
        }
    if stage == 3:
        cases["gathers, bf16"] = (
            create_zero_config(3) | BF16 | ACCUMULATION,
            {"weight_bits": 8},
            train_default,
        )
        cases["gathers, autocast"] = (
            create_zero_config(3) | AUTOCAST,
            {"weight_bits": 8},
            train_default,
        )
        offload = OFFLOAD | {"offload_param": {"device": "cpu", "pin_memory": False}}
        cases["parameter offload"] = (create_zero_config(3, **offload), {}, train_default)
        cases["no contiguous_gradients"] = (
            create_zero_config(3, contiguous_gradients=False),
            {},
            train_default,
        )
    for name in ("fp32", "bf16, accumulation, clipping", "overlap, buckets", "shards, fp16"):
        if name in cases:
            settings, block, loop = cases[name]
            cases[f"{name}, video"] = (settings, block | VIDEO, loop)
    return {f"ZeRO-{stage}, {name}": case for name, case in cases.items()}


# ZeRO-3 comes last, since it patches PyTorch for the rest of the process.
SETTINGS = {name: case for stage in range(4) for name, case in create_stage_cases(stage).items()}


def compare_with_baseline(settings, block, loop):
    results = {}
    for label, engine_block in (("baseline", None), ("compressed", {"bits": 4} | block)):
        engine = build_engine(settings, engine_block)
        start = gather_weights(engine)
        before = read_bytes_at_barrier()
        loop(engine)
        results[f"{label} bytes"] = read_bytes_at_barrier() - before
        results[label] = gather_weights(engine) - start
    return results | {"stats": engine.vcllm.stats()}


def overflow_on_one_rank(stage):
    block = {"bits": 2} | (VIDEO if stage % 2 else {})
    fp16 = FP16 if stage else UNSCALED_FP16
    engine = build_engine(
        create_zero_config(stage, reduce_bucket_size=15_000) | fp16 | ACCUMULATION, block
    )
    train_engine(engine, range(2))
    previous_weights = gather_weights(engine)
    previous_residuals = flatten_residuals(engine)
    previous_rate_biases = dict(engine.vcllm._reducer.steps.rate_biases)
    # Backward reaches the first layer last, so the other layers are compressed by then.
    for factor in (1, torch.inf if dist.get_rank() else 1):
        hook = engine.module.first.weight.register_hook(lambda grad, factor=factor: grad * factor)
        engine.backward(engine(create_batch(engine, 9)))
        engine.step()
        hook.remove()
    assert engine.skipped_steps == 1
    assert torch.equal(gather_weights(engine), previous_weights)
    assert torch.equal(flatten_residuals(engine), previous_residuals)
    assert engine.vcllm._reducer.steps.rate_biases == previous_rate_biases
    train_engine(engine, [3])
    unscaled = build_engine(create_zero_config(stage) | ACCUMULATION, block)
    train_engine(unscaled, range(3))
    return engine.skipped_steps, (
        flatten_residuals(engine).norm() / flatten_residuals(unscaled).norm()
    ).item()


def train_past_start_step(stage):
    block = {"start_step": 2, "exclude": ["middle.*"]} | (WEIGHT_BITS if stage in (1, 2) else {})
    baseline, compressed = (
        build_engine(create_zero_config(stage) | ACCUMULATION, engine_block)
        for engine_block in (None, block)
    )
    ratios = []
    for step in range(3):
        for engine in (baseline, compressed):
            train_engine(engine, [step])
        ratios.append(compute_snr_db(gather_weights(baseline), gather_weights(compressed)))
    return ratios, sorted(get_residuals_by_name(compressed))


def measure_weight_lag():
    from deepspeed.utils import safe_get_full_fp32_param

    engines = [
        build_engine(create_zero_config(2), {"bits": 4} | block)
        for block in ({}, {"weight_bits": 1})
    ]
    for engine in engines:
        train_engine(engine, [0])
    trainable = [[p for p in engine.module.parameters() if p.requires_grad] for engine in engines]
    masters = [
        flatten_tensors(map(safe_get_full_fp32_param, parameters)) for parameters in trainable
    ]
    lags = []
    for group in engines[1].optimizer.param_groups:
        group["lr"] = 0
    for step in range(1, 9):
        master = flatten_tensors(map(safe_get_full_fp32_param, trainable[1]))
        lags.append((master - flatten_tensors(trainable[1])).norm().item())
        train_engine(engines[1], [step])
    return masters, lags


def train_with_zero_init():
    import deepspeed

    with deepspeed.zero.Init(
        config_dict_or_path=create_zero_config(3) | {"train_batch_size": 2}, dtype=torch.float32
    ):
        model = Model()
    engine = build_engine(create_zero_config(3), {"bits": 4}, model)
    return (
        train_engine(engine, [0]),
        train_engine(engine, range(1, 12)),
        engine.vcllm.stats().compression_ratio,
    )


def unfreeze_without_zero():
    engine = build_engine(create_zero_config(0), {"bits": 4})
    train_engine(engine, [0])
    frozen = engine.module.frozen.requires_grad_(True)
    engine.backward(engine(create_batch(engine, 1)))
    return frozen.weight.grad.clone(), engine.vcllm.stats().layers["frozen.weight"].carried_error


class SparseEmbeddingModel(Model):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, WIDTH, sparse=True)

    def forward(self, inputs):
        return super().forward(inputs + self.table(torch.arange(2 + dist.get_rank())).mean(0))


def reduce_sparse_without_zero():
    gradients = []
    for block in (None, {}):
        engine = build_engine(create_zero_config(0), block, SparseEmbeddingModel())
        engine.backward(engine(create_batch(engine, 0)))
        gradients.append(engine.module.table.weight.grad.to_dense())
    return gradients, engine.vcllm.stats().compression_ratio


def create_cases_per_stage(function):
    return {f"{function.__name__} {stage}": (function, stage) for stage in range(4)}


@pytest.fixture(scope="module")
def outcomes(network_namespace):
    cases = {name: (compare_with_baseline, *case) for name, case in SETTINGS.items()}
    cases = {"master": (measure_weight_lag,)} | cases
    cases |= {"unfreeze": (unfreeze_without_zero,), "sparse": (reduce_sparse_without_zero,)}
    cases |= create_cases_per_stage(overflow_on_one_rank) | create_cases_per_stage(
        train_past_start_step
    )
    return DeepSpeedResults(cases | {"zero.Init": (train_with_zero_init,)}, isolated=True)


@pytest.mark.parametrize("name", SETTINGS)
def test_training_matches_baseline_with_fewer_bytes(outcomes, name):
    results = outcomes[name]
    assert all_equal([result["compressed"] for result in results])
    for result in results:
        assert 18 < compute_snr_db(result["baseline"], result["compressed"]) < 60
        assert result["stats"].engine.endswith("h264" if "video" in name else "quant")
        assert result["stats"].exact_fallbacks == 0
        assert result["stats"].steps == len(STEPS)
        if "gathers" not in name:
            assert result["stats"].bits_per_value == pytest.approx(4, rel=0.1)
        assert 0 < result["stats"].relative_error < 0.15
    max_byte_fraction = 0.35 if "ZeRO-0" in name or "shards" in name else 0.7
    assert results[0]["compressed bytes"] < max_byte_fraction * results[0]["baseline bytes"]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_reduce_scatter_sends_half_the_bytes_of_all_reduce(outcomes, stage):
    all_reduce_bytes, reduce_scatter_bytes = (
        sum(result["stats"].bytes_sent for result in outcomes[f"ZeRO-{zero_stage}, fp32"])
        for zero_stage in (0, stage)
    )
    assert reduce_scatter_bytes == pytest.approx(all_reduce_bytes / 2, rel=0.1)


@pytest.mark.parametrize("stage", range(4))
def test_overflow_skips_the_step_on_all_ranks_and_restores_residuals(outcomes, stage):
    for skipped, residual_ratio in outcomes[f"overflow_on_one_rank {stage}"]:
        assert skipped == 1
        assert residual_ratio == pytest.approx(1, rel=0.3)


@pytest.mark.parametrize("stage", range(4))
def test_start_step_counts_optimizer_steps(outcomes, stage):
    for ratios, compressed_names in outcomes[f"train_past_start_step {stage}"]:
        assert min(ratios[:2]) > 120 and 30 < ratios[2] < 90
        assert compressed_names == ["first.bias", "first.weight", "last.bias", "last.weight"]


def test_master_weights_are_uncompressed_and_replicas_converge_to_them(outcomes):
    for masters, lags in outcomes["master"]:
        assert all_equal(masters)
        assert 0 < lags[-1] < lags[0] / 4


def test_stage_0_supports_unfrozen_and_sparse_parameters(outcomes):
    means, residual_norms = zip(*outcomes["unfreeze"], strict=True)
    assert all_equal(means) and means[0].any() and min(residual_norms) > 0
    for (baseline, compressed), ratio in outcomes["sparse"]:
        torch.testing.assert_close(compressed, baseline)
        assert compressed[:3].all() and ratio > 8


def test_model_created_under_zero_init_trains(outcomes):
    for first, last, ratio in outcomes["zero.Init"]:
        assert last < 0.8 * first and ratio > 5


def compare_in_small_rounds(settings, block):
    with use_small_rounds():
        return compare_with_baseline(settings, block, train_default)


@pytest.mark.parametrize("world_size", [1, 3])
def test_other_world_sizes(world_size):
    blocks = {0: {}, 2: WEIGHT_BITS, 3: {}}
    cases = {
        (stage, codec): (
            compare_in_small_rounds,
            create_zero_config(stage),
            block | {"codec": codec},
        )
        for stage, block in blocks.items()
        for codec in CODECS
    }
    outcomes = DeepSpeedResults(cases, world_size)
    for case in cases:
        assert all_equal([result["compressed"] for result in outcomes[case]])
        for result in outcomes[case]:
            assert compute_snr_db(result["baseline"], result["compressed"]) > 18
            assert result["stats"].bytes_sent <= result["stats"].uncompressed_bytes / 4
