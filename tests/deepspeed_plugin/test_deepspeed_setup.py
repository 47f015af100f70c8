"""The plugin logs that it is active, or raises a `ConfigError` that names the setting to change."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import vcllm_comm
from deepspeed_helpers import (
    FP16,
    DeepSpeedResults,
    Model,
    build_engine,
    create_batch,
    create_zero_config,
    gather_weights,
    train_engine,
)
from helpers import create_hooked_model, create_mlp
from vcllm_comm.deepspeed import activation
from vcllm_comm.deepspeed import settings as plugin_settings

NVME = {"device": "nvme", "nvme_path": "unused"}
VCLLM_ADAM = {"optimizer": {"type": "VcllmAdam", "params": {}}}

REJECTED_CONFIGS = {
    "Did you mean 'bits'": ({}, {"bitz": 2}),
    "Did you mean 'vcllm'": ({"vcllm_comm": {}}, {}),
    "Unknown key 'VCLM'": ({"VCLM": {}}, {}),
    "is inside 'scheduler'": ({"scheduler": {"vcllm": {}}}, {}),
    "set fp16.loss_scale to 1": (FP16, {}),
    "must be true, false or an object": ({}, 2),
    "Did you mean 'enabled'": ({}, {"enable": True}),
    "enabled must be true or false": ({}, {"enabled": "auto"}),
    "always compresses": (VCLLM_ADAM, False),
    "matches no parameter": ({}, {"exclude": ["frist.*"]}),
    "weight_bits must be from": (create_zero_config(2), {"weight_bits": 16}),
    "weight_bits needs ZeRO": ({}, {"weight_bits": 3}),
    "fetch_params with weight_bits": (
        create_zero_config(3, stage3_use_all_reduce_for_fetch_params=True),
        {"weight_bits": 3},
    ),
    "zero_optimization.contiguous_gradients": (
        create_zero_config(2, contiguous_gradients=False),
        {},
    ),
    "offload_optimizer.device": (create_zero_config(3, offload_optimizer=NVME), {}),
    "offload_param.device": (create_zero_config(3, offload_param=NVME), {}),
    "zero_quantized_gradients": (create_zero_config(3, zero_quantized_gradients=True), {}),
    "zero_quantized_weights": (create_zero_config(3, zero_quantized_weights=True), {}),
    "compile.deepcompile": (create_zero_config(1) | {"compile": {"deepcompile": True}}, {}),
    "tensor_parallel.autotp_size": ({"tensor_parallel": {"autotp_size": 2}}, {}),
    "gradient_allreduce_op": ({"gradient_allreduce_op": "sum"}, {}),
    "torch_autocast.dtype": ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, {}),
    "Set zero_optimization.stage to 0": (create_zero_config(2) | VCLLM_ADAM, {}),
    "Did you mean 'betas'": ({"optimizer": {"type": "VcllmAdam", "params": {"beta": 0}}}, {}),
    "freeze_step must be": (
        {"optimizer": {"type": "VcllmAdam", "params": {"freeze_step": -1}}},
        {},
    ),
}


def get_config_error(*arguments, **options):
    with pytest.raises(vcllm_comm.ConfigError) as caught:
        build_engine(*arguments, **options)
    return str(caught.value)


def reject_pipeline():
    from deepspeed.pipe import PipelineModule

    return get_config_error(
        {}, {}, PipelineModule([nn.Linear(8, 8), nn.Linear(8, 8)], num_stages=2)
    )


def reject_mpu():
    world = dist.group.WORLD
    single_rank_group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    unit = SimpleNamespace()
    for dimension, group in (("data", world), ("model", single_rank_group)):
        setattr(unit, f"get_{dimension}_parallel_group", lambda group=group: group)
        setattr(unit, f"get_{dimension}_parallel_rank", group.rank)
        setattr(unit, f"get_{dimension}_parallel_world_size", group.size)
    return get_config_error({}, {}, mpu=unit)


def reject_missing_attribute():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    original = DeepSpeedZeroOptimizer.gradient_reduction_w_predivide
    del DeepSpeedZeroOptimizer.gradient_reduction_w_predivide
    try:
        return get_config_error(create_zero_config(2), {})
    finally:
        DeepSpeedZeroOptimizer.gradient_reduction_w_predivide = original


def reject_block_on_one_rank():
    settings = {"train_batch_size": 2} | ({"vcllm": {}} if dist.get_rank() else {})
    with pytest.raises(vcllm_comm.ConfigError) as caught:
        vcllm_comm.deepspeed.initialize(model=Model(), config=settings)
    return str(caught.value)


def reject_unrequested_block_on_one_rank():
    """The rank without a block would continue into DeepSpeed's collectives."""
    arguments = {"config": {"vcllm": {}} if dist.get_rank() else {}}
    if not dist.get_rank():
        assert not activation._check_block_on_all_ranks(arguments)
        return "same JSON"
    with pytest.raises(vcllm_comm.ConfigError) as caught:
        activation._check_block_on_all_ranks(arguments)
    return str(caught.value)


