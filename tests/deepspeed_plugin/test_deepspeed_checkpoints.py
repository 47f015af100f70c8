import shutil
import warnings

import pytest
import torch
import torch.distributed as dist

import vcllm_comm
from deepspeed_helpers import (
    ACCUMULATION,
    BF16,
    FP16,
    FP32_ACCUMULATION,
    VIDEO,
    DeepSpeedResults,
    build_engine,
    create_zero_config,
    flatten_residuals,
    gather_weights,
    get_residuals_by_name,
    train_engine,
)
from helpers import FIXTURES, all_equal, compute_snr_db

BLOCK = {"bits": 2, "start_step": 1}
WEIGHT_BITS_BLOCK = BLOCK | {"weight_bits": 3}
VCLLM_ADAM = {"optimizer": {"type": "VcllmAdam", "params": {"lr": 1e-3}}}
RESUME_CASES = {
    "ZeRO-0": (create_zero_config(0), BLOCK),
    "ZeRO-0, bf16": (create_zero_config(0) | BF16, BLOCK | {"state_dtype": "bfloat16"}),
    "VcllmAdam": (VCLLM_ADAM, BLOCK),
    "VcllmAdam, bf16": (VCLLM_ADAM | BF16, BLOCK),
    "ZeRO-1, fp32 sums": (create_zero_config(1) | BF16 | FP32_ACCUMULATION, WEIGHT_BITS_BLOCK),
    "ZeRO-2": (create_zero_config(2) | ACCUMULATION, WEIGHT_BITS_BLOCK),
    "ZeRO-2, fp16": (create_zero_config(2, reduce_bucket_size=15_000) | FP16, WEIGHT_BITS_BLOCK),
    "ZeRO-2, video": (create_zero_config(2) | BF16, WEIGHT_BITS_BLOCK | VIDEO),
    "VcllmAdam, video": (VCLLM_ADAM, BLOCK | VIDEO),
    "ZeRO-3": (create_zero_config(3) | BF16, BLOCK),
}


def save_and_continue(directory, settings, block):
    engine = build_engine(settings, block)
    train_engine(engine, range(3))
    engine.save_checkpoint(directory)
    train_engine(engine, range(3, 6))
    return gather_weights(engine), engine.vcllm.stats().compression_ratio


def resume_training(directory, settings, block):
    engine = build_engine(settings, block)
    engine.load_checkpoint(directory)
    train_engine(engine, range(3, 6))
    return gather_weights(engine)


