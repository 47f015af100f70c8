"""Finds the optimizers and schedulers that a script does not pass to `register`.

The `find_` functions scan the heap, which takes tenths of a second, so call them only during
set-up. Their order is arbitrary, and they miss objects that `gc.freeze` has frozen.
"""

import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..compat.patching import PatchSet

ClassFilter = Callable[[type], bool]


def find_instances(base_class: type, class_filter: ClassFilter | None = None) -> list[Any]:
    """Return the live instances of `base_class` whose class passes `class_filter`, if given.

    An instance may be uninitialized. `base_class` must be defined in Python, since only then do
    instances refer to their class.
    """
    classes = set(filter(class_filter, _iterate_class_tree(base_class)))
    referrers = gc.get_referrers(*classes) if classes else ()
    return [referrer for referrer in referrers if type(referrer) in classes]


def find_optimizers(
    parameter_ids: Collection[int], class_filter: ClassFilter | None = None
) -> list[Optimizer]:
    """Return the live optimizers that update a parameter whose `id` is in `parameter_ids`."""
    optimizers = find_instances(Optimizer, class_filter)
    return [optimizer for optimizer in optimizers if _has_any_parameter(optimizer, parameter_ids)]


def find_schedulers(optimizers: Sequence[object]) -> list[LRScheduler]:
    """Return the live PyTorch schedulers of `optimizers`, including nested ones."""
    return [
        scheduler
        for scheduler in find_instances(LRScheduler)
        if any(getattr(scheduler, "optimizer", None) is optimizer for optimizer in optimizers)
    ]


def filter_optimizers(model: nn.Module, optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Return the `optimizers` that update any of the model's parameters."""
    parameter_ids = {*map(id, model.parameters())}
    return [optimizer for optimizer in optimizers if _has_any_parameter(optimizer, parameter_ids)]


def track_new_optimizers() -> Callable[[], list[Optimizer]]:
    """Return a function that lists the live optimizers created after this call, oldest first.

    Unlike `find_optimizers`, it gives the same order on every rank, which `attach_optimizers`
    needs, and is fast enough for a forward hook. `Optimizer.__init__` stays patched.
    """
    optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()

    def track_init(
        original_init: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        original_init(optimizer, *args, **kwargs)
        optimizers[id(optimizer)] = optimizer

    PatchSet().wrap_method(Optimizer, "__init__", track_init)
    return lambda: [*optimizers.values()]


def watch_optimizer_steps[T](
    owner: T, callback: Callable[[T, Optimizer], object]
) -> Callable[[], object]:
    """Call `callback(owner, optimizer)` after each step of every optimizer in this process.

    The hook is removed when `owner` is garbage-collected, or by calling the returned function.
    """
    owner_ref = weakref.ref(owner)

    def handle_step(optimizer: Optimizer, *_: object) -> None:
        if (live_owner := owner_ref()) is not None:
            callback(live_owner, optimizer)

    return weakref.finalize(owner, register_optimizer_step_post_hook(handle_step).remove)


def _has_any_parameter(optimizer: Optimizer, parameter_ids: Collection[int]) -> bool:
    groups = getattr(optimizer, "param_groups", ())
    return any(id(parameter) in parameter_ids for group in groups for parameter in group["params"])


def _iterate_class_tree(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _iterate_class_tree(subclass)
