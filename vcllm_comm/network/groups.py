"""Creates new connections among some of a transport's ranks. Every rank must call each function."""

import os
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from ..compat import distributed as compat
from ..errors import ExchangeError
from . import control
from .addresses import find_local_address
from .failures import translate_errors
from .reports import gather_reports
from .transport import Transport

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_POLL_SECONDS = 1.0


def create_backend_group(parent: Transport, ranks: Sequence[int]) -> Any:
    """Return a backend of `parent`'s type among `ranks`, which must all pass the same list."""
    prefix, rank = f"{create_unique_prefix(parent)}/{ranks[0]}", ranks.index(parent.rank)
    with translate_errors(parent.global_rank):
        return compat.create_backend(
            parent.job_group, parent.channel.device, prefix, rank, len(ranks)
        )


def create_gloo_group(parent: Transport, ranks: Sequence[int]) -> Any:
    """Like `create_backend_group`, but on gloo. If any rank cannot connect, all raise at once."""
    job_group, device = parent.job_group, parent.channel.device
    prefix, rank, address = create_unique_prefix(parent), ranks.index(parent.rank), ""
    if not compat.is_on_gloo(job_group, device):
        address = find_local_address(
            compat.get_store_host(job_group),
            parent.topology.spans_machines,
            partial(control.all_gather_text, parent),
        )
        address = "" if os.environ.get(_INTERFACE_VARIABLE) else address
    store, future = compat.create_prefix_store(job_group, prefix), Future[Any]()

    def connect() -> None:
        try:
            future.set_result(
                compat.create_gloo_backend(
                    job_group, device, f"{prefix}/{ranks[0]}", rank, len(ranks), address
                )
            )
        except Exception as error:
            future.set_exception(error)

    # Gloo's wait for a peer cannot be interrupted, so it runs on a thread that can be abandoned.
    threading.Thread(target=connect, name="vcllm-connect", daemon=True).start()
    # This is also a barrier: no rank may drop its connections while another is still connecting.
    with gather_reports(parent, _create_connection_error):
        while not wait([future], _POLL_SECONDS).done and not store.check(["failed"]):
            pass
        if future.done() and (error := future.exception()):
            store.set("failed", "")
            interface = address or os.environ.get(_INTERFACE_VARIABLE) or "gloo's default address"
            raise ExchangeError(f"on {interface}, {error}") from error
    return future.result()


def create_unique_prefix(transport: Transport) -> str:
    """Return a new prefix for keys in the job's store, which is the same on every rank."""
    proposal = uuid.uuid4().hex if transport.rank == 0 else ""
    return f"vcllm_comm/{control.all_gather_text(transport, proposal)[0]}"


def _create_connection_error(causes: str) -> ExchangeError:
    return ExchangeError(
        f"The ranks could not connect to each other with gloo. On each machine, set "
        f"{_INTERFACE_VARIABLE} to the network interface that reaches the others, and open its "
        f"firewall. It failed for {causes}"
    )
