from itertools import cycle, product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import vcllm_comm
from deepspeed_helpers import (
    ACCUMULATION,
    BF16,
    UNSCALED_FP16,
    DeepSpeedResults,
    build_engine,
    create_batch,
    gather_weights,
    get_residuals_by_name,
    train_engine,
)
from helpers import CODECS, all_equal, compute_snr_db, random_tensor
from support.ranks import read_loopback_bytes, run_ranks
from vcllm_comm.deepspeed import CompressedBackend

PRECISIONS = {"fp32": {}, "bf16": BF16, "fp16": UNSCALED_FP16}
SHAPES = [(130, 97), (20_011,), (3, 5), (), (0,)]


def create_error_buffers(buffer, world_size):
    padded_length = -(-buffer.numel() // (8 * world_size)) * 8 * world_size
    return torch.zeros(padded_length), torch.zeros(padded_length // world_size)


def run_backend(ranks, codec):
    group = dist.new_group(ranks)
    if dist.get_rank() not in ranks:
        return None
    mpu = SimpleNamespace(get_data_parallel_group=lambda: group)
    backend = CompressedBackend(mpu, {"bits": 3, "codec": codec})
    assert (backend.size, backend.rank) == (len(ranks), ranks.index(dist.get_rank()))
    residuals = {shape: create_error_buffers(torch.empty(shape), backend.size) for shape in SHAPES}
    results = {shape: [] for shape in SHAPES}
    for _ in range(12):
        for shape in SHAPES:
            buffer = random_tensor(*shape, seed=dist.get_rank())
            if buffer.dim() == 2:
                buffer = buffer.T.contiguous().T
            assert backend.compressed_allreduce(buffer, *residuals[shape], 0) is buffer
            results[shape].append(buffer)
    assert residuals[SHAPES[0]][0].any()
    return results


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("ranks", [[0, 1, 2], [0, 2]])
def test_backend_averages_with_a_residual_per_buffer(ranks, codec):
    results = [result for result in run_ranks(run_backend, 3, ranks, codec) if result]
    for shape in SHAPES:
        mean = sum(random_tensor(*shape, seed=rank) for rank in ranks) / len(ranks)
        assert all_equal([torch.stack(result[shape]) for result in results])
        steps = results[0][shape]
        if mean.numel() < 4096:
            torch.testing.assert_close(steps[0], mean)
        else:
            assert (
                8
                < compute_snr_db(mean, steps[0])
                < compute_snr_db(mean, sum(steps) / len(steps)) - 10
            )


def pass_invalid_arguments(codec):
    backend = CompressedBackend(config={"codec": codec})
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="worker_error must be flat"):
        backend.compressed_allreduce(
            random_tensor(5000), torch.zeros(5000 - rank), torch.zeros(0), rank
        )
    with pytest.raises(vcllm_comm.ConfigError, match="shape differs"):
        backend.compressed_allreduce(
            random_tensor(5000 + rank), torch.zeros(6000), torch.zeros(0), rank
        )
    with pytest.raises(vcllm_comm.ConfigError, match="Remove exclude"):
        CompressedBackend(config=vcllm_comm.Config(exclude=["*"]))
    buffer, residual = random_tensor(5000), torch.zeros(5000)
    buffer[7] = torch.inf if rank else 0
    return backend.compressed_allreduce(buffer, residual, torch.zeros(0), rank), residual


@pytest.mark.parametrize("codec", CODECS)
def test_backend_raises_on_all_ranks_and_propagates_overflow(codec):
    for mean, residual in run_ranks(pass_invalid_arguments, 2, codec):
        assert not mean[7].isfinite() and residual.isfinite().all()


def create_optimizer_config(optimizer_type, **options):
    return {"optimizer": {"type": optimizer_type, "params": {"lr": 2e-3} | options}}


def compare_with_adamw(precision):
    engines = [
        build_engine(
            create_optimizer_config("AdamW", torch_adam=True, weight_decay=0.1)
            | precision
            | ACCUMULATION
        ),
        build_engine(
            create_optimizer_config("VcllmAdam", weight_decay=0.1) | precision | ACCUMULATION,
            {"bits": 4},
        ),
    ]
    start = gather_weights(engines[0])
    sent = []
    for engine in engines:
        before = read_loopback_bytes()
        for step in range(6):
            train_engine(engine, [step], skip_middle=step == dist.get_rank())
        sent.append(read_loopback_bytes() - before)
    return [gather_weights(engine) - start for engine in engines], sent


def overflow_vcllm_adam(precision):
    engine = build_engine(create_optimizer_config("VcllmAdam") | precision, {})
    train_engine(engine, [0])
    before = gather_weights(engine)
    # In bf16 the values stay finite, and only their norm overflows.
    engine.backward(engine(create_batch(engine, 1)) * (1e30 if dist.get_rank() else 1))
    engine.step()
    assert torch.equal(gather_weights(engine), before)
    train_engine(engine, [2])
    return engine.skipped_steps, gather_weights(engine)


def train_with_one_bit_options():
    settings = create_optimizer_config(
        "VcllmAdam", freeze_step=2, cuda_aware=False, comm_backend_name="nccl"
    )
    settings["train_micro_batch_size_per_gpu"] = 32
    engine = vcllm_comm.deepspeed.initialize(model=torch.nn.Linear(97, 97), config=settings)[0]
    rates = []
    for step in range(3):
        engine.backward(engine(create_batch(engine, step)).square().mean())
        engine.step()
        rates.append(round(engine.vcllm.stats().bits_per_value))
    return rates


@pytest.fixture(scope="module")
def vcllm_adam_results(network_namespace):
    cases = {name: (compare_with_adamw, precision) for name, precision in PRECISIONS.items()}
    cases |= {
        f"overflow {name}": (overflow_vcllm_adam, PRECISIONS[name]) for name in ("bf16", "fp16")
    }
    return DeepSpeedResults(cases | {"block": (train_with_one_bit_options,)}, isolated=True)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_vcllm_adam_matches_adamw_with_fewer_bytes(vcllm_adam_results, precision):
    ((expected, actual), (baseline_bytes, compressed_bytes)), ((_, other_replica), _) = (
        vcllm_adam_results[precision]
    )
    assert torch.equal(actual, other_replica)
    assert 10 < compute_snr_db(expected, actual) < 60
    assert compressed_bytes < 0.4 * baseline_bytes


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_vcllm_adam_skips_a_step_that_overflows_on_one_rank(vcllm_adam_results, precision):
    skipped, replicas = zip(*vcllm_adam_results[f"overflow {precision}"], strict=True)
    assert skipped[0] == skipped[1] and all_equal(replicas) and replicas[0].isfinite().all()


def test_vcllm_adam_takes_one_bit_adams_options_and_needs_no_block(vcllm_adam_results):
    assert vcllm_adam_results["block"] == [[0, 0, 2]] * 2


ONE_BIT = {
    "OneBitAdam": {"freeze_step": 10},
    "ZeroOneAdam": {"var_freeze_step": 10, "var_update_scaler": 4, "local_step_scaler": 1000},
    "OneBitLamb": {"freeze_step": 10, "lr": 2e-2},
}


def build_one_bit_engine(optimizer_type, precision, codec):
    settings = (
        create_optimizer_config(
            optimizer_type, comm_backend_name="vcllm", **ONE_BIT[optimizer_type]
        )
        | precision
    )
    if precision is UNSCALED_FP16:
        settings["fp16"] = {"enabled": True, "loss_scale": 1}
    return build_engine(settings, {"bits": 2, "codec": codec, "exclude": ["last.*"]})


def train_one_bit(optimizer_type, precision, codec):
    engine = build_one_bit_engine(optimizer_type, PRECISIONS[precision], codec)
    first_loss, warmup_loss = train_engine(engine, [0]), train_engine(engine, range(1, 12))
    last_loss = train_engine(engine, range(12, 30))
    residuals = get_residuals_by_name(engine)
    # The Adam variants exchange each bias separately, with too few values to compress.
    compressed_names = {
        name for name in residuals if "weight" in name or optimizer_type == "OneBitLamb"
    }
    assert {
        name for name, residual in residuals.items() if residual.any()
    } == compressed_names and len(residuals) == 4
    return (first_loss, warmup_loss, last_loss), gather_weights(engine), engine.vcllm.stats()


def resume_one_bit(directory, precision, codec):
    engines = [build_one_bit_engine("OneBitAdam", PRECISIONS[precision], codec) for _ in range(2)]
    train_engine(engines[0], range(14))
    engines[0].save_checkpoint(directory / precision / codec)
    if precision == "fp32":  # A new OneBitAdam spends its first fp32 step on setting up.
        train_engine(engines[1], [0])
    engines[1].load_checkpoint(directory / precision / codec)
    for engine in engines:
        train_engine(engine, range(14, 17))
    return [gather_weights(engine) for engine in engines]


@pytest.fixture(scope="module")
def one_bit_results(old_deepspeed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("one_bit")
    # The grid is 3 by 3, so alternating codecs tests every optimizer and precision with both.
    pairs = zip(product(ONE_BIT, PRECISIONS), cycle(CODECS))
    cases = {case: (train_one_bit, *case, codec) for case, codec in pairs}
    cases |= {
        case: (resume_one_bit, directory, *case) for case in product(("fp32", "bf16"), CODECS)
    }
    return DeepSpeedResults(cases, release=old_deepspeed)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optimizer_type", ONE_BIT)
def test_deepspeeds_one_bit_optimizers_train_through_the_backend(
    one_bit_results, optimizer_type, precision
):
    results = one_bit_results[optimizer_type, precision]
    for (first_loss, warmup_loss, last_loss), _, stats in results:
        assert last_loss < 0.9 * warmup_loss and warmup_loss < first_loss
        assert stats.compression_ratio > 2.5 and stats.bits_per_value < 2.2
    replicas = [result[1] for result in results]
    # 0/1 Adam takes local steps, and undoes them only to within rounding.
    if optimizer_type == "ZeroOneAdam":
        assert compute_snr_db(*replicas) > 40
    else:
        assert all_equal(replicas)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_bit_adam_resume_restores_residuals(one_bit_results, precision, codec):
    for replicas in one_bit_results[precision, codec]:
        assert all_equal(replicas)
