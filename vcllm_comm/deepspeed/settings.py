"""Reads the `vcllm` block, and rejects set-ups that would bypass the plugin or are untested."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..compat.private import get_required_attribute
from ..config import Config, format_suggestion, parse_boolean
from ..errors import ConfigError
from . import internals

BLOCK_KEY = "vcllm"
VCLLM_ADAM = "vcllmadam"
ADAM_OPTIONS = ("lr", "betas", "eps", "weight_decay")

_ZERO = "zero_optimization"
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "amp.enabled": (False,),
    "compile.deepcompile": (False,),
    "expert_parallel.enabled": (False,),
    "gradient_allreduce_op": ("mean",),
    "hybrid_engine.enabled": (False,),
    "sequence_parallel_size": (1,),
    "sparse_gradients": (False,),
    "tensor_parallel.autotp_size": (0, 1),
    f"{_ZERO}.mics_shard_size": (-1, 0),
    f"{_ZERO}.offload_optimizer.device": ("none", "cpu"),
    f"{_ZERO}.offload_optimizer.ratio": (1,),
    f"{_ZERO}.offload_optimizer.super_offload": (False,),
    f"{_ZERO}.offload_param.device": ("none", "cpu"),
    f"{_ZERO}.reflow": (),
    f"{_ZERO}.zenflow": (),
    f"{_ZERO}.zero_quantized_gradients": (False,),
    f"{_ZERO}.zero_quantized_nontrainable_weights": (False,),
    f"{_ZERO}.zero_quantized_weights": (False,),
    f"{_ZERO}.zeropp_loco_param": (),
}
"""The values that each of these keys may have. Leaving a key out is always allowed."""


@dataclass(frozen=True)
class Request:
    config: Config
    optimizer: str | None = None
    """The optimizer's type in lower case, if it exchanges momentum in place of gradients."""


