"""Under `local_steps`, keeps SyncBatchNorm's statistics inside each machine."""

import weakref
from collections.abc import Callable

import torch.distributed as dist
from torch import nn

_Group = dist.ProcessGroup | None

# Each layer's machine group and original group. The machine group is set only during forward, since
# a model that refers to a process group cannot be copied.
_GROUPS: weakref.WeakKeyDictionary[nn.Module, tuple[_Group, _Group]] = weakref.WeakKeyDictionary()


def restrict_to_group(model: nn.Module, group: _Group, job_group: _Group) -> Callable[[], None]:
    """Make the layers that sync over all ranks use `group`. Return a function that undoes it."""
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.SyncBatchNorm)
        and layer.process_group in (None, dist.group.WORLD, job_group)
    ]
    handles = [layer.register_forward_pre_hook(_set_process_group) for layer in layers]
    handles += [
        layer.register_forward_hook(_restore_process_group, always_call=True) for layer in layers
    ]
    _GROUPS.update({layer: (group, layer.process_group) for layer in layers})

    def remove_hooks() -> None:
        for handle in handles:
            handle.remove()

    return remove_hooks


def _set_process_group(layer: nn.SyncBatchNorm, *_: object) -> None:
    if layer in _GROUPS:
        layer.process_group = _GROUPS[layer][0]


def _restore_process_group(layer: nn.SyncBatchNorm, *_: object) -> None:
    if layer in _GROUPS:
        layer.process_group = _GROUPS[layer][1]
