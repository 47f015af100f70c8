"""Which codec `codec="auto"` selects. Engine speeds are mocked, so no result depends on timing."""

import logging
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deepspeed_helpers as ds
import vcllm_comm
from fsdp_helpers import create_hybrid_mesh, gather_and_flatten, shard_model
from helpers import (
    CPU,
    CaseResults,
    all_equal,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    random_tensor,
    train_steps,
)
from local_helpers import Job, assign_machines
from support import releases
from support.network import Network
from support.ranks import run_ranks
from vcllm_comm import Config, EngineError
from vcllm_comm.codec.engines import probe, select
from vcllm_comm.codec.engines.video.software import SoftwareEngine
from vcllm_comm.exchange import codec_choice
from vcllm_comm.exchange.codec_choice import Timings, compute_required_link_seconds

QUANT_SPEED = 1e8
FAST, SLOW, VERY_SLOW = 0.5, 5, 500
"""Video's encoding time as a multiple of quant's."""


def mock_video_time(time_ratio):
    def get_fake_speeds(encoder, _):
        return [QUANT_SPEED / (time_ratio if encoder.codec.waits_for_host else 1)] * 2

    return mock.patch.object(probe, "measure_throughput", get_fake_speeds)


@contextmanager
def capture_selection_log():
    logger = logging.getLogger("vcllm_comm")
    lines = []
    with mock.patch.object(logger, "info", lambda text, *values: lines.append(text % values)):
        yield lines
    lines[:] = [line for line in lines if line.startswith("auto")]


@pytest.mark.parametrize(
    ("video_seconds", "local_steps", "expected_seconds"),
    [(0.1, 1, 0), (5, 1, 19.48), (5, 10, 5), (0.6, 10, 0), (5, 30, 0), (0.131, 1, 0.1)],
)
def test_required_link_seconds_depend_on_video_time_and_local_steps(
    video_seconds, local_steps, expected_seconds
):
    timings = Timings(video_seconds, quant_seconds=0.13, step_seconds=0.26)
    assert compute_required_link_seconds(timings, local_steps) == pytest.approx(expected_seconds)


def train_with_video_time(time_ratio, **options):
    with mock_video_time(time_ratio), capture_selection_log() as lines:
        model, state = create_hooked_model(create_mlp(), **options)
    train_steps(model, range(2))
    assert state.stats().compression_ratio > 12
    return state.stats().engine, lines, flatten_tensors(model.parameters())


def train_with_one_slow_rank():
    return train_with_video_time(VERY_SLOW if dist.get_rank() == 2 else FAST)


def train_with_one_rank_lacking_video():
    select.close_codecs()
    broken = mock.patch.object(SoftwareEngine, "encode", side_effect=EngineError("No encoder."))
    if dist.get_rank() == 1:
        broken.start()
    try:
        return train_with_video_time(FAST)
    finally:
        mock.patch.stopall()


def train_with_explicit_codec():
    with mock.patch.object(codec_choice, "control", wraps=codec_choice.control) as control:
        control.all_gather_json.side_effect = AssertionError
        return train_with_video_time(VERY_SLOW, codec="h264")


def run_local_steps(time_ratio):
    with mock_video_time(time_ratio), capture_selection_log() as lines:
        job = Job.start(codec="auto", local_steps=10)
    job.train(range(12))
    assert job.state.stats().compression_ratio > 30
    return job.state.stats().engine, lines, job.finish()


CHOICES = {
    "video is fast": ("h264", "it keeps up on any link", train_with_video_time, FAST),
    "video is slow": ("quant", "video would slow the step", train_with_video_time, VERY_SLOW),
    "one rank is slow": ("quant", "video would slow the step", train_with_one_slow_rank),
    "one rank lacks video": (
        "quant",
        "every rank has. No encoder",
        train_with_one_rank_lacking_video,
    ),
    "a codec is named": ("h264", None, train_with_explicit_codec),
    "local steps hide video": ("h264", "it keeps up on any link", run_local_steps, SLOW),
    "video is too slow for local steps": (
        "quant",
        "video would slow the step",
        run_local_steps,
        VERY_SLOW,
    ),
}


def check_resume(save, load, start, continue_training, saved_ratio, resumed_ratio):
    """Save a run with video's time ratio at `saved_ratio`, and resume it at `resumed_ratio`."""
    with mock_video_time(saved_ratio):
        original = start()
    continue_training(original, range(4))
    saved = save(original)
    with mock_video_time(resumed_ratio):
        resumed = start()
    load(resumed, saved)
    assert torch.equal(*(continue_training(job, range(4, 12)) for job in (original, resumed)))


def resume_hook(saved_ratio, resumed_ratio):
    def load(model_and_state, saved):
        for component, state in zip(model_and_state, saved, strict=True):
            component.load_state_dict(state)

    def continue_training(model_and_state, steps):
        train_steps(model_and_state[0], steps)
        return flatten_tensors(model_and_state[0].parameters())

    def save(model_and_state):
        return {
            name: value.clone() for name, value in model_and_state[0].state_dict().items()
        }, model_and_state[1].state_dict()

    check_resume(
        save,
        load,
        lambda: create_hooked_model(create_mlp()),
        continue_training,
        saved_ratio,
        resumed_ratio,
    )


def resume_local_steps(saved_ratio, resumed_ratio):
    def continue_training(job, steps):
        job.train(steps)
        return job.get_weights()

    check_resume(
        Job.save,
        Job.load,
        lambda: Job.start(codec="auto"),
        continue_training,
        saved_ratio,
        resumed_ratio,
    )


