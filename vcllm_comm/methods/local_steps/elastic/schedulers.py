"""Advances learning-rate schedulers to the run's step, which may be ahead of this machine's."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, ReduceLROnPlateau, SequentialLR

from ....compat.private import get_required_attribute
from ...discovery import find_schedulers


class SchedulerSynchronizer:
    """Advances only schedulers whose count rose equally in two consecutive steps.

    That excludes those that count epochs.
    """

    def __init__(self, optimizers: Sequence[object], known_schedulers: Sequence[Any]) -> None:
        schedulers = [
            scheduler
            for scheduler in find_schedulers(optimizers)
            if not isinstance(scheduler, ReduceLROnPlateau)
        ]
        schedulers += [scheduler for scheduler in known_schedulers if scheduler not in schedulers]
        nested_schedulers = [
            nested
            for scheduler in schedulers
            if isinstance(scheduler, ChainedScheduler | SequentialLR)
            for nested in get_required_attribute(scheduler, "_schedulers")
        ]
        self._schedulers = [
            scheduler for scheduler in schedulers if scheduler not in nested_schedulers
        ]
        self._counts = [*map(_get_step_count, self._schedulers)]
        self._strides = [0] * len(self._schedulers)
        self._local_step_count: int | None = None

    def advance_schedulers(self, run_step: int, local_step_count: int) -> None:
        """Call it before a step, with the run's and this process's counts of completed steps."""
        if local_step_count == self._local_step_count:
            return
        self._local_step_count = local_step_count
        for index, scheduler in enumerate(self._schedulers):
            stride = _get_step_count(scheduler) - self._counts[index]
            # OneCycleLR raises ValueError when it is stepped past its end.
            with warnings.catch_warnings(action="ignore"), suppress(ValueError):
                if stride and stride == self._strides[index]:
                    for _ in range(stride * run_step - _get_step_count(scheduler)):
                        scheduler.step()
            self._counts[index] = _get_step_count(scheduler)
            self._strides[index] = stride


def _get_step_count(scheduler: Any) -> int:
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    if hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's schedulers
        return int(scheduler.last_batch_iteration) + 1
    return _get_step_count(vars(scheduler)["_schedulers"][0])
