"""Agrees on a step's status across ranks: all sent the same tensors, and no packet was corrupt."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ..compat.profiler import record_range
from ..errors import ExchangeError
from ..network import control
from ..network.reports import format_by_rank
from ..network.transport import Transport
from ..network.validation import compute_digest
from .rounds.step_record import LocalStatus, StepRecord

_OVERFLOWED, _CORRUPT, _FAILED = 1, 2, 4
# A rank's status word holds, from the low bits up: its outcome, its readers' flags, and a digest of
# its exchanges.
_OUTCOME_BITS, _DIGEST_SHIFT, _DIGEST_BITS = 3, 36, 26


class DeviceResultReader(Protocol):
    """Has results on the device, which are copied to the host together with the step record."""

    def get_pending_tensors(self) -> list[torch.Tensor]: ...

    def process_results(self, arrays: Sequence[np.ndarray]) -> int | None:
        """Process the host copies of the pending tensors. Return any flags for the other ranks."""


class StepStatus(NamedTuple):
    """The outcome of a step that did not fail. It is the same on every rank."""

    overflowed: bool
    """Whether any averaged value is infinite or NaN."""
    flags: Sequence[int] = ()
    """Each rank's flags from its readers."""


def create_collective_error(message: str, is_corruption: bool = False) -> ExchangeError:
    """Create an error marked as raised on all ranks, so no rank is blocked in a collective."""
    error = ExchangeError(message)
    vars(error).update(is_raised_on_all_ranks=True, is_corruption=is_corruption)
    return error


def is_raised_on_all_ranks(error: BaseException) -> bool:
    return "is_raised_on_all_ranks" in vars(error)


def is_corruption_error(error: BaseException) -> bool:
    """Whether all ranks raised `error`, and its only cause is a corrupt packet."""
    return vars(error).get("is_corruption", False)


class StepStatusExchange:
    def __init__(self, record: StepRecord) -> None:
        self.run_and_step: object = None
        """The run's id and the step number, which must be equal on all ranks."""
        self._record = record
        self._contents_digest = 0

    def start_contents_check(
        self, transport: Transport, contents: object, names: Sequence[str], blocking: bool
    ) -> None:
        """Start checking that all ranks pass the same `contents` to the next exchange.

        A framework chooses the contents, and may choose differently on each rank. On gloo the check
        runs concurrently with the transfer. On NCCL it would synchronise the host with the GPU, so
        it is deferred to `gather_status` unless `blocking` is set.
        """
        self._contents_digest = compute_digest([self._contents_digest, contents])
        if blocking or transport.channel.has_tags:
            wait = control.start_all_gather_int(transport, _pack_digest(self._contents_digest))
            transport.channel.point_to_point.set_pre_wait_check(
                self._contents_digest, lambda: _check_digests(transport, wait(), names)
            )
        if not transport.channel.has_tags:
            transport.channel.point_to_point.run_pre_wait_check()

    def gather_status(
        self, transport: Transport, readers: Sequence[DeviceResultReader]
    ) -> StepStatus:
        """Return the step's status, or raise ExchangeError on all ranks. Reads the device once."""
        contents_digest = compute_digest([self._contents_digest, self.run_and_step])
        self._contents_digest = 0
        with record_range("verdict"):
            local_status, flags = self._read_results(readers)
        outcome = (
            _OVERFLOWED * local_status.overflowed
            + _CORRUPT * bool(local_status.corruption)
            + _FAILED * bool(local_status.codec_error)
        )
        status_words = control.all_gather_int(
            transport, _pack_digest(contents_digest) | flags << _OUTCOME_BITS | outcome
        )
        _check_digests(transport, status_words, ())
        worst_outcome = max(word % (1 << _OUTCOME_BITS) for word in status_words)
        if transport.shard_transport:
            worst_outcome = max(control.all_gather_int(transport.shard_transport, worst_outcome))
        transport.timer.collect_times()
        if worst_outcome < _CORRUPT:
            return StepStatus(
                bool(worst_outcome),
                [word % (1 << _DIGEST_SHIFT) >> _OUTCOME_BITS for word in status_words],
            )
        # A rank whose codec failed sends zeros, which the others see as corrupt packets, so report
        # only the codec's error.
        cause = local_status.codec_error if worst_outcome >= _FAILED else local_status.corruption
        by_rank = sorted(control.all_gather_json(transport, [transport.global_rank, cause]))
        ranks, texts = zip(*by_rank, strict=True)
        causes = format_by_rank(texts, ranks)
        raise create_collective_error(
            f"The reduction failed, so no rank may use its result ({causes})",
            worst_outcome < _FAILED,
        )

    def _read_results(self, readers: Sequence[DeviceResultReader]) -> tuple[LocalStatus, int]:
        try:
            pending_tensors = [reader.get_pending_tensors() for reader in readers]
            local_status, arrays = self._record.read([*chain(*pending_tensors)])
            flags = 0
            remaining_arrays = iter(arrays)
            for reader, tensors in zip(readers, pending_tensors, strict=True):
                flags |= reader.process_results([next(remaining_arrays) for _ in tensors]) or 0
        except Exception as error:  # Raising would block the other ranks in the all-gather.
            return LocalStatus("", False, f"{type(error).__name__}: {error}"), 0
        return local_status, flags


def _pack_digest(contents_digest: int) -> int:
    return contents_digest % (1 << _DIGEST_BITS) << _DIGEST_SHIFT


def _check_digests(transport: Transport, status_words: Sequence[int], names: Sequence[str]) -> None:
    """Raise ExchangeError if the digests in `status_words` differ.

    This also detects a rank that ran fewer exchanges: the all-gather of its `gather_status` is
    matched with that of the other ranks' `start_contents_check`.
    """
    if len({word >> _DIGEST_SHIFT for word in status_words}) > 1:
        transport.channel.point_to_point.reset_tags(sum(status_words))
        raise ExchangeError(
            "The ranks are reducing different parameters; rank "
            f"{transport.global_rank} has {sorted(names) or 'ended its step'}. Every rank must "
            "use the same parameters, with the same shapes, in each backward pass, and have loaded "
            "the same checkpoint."
        )