def load_and_get_warnings(engine, directory, **options):
    """Load a checkpoint, and return its warnings about residuals."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.load_checkpoint(directory, **options)
    return " ".join(
        str(warning.message) for warning in caught if "residual" in str(warning.message)
    )


def load_baseline_checkpoint(directory):
    baseline, compressed = (
        build_engine(create_zero_config(2)),
        build_engine(create_zero_config(2), BLOCK),
    )
    train_engine(compressed, range(2))
    compressed.save_checkpoint(directory, "last")
    train_engine(baseline, range(3))
    for tag in ("last", "other"):
        baseline.save_checkpoint(directory, tag)
    assert flatten_residuals(compressed).any() and "is missing" in load_and_get_warnings(
        compressed, directory
    )
    assert (
        torch.equal(gather_weights(compressed), gather_weights(baseline))
        and not flatten_residuals(compressed).any()
    )
    train_engine(compressed, [3])
    with pytest.raises(vcllm_comm.StateError, match="from step 2, and its checkpoint from 3"):
        compressed.load_checkpoint(directory, "last")
    with pytest.raises(vcllm_comm.StateError, match=r"\(rank 1\), and none on"):
        compressed.load_checkpoint(directory if dist.get_rank() else directory / "blank")


def load_weights_only(directory):
    engine = build_engine(create_zero_config(2), BLOCK)
    train_engine(engine, range(2))
    engine.save_checkpoint(directory, client_state={"epoch": 7})
    assert engine.load_checkpoint(directory)[1]["epoch"] == 7 and flatten_residuals(engine).any()
    assert not load_and_get_warnings(engine, directory, load_optimizer_states=False)
    assert not flatten_residuals(engine).any()
    assert engine.load_checkpoint(directory / "nowhere") == (None, None)


def corrupt_one_rank_file(directory):
    engine = build_engine(create_zero_config(0), BLOCK)
    engine.save_checkpoint(directory, "a")
    if dist.get_rank() == 1:
        path = directory / "a/vcllm_rank1.pt"
        path.write_bytes(path.read_bytes()[:500])
        (directory / "b/vcllm_rank1.pt").mkdir(parents=True)
    with pytest.raises(vcllm_comm.StateError, match=r"rank 1: .*vcllm_rank1.pt is damaged.*delete"):
        engine.load_checkpoint(directory)
    with pytest.raises(vcllm_comm.StateError, match=r"rank 1: .*was not saved"):
        engine.save_checkpoint(directory, "b")
    assert (directory / "latest").read_text() == "a"


def load_released_format(directory):
    engine = build_engine(create_zero_config(0), {"exclude": ["middle.*", "last.*"]})
    train_engine(engine, range(2))
    engine.save_checkpoint(directory, "a")
    fixture = FIXTURES / "deepspeed-v1/vcllm_rank0.pt"
    (directory / f"a/vcllm_rank{dist.get_rank()}.pt").unlink()
    if dist.get_rank() == 0:
        shutil.copy(fixture, directory / "a")
    assert bool(load_and_get_warnings(engine, directory)) == bool(dist.get_rank())
    if dist.get_rank() == 0:
        expected = torch.load(fixture)["rank0"]["carried_error"]
        actual = get_residuals_by_name(engine)
        assert expected and all(
            residual.any() and torch.equal(actual[name], residual)
            for name, residual in expected.items()
        )


def resume_on_more_ranks(directory):
    engine = build_engine(create_zero_config(0), BLOCK)
    warning = load_and_get_warnings(engine, directory)
    train_engine(engine, range(3, 5))
    return warning, gather_weights(engine), engine.vcllm.stats().compression_ratio


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


CHECKS = [load_baseline_checkpoint, load_weights_only, corrupt_one_rank_file, load_released_format]


@pytest.fixture(scope="module")
def uninterrupted(directory):
    cases = {check.__name__: (check, directory / check.__name__) for check in CHECKS}
    cases |= {
        name: (save_and_continue, directory / name, *case) for name, case in RESUME_CASES.items()
    }
    return DeepSpeedResults(cases)


@pytest.fixture(scope="module")
def resumed(directory, uninterrupted):
    """The results of resuming each checkpoint in new processes."""
    cases = {}
    for name, (settings, block) in RESUME_CASES.items():
        cases[name] = (resume_training, directory / name, settings, block)
        if "optimizer" in settings:
            adamw = {"type": "AdamW", "params": {"torch_adam": True}}
            settings = settings | {"optimizer": adamw}
        cases[f"{name}, baseline"] = (resume_training, directory / name, settings, None)
    return DeepSpeedResults(cases)


@pytest.mark.parametrize("name", RESUME_CASES)
def test_resumed_run_matches_uninterrupted_run(uninterrupted, resumed, name):
    for (expected, ratio), actual in zip(uninterrupted[name], resumed[name], strict=True):
        assert torch.equal(actual, expected) and ratio > 2


@pytest.mark.parametrize("name", RESUME_CASES)
def test_checkpoint_loads_without_the_plugin(uninterrupted, resumed, name):
    assert 30 < compute_snr_db(uninterrupted[name][0][0], resumed[f"{name}, baseline"][0]) < 100


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_checkpoint_edge_cases(uninterrupted, name):
    assert uninterrupted[name] == [None, None]


def test_resume_on_more_ranks_drops_no_residuals(directory, uninterrupted):
    results = DeepSpeedResults({"": (resume_on_more_ranks, directory / "ZeRO-0")}, world_size=3)[""]
    assert not any(warning for warning, *_ in results)
    assert all_equal([result[1] for result in results]) and results[2][2] > 5
