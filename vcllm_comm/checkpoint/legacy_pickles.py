"""Placeholders for the hooks that a whole model, pickled by an earlier release, names by path.

A model's copy takes no part in training, so each hook does nothing. A name that a pickle can hold
must stay in its module, or move with its whole module and be listed here.
"""

import sys

_MODULE_PATHS = (
    "vcllm_comm.exchange.local",  # 0.2.0
    "vcllm_comm.exchange.local.state",
    "vcllm_comm.ddp.sync_norm",  # 0.3.0 and 0.4.0
    "vcllm_comm.methods.every_step.passes",
)


def register_module_paths() -> None:
    """Make `pickle` resolve each of the removed modules to this one."""
    sys.modules.update(dict.fromkeys(_MODULE_PATHS, sys.modules[__name__]))


def _do_nothing(*_: object) -> None:
    pass


class _InertHook:
    def __init__(self, *_: object) -> None:
        pass

    def __call__(self, *_: object) -> None:
        pass

    _enter = _leave = evaluate = __call__


_LoadWatch = PassWatch = _InertHook
_lend = _take_back = _do_nothing
