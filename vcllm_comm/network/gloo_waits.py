"""Waits for gloo's transfers while their connections are open, and aborts connections.

When a connection closes in the middle of a message, that message's `wait` blocks until the group's
timeout. No call interrupts it, so it runs on a daemon thread that the caller can abandon.

A connection check sends a small message, which makes an exited peer's kernel discard its unsent
data. A large transfer must therefore be followed by a small one, such as the step status.
"""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch

from ..compat import distributed as compat

UNUSED_TAG = 0x76000000
"""No rank sends with this tag. It is far above the small ones that a program's own sends use."""

Peers = tuple[int, ...]
Works = list[tuple[Peers, Any]]
"""Gloo's works, each with the peers that it depends on."""
Failures = dict[Peers, Exception]

# Each check sends 48 bytes and leaves an entry in gloo's tables, so checks are rare until a
# transfer has failed.
_CHECK_SECONDS, _CHECK_SECONDS_AFTER_FAILURE = 2.0, 0.1
_EXIT_SECONDS = 1.0


class Waiter:
    """Waits on a thread that it reuses, since starting one for each wait slows small steps."""

    def __init__(self) -> None:
        self._thread: _WaitingThread | None = None
        self._stop_thread: Callable[[], object] = lambda: None

    def wait(self, group: Any, works: Works, failures: Failures) -> Failures:
        """Wait for `works` in order. Return `failures`, with each set of peers' first error added.

        Those errors have no traceback, since its frames would keep the group and buffers alive.
        """
        return self._finish_wait(self._submit_wait(_Wait(group, iter(works), failures)))

    def close(self) -> None:
        self._stop_thread()
        if self._thread is not None and self._thread.wait is None:
            self._thread.join()

    def watch_ring(self, group: Any, work: Any) -> Callable[[], None]:
        """Return a wait for a ring collective, which raises if a neighbour's connection closes."""
        rank, size = group.rank(), group.size()
        neighbours = tuple({(rank - 1) % size, (rank + 1) % size} - {rank})
        # Begin now: if nobody calls the result, the group's destructor must not wait for `work`.
        pending = self._submit_wait(_Wait(group, iter([(neighbours, work)]), {}))

        def wait() -> None:
            for error in self._finish_wait(pending).values():
                raise error

        return wait

    def _submit_wait(self, wait: "_Wait") -> "_Wait":
        if self._thread is None or not self._thread.is_idle:
            self._stop_thread()
            self._thread = _WaitingThread()
            self._stop_thread = weakref.finalize(self, self._thread.stop)
        self._thread.submit_wait(wait)
        return wait

    def _finish_wait(self, wait: "_Wait") -> Failures:
        suspected_work, failures = None, wait.failures
        while not wait.done.wait(_CHECK_SECONDS_AFTER_FAILURE if failures else _CHECK_SECONDS):
            peers, work = wait.current
            error = _check_connections(wait.group, peers)
            # A peer may close just after its message arrived whole, so one check is not enough.
            if error and work is suspected_work:
                failures.setdefault(peers, error)
                wait.is_abandoned = True
                wait = self._submit_wait(_Wait(wait.group, wait.works, failures))
            suspected_work = work if error else None
        return failures


@dataclass
class _Wait:
    group: Any
    works: Iterator[tuple[Peers, Any]]
    failures: Failures
    current: tuple[Peers, Any] = ((), None)
    is_abandoned: bool = False
    done: threading.Event = field(default_factory=threading.Event)

    def run(self) -> None:
        for peers, work in self.works:
            self.current = peers, work
            try:
                if peers not in self.failures:
                    work.wait()
            except Exception as error:
                self.failures.setdefault(peers, error.with_traceback(None))
            if self.is_abandoned:
                return


class _WaitingThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="vcllm-wait", daemon=True)
        self.wait: _Wait | None = None
        self._is_stopping = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self.start()

    @property
    def is_idle(self) -> bool:
        return self.wait is None and not self._is_stopping

    def submit_wait(self, wait: _Wait) -> None:
        self.wait = wait
        self._wakeups.put(None)

    def stop(self) -> None:
        """End the thread after its current wait, if it has one."""
        self._is_stopping = True
        self._wakeups.put(None)

    def run(self) -> None:
        self._wakeups.get()
        while self.wait:
            self.wait.run()
            done, self.wait = self.wait.done, None
            done.set()
            self._wakeups.get()


def abort_connections(group: Any, peers: Iterable[int]) -> None:
    """Close a gloo group's connections. Gloo has no abort, but a timed-out receive closes all."""
    for peer in peers:
        with suppress(RuntimeError):
            _post_unmatched_receive(group, peer).wait(timedelta(milliseconds=1))


def _check_connections(group: Any, peers: Sequence[int]) -> RuntimeError | None:
    if compat.has_call_count_check(group):
        return None
    try:
        for peer in peers:
            _post_unmatched_receive(group, peer)
    except RuntimeError as error:
        return error.with_traceback(None)
    return None


def _post_unmatched_receive(group: Any, peer: int) -> Any:
    """Post a receive that never completes. It raises at once if the connection is closed."""
    return group.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG)


@atexit.register
def _end_waits() -> None:
    """End pending waits at exit, since one that returned during shutdown would abort Python."""
    threads = [thread for thread in threading.enumerate() if isinstance(thread, _WaitingThread)]
    stopping_threads = []
    for thread in threads:
        thread.stop()
        if wait := thread.wait:
            if wait.is_abandoned:
                continue
            abort_connections(wait.group, set(range(wait.group.size())) - {wait.group.rank()})
        stopping_threads.append(thread)
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in stopping_threads:
        thread.join(max(0, deadline - time.monotonic()))
