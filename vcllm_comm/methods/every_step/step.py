"""Tracks training steps. Adapters report each one, and only this module commits or undoes it."""

import logging

from ...config import Config
from ...exchange.rounds.step_record import StepRecord
from ...network import control
from ...network.transport import Transport
from .adaptive import AdaptivePolicy
from .mask_tracker import MaskTracker
from .residual_store import ResidualStore
from .traffic_monitor import TrafficMonitor

logger = logging.getLogger("vcllm_comm")


class StepTracker:
    def __init__(
        self,
        config: Config,
        transport: Transport,
        residuals: ResidualStore | None,
        mask_tracker: MaskTracker,
        record: StepRecord,
    ) -> None:
        self.count = 0
        """The number of steps that were applied, not counting skipped ones."""
        self.is_open = False
        self.traffic_monitor = TrafficMonitor(transport.counters)
        self._previous_exchange_seconds = 0.0
        self.rate_biases = record.rate_biases
        self._start_step = config.start_step
        self._transport = transport
        self._residuals, self._mask_tracker = residuals, mask_tracker
        self._record = record
        self._adaptive_policy = AdaptivePolicy() if config.adaptive else None
        self._committed_biases: dict[str, float] = {}

    @property
    def is_compressing(self) -> bool:
        return self.count >= self._start_step and not self.is_compression_paused

    @property
    def is_compression_paused(self) -> bool:
        """Whether `adaptive` has chosen an uncompressed step, which also sends the residuals."""
        return self._adaptive_policy is not None and not self._adaptive_policy.should_compress

    def begin(self, loss_scale: float | None = None, is_accumulating: bool = False) -> None:
        """Open a step. With a `loss_scale`, it can be undone exactly until `commit`.

        If `is_accumulating`, this step's means are added to those of the previous step.
        """
        if self._residuals is not None:
            self._residuals.loss_scale = loss_scale
        self._mask_tracker.begin_step(is_accumulating, is_scaled=loss_scale is not None)
        self.is_open = True

    def end(self, applied: bool, may_be_skipped: bool = False) -> None:
        """Close the step on every rank. Unless `applied`, its residual updates are undone."""
        self.is_open = False
        self._record.end_step(applied, self.is_compressing)
        self.traffic_monitor.end_step(should_log=self._transport.global_rank == 0)
        total_seconds = self._transport.counters["exchange_seconds"]
        seconds = total_seconds - self._previous_exchange_seconds
        self._previous_exchange_seconds = total_seconds
        if not applied:
            self.roll_back()
            return
        if self._adaptive_policy and seconds and self.count >= self._start_step:
            self._update_adaptive_policy(self._adaptive_policy, seconds)
        self.count += 1
        if not may_be_skipped:
            self.commit()

    def resume(self, count: int, rate_biases: dict[str, float]) -> None:
        self.count = count
        self._set_rate_biases(rate_biases)
        self.commit()

    def set_transport(self, transport: Transport) -> None:
        """Switch to another group of ranks, and drop the timings and tiling of the old one."""
        self._transport = transport
        if self._adaptive_policy is not None:
            self._adaptive_policy = AdaptivePolicy()
        if self._residuals is not None:
            self._residuals.move_all_to_host()

    def roll_back(self) -> None:
        """Roll back the residuals and rate biases to the last `commit`."""
        self._set_rate_biases(self._committed_biases)
        if self._residuals is not None:
            self._residuals.roll_back()

    def commit(self) -> None:
        self._committed_biases = dict(self.rate_biases)
        if self._residuals is not None:
            self._residuals.commit()

    def _set_rate_biases(self, biases: dict[str, float]) -> None:
        """Replace the rate biases in place, since the coders share the dict."""
        self.rate_biases.clear()
        self.rate_biases.update(biases)

    def _update_adaptive_policy(self, policy: AdaptivePolicy, seconds: float) -> None:
        was_compressing = policy.should_compress
        preferred_compression = policy.prefers_compression
        # The last rank to arrive waits for no other, so the minimum is the true exchange time.
        microseconds = min(control.all_gather_int(self._transport, round(seconds * 1e6)))
        if shard_transport := self._transport.shard_transport:
            microseconds = max(control.all_gather_int(shard_transport, microseconds))
        policy.record_time(microseconds / 1e6)
        if policy.should_compress != was_compressing and self._residuals is not None:
            self._residuals.cancel_tile_freeing()
        if policy.prefers_compression != preferred_compression and self._transport.rank == 0:
            mode = "Compressing" if policy.prefers_compression else "Sending uncompressed"
            logger.info("%s is faster, as measured at step %d.", mode, self.count)
