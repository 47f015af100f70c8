"""Warns once if most of a step's bytes were not compressed, and names a setting that would help."""

import logging

from ...stats import Counters

logger = logging.getLogger("vcllm_comm")

_COUNTER_NAMES = ("coded_bytes_sent", "bytes_sent", "other_bytes_sent")


class TrafficMonitor:
    def __init__(self, counters: Counters) -> None:
        self.framework_remedy = ""
        """The remedy to log if the framework's traffic, such as weight gathers, dominates."""
        self._counters = counters
        self._previous_totals: list[float] | None = [counters[name] for name in _COUNTER_NAMES]

    def disable_warning(self) -> None:
        self._previous_totals = None

    def end_step(self, should_log: bool) -> None:
        """Check the first step that sent packets, and log any warning if `should_log`."""
        if self._previous_totals is None:
            return
        totals = [self._counters[name] for name in _COUNTER_NAMES]
        compressed_bytes, plugin_bytes, framework_bytes = (
            new - old for new, old in zip(totals, self._previous_totals, strict=True)
        )
        self._previous_totals = None if compressed_bytes else totals
        if (
            should_log
            and compressed_bytes
            and plugin_bytes + framework_bytes > 2 * compressed_bytes
        ):
            remedy = "Name fewer parameters in exclude, and keep them in fp32, bf16 or fp16."
            logger.warning(
                "%.0f%% of the bytes that a step sends are not compressed. %s",
                100 * (1 - compressed_bytes / (plugin_bytes + framework_bytes)),
                self.framework_remedy
                if framework_bytes > plugin_bytes - compressed_bytes
                else remedy,
            )