def reject_mismatched_bits():
    return get_config_error(create_zero_config(2), {"bits": 2 + dist.get_rank()})


def reject_typo_on_one_rank():
    return get_config_error(create_zero_config(2), {"codek": "h264"} if dist.get_rank() else {})


def reject_sparse_under_zero():
    return get_config_error(
        create_zero_config(2), {}, nn.Sequential(nn.Embedding(99, 8, sparse=True), nn.Linear(8, 8))
    )


def reject_weight_bits_under_ddp():
    with pytest.raises(vcllm_comm.ConfigError) as caught:
        create_hooked_model(create_mlp(), weight_bits=3)
    return str(caught.value)


def reject_one_bit_adam_without_backend():
    return get_config_error({"optimizer": {"type": "OneBitAdam", "params": {}}}, {})


def train_with_persistent_parameters():
    try:
        engine = build_engine(create_zero_config(3, stage3_param_persistence_threshold=10**5), {})
    except vcllm_comm.ConfigError as error:
        return str(error)
    is_learning = train_engine(engine, [0]) > train_engine(engine, range(1, 5))
    return is_learning and engine.vcllm.stats().compression_ratio > 5


REJECTED_SETUPS = {
    "has no DeepSpeedZeroOptimizer.gradient_reduction_w_predivide": reject_missing_attribute,
    "having a vcllm block differs": reject_block_on_one_rank,
    "same JSON": reject_unrequested_block_on_one_rank,
    "bits differs (rank 0: 2.0; rank 1: 3.0)": reject_mismatched_bits,
    "Did you mean 'codec'": reject_typo_on_one_rank,
    "which ZeRO cannot take. Set sparse=False": reject_sparse_under_zero,
    "DDP sends no weights": reject_weight_bits_under_ddp,
    "pipeline engine": reject_pipeline,
    "no mpu": reject_mpu,
}


def reset_activation():
    return mock.patch.multiple(activation.install_activation(), overrides=None, is_requested=False)


def override_block_settings():
    """Later settings override the block's, until the engine has taken a step."""
    for settings in (
        create_zero_config(0),
        create_zero_config(2),
        create_zero_config(2) | {"vcllm": {"weight_bits": 4}},
    ):
        engine = build_engine({"vcllm": {"bits": 1}} | settings)
        first_state = engine.vcllm
        assert vcllm_comm.register(engine) is first_state
        state = vcllm_comm.register(engine, bits=4)
        assert first_state.is_closed and state is engine.vcllm
        train_engine(engine, range(2))
        block = settings.get("vcllm", {}) | {
            "bits": 4,
            "codec": state._reducer.codec_choice.codec.name,
        }
        expected = build_engine(settings, block)
        train_engine(expected, range(2))
        assert torch.equal(gather_weights(engine), gather_weights(expected))
        assert state.step == 2 and state.stats().compression_ratio > 6
        with pytest.raises(vcllm_comm.ConfigError, match="compressed already"):
            vcllm_comm.register(engine, bits=3)
    with pytest.raises(vcllm_comm.ConfigError, match="Unknown key 'vclm'"):
        build_engine({"vclm": {}})
    return build_engine(VCLLM_ADAM).vcllm.describe()


def test_block_enables_the_plugin_without_a_call(outcomes):
    assert all("momentum values of VcllmAdam" in text for text in outcomes["block only"])


def collect_log_messages():
    import deepspeed

    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vcllm_comm").addHandler(handler)
    original_init = deepspeed.DeepSpeedEngine.__init__
    engine = build_engine(create_zero_config(2), {"bits": 2, "weight_bits": 3})
    assert (
        deepspeed.DeepSpeedEngine.__init__ is original_init and engine.vcllm.config.weight_bits == 3
    )
    for settings in ({}, {"vcllm": {}}):
        config = settings | {"train_batch_size": 2}
        assert vcllm_comm.deepspeed.initialize(model=Model(), config=config)[0].vcllm is None

    assert build_engine({}).vcllm is None
    with reset_activation():
        vcllm_comm.deepspeed.enable()
        vcllm_comm.deepspeed.enable()
        with mock.patch.object(deepspeed, "__version__", "0.99.0"):
            engine = build_engine({"vcllm": {}})
        engine.enable_backward_allreduce = False
        engine.backward(engine(create_batch(engine, 0)))
        engine.step()
    return list(lines)


