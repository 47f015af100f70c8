"""Gloo groups among machines that share no job. Each uses one member's store to connect."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..compat import distributed as compat
from ..config import split_address
from ..errors import ConfigError, ExchangeError
from .addresses import find_source_address
from .heartbeat import Token

_CONNECT_SECONDS, _CHECK_SECONDS = 10, 0.1


class RendezvousStore:
    """This machine's address and store, which listens on that address and no other."""

    def __init__(self, coordinator: str, token: Token, timeout: timedelta) -> None:
        self._token, self._timeout = token, timeout
        self.host = os.environ.get("VCLLM_ADDRESS") or find_source_address(
            split_address(coordinator)[0]
        )
        try:
            family, *_, target = socket.getaddrinfo(self.host, 0, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(target[:2], family=family)
        except OSError as error:
            raise ConfigError(
                f"This machine cannot listen on {self.host}: {error}. Set VCLLM_ADDRESS to its "
                "address on the network that joins the machines."
            ) from error
        self.port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            self.host, self.port, is_master=True, wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )  # fmt: skip

    def connect(
        self,
        store: Sequence[Any],
        topic: Any,
        rank: int,
        size: int,
        is_cancelled: Callable[[], bool],
    ) -> Any:
        """Return a gloo group among those who name this `topic`, on the `store` at that address."""
        future, timeout = Future[Any](), timedelta(seconds=_CONNECT_SECONDS)

        def connect() -> None:
            try:
                client = dist.TCPStore(store[0], store[1], timeout=timeout)
                keys = dist.PrefixStore(self._token.sign(topic), client)
                future.set_result(
                    compat.create_gloo_from_store(keys, rank, size, self.host, self._timeout)
                )
            except Exception as error:
                future.set_exception(error)

        # A wait for a frozen machine cannot be woken, so a thread that can be left behind waits.
        threading.Thread(target=connect, name="vcllm-connect", daemon=True).start()
        for _ in range(round(_CONNECT_SECONDS / _CHECK_SECONDS)):
            if wait([future], _CHECK_SECONDS).done or is_cancelled():
                break
        if not future.done() or future.exception():
            cause = future.exception() if future.done() else "a machine did not come"
            raise ExchangeError(f"no connection through {store[0]}, port {store[1]}: {cause}")
        return future.result()
