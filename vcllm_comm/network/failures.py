"""Turns torch.distributed's errors into ones that name the rank that failed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import ExchangeError

# Gloo raises a plain RuntimeError both for a lost peer and for an invalid call.
_NETWORK_ERROR_PATTERN = re.compile(
    "connect|timed out|timeout|socket|pipe|pair clos|read error|abort|remote|network", re.IGNORECASE
)


@contextmanager
def translate_errors(rank: int) -> Iterator[None]:
    """Turn a backend call's RuntimeError into ExchangeError. `rank` is the caller's global rank."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise create_exchange_error(rank, error) from error


def is_timeout(error: Exception) -> bool:
    return "timed out" in str(error).lower()


def create_exchange_error(rank: int, cause: Exception, peer: str = "another rank") -> ExchangeError:
    if not _NETWORK_ERROR_PATTERN.search(str(cause)):
        return ExchangeError(f"Rank {rank} failed in a transfer, by a fault of its own: {cause}")
    return ExchangeError(
        f"Rank {rank} lost touch with {peer}, which has died or did not arrive "
        f"within the process group's timeout. See that rank's log. The cause: {cause}"
    )
