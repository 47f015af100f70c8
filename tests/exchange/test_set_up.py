"""Set-up validates and compiles every kernel of a step, and a profile names each stage."""

import sys
from unittest import mock

import pytest
import torch
from torch.profiler import profile

from helpers import (
    CPU,
    IMPORT_ENVIRONMENT,
    create_hooked_model,
    create_mlp,
    simulate_nccl,
    train_steps,
)
from launching import launch_command
from support.ranks import run_ranks
from vcllm_comm import EngineError
from vcllm_comm.codec.engines.probe import check_round_trip
from vcllm_comm.codec.engines.quant.codec import QuantCodec
from vcllm_comm.kernels import columns
from vcllm_comm.kernels import cpu as passes

COMPILE_CHECK_SCRIPT = """
import os, sys, tempfile, torch, torch.distributed as dist
from helpers import create_hooked_model, create_mlp, train_steps
from test_adaptive import force_adaptive_choices
from numba.core.caching import FunctionCache

def record_lookup(cache, *arguments, load=FunctionCache.load_overload):
    lookups.append(cache)
    return load(cache, *arguments)

lookups = []
FunctionCache.load_overload = record_lookup
with tempfile.TemporaryDirectory() as directory:
    dist.init_process_group("gloo", f"file://{directory}/store", rank=0, world_size=1)
    with force_adaptive_choices([True, False] * 3):
        module = create_mlp().bfloat16()
        model, state = create_hooked_model(module, adaptive=True, state_dtype="int4")
    set_up_count = len(lookups)
    train_steps(model, range(4))
    state.load_state_dict(state.state_dict())
    assert state.stats().compressed_steps == 2 and state.stats().bits_per_value < 2.2
    assert len(lookups) == set_up_count > 15, (len(lookups), set_up_count)
"""


def test_no_kernel_is_loaded_or_compiled_after_set_up():
    """Numba looks a kernel up in its cache the first time that a process needs it."""
    env = {"PYTHONPATH": f"{IMPORT_ENVIRONMENT['PYTHONPATH']}:{__file__.rpartition('/')[0]}"}
    launch_command(sys.executable, "-c", COMPILE_CHECK_SCRIPT, env=env)


def reduce_prediction_rank(analysis):
    analysis.encoded.headers[:, columns.RANK] = 3


def inflate_prediction_error(analysis):
    analysis.tile_statistics[:, columns.PREDICTION_RESIDUAL_RMS] *= 1.3


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [(reduce_prediction_rank, "rank 3"), (inflate_prediction_error, "leaves")],
)
def test_probe_detects_a_broken_prediction(corrupt, expected_message):
    def analyse_and_corrupt(*arguments, original=passes.analyse_tiles):
        analysis = original(*arguments)
        corrupt(analysis)
        return analysis

    with (
        mock.patch.object(passes, "analyse_tiles", analyse_and_corrupt),
        pytest.raises(EngineError, match=f"wrong values.*{expected_message}"),
    ):
        check_round_trip(QuantCodec(CPU), 2)


def test_probe_detects_broken_error_feedback():
    def skip_feedback(analysis, source, _, *rest, original=passes.finish_encoding):
        original(analysis, source, None, *rest)

    with (
        mock.patch.object(passes, "finish_encoding", skip_feedback),
        pytest.raises(EngineError, match="error feedback that is off"),
    ):
        check_round_trip(QuantCodec(CPU), 2)


def profile_a_step(on_nccl):
    with simulate_nccl(on_nccl):
        model, _ = create_hooked_model(create_mlp(), codec="quant")
    # On gloo a background thread does the work, and a profile omits other threads by default.
    profiler_config = torch.profiler._ExperimentalConfig(profile_all_threads=not on_nccl)
    with profile(experimental_config=profiler_config) as profiler:
        train_steps(model, [0])
    return {event.name for event in profiler.events() if event.name.startswith("vcllm")}


@pytest.mark.parametrize("on_nccl", [False, True])
def test_profile_contains_each_named_range(on_nccl):
    stages = {f"vcllm::{name}" for name in ("hook", "encode", "decode", "transfer", "verdict")}
    assert run_ranks(profile_a_step, 2, on_nccl) == [stages] * 2
