"""Prevents a deadlock in a user hook that wraps `hook`: no bucket completes before the last."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ..errors import ExchangeError

EARLY_WAIT_MESSAGE = (
    "A hook waited for vcllm-comm's future before the step's last bucket, which would hang: "
    "a step's buckets complete together. Return future.then(callback) instead of waiting."
)
_TIMEOUT_SECONDS = 20.0

PlaceholderGetter = Callable[[], torch.Tensor | None]
"""Returns a placeholder result for a bucket if the exchange has failed, and otherwise None.

DDP cannot read an exception that is set from Python, so it must proceed to the last bucket's
future, which raises.
"""


class GuardedFuture(torch.futures.Future):
    """Wraps the future of a bucket before the last, and raises where waiting for it would hang."""

    def __init__(
        self, inner: torch.futures.Future[Any], get_placeholder: PlaceholderGetter
    ) -> None:
        super().__init__()
        self._inner = inner
        self._get_placeholder = get_placeholder
        self._thread = threading.current_thread()
        inner.add_done_callback(self._propagate_result)

    def wait(self) -> Any:
        if not self._inner.done() and threading.current_thread() is self._thread:
            raise ExchangeError(EARLY_WAIT_MESSAGE)
        return self._inner.wait()

    def value(self) -> Any:
        return self._inner.value()

    def then(self, callback: Callable[[Any], Any]) -> "GuardedFuture":
        return GuardedFuture(self._inner.then(callback), self._get_placeholder)

    def _propagate_result(self, done: torch.futures.Future[Any]) -> None:
        try:
            result = done.wait()
        except Exception as error:
            buffer = self._get_placeholder()
            if buffer is None:
                self.set_exception(error)
            else:
                self.set_result(buffer)
        else:
            self.set_result(result)


def start_watchdog(caller: FrameType, on_timeout: Callable[[], None]) -> threading.Timer:
    """Call `on_timeout` if the frame `caller` has not returned after `_TIMEOUT_SECONDS`.

    This catches the waits that `GuardedFuture` cannot intercept, such as `torch.futures.wait_all`.
    Cancel the returned timer once the caller has returned.
    """
    thread_id = threading.get_ident()

    def check_stack() -> None:
        frame = sys._current_frames().get(thread_id)
        while frame is not None and frame is not caller:
            frame = frame.f_back
        if frame is caller:
            on_timeout()

    timer = threading.Timer(_TIMEOUT_SECONDS, check_stack)
    timer.daemon = True
    timer.start()
    return timer
