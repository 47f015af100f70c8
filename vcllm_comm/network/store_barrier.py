"""A barrier on the store with a timeout, for calls that only some ranks may make."""

import time

import torch.distributed as dist

_POLL_SECONDS = 0.02


def wait_for_all_ranks(store: dist.Store, name: str, rank_count: int, timeout: float) -> bool:
    """Return whether `rank_count` ranks pass `name` within `timeout`. All get the same result."""
    arrived, deadline = store.add(name, 1), time.monotonic() + timeout
    while (
        arrived < rank_count and time.monotonic() < deadline and not store.check([f"{name}/answer"])
    ):
        time.sleep(_POLL_SECONDS)
        arrived = store.add(name, 0)
    return (
        store.compare_set(f"{name}/answer", "", "yes" if arrived >= rank_count else "no") == b"yes"
    )
