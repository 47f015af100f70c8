"""Simulates machines as network namespaces on a bridge, with rate-limited links. Linux only."""

import ctypes
import fcntl
import os
import shutil
import socket
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import relay

INTERFACE = "wire"

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS = 0x8914
_INTERFACE_UP = 1


@dataclass(frozen=True)
class Network:
    ranks_by_machine: tuple[int, ...]
    megabits: float | None = None
    """Each machine's sending rate in Mbit/s. None leaves the link unshaped."""
    round_trip_ms: float | None = None
    """If set, even to 0, the machines are joined by a delaying relay instead of a switch."""


@dataclass(frozen=True)
class Machine:
    index: int
    namespace: int
    tunnel: int | None = None

    @property
    def address(self) -> str:
        return f"10.0.0.{self.index + 1}"

    def enter_namespace(self) -> None:
        _call_libc("setns", self.namespace, _CLONE_NEWNET)
        os.environ.update(GLOO_SOCKET_IFNAME=INTERFACE, GROUP_RANK=str(self.index))


def unshare_network() -> None:
    """Move this process to a new namespace, with only a loopback interface."""
    try:
        _call_libc("unshare", _CLONE_NEWNET)
    except PermissionError:
        user = os.geteuid()
        _call_libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
        # Become root in the new namespace, so that `ip` and `tc` keep their privileges.
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))


def connect_machines(machine_count: int, megabits: float | None = None) -> list[Machine]:
    """Create machines joined by a bridge in this namespace. Call `unshare_network` first."""
    switch = _open_current_namespace()
    _run_command("ip link add name switch up type bridge")
    machines = []
    for index in range(machine_count):
        unshare_network()
        machines.append(Machine(index, _open_current_namespace()))
        port = f"port{index} netns /proc/{os.getpid()}/fd/{switch}"
        _run_command(f"ip link add name {INTERFACE} type veth peer name {port}")
        _run_command(f"ip address add {machines[-1].address}/24 dev {INTERFACE}")
        _run_command(f"ip link set dev {INTERFACE} up")
        limit_bandwidth(megabits)
        _call_libc("setns", switch, _CLONE_NEWNET)
        _run_command(f"ip link set dev port{index} master switch up")
    return machines


def create_relayed_machines(machine_count: int, megabits: float | None = None) -> list[Machine]:
    """Create machines linked by `relay.forward_packets`. Call `unshare_network` first."""
    original_namespace = _open_current_namespace()
    machines = []
    for index in range(machine_count):
        unshare_network()
        machines.append(Machine(index, _open_current_namespace(), relay.open_tunnel(INTERFACE)))
        _run_command(f"ip address add {machines[-1].address}/24 dev {INTERFACE}")
        # Large packets mean less work for the relay, which shares the ranks' cores.
        _run_command(f"ip link set dev {INTERFACE} mtu 9000 txqueuelen 10000 up")
        if megabits:
            limit_bandwidth(megabits)
    _call_libc("setns", original_namespace, _CLONE_NEWNET)
    return machines


def limit_bandwidth(megabits: float | None, interface: str = INTERFACE) -> None:
    """Limit this machine's sending rate to `megabits` Mbit/s, or remove the limit if it is None."""
    queue = f"tbf rate {megabits}mbit burst 256kb latency 400ms" if megabits else "pfifo"
    _run_command(f"tc qdisc replace dev {interface} root {queue}")


def read_sent_bytes(interface: str) -> int:
    """Return the bytes sent so far on an interface of this namespace, headers included."""
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return int(counters.split()[8])
    raise OSError(f"There is no interface {interface}.")


def _open_current_namespace() -> int:
    return os.open("/proc/self/ns/net", os.O_RDONLY)


def _call_libc(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _run_command(command: str) -> None:
    name, *arguments = command.split()
    program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if program is None:
        raise OSError(f"there is no `{name}` command, which iproute2 provides")
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"`{command}` failed: {result.stderr.strip()}")
