"""Collects the results that a rank's rounds leave on its device, to read them in one host sync."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from ...codec.encoder import validate_checksums
from ...errors import EngineError, ExchangeError, PacketError
from ...kernels import columns
from ...kernels.batch import Analysis
from ...kernels.transfers import fetch_arrays
from ...stats import Counters
from ..relative_error import RelativeErrorTracker
from ..tile_group import TileGroup

logger = logging.getLogger("vcllm_comm")

_MAX_CONSECUTIVE_FAILURES = 10


class LocalStatus(NamedTuple):
    corruption: str
    """The error message for the first corrupt packet received, or an empty string."""
    overflowed: bool
    codec_error: str
    """The error message if this rank's encoding or decoding failed, or an empty string."""


class _SentBatch(NamedTuple):
    group: TileGroup
    weight: float | None
    tile_statistics: torch.Tensor
    tile_scales: torch.Tensor
    rate_targets: torch.Tensor
    update_rate_bias: bool


class StepRecord:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.error_tracker = RelativeErrorTracker()
        self.rate_biases: dict[str, float] = {}
        """`RateHistory.bias` for each tile group, by the key of the group's first shard."""
        self._sent: list[_SentBatch] = []
        self._received: list[tuple[Sequence[int], torch.Tensor]] = []
        self._overflow_checks: list[torch.Tensor] = []
        self._has_failed = False
        self._consecutive_failures = 0
        self._codec_error = ""

    def run_guarded[T](self, job: Callable[[], T]) -> T | None:
        """Run the encoding or decoding `job`. Return None if it or an earlier job has failed.

        The error is raised when the step's status is gathered, so that this rank still joins every
        collective.
        """
        try:
            return None if self._codec_error else job()
        except Exception as error:
            # A closed connection, as at exit, is reported by the next transfer.
            if not isinstance(error, ExchangeError):
                logger.exception("The codec failed. Every rank will raise when the step ends.")
            self._codec_error = f"{type(error).__name__}: {error}"
            return None

    def add_sent_packets(
        self, group: TileGroup, analysis: Analysis, weight: float | None, update_rate_bias: bool
    ) -> None:
        """Record sent packets. If `weight` is None, they are left out of the relative error.

        With `update_rate_bias`, their measured rate bias is stored for the group's next packets.
        """
        tables = analysis.tile_statistics, analysis.encoded.float_headers, analysis.rate_state
        self._sent.append(_SentBatch(group, weight, *tables, update_rate_bias))
        self._counters.add(packet_bytes=group.batch.size, values_encoded=group.size)

    def add_received_packets(
        self, group: TileGroup, senders: Sequence[int], checksum_errors: torch.Tensor
    ) -> None:
        self._received.append((senders, checksum_errors))
        self._counters.add(values_decoded=group.size)

    def add_overflow_check(self, tensors: Sequence[torch.Tensor]) -> None:
        """Include `tensors` in the overflow check, for results that came from no packet."""
        extrema = [
            extremum for tensor in tensors if tensor.numel() for extremum in tensor.aminmax()
        ]
        if extrema:
            # Multiplying by zero maps a finite value of any dtype to 0, which fits fp32, and a
            # non-finite value to NaN.
            self._overflow_checks.append(torch.stack(extrema).mul_(0).float())

    def count_fallback(self, error: Exception) -> None:
        """Count a fallback to quant. Raise EngineError after `_MAX_CONSECUTIVE_FAILURES` steps."""
        cause = f"{type(error).__name__}: {error}"
        self._has_failed = True
        if self._consecutive_failures + 1 >= _MAX_CONSECUTIVE_FAILURES:
            raise EngineError(
                f"The video encoder has failed in {self._consecutive_failures + 1} consecutive "
                "steps. "
                f'Run `vcllm-comm doctor`, or use codec="quant". The cause: {cause}'
            ) from error
        self._counters.add(exact_fallbacks=1)
        count = int(self._counters["exact_fallbacks"])
        if count.bit_count() == 1:  # Log at powers of two: a step may fail on many packets.
            logger.warning(
                "The encoder failed, so quant encodes a packet (%d so far). %s", count, cause
            )

    def end_step(self, was_applied: bool = True, was_compressed: bool = True) -> None:
        self._counters.add(steps=1, compressed_steps=was_compressed)
        self.error_tracker.end_step(was_applied)
        self._consecutive_failures = self._consecutive_failures + 1 if self._has_failed else 0
        self._has_failed = False

    def read(self, extra_tensors: Sequence[torch.Tensor]) -> tuple[LocalStatus, list[np.ndarray]]:
        """Read and clear the record. `extra_tensors` are fetched in the same transfer."""
        sent, received, overflow_checks = self._sent, self._received, self._overflow_checks
        self._sent, self._received, self._overflow_checks = [], [], []
        codec_error, self._codec_error = self._codec_error, ""
        sent_tables = [
            tensor
            for batch in sent
            for tensor in (batch.tile_statistics, batch.tile_scales, batch.rate_targets)
        ]
        arrays = iter(
            fetch_arrays(
                [
                    *sent_tables,
                    *(checksum_errors for _, checksum_errors in received),
                    *overflow_checks,
                    *extra_tensors,
                ]
            )
        )
        overflowed = False
        corruption = ""
        for batch in sent:
            tile_statistics, tile_scales, rate_targets = islice(arrays, 3)
            if batch.update_rate_bias:
                self.rate_biases[batch.group.shards[0].key] = float(
                    rate_targets[:, columns.BIAS].mean()
                )
            overflowed |= not np.isfinite(tile_scales[:, columns.FACTOR_UNIT]).all()
            if batch.weight is not None:
                self.error_tracker.add_tile_statistics(batch.group, tile_statistics, batch.weight)
        for senders, _ in received:
            checksum_errors = next(arrays)
            for index in checksum_errors.nonzero()[0][:1]:
                try:
                    validate_checksums(*checksum_errors[index])
                except PacketError as error:
                    corruption = corruption or f"PacketError: From rank {senders[index]}: {error}"
        for _ in overflow_checks:
            overflowed |= bool(np.isnan(next(arrays)).any())
        return LocalStatus(corruption, overflowed, codec_error), list(arrays)
