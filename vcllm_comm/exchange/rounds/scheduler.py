"""Overlaps several rounds, in an order that does not depend on timing."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from enum import Enum, auto

import torch

from ...codec.encoder import use_codec_context
from ...network.streams import CodecStream

type RoundTask[T] = Generator[bool | None, None, T]
"""One round as a generator. It yields after starting a transfer, and waits for it when resumed."""

_DEFER = True


class Mode(Enum):
    INLINE = auto()
    """The calling thread runs the rounds. With quant on NCCL, that only queues device work."""
    BACKGROUND = auto()
    """A background thread runs the rounds. This needs connections that nothing else uses."""
    ENCODE_AHEAD = auto()
    """Like INLINE, but a thread runs the jobs of `encode_ahead`, and `finish` resumes their rounds.

    Waiting for a video encoder would stall backward, yet only the caller may launch collectives.
    """


class Scheduler:
    """Pipelines rounds: each iteration advances all rounds in flight by one stage, newest first.

    Iterations depend only on the order in which rounds are added, so every rank issues the same
    collectives in the same order.
    """

    def __init__(
        self, device: torch.device, mode: Mode, on_failure: Callable[[], None] = lambda: None
    ) -> None:
        self.device = device
        self._mode = mode
        self._on_failure = on_failure
        self._stream = CodecStream(device)
        # A new thread ignores torch.set_num_threads until it calls init_num_threads.
        self._executor = ThreadPoolExecutor(1, "vcllm-codec", initializer=torch.init_num_threads)
        self._in_flight: list[RoundTask[object]] = []
        self._deferred: list[RoundTask[object]] = []
        self._failure: BaseException | None = None

    def add_rounds(self, rounds: Sequence[RoundTask[object]]) -> None:
        """Start `rounds`, whose inputs the calling thread has produced."""
        if not rounds:
            return
        wait_for_caller = self._stream.record_caller_event()

        def start_rounds() -> None:
            wait_for_caller()
            self._start_rounds(rounds)

        self._submit_guarded(start_rounds)

    def encode_ahead[T](self, job: Callable[[], T]) -> RoundTask[T]:
        """Run a round's first encoding: on the thread under ENCODE_AHEAD, and otherwise inline."""
        if self._mode is not Mode.ENCODE_AHEAD:
            return job()
        future = self._executor.submit(self._run_job, job)
        yield _DEFER
        return future.result()

    def finish[T](self, finalize: Callable[[], T]) -> Future[T]:
        """Complete every round, then call `finalize`. The future holds any round's error."""

        def drain_rounds() -> None:
            while self._in_flight or self._deferred:
                rounds, self._deferred = self._deferred, []
                self._start_rounds(rounds)
                self._advance_rounds()

        def get_result() -> T:
            if self._failure is not None:
                raise self._failure
            return finalize()

        self._submit_guarded(drain_rounds)
        return self._submit_job(get_result)

    @contextmanager
    def use_codec_stream(self) -> Iterator[None]:
        """Run the block on the codec's stream, ordered with the caller's, without a host sync."""
        wait_for_caller = self._stream.record_caller_event()
        wait_for_caller()
        with self._stream.make_current():
            yield
        self._stream.block_caller_stream()

    def close(self) -> None:
        self._executor.shutdown()

    def _submit_job[T](self, job: Callable[[], T]) -> Future[T]:
        if self._mode is Mode.BACKGROUND:
            return self._executor.submit(self._run_job, job)
        future: Future[T] = Future()
        try:
            future.set_result(self._run_job(job))
        except Exception as error:
            future.set_exception(error)
        return future

    def _run_job[T](self, job: Callable[[], T]) -> T:
        with use_codec_context(self.device), self._stream.make_current():
            return job()

    def _submit_guarded(self, job: Callable[[], None]) -> None:
        def run_guarded() -> None:
            # After a failed collective the ranks are out of sync, so launch no more.
            if self._failure is None:
                try:
                    job()
                except Exception as error:
                    self._failure = error
                    self._on_failure()

        self._submit_job(run_guarded)

    def _start_rounds(self, rounds: Sequence[RoundTask[object]]) -> None:
        for task in rounds:
            self._in_flight.insert(0, task)
            self._advance_rounds()

    def _advance_rounds(self) -> None:
        for task in list(self._in_flight):
            try:
                if next(task) is _DEFER:
                    self._in_flight.remove(task)
                    self._deferred.append(task)
            except StopIteration:
                self._in_flight.remove(task)
