"""Transfers by gloo's tagged sends.

Unlike gloo's all-to-all, tagged sends name a lost rank, and no peer waits behind another.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .failures import create_exchange_error, is_timeout
from .gloo_waits import UNUSED_TAG, Failures, Waiter, Works

_FIRST_TAG, _TAG_COUNT = UNUSED_TAG + 1, 1 << 24


@dataclass
class _Transfer:
    tag: int
    received: torch.Tensor
    works: Works = field(default_factory=list)
    failures: Failures = field(default_factory=dict)
    self_part: torch.Tensor | None = None
    """The part of `received` that this rank sends to itself."""

    def post_parts(
        self, start: Callable[..., Any], data: torch.Tensor, sizes: Mapping[int, int], rank: int
    ) -> torch.Tensor | None:
        """Start each peer's part of `data`, and return this rank's own part, if it has one."""
        to_self, ends = None, itertools.accumulate(sizes.values())
        for (peer, size), end in zip(sizes.items(), ends, strict=True):
            # Continue after a failure, or the later peers would report this rank as lost.
            try:
                if peer == rank:
                    to_self = data[end - size : end]
                elif size:
                    self.works.append(((peer,), start([data[end - size : end]], peer, self.tag)))
            except RuntimeError as error:
                self.failures.setdefault((peer,), error)
        return to_self


class PointToPoint:
    def __init__(self, global_rank: int, global_ranks: Sequence[int]) -> None:
        self._global_rank = global_rank
        self._global_ranks = global_ranks
        self._rank = global_ranks.index(global_rank)
        self._tags = itertools.count()
        self._waiter = Waiter()
        self._pre_wait_check: Callable[[], None] | None = None
        self._posted: _Transfer | None = None

    def close(self) -> None:
        self._waiter.close()
        self._pre_wait_check = self._posted = None

    def set_pre_wait_check(self, first_tag: int, pre_wait_check: Callable[[], None]) -> None:
        """Tag later transfers from `first_tag`, and run `pre_wait_check` before the first wait.

        Ranks with different values of `first_tag` then never match transfers. That matters because
        gloo aborts the process if it receives more bytes than it expects.
        """
        self.reset_tags(first_tag)
        self._pre_wait_check = pre_wait_check

    def run_pre_wait_check(self) -> None:
        check, self._pre_wait_check = self._pre_wait_check, None
        if check is not None:
            check()

    def reset_tags(self, first_tag: int) -> None:
        self._tags = itertools.count(first_tag)

    def post_receives(
        self, group: Any, received: torch.Tensor, incoming: Mapping[int, int]
    ) -> None:
        """Post the next `start`'s receives early, into `received` instead of that call's tensor.

        Gloo sends only after the receiver's ready signal, so this saves a one-way trip.
        """
        self._posted = _Transfer(_FIRST_TAG + next(self._tags) % _TAG_COUNT, received)
        self._posted.self_part = self._posted.post_parts(group.recv, received, incoming, self._rank)

    def start(
        self,
        group: Any,
        sent: torch.Tensor,
        outgoing: Mapping[int, int],
        received: torch.Tensor,
        incoming: Mapping[int, int],
    ) -> Callable[[], torch.Tensor]:
        """Start a transfer, and return a function that waits for it and returns the received data.

        `outgoing` and `incoming` give the number of bytes for each peer.
        """
        if self._posted is None:
            self.post_receives(group, received, incoming)
        transfer, self._posted = self._posted, None
        assert transfer is not None
        to_self = transfer.post_parts(group.send, sent, outgoing, self._rank)
        if to_self is not None and transfer.self_part is not None:
            transfer.self_part.copy_(to_self)

        def wait() -> torch.Tensor:
            self.run_pre_wait_check()
            if failures := self._waiter.wait(group, transfer.works, transfer.failures):
                cause = next(iter(failures.values()))
                # A timeout closes every connection, so only the first failure counts. Otherwise a
                # peer may have failed because it lost the same rank, so name all of them.
                suspects = [*failures][: 1 if is_timeout(cause) else None]
                ranks = (f"rank {self._global_ranks[peer]}" for (peer,) in suspects)
                raise create_exchange_error(self._global_rank, cause, " or ".join(ranks)) from cause
            return transfer.received

        return wait