def resume_on_one_rank_only(wrap):
    with mock_video_time(FAST):
        saved = vcllm_comm.register(wrap(create_mlp())).state_dict()
    with mock_video_time(VERY_SLOW):
        model = wrap(create_mlp())
        state = vcllm_comm.register(model)
    if dist.get_rank() == 1:
        state.load_state_dict(saved)
    train_steps(model, range(2))
    assert state.stats().engine == "software h264" and state.stats().compression_ratio > 12


def resume_with_another_explicit_codec():
    model, state = create_hooked_model(create_mlp(), codec="h264")
    train_steps(model, range(2))
    model, resumed = create_hooked_model(create_mlp(), codec="quant")
    resumed.load_state_dict(state.state_dict())
    assert resumed.stats().carried_error == pytest.approx(state.stats().carried_error)
    assert not resumed._reducer.steps.rate_biases and resumed.stats().engine == "software quant"


RESUMES = {
    "the hook, to video": (resume_hook, FAST, VERY_SLOW),
    "the hook, to quant": (resume_hook, VERY_SLOW, FAST),
    "local steps, to video": (resume_local_steps, FAST, VERY_SLOW),
    "local steps, to quant": (resume_local_steps, VERY_SLOW, FAST),
    "DDP, on one rank": (resume_on_one_rank_only, torch.nn.parallel.DistributedDataParallel),
    "FSDP2, on one rank": (resume_on_one_rank_only, shard_model),
    "a named codec": (resume_with_another_explicit_codec,),
}


@pytest.fixture(scope="module")
def outcomes():
    choices = {name: case[2:] for name, case in CHOICES.items()}
    return CaseResults(choices | RESUMES, 3, (assign_machines, "abc"))


@pytest.mark.parametrize("name", CHOICES)
def test_all_ranks_select_one_codec_and_rank_zero_logs_the_reason(outcomes, name):
    codec, reason, *_ = CHOICES[name]
    engines, logs, weights = zip(*outcomes[name], strict=True)
    assert set(engines) == {f"software {codec}"} and all_equal(weights)
    assert [*map(len, logs)] == [reason is not None, 0, 0]
    assert all(
        line.startswith(f"auto selects software {codec}") and reason in line for line in logs[0]
    )


@pytest.mark.parametrize("name", RESUMES)
def test_resume_restores_the_codec_regardless_of_timings(outcomes, name):
    assert outcomes[name] == [None] * 3


def choose_under_hsdp():
    assign_machines("aabb")
    model = shard_model(create_mlp(), mesh=create_hybrid_mesh(2, 2))
    with mock_video_time(VERY_SLOW if dist.get_rank() == 3 else FAST):
        state = vcllm_comm.register(model)
    train_steps(model, range(2))
    assert state.stats().engine == "software quant" and state.stats().compression_ratio > 10
    return gather_and_flatten(model.parameters())


def test_hsdp_replica_groups_select_the_same_codec():
    assert all_equal(run_ranks(choose_under_hsdp, 4))


def resume_deepspeed(directory):
    releases.load_release()
    with mock_video_time(FAST):
        original = ds.build_engine(ds.create_zero_config(2), {})
    ds.train_engine(original, range(2))
    original.save_checkpoint(directory)
    if dist.get_rank() == 0:
        next(directory.rglob("vcllm_rank0.pt")).unlink()
    dist.barrier()
    with mock_video_time(VERY_SLOW):
        resumed = ds.build_engine(ds.create_zero_config(2), {})
    assert resumed.vcllm.stats().engine == "software quant"
    resumed.load_checkpoint(directory)
    ds.train_engine(resumed, [2])
    assert resumed.vcllm.stats().compression_ratio > 10
    return resumed.vcllm.stats().engine


def test_rank_without_checkpoint_file_uses_the_other_ranks_codec(tmp_path):
    assert run_ranks(resume_deepspeed, 2, tmp_path) == ["software h264"] * 2


def choose_on_slow_link():
    with mock_video_time(SLOW), capture_selection_log() as lines:
        _, state = create_hooked_model(create_mlp(1024, 2), {"init_sync": False}, bits=4)
    assert state.stats().bytes_sent < 1000
    return state.stats().engine, lines


def test_slow_link_selects_video(network_namespace):
    """The packets are 1.05 MB, so take 1.4 s. CPU load can only make the link appear slower."""
    (engine, (line,)), (other, _) = run_ranks(choose_on_slow_link, 2, network=Network((1, 1), 6))
    assert engine == other == "software h264" and "it keeps up with the link" in line
    assert float(line.split("the link takes ")[1].split()[0]) > 0.7


def test_both_engines_are_timed_on_the_models_tile_shapes():
    specs = [codec_choice.TensorSpec("x", (96, 160), torch.float32)]
    choice = codec_choice.CodecChoice(Config(), CPU)
    with mock.patch.object(probe, "measure_throughput", wraps=probe.measure_throughput) as speeds:
        seconds = [
            choice._measure_seconds_per_value(codec, specs)
            for codec in choice.available_codecs.values()
        ]
    assert [*choice.available_codecs] == ["h264", "quant"]
    assert all(0 < duration < 1e-4 for durations in seconds for duration in durations)
    assert all(set(call.args[1]) == {(96, 160)} for call in speeds.call_args_list)


def test_compress_default_codec_needs_no_timing():
    with mock.patch.object(probe, "measure_throughput", side_effect=AssertionError):
        data = vcllm_comm.compress(random_tensor(200, 200))
    assert torch.equal(
        *map(
            vcllm_comm.decompress,
            (data, vcllm_comm.compress(random_tensor(200, 200), codec="h264")),
        )
    )
