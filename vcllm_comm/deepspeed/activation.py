"""Attaches the plugin to each engine that is built, if its JSON or the script asks for that."""

import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Unpack

import torch.distributed as dist
from torch import nn

from ..compat.distributed import create_prefix_store
from ..compat.patching import PatchSet, restore_instance_patches
from ..config import Config
from ..errors import ConfigError
from ..keywords import Settings, document_settings
from ..methods import factory
from ..network import connect
from ..network.store_barrier import wait_for_all_ranks
from ..network.transport import Transport
from ..network.validation import validate_on_all_ranks
from . import checkpoints, internals, momentum, settings, weights
from .adapter import EngineAdapter

logger = logging.getLogger("vcllm_comm")

_engine_counter = itertools.count()


@dataclass
class Activation:
    """The settings that apply to every engine that the wrapped constructor builds."""

    overrides: Mapping[str, Any] | None = None
    """Settings that replace the block's. With None, an engine with no block is uncompressed."""
    is_requested: bool = False
    """Whether the script or the launcher requested the plugin. They do so on every rank."""
    observers: list[Callable[[internals.Engine], None]] = field(default_factory=list)


_ACTIVATION = Activation()
_PATCHES = PatchSet()


def initialize(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """`deepspeed.initialize`, for a copy of vcllm-comm that pip has not installed."""
    deepspeed = internals.import_submodule()
    was_requested, _ACTIVATION.is_requested = _ACTIVATION.is_requested, True
    try:
        with PatchSet() as patches:
            _patch_engine_init(patches, deepspeed.DeepSpeedEngine)
            return deepspeed.initialize(*args, **kwargs)
    finally:
        _ACTIVATION.is_requested = was_requested


@document_settings
def enable(**options: Unpack[Settings]) -> None:
    """Compress every DeepSpeed engine that is built from now on, by any framework.

    With no settings, an engine is compressed only if its JSON has a `vcllm` block. Settings given
    here need no block, and override a block's. `"vcllm": false` still disables compression.

    Args:
    """
    Config.from_dict(options)
    activation = install_activation()
    activation.overrides = options or activation.overrides
    activation.is_requested = True


def install_activation() -> Activation:
    """Wrap `DeepSpeedEngine.__init__` unless it is wrapped already, and return its settings."""
    _patch_engine_init(_PATCHES, internals.import_submodule().DeepSpeedEngine)
    return _ACTIVATION


def attach_to_engine(engine: internals.Engine, options: Mapping[str, Any]) -> Any:
    """Set and return `engine.vcllm`, with `options` overriding the block's. It is collective."""
    if (state := getattr(engine, "vcllm", None)) is not None:
        if not is_replaceable(engine):
            raise ConfigError("This engine is compressed already. Its state is engine.vcllm.")
        if Config.from_dict(asdict(state.config) | dict(options)) == state.config:
            return state
    transport = connect.create_transport(None, engine.device)
    get_json = functools.partial(internals.get_engine_json, engine)
    request = _read_request_on_all_ranks(
        transport, get_json, engine.module, engine.client_optimizer, options
    )
    if not isinstance(request, str) and request.optimizer is not None:
        raise ConfigError(
            "This optimizer is built with its settings. Put them in the JSON's block, or pass them "
            "to vcllm_comm.deepspeed.enable() before the engine is built."
        )
    if state is not None:
        state.close()
        del engine.vcllm, engine.vcllm_is_from_block
    _attach_plugin(engine, request, transport)
    return engine.vcllm


def is_replaceable(engine: internals.Engine) -> bool:
    """Whether `engine.vcllm` came from the JSON's block only, and has not yet taken a step."""
    return "vcllm_is_from_block" in vars(engine) and not engine.vcllm.stats().steps


def _patch_engine_init(patches: PatchSet, engine_class: Any) -> None:
    """Add the patch to `patches`, unless `install_activation` has installed it permanently."""
    if _PATCHES.has_patch(engine_class, "__init__"):
        return
    original_init = engine_class.__init__

    # A plain function, since `zero.Init` reads each module class's `__init__` and assigns it back.
    @functools.wraps(original_init)
    def init_with_plugin(*args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(original_init).bind(*args, **kwargs)
        arguments.apply_defaults()
        _build_engine(original_init, arguments, _ACTIVATION)

    patches.set_attribute(engine_class, "__init__", init_with_plugin)


def _build_engine(
    original_init: Callable[..., None], arguments: inspect.BoundArguments, activation: Activation
) -> None:
    named_arguments = arguments.arguments
    engine = named_arguments["self"]
    get_json = functools.partial(internals.get_json_from_arguments, arguments)
    if not activation.is_requested and not _check_block_on_all_ranks(named_arguments):
        original_init(*arguments.args, **arguments.kwargs)
        engine.vcllm = None
        return
    transport = connect.create_transport(None, internals.predict_device(arguments))
    request = _read_request_on_all_ranks(
        transport,
        get_json,
        named_arguments["model"],
        named_arguments["optimizer"],
        activation.overrides,
    )
    if not isinstance(request, str) and request.optimizer is not None:
        named_arguments["optimizer"] = functools.partial(momentum.build_optimizer, engine, request)
    weights.restore_gathers(named_arguments["model"])
    original_init(*arguments.args, **arguments.kwargs)
    _attach_plugin(engine, request, transport)
    if engine.vcllm is not None and activation.overrides is None:
        engine.vcllm_is_from_block = True
    for observer in activation.observers:
        observer(engine)


def _check_block_on_all_ranks(arguments: Mapping[str, Any]) -> bool:
    """Return whether this rank's JSON requests the plugin. If so, raise unless every rank's does.

    A rank with no block does not wait for the others, since they may not have vcllm-comm.
    """
    has_block = settings.is_plugin_requested(internals.find_json(arguments))
    if not dist.is_initialized():
        return has_block
    store: Any = create_prefix_store(dist.group.WORLD, f"vcllm_comm/engine{next(_engine_counter)}")
    if not has_block:
        store.set("blocks/answer", "no")
        return False
    if not wait_for_all_ranks(
        store, "blocks", dist.get_world_size(), store.timeout.total_seconds()
    ):
        raise ConfigError(
            f'This rank\'s DeepSpeed JSON has a "{settings.BLOCK_KEY}" block, but another rank did '
            "not report one. Give every machine the same JSON, and install vcllm-comm on each."
        )
    return True


def _read_request_on_all_ranks(
    transport: Transport,
    get_json: Callable[[], Mapping[str, Any]],
    model: nn.Module,
    optimizer: object,
    overrides: Mapping[str, Any] | None,
) -> settings.Request | str:
    """Read the request and check that it matches on all ranks, including those with no block."""
    with validate_on_all_ranks(transport) as shared_settings:
        request = settings.read_request(get_json(), model, optimizer is not None, overrides)
        is_disabled = isinstance(request, str)
        shared_settings["having a vcllm block"] = not is_disabled
        shared_settings["the momentum optimizer"] = getattr(request, "optimizer", None)
    return request


def _attach_plugin(
    engine: internals.Engine, request: settings.Request | str, transport: Transport
) -> None:
    # Remove the patches of a replaced state, or of an attempt that raised.
    restore_instance_patches(engine)
    if isinstance(request, str) or engine.basic_optimizer is None:
        engine.vcllm = None
        reason = request if isinstance(request, str) else "it has no optimizer"
        summary = f"compresses nothing in this DeepSpeed engine, because {reason}"
    else:
        with validate_on_all_ranks(transport):
            settings.check_engine(engine)
        engine.vcllm = factory.create_sync_method(EngineAdapter(engine), asdict(request.config))
        checkpoints.attach_state(engine, engine.vcllm)
        summary = engine.vcllm.describe()
    if transport.rank == 0:
        _log_summary(summary)


def _log_summary(summary: str) -> None:
    version = internals.import_submodule().__version__
    if version not in internals.TESTED_RELEASES:
        tested_releases = " and ".join(internals.TESTED_RELEASES)
        summary += f". It is tested with DeepSpeed {tested_releases}, not {version}"
    # A warning shows by default, and this line is the only sign that the block took effect.
    logger.warning("vcllm-comm %s.", summary)
