"""Keeps the exchange's GPU work off the stream that backward runs on, and times it there."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from ..compat.profiler import record_range
from ..stats import Counters

_HIGH_PRIORITY = -1


@cache
def _get_codec_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one codec stream. The allocator caches memory for each stream."""
    return torch.cuda.Stream(device, priority=_HIGH_PRIORITY)


class CodecStream:
    """The codec's CUDA stream, with high priority as the link waits for it. A no-op on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _get_codec_stream(device) if device.type == "cuda" else None

    def record_caller_event(self) -> Callable[[], None]:
        """Return a function that makes this stream wait for what the caller has queued so far."""
        if self._stream is None:
            return lambda: None
        return partial(
            self._stream.wait_event, torch.cuda.current_stream(self._device).record_event()
        )

    def block_caller_stream(self) -> None:
        """Make the caller's stream wait for the work queued on this stream so far."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def make_current(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


def capture_stream(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """Return a context manager that resumes the current stream, and then waits for it.

    The allocator reuses a block once its stream is done with it, so only that stream may read it.
    """
    if device.type != "cuda":
        return nullcontext
    stream = torch.cuda.current_stream(device)

    @contextmanager
    def resume_stream() -> Iterator[None]:
        with torch.cuda.stream(stream):
            yield
        torch.cuda.current_stream(device).wait_stream(stream)

    return resume_stream


class StageTimer:
    """Adds each stage's time to `counters`. On a GPU it times the current stream, not the host."""

    def __init__(self, device: torch.device, counters: Counters) -> None:
        self._device = device
        self.counters = counters
        self._pending_events: deque[tuple[str, torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Time the block, which is also a range called `vcllm::<stage>` in a profile."""
        with record_range(stage):
            if self._device.type != "cuda":
                with self.counters.time_stage(stage):
                    yield
                return
            start = self._record_event()
            yield
            self._pending_events.append((stage, start, self._record_event()))

    def collect_times(self) -> None:
        """Wait for the current stream, so any stream may use its results, and record the times."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        while self._pending_events:
            stage, start, end = self._pending_events.popleft()
            if not end.query():  # A prefetch on another stream may still be running.
                end.synchronize()
            self.counters.add(**{f"{stage}_seconds": start.elapsed_time(end) / 1000})

    def _record_event(self) -> torch.cuda.Event:
        stream = torch.cuda.current_stream(self._device)
        return stream.record_event(torch.cuda.Event(enable_timing=True))
