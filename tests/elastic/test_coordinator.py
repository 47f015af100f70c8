"""The coordinator's server and a machine's client, on loopback."""

import queue
import socket
import threading
from contextlib import ExitStack, closing
from unittest import mock

import pytest

from vcllm_comm import ConfigError
from vcllm_comm.network import heartbeat


def create_token(secret="the run's secret"):
    with mock.patch.dict("os.environ", VCLLM_TOKEN=secret):
        return heartbeat.Token()


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with heartbeat.CoordinatorServer(f"127.0.0.1:{port}", create_token()) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield "127.0.0.1", port
        server.shutdown()


def open_stream(address, secret="the run's secret"):
    context = create_token(secret).create_tls_context(is_server=False)
    with context.wrap_socket(socket.create_connection(address, 30)) as connection:
        return connection.makefile("rwb")


def post_status(stream, machine_id, status):
    heartbeat._write_json(stream, [machine_id, status])
    return heartbeat._read_json(stream, 1 << 20)


def test_a_status_is_listed_until_it_expires(address):
    with open_stream(address) as first, open_stream(address) as second:
        assert post_status(first, "a", {"step": 1}) == {"a": {"step": 1}}
        assert post_status(second, "b", "\ud800") == {"a": {"step": 1}, "b": "\ud800"}
        later = heartbeat.time.monotonic() + heartbeat.NOTE_LIFETIME_SECONDS
        with mock.patch.object(heartbeat.time, "monotonic", return_value=later):
            assert post_status(second, "b", 2) == {"b": 2}


@pytest.mark.parametrize("line", [b"{\n", b"7\n", b"[1, 2, 3]\n", b"\xff\n", b" " * (1 << 18)])
def test_a_malformed_message_ends_only_its_connection(address, line):
    with open_stream(address) as member, open_stream(address) as sender:
        sender.write(line)
        sender.flush()
        assert sender.readline() == b""
        assert post_status(member, "a", 1) == {"a": 1}


def test_a_client_without_the_token_reads_and_changes_nothing(address):
    with open_stream(address) as member, socket.create_connection(address, 30) as plaintext:
        post_status(member, "a", "private")
        with pytest.raises(OSError):
            open_stream(address, "another secret")
        plaintext.sendall(b'["a", "forged"]\n')
        with pytest.raises((ConnectionError, EOFError)):
            while reply := plaintext.recv(1024):
                assert b"private" not in reply
            raise EOFError
        with open_stream(address) as other:
            assert post_status(other, "b", 1) == {"a": "private", "b": 1}


def test_a_machine_reconnects_to_a_coordinator_that_stops_answering(address):
    replies = queue.Queue()
    original_list_statuses = heartbeat.CoordinatorServer._list_recent_notes
    resume = threading.Event()
    stalls = iter([True])

    def stall_once(server):
        if next(stalls, False):
            resume.wait()
        return original_list_statuses(server)

    with ExitStack() as stack:
        stack.callback(resume.set)
        stack.enter_context(
            mock.patch.multiple(heartbeat, _TIMEOUT_SECONDS=0.5, _IDLE_PAUSE_SECONDS=0)
        )
        stack.enter_context(
            mock.patch.object(heartbeat.CoordinatorServer, "_list_recent_notes", stall_once)
        )
        client = heartbeat.HeartbeatClient(
            f"127.0.0.1:{address[1]}", "a", create_token(), lambda: 1, replies.put
        )
        stack.enter_context(closing(client)).start()
        assert replies.get(timeout=30) == {"a": 1} and not client.is_token_rejected


def test_a_port_in_use_raises_config_error(address):
    with pytest.raises(ConfigError, match=r"cannot listen on .* a free port"):
        heartbeat.CoordinatorServer(f"127.0.0.1:{address[1]}", create_token())
