"""The faults of test_faults.py, and JSON with a BOM, CRLF and quoted values, under DeepSpeed."""

import json
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import vcllm_comm
from deepspeed_helpers import (
    DeepSpeedResults,
    Model,
    build_engine,
    create_zero_config,
    gather_weights,
    train_engine,
)
from helpers import CODECS, CPU, all_equal
from support import releases
from support.faults import (
    corrupt_received_packet,
    fail_encoder,
    inject_on_rank,
    zero_decoder_output,
)
from support.ranks import read_bytes_at_barrier, run_ranks
from support.workloads import engine as loop
from support.workloads import language
from vcllm_comm import EngineError, ExchangeError

VCLLM_ADAM = {"optimizer": {"type": "VcllmAdam", "params": {"lr": 1e-3}}}
SETUPS = {
    "ZeRO-0": (create_zero_config(0), {}),
    "VcllmAdam": (VCLLM_ADAM, {}),
    "ZeRO-2": (create_zero_config(2), {"weight_bits": 3}),
    "ZeRO-3": (create_zero_config(3), {}),
}


def fail_video_encoder_once(settings, block):
    engine = build_engine(settings, block | {"codec": "h264"})
    with inject_on_rank(1, fail_encoder("h264")):
        first = train_engine(engine, [0])
    assert train_engine(engine, range(1, 12)) < first
    stats = engine.vcllm.stats()
    assert bool(stats.exact_fallbacks) == bool(dist.get_rank()) and stats.compression_ratio > 4
    assert 0 < max(layer.relative_error for layer in stats.layers.values()) < 1
    return gather_weights(engine)


def fail_encoder_permanently(settings, block, codec):
    """Return the number of steps that completed before the error."""
    engine = build_engine(settings, block | {"codec": codec})
    with (
        inject_on_rank(1, fail_encoder(codec, EngineError("no session"))),
        pytest.raises(ExchangeError, match=r"rank 1: .*no session"),
    ):
        train_engine(engine, range(12))
    return engine.global_steps


def corrupt_reduction(settings, block, codec, directory):
    """A checkpoint saved after the fault must hold the last successful step."""
    block = block | {"codec": codec}
    for fault, cause in (
        (corrupt_received_packet(), "checksum"),
        (zero_decoder_output(codec), "other values"),
    ):
        engine = build_engine(settings, block)
        train_engine(engine, range(2))
        before = gather_weights(engine)
        with inject_on_rank(1, fault), pytest.raises(ExchangeError, match=cause):
            train_engine(engine, [2])
        with pytest.raises(ExchangeError, match="An earlier reduction failed"):
            engine.step()
        engine.save_checkpoint(directory)
        engine = build_engine(settings, block)
        engine.load_checkpoint(directory)
        assert torch.equal(gather_weights(engine), before)
        train_engine(engine, [2])


def corrupt_weight_gather(codec):
    engine = build_engine(create_zero_config(2), {"weight_bits": 3, "codec": codec})
    with (
        inject_on_rank(1, corrupt_received_packet(intact_count=1)),
        pytest.raises(ExchangeError, match="checksum"),
    ):
        train_engine(engine, [0])
    assert engine.global_steps == 0
    with pytest.raises(ExchangeError, match="An earlier reduction failed"):
        train_engine(engine, [1])


def write_to_one_replica(codec):
    engine = build_engine(create_zero_config(2), {"weight_bits": 3, "codec": codec})
    with mock.patch("vcllm_comm.methods.every_step.delta_gathers.logger") as logger:
        for step in range(3):
            engine.module.middle.weight.data[step] += dist.get_rank()
            train_engine(engine, [step])
    assert [call.args[1] for call in logger.warning.mock_calls] == [["middle.weight"]]
    return gather_weights(engine)


def overflow_in_bf16(codec):
    checked = {"bf16": {"enabled": True, "check_grad_overflow": True}}
    engine = build_engine(create_zero_config(2) | checked, {"codec": codec})
    train_engine(engine, [0])
    before = gather_weights(engine)
    if dist.get_rank():
        engine.module.first.weight.register_hook(lambda grad: grad * torch.inf)
    train_engine(engine, [1])
    return torch.equal(gather_weights(engine), before), engine.vcllm.stats().carried_error


