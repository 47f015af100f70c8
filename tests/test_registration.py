"""`register` accepts every model type, and public functions document their settings."""

import inspect
import pkgutil
import typing
from dataclasses import fields

import pytest
import torch

import vcllm_comm
from fsdp_helpers import gather_and_flatten, shard_model
from helpers import all_equal, create_mlp, train_steps
from support.ranks import run_ranks
from vcllm_comm.keywords import Settings


def register_through_both_entry_points():
    assert vcllm_comm.fsdp.register is vcllm_comm.register
    with pytest.raises(TypeError, match=r"Call vcllm_comm\.register"):
        vcllm_comm.HookState(shard_model(create_mlp()))
    with pytest.raises(TypeError, match=r"DistributedDataParallel first, or shard it"):
        vcllm_comm.register(create_mlp())
    weights = []
    for register in (vcllm_comm.register, vcllm_comm.fsdp.register):
        model = shard_model(create_mlp())
        state = register(model, bits=3, codec="quant")
        train_steps(model, range(2))
        assert isinstance(state, vcllm_comm.fsdp.ShardedState)
        assert state.stats().compression_ratio > 8
        weights.append(gather_and_flatten(model.parameters()))
    return weights


def test_register_accepts_fsdp2_and_errors_name_the_remedy():
    first, second = run_ranks(register_through_both_entry_points, 2)
    assert all_equal([*first, *second]) and not torch.equal(first[0], torch.zeros_like(first[0]))


@pytest.mark.parametrize(
    "name",
    [
        "Config",
        "register",
        "fsdp.register",
        "accelerate.register",
        "deepspeed.enable",
        "hf.CompressionCallback",
        "lightning.CompressionCallback",
    ],
)
def test_public_function_documents_every_setting(name):
    function = pkgutil.resolve_name(f"vcllm_comm.{name}")
    parameters = inspect.signature(function).parameters
    text = f"{function.__doc__}{function.__init__.__doc__}"
    for setting in fields(vcllm_comm.Config):
        assert parameters[setting.name].default == setting.default
        assert f"\n    {setting.name}: {setting.metadata['description']}" in text


def test_settings_type_hints_match_config():
    assert typing.get_type_hints(Settings) == typing.get_type_hints(vcllm_comm.Config)
