"""Private threading APIs: the OpenMP thread pool of PyTorch's CPU ops, and Python's exit hooks."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

_WorkerFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_EXIT_CALLBACKS: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def register_exit_callback(method: Any) -> None:
    """Call `method` at exit if its object is alive. `atexit` runs only after threads are joined."""
    _register_exit_hook()
    _EXIT_CALLBACKS[method.__self__] = method.__func__


@functools.cache
def _register_exit_hook() -> None:
    def run_exit_callbacks() -> None:
        for owner, function in [*_EXIT_CALLBACKS.items()]:
            function(owner)

    threading._register_atexit(run_exit_callbacks)  # type: ignore[attr-defined]


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Map on PyTorch's OpenMP threads, which spin-wait and would compete with a separate pool.

    `function` gains from this only while it releases the GIL, as the compiled kernels do.
    """
    thread_count = torch.get_num_threads()
    if min(thread_count, len(items)) < 2 or _load_gomp_parallel() is None:
        return [*map(function, items)]
    queue = iter([*enumerate(items)])
    results = {}
    errors = []

    def process_items(_: object) -> None:
        try:
            for index, item in queue:
                results[index] = function(item)
        except BaseException as error:  # ctypes would print it and continue.
            errors.append(error)

    _load_gomp_parallel()(_WorkerFunction(process_items), None, thread_count, 0)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]


@functools.cache
def _load_gomp_parallel() -> Any:
    """GNU's, LLVM's and Intel's runtimes all export `GOMP_parallel`. Return None without OpenMP."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