def count_bytes(codec):
    workload = language.create_gpt_workload("wide", language.read_text(None), 2, CPU)
    block = {"weight_bits": 2, "codec": codec}
    engine = build_engine(create_zero_config(2, reduce_bucket_size=1e7), block, workload.model)
    before = read_bytes_at_barrier(), engine.vcllm.stats().bytes_sent
    list(loop.train_engine(workload, engine, seed=0))
    return read_bytes_at_barrier() - before[0], engine.vcllm.stats().bytes_sent - before[1]


def read_unnormalized_json(directory):
    block = {"bits": "1.5", "codec": "H264", "error_feedback": "False"}
    text = json.dumps({"train_batch_size": 2, "vcllm": block}, indent=1).replace("\n", "\r\n")
    path = directory / f"{dist.get_rank()}.json"
    path.write_bytes(text.encode("utf-8-sig"))
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    engine = vcllm_comm.deepspeed.initialize(model=model, optimizer=optimizer, config=str(path))[0]
    return engine.vcllm.config


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, network_namespace):
    directory = tmp_path_factory.mktemp("faults")
    cases = {"json": (read_unnormalized_json, directory)}
    cases |= {
        f"encoder {name}": (fail_video_encoder_once, *setup) for name, setup in SETUPS.items()
    }
    for codec in CODECS:
        cases |= {
            ("shards", codec): (corrupt_weight_gather, codec),
            ("write", codec): (write_to_one_replica, codec),
            ("bf16", codec): (overflow_in_bf16, codec),
            ("bytes", codec): (count_bytes, codec),
        }
        for name, setup in SETUPS.items():
            cases[f"permanent {name}", codec] = (fail_encoder_permanently, *setup, codec)
            cases[f"corruption {name}", codec] = (
                corrupt_reduction,
                *setup,
                codec,
                directory / name / codec,
            )
    return DeepSpeedResults(cases, isolated=True)


parametrize_codec = pytest.mark.parametrize("codec", CODECS)


@pytest.mark.parametrize("name", SETUPS)
def test_failed_video_encoder_falls_back_to_quant(outcomes, name):
    assert all_equal(outcomes[f"encoder {name}"])


@parametrize_codec
@pytest.mark.parametrize("name", SETUPS)
def test_permanent_encoder_failure_raises_on_all_ranks(outcomes, name, codec):
    assert outcomes[f"permanent {name}", codec] == [0 if codec == "quant" else 9] * 2


@parametrize_codec
@pytest.mark.parametrize("name", ["shards", *(f"corruption {name}" for name in SETUPS)])
def test_corruption_raises_on_all_ranks_and_blocks_further_steps(outcomes, name, codec):
    assert outcomes[name, codec] == [None, None]


@parametrize_codec
def test_diverged_replicas_are_resynchronized(outcomes, codec):
    assert all_equal(outcomes["write", codec])


@parametrize_codec
def test_skipped_step_without_loss_scale_changes_no_weights_or_residuals(outcomes, codec):
    assert outcomes["bf16", codec] == [(True, 0), (True, 0)]


@parametrize_codec
def test_reported_bytes_match_the_network_interface(outcomes, codec):
    (interface_bytes, first), (_, second) = outcomes["bytes", codec]
    assert first + second == pytest.approx(interface_bytes, rel=0.05)


def test_json_accepts_bom_crlf_and_quoted_values(outcomes):
    assert outcomes["json"][0] == vcllm_comm.Config(bits=1.5, codec="h264", error_feedback=False)


def stop_one_rank(codec, hang_seconds):
    releases.load_release()
    engine = build_engine(create_zero_config(2), {"codec": codec})
    train_engine(engine, [0])
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(hang_seconds)
        os._exit(0)
    with pytest.raises(ExchangeError, match="lost touch with rank 1") as raised:
        train_engine(engine, [1])
    return str(raised.value)


def test_error_names_a_dead_or_hung_rank():
    assert "Timed out" not in run_ranks(stop_one_rank, 2, "h264", 0)[0]
    assert "Timed out" in run_ranks(stop_one_rank, 2, "quant", 12, timeout_seconds=8)[0]