def enable_and_disable():
    """Return the `bits` of each engine, or None where it is not compressed."""
    import deepspeed

    def get_bits(engine):
        return engine.vcllm and engine.vcllm.config.bits

    blocks = (True, False, {"enabled": True, "bits": 3}, {"enabled": False, "bits": 3})
    actual = {"block": [get_bits(build_engine({}, block)) for block in blocks]}
    with reset_activation():
        vcllm_comm.deepspeed.enable(bits=4)
        json_configs = ({}, {"vcllm": {"bits": 1, "start_step": 7}}, {"vcllm": False})
        engines = [build_engine(settings) for settings in json_configs]
        vcllm_comm.deepspeed.enable(weight_bits=3)
        assert deepspeed.initialize(model=Model(), config={"train_batch_size": 2})[0].vcllm is None
    actual["enable"] = [*map(get_bits, engines), engines[1].vcllm.config.start_step]
    engine = build_engine(create_zero_config(2))
    state = vcllm_comm.register(engine, bits=3)
    train_engine(engine, range(2))
    actual["register"] = state is engine.vcllm and state.stats().compression_ratio > 8
    return actual


def test_each_way_to_enable_and_disable(outcomes):
    expected = {"block": [2, None, 3, None], "enable": [4, 4, None, 7], "register": True}
    assert outcomes["enabling"] == [expected, expected]


@pytest.fixture(scope="module")
def outcomes():
    cases = {
        "log": (collect_log_messages,),
        "block only": (override_block_settings,),
        "enabling": (enable_and_disable,),
        "one-bit": (reject_one_bit_adam_without_backend,),
    }
    cases |= {text: (get_config_error, *case) for text, case in REJECTED_CONFIGS.items()}
    cases["persistent"] = (train_with_persistent_parameters,)
    # The last of these leave DeepSpeed's global groups changed.
    return DeepSpeedResults(cases | {text: (case,) for text, case in REJECTED_SETUPS.items()})


@pytest.mark.parametrize("text", [*REJECTED_CONFIGS, *REJECTED_SETUPS])
def test_invalid_setup_raises_on_every_rank(outcomes, text):
    for message in outcomes[text]:
        assert text in message


def test_release_specific_errors(outcomes, old_deepspeed):
    assert "VcllmAdam" in outcomes["one-bit"][0] and outcomes["persistent"] == [True, True]
    cases = {
        "one-bit": (reject_one_bit_adam_without_backend,),
        "persistent": (train_with_persistent_parameters,),
    }
    old_outcomes = DeepSpeedResults(cases, release=old_deepspeed)
    assert "comm_backend_name" in old_outcomes["one-bit"][0]
    assert all("stage3_param_persistence_threshold" in text for text in old_outcomes["persistent"])


def test_startup_log_describes_the_compression(outcomes):
    (summary, no_block, no_optimizer, unknown, bypassed), on_rank_1 = outcomes["log"]
    assert summary == (
        "vcllm-comm compresses 42934 of 42934 gradient values to 2 bits, and the gathered "
        "weights to 3 bits, with software quant, at ZeRO-2."
    )
    assert 'no "vcllm" block' in no_block and "no optimizer" in no_optimizer
    assert "not 0.99.0" in unknown
    assert "without passing vcllm-comm any gradient" in bypassed and on_rank_1 == [bypassed]


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"amp": {"enabled": True}}, "amp.enabled"),
        ({"sparse_gradients": True}, "sparse_gradients"),
        ({"hybrid_engine": {"enabled": True}}, "hybrid_engine.enabled"),
        (create_zero_config(3, mics_shard_size=2), "mics_shard_size"),
        (create_zero_config(2, zenflow={}), "zenflow"),
        (create_zero_config(1, contiguous_gradients="false"), "contiguous_gradients"),
    ],
)
def test_platform_specific_keys_are_rejected(settings, key):
    with pytest.raises(vcllm_comm.ConfigError, match=key):
        plugin_settings.read_request(settings | {"vcllm": {}}, Model(), has_client_optimizer=True)
