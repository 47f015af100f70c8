"""Machines exchange status notes through the coordinator, over TLS keyed by the run's token.

A machine sends one line of JSON, `[id, note]`, and the reply has every recent note by id.
"""

import hmac
import json
import logging
import os
import socket
import socketserver
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from io import BufferedIOBase
from typing import Any

from ..config import split_address
from ..errors import ConfigError

logger = logging.getLogger("vcllm_comm")

NOTE_LIFETIME_SECONDS = 3.0
_BUSY_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS, _TIMEOUT_SECONDS = 0.05, 1.0, 8.0
_MAX_NOTE_BYTES, _MAX_REPLY_BYTES = 1 << 18, 1 << 24

StatusMessages = dict[str, Any]
"""The machines' notes, by their ids."""


class Token:
    def __init__(self) -> None:
        if not (secret := os.environ.get("VCLLM_TOKEN", "").strip()):
            raise ConfigError(
                "A run with a coordinator needs its secret in VCLLM_TOKEN, on every machine and "
                "for the coordinator. Make one with `openssl rand -hex 16`."
            )
        self._key = os.fsencode(secret)

    def sign(self, *parts: object) -> str:
        return hmac.digest(self._key, json.dumps(parts).encode(), "sha256").hex()

    def create_tls_context(self, is_server: bool) -> ssl.SSLContext:
        """Return a TLS 1.3 context in which a pre-shared key authenticates both sides."""
        key = bytes.fromhex(self.sign("coordinator key"))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        if is_server:
            context.set_psk_server_callback(lambda _: key)
        else:
            # No certificate authority is loaded, so a server that offers a certificate is refused.
            context.check_hostname = False
            context.set_psk_client_callback(lambda _: ("vcllm-comm", key))
        return context


class CoordinatorServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: str, token: Token) -> None:
        self._context = token.create_tls_context(is_server=True)
        self._notes: dict[socket.socket, tuple[float, str, Any]] = {}
        try:
            host, port = split_address(address)
            self.address_family, *_, target = socket.getaddrinfo(host, port)[0]
            super().__init__(target[:2], socketserver.BaseRequestHandler)  # type: ignore[arg-type]
        except OSError as error:
            raise ConfigError(
                f"The coordinator cannot listen on {address}: {error}. Give one of this machine's "
                "addresses, and a free port."
            ) from error

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Serve one machine. A failed handshake or a malformed line ends only its connection."""
        request.settimeout(_TIMEOUT_SECONDS)
        with (
            suppress(OSError, ValueError, TypeError),
            self._context.wrap_socket(request, server_side=True) as connection,
            connection.makefile("rwb") as stream,
        ):
            while True:
                machine_id, note = _read_json(stream, _MAX_NOTE_BYTES)
                self._notes[request] = time.monotonic(), str(machine_id), note
                _write_json(stream, self._list_recent_notes())
        self._notes.pop(request, None)

    def _list_recent_notes(self) -> StatusMessages:
        oldest = time.monotonic() - NOTE_LIFETIME_SECONDS
        return {key: note for at, key, note in self._notes.copy().values() if at > oldest}


class HeartbeatClient:
    """Posts a note and reads the others', again and again, on a thread of its own.

    No sync waits for it, so training outlives the coordinator, and a slow step is not a death.
    """

    def __init__(
        self,
        address: str,
        machine_id: str,
        token: Token,
        write: Callable[[], Any],
        read: Callable[[StatusMessages], bool],
    ) -> None:
        """`read` returns whether to ask again at once."""
        self._address, self._id, self._write, self._read = address, machine_id, write, read
        self._context = token.create_tls_context(is_server=False)
        self.error_message = f"The coordinator at {address} has not answered yet."
        """Why the latest request failed, if it did."""
        self.is_token_rejected = False
        self._is_closed, self._heartbeat_requested = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="vcllm-lobby", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def request_heartbeat(self) -> None:
        self._heartbeat_requested.set()

    def close(self) -> None:
        self._is_closed = True
        self._heartbeat_requested.set()

    def _run(self) -> None:
        while not self._is_closed:
            try:
                self._exchange_notes()
            except (OSError, ValueError) as error:
                message = f"The coordinator at {self._address} does not answer: {error}"
                if not self.error_message:
                    logger.warning(
                        "vcllm-comm: no machine can join or be left out for now. %s", message
                    )
                # OpenSSL releases differ in the alert that they send for a wrong key.
                self.error_message, self.is_token_rejected = message, "_ALERT_" in str(error)
                self._pause(is_busy=False)

    def _exchange_notes(self) -> None:
        with (
            socket.create_connection(split_address(self._address), _TIMEOUT_SECONDS) as plain,
            self._context.wrap_socket(plain) as connection,
            connection.makefile("rwb") as stream,
        ):
            while not self._is_closed:
                _write_json(stream, [self._id, self._write()])
                notes = _read_json(stream, _MAX_REPLY_BYTES)
                self.error_message = ""
                self._pause(self._read(notes))

    def _pause(self, is_busy: bool) -> None:
        time.sleep(_BUSY_PAUSE_SECONDS)
        self._heartbeat_requested.wait(0 if is_busy else _IDLE_PAUSE_SECONDS)
        self._heartbeat_requested.clear()


def _write_json(stream: BufferedIOBase, value: Any) -> None:
    stream.write(json.dumps(value).encode() + b"\n")
    stream.flush()


def _read_json(stream: BufferedIOBase, max_bytes: int) -> Any:
    if not (line := stream.readline(max_bytes)).endswith(b"\n"):
        raise ConnectionError(f"the connection closed, or a message exceeds {max_bytes:,} bytes")
    return json.loads(line)
