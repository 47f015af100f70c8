"""Creates the `SyncMethod` that the settings select."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from ..config import Config
from ..network.validation import validate_on_all_ranks
from .adapter import Adapter
from .base import SyncMethod
from .every_step import scalers
from .local_steps.state import LocalState

logger = logging.getLogger("vcllm_comm")


def prepare_lazy_registration() -> None:
    """Call it before a script runs, if its models will be registered inside a forward pass."""
    # In `scaler.scale(model(inputs))`, the method is looked up before the model is registered.
    scalers.install_patches()


def create_sync_method(
    adapter: Adapter,
    options: Mapping[str, Any],
    optimizer: torch.optim.Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> SyncMethod:
    """Every rank must call this."""
    transport = adapter.create_transport()
    with validate_on_all_ranks(transport) as shared_settings:
        config = Config.from_dict(options)
        shared_settings.update(local_steps=config.local_steps, coordinator=config.coordinator)
    if config.local_steps > 1:
        state: SyncMethod = LocalState(adapter, config, transport, optimizer)
    else:
        state = adapter.compress_gradients(config, transport)
        state.attach_optimizers((), (), scaler)
    state.bind_modules(adapter.handle)
    if transport.global_rank == 0:
        logger.info("vcllm-comm %s.", state.describe())
    return state
