"""Selects the models to which the launcher's settings apply."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..deepspeed.internals import is_engine
from ..registration import create_adapter, get_state
from ..trainers.integration import log_on_rank_zero

_seen_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def claim_model(model: nn.Module, options: Mapping[str, Any]) -> bool:
    """Mark `model` as seen, and return whether the caller should register it.

    Return False for a DeepSpeed engine or a model seen before, and, with a log message, for a
    model that the script has registered or given a communication hook.
    """
    adapter = create_adapter(model, options)
    if adapter.handle in _seen_models or is_engine(model):
        return False
    _seen_models.add(adapter.handle)
    if get_state(model, options) is not None:
        log_on_rank_zero("skips a model, because the script has registered it itself.")
    elif adapter.has_custom_reduction:
        log_on_rank_zero(
            "compresses nothing in a model that has a custom communication hook. "
            "Remove that hook to use vcllm-comm."
        )
    else:
        return True
    return False
