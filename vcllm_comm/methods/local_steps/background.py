"""Runs the fixed schedule's syncs on a background thread, while training continues."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

import torch

from ...compat.threads import register_exit_callback
from ...errors import ExchangeError
from ...exchange.plan import Tensors
from ...exchange.step_status import is_corruption_error, is_raised_on_all_ranks
from ...network import control
from ...network.failures import is_timeout
from ...network.membership import Membership
from ...network.streams import CodecStream
from ...network.transport import Transport
from .averager import Averager
from .outer import OuterOptimizer, copy_tensors, scale_tensors, zero_masked
from .sync import FragmentSnapshot, apply_update, initialize_sync_thread, sync_fragment
from .sync_statistics import SyncMetrics, SyncStatistics

logger = logging.getLogger("vcllm_comm")

_CLOSE_TIMEOUT_SECONDS = 5.0
_MAX_CORRUPT_SYNCS = 3


class BackgroundSync:
    """A single-thread executor for syncs. All ranks submit the same jobs in the same order."""

    def __init__(self, averager: Averager, membership: Membership, transport: Transport) -> None:
        self._averager = averager
        self._membership = membership
        self._counters = transport.counters
        self._stream = CodecStream(transport.device)
        self._executor = ThreadPoolExecutor(
            1, "vcllm-sync", initialize_sync_thread, (transport.device,)
        )
        self._latest_job: Future[None] | None = None
        self._has_failed = False
        self._corrupt_sync_count = 0
        self.metrics = SyncMetrics(membership.get_sync_group().machine_count)
        register_exit_callback(self._abort_if_busy)

    @property
    def is_busy(self) -> bool:
        return self._latest_job is not None and not self._latest_job.done()

    def start_sync(
        self, outer: OuterOptimizer, snapshot: FragmentSnapshot, step_seconds: float, is_done: bool
    ) -> Future[Tensors | None]:
        """Start one fragment's sync.

        The future holds the correction to add to the weights, or None if every rank passed
        `is_done`.
        """

        def compute_correction() -> Tensors | None:
            group = self._membership.get_sync_group()
            # Only a rank that is done waits for the others' flags before it syncs.
            wait_for_done_flags = cache(control.start_all_gather_int(group.all_ranks, is_done))
            if is_done and all(wait_for_done_flags()):
                return None
            try:
                result = sync_fragment(
                    group,
                    self._averager,
                    outer,
                    snapshot,
                    contributor_count=group.machine_count,
                    step_seconds=step_seconds,
                )
            except ExchangeError as error:
                # An uncompressed all-reduce cannot name a dead rank, so this wait raises instead.
                if not is_timeout(error):
                    wait_for_done_flags()
                self._retry_or_raise(error)
                # The weights still hold the pseudo-gradient, so the fragment's next sync sends it.
                outer.mean_residuals = {}
                scale_tensors(snapshot.weights, 0)
                return snapshot.weights
            wait_for_done_flags()
            self._corrupt_sync_count = 0
            correction = apply_update(outer, result.update)
            self.metrics = result.statistics.compute_metrics()
            return correction

        return self._submit_job(compute_correction)

    def average_weights(
        self,
        outer: OuterOptimizer,
        weights: Tensors,
        change_flags: torch.Tensor,
        output: Tensors,
        flush_residuals: bool,
    ) -> None:
        """Write the machines' mean of a fragment's `weights` to `output`, with no outer step.

        What is compressed is their difference from the global weights.
        """
        difference = outer.copy_to_device(weights)

        def compute_mean() -> Tensors:
            group = self._membership.get_sync_group()
            statistics = SyncStatistics(group, outer, difference, change_flags)
            while True:
                try:
                    mean = self._averager.compute_plain_mean(
                        group, outer, outer.copy_to_device(difference), flush_residuals
                    )
                    break
                except ExchangeError as error:
                    self._retry_or_raise(error)
            self._corrupt_sync_count = 0
            outer.add_global_weights(mean)
            zero_masked(mean, statistics.pruned_masks)
            return mean

        copy_tensors(output, self.wait(self._submit_job(compute_mean)))

    def wait[T](self, job: Future[T]) -> T:
        """Wait for `job` and return its result. The caller's stream may then use what it wrote."""
        try:
            with self._counters.time_stage("stall"):
                result = job.result()
        except BaseException as error:
            self._has_failed = True
            self._handle_failure(error)
            raise
        self._stream.block_caller_stream()
        return result

    def raise_if_failed(self) -> None:
        if self._has_failed:
            raise ExchangeError(
                "An earlier sync failed, so the machines no longer share their weights. "
                "Restart from a checkpoint; you may still save the model now."
            )

    def close(self) -> None:
        # A slower machine may still need the latest sync.
        if self._latest_job is not None:
            wait([self._latest_job], _CLOSE_TIMEOUT_SECONDS)
        self._abort_if_busy()
        self._executor.shutdown()
        self._latest_job = None

    def _submit_job[T](self, job: Callable[[], T]) -> Future[T]:
        wait_for_caller_stream = self._stream.record_caller_event()

        def run_job() -> T:
            try:
                with self._stream.make_current():
                    wait_for_caller_stream()
                    return job()
            except Exception as error:
                self._handle_failure(error)
                raise

        future = self._executor.submit(run_job)
        # A job's result is large, so only the schedule keeps the future that references it.
        self._latest_job = completion = Future[None]()
        future.add_done_callback(lambda _: completion.set_result(None))
        return future

    def _retry_or_raise(self, error: ExchangeError) -> None:
        """Raise `error`, but allow fewer than `_MAX_CORRUPT_SYNCS` corrupt syncs in a row."""
        self._corrupt_sync_count += 1
        if not is_corruption_error(error) or self._corrupt_sync_count >= _MAX_CORRUPT_SYNCS:
            raise error
        logger.warning("The pseudo-gradient will be sent again. %s", error)

    def _abort_if_busy(self) -> None:
        """Abort an unfinished sync, since the thread may be waiting for an unresponsive rank."""
        if self.is_busy:
            self._membership.abort_connections()

    def _handle_failure(self, error: BaseException) -> None:
        """Abort connections unless all ranks raised `error`, so that none waits for its timeout."""
        if not is_raised_on_all_ranks(error):
            self._membership.abort_connections()