def is_plugin_requested(settings: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed's JSON requests the plugin, even by a typo that `read_request` rejects."""
    keys = "optimizer.type", "optimizer.params.comm_backend_name"
    requested_names = {str(_get_nested_value(settings, key)).lower() for key in keys}
    return bool(requested_names & {VCLLM_ADAM, BLOCK_KEY}) or _has_block_key(settings)


def read_request(
    settings: Mapping[str, Any],
    model: nn.Module,
    has_client_optimizer: bool,
    overrides: Mapping[str, Any] | None = None,
) -> Request | str:
    """Return the `Request` in DeepSpeed's JSON and `overrides`, or why compression is off."""
    for key in settings:
        if key != BLOCK_KEY and _is_similar_to_block_key(key):
            raise ConfigError(
                f"Unknown key {key!r} in DeepSpeed's JSON. Did you mean {BLOCK_KEY!r}?"
            )
        if key != BLOCK_KEY and _has_block_key(settings[key]):
            raise ConfigError(
                f'The "{BLOCK_KEY}" block is inside {key!r}. Move it to the top level.'
            )
    optimizer_type = (
        "" if has_client_optimizer else str(_get_nested_value(settings, "optimizer.type")).lower()
    )
    backend = _get_nested_value(settings, "optimizer.params.comm_backend_name")
    has_vcllm_backend = (
        optimizer_type in internals.ONE_BIT_OPTIMIZERS and str(backend).lower() == BLOCK_KEY
    )
    is_momentum_optimizer = optimizer_type == VCLLM_ADAM or has_vcllm_backend
    if overrides and not has_client_optimizer and "optimizer" not in settings:
        # Lightning builds such an engine to evaluate, with JSON that may conflict with `overrides`.
        return "it has no optimizer"
    if BLOCK_KEY not in settings and not is_momentum_optimizer and overrides is None:
        return f'its JSON has no "{BLOCK_KEY}" block. Add one, or pass settings such as bits'
    try:
        is_enabled, config = _read_block(settings.get(BLOCK_KEY, {}), overrides or {})
    except ConfigError as error:
        raise ConfigError(f'In the "{BLOCK_KEY}" block: {error}') from None
    if not is_enabled and is_momentum_optimizer:
        raise ConfigError(
            f'This optimizer always compresses, but the "{BLOCK_KEY}" block is disabled. '
            'Enable it, or set optimizer.type to "AdamW".'
        )
    if not is_enabled:
        return f'its "{BLOCK_KEY}" block is disabled'

    stage = _get_zero_stage(settings)
    _check_keys(settings, stage)
    if (
        not stage
        and _get_nested_value(settings, "fp16.enabled")
        and _get_nested_value(settings, "fp16.loss_scale") != 1
    ):
        raise ConfigError(
            "Without ZeRO, DeepSpeed divides fp16 gradients by a loss scale that it never applied, "
            f"with or without vcllm-comm. Use bf16, or a {_ZERO}.stage of 1 or more, or set "
            "fp16.loss_scale to 1."
        )
    if isinstance(model, internals.import_submodule().PipelineModule):
        raise _create_unsupported_error(
            "the pipeline engine", "Pass a plain module, not a PipelineModule"
        )
    if config.local_steps > 1:
        _check_local_steps(
            stage, is_momentum_optimizer or optimizer_type in internals.ONE_BIT_OPTIMIZERS
        )
    if config.weight_bits is not None:
        _check_weight_bits(settings, stage)
    if optimizer_type in internals.ONE_BIT_OPTIMIZERS:
        _check_one_bit(has_vcllm_backend)
    if is_momentum_optimizer and stage:
        raise ConfigError(
            f"Under ZeRO momentum never leaves its rank. Set {_ZERO}.stage to 0, or "
            f'optimizer.type to "AdamW", and the "{BLOCK_KEY}" block will compress the gradients.'
        )
    if optimizer_type == VCLLM_ADAM:
        config = _apply_adam_options(config, _get_nested_value(settings, "optimizer.params") or {})
    return Request(config, optimizer_type if is_momentum_optimizer else None)


def check_engine(engine: internals.Engine) -> None:
    """Reject the unsupported set-ups that can be detected only after the engine is built."""
    if engine.mpu is not None or engine.dp_world_size != dist.get_world_size():
        raise _create_unsupported_error(
            "tensor or sequence parallelism", "Pass no mpu or mesh_param"
        )
    if engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.float16:
        raise _create_unsupported_error(
            "fp16 autocast", 'Set torch_autocast.dtype to "bfloat16", or use fp16'
        )
    if engine.zero_optimization_stage() == 3 and _has_gather_race(engine):
        raise ConfigError(
            "On gloo, ZeRO-3 in DeepSpeed 0.19.6 reads persistent parameters before they arrive, "
            f"with or without vcllm-comm. Set {_ZERO}.stage3_param_persistence_threshold to 0, "
            "or upgrade DeepSpeed."
        )


def _read_block(block: object, overrides: Mapping[str, Any]) -> tuple[bool, Config]:
    if not isinstance(block, Mapping):
        if str(block).strip().lower() not in ("true", "false"):
            raise ConfigError(
                f'It must be true, false or an object like {{"bits": 2}}, not {block!r}.'
            )
        block = {"enabled": block}
    options = {key: value for key, value in block.items() if key != "enabled"}
    for key in options:
        if difflib.get_close_matches(str(key).lower(), ["enabled"], cutoff=0.75):
            raise ConfigError(f"Unknown setting {key!r}. Did you mean 'enabled'?")
    return parse_boolean("enabled", block.get("enabled", True)), Config.from_dict(
        {**options, **overrides}
    )


def _check_keys(settings: Mapping[str, Any], stage: int) -> None:
    required_values = {f"{_ZERO}.contiguous_gradients": (True,)} if stage in (1, 2) else {}
    for key, allowed in (_ALLOWED_VALUES | required_values).items():
        value = _get_nested_value(settings, key)
        if value is not None and value not in allowed:
            raise _create_unsupported_error(f"{key} = {value!r}", "Remove that key")


def _check_local_steps(stage: int, is_momentum_optimizer: bool) -> None:
    if stage:
        raise ConfigError(
            f"local_steps needs full replicas, and ZeRO-{stage} shards over all ranks. Set "
            f"{_ZERO}.stage to 0, use HSDP, or remove local_steps to compress every step."
        )
    if is_momentum_optimizer:
        raise ConfigError(
            'This optimizer sends its momentum in every step. Set optimizer.type to "AdamW", '
            "or remove local_steps."
        )


def _check_weight_bits(settings: Mapping[str, Any], stage: int) -> None:
    if not stage:
        raise ConfigError(
            f"weight_bits needs ZeRO, since stage 0 sends no weights. Remove it, or set "
            f"{_ZERO}.stage."
        )
    key = f"{_ZERO}.stage3_use_all_reduce_for_fetch_params"
    if stage == 3 and _get_nested_value(settings, key):
        raise _create_unsupported_error(f"{key} with weight_bits", "Remove that key")


def _check_one_bit(has_vcllm_backend: bool) -> None:
    if not hasattr(internals.import_submodule("runtime.config"), "ONEBIT_ADAM_OPTIMIZER"):
        raise ConfigError(
            'DeepSpeed has no 1-bit optimizers after 0.19.6. Set optimizer.type to "VcllmAdam".'
        )
    if not has_vcllm_backend:
        raise ConfigError(
            f'Set optimizer.params.comm_backend_name to "{BLOCK_KEY}", or remove the '
            f'"{BLOCK_KEY}" block: this optimizer would otherwise use DeepSpeed\'s compressor.'
        )


def _apply_adam_options(config: Config, options: Mapping[str, Any]) -> Config:
    # The last two are harmless in a block that was written for 1-bit Adam.
    known_keys = (*ADAM_OPTIONS, "freeze_step", "comm_backend_name", "cuda_aware")
    for key in options:
        if key not in known_keys:
            raise ConfigError(
                f"VcllmAdam has no optimizer.params.{key}. {format_suggestion(key, known_keys)}"
            )
    try:
        warmup_config = replace(config, start_step=options.get("freeze_step", 0))
    except ConfigError as error:
        raise ConfigError(str(error).replace("start_step", "freeze_step")) from None
    return warmup_config if warmup_config.start_step > config.start_step else config


def _has_gather_race(engine: internals.Engine) -> bool:
    return (
        internals.import_submodule().__version__.startswith("0.19.6")
        and dist.get_backend() == "gloo"
        and len(get_required_attribute(engine.optimizer, "persistent_parameters")) > 1
    )


def _has_block_key(settings: object) -> bool:
    if not isinstance(settings, Mapping):
        return False
    return any(
        _is_similar_to_block_key(key) or _has_block_key(value) for key, value in settings.items()
    )


def _is_similar_to_block_key(key: str) -> bool:
    normalized_key = str(key).strip().lower()
    return normalized_key.startswith(BLOCK_KEY) or bool(
        difflib.get_close_matches(normalized_key, [BLOCK_KEY], cutoff=0.75)
    )


def _get_zero_stage(settings: Mapping[str, Any]) -> int:
    return (
        1
        if settings.get(_ZERO) is True
        else int(_get_nested_value(settings, f"{_ZERO}.stage") or 0)
    )


def _get_nested_value(settings: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        settings = settings.get(key) if isinstance(settings, Mapping) else None
    return settings


def _create_unsupported_error(feature: str, remedy: str) -> ConfigError:
    return ConfigError(
        f'vcllm-comm does not support {feature}. {remedy}, or set "{BLOCK_KEY}": false.'
    )
