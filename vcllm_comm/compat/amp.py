"""GradScaler's private names."""

import torch

from .private import get_required_attribute


def has_skipped_step(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """Whether `scaler.step(optimizer)` skipped the update. Call it before `scaler.update`."""
    state = get_required_attribute(scaler, "_per_optimizer_states")[id(optimizer)]
    return any(state["found_inf_per_device"].values())
