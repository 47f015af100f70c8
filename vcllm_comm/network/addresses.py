"""Finds the address at which other machines can reach this one's gloo connections.

Gloo's default is whatever the host name resolves to, which on many hosts is loopback.
"""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

# An address that is reserved for documentation, so it matches only the default route.
_DOCUMENTATION_ADDRESS = "192.0.2.1"
_LOOPBACK = "127.0.0.1"


def find_local_address(
    store_host: str, spans_machines: bool, all_gather: Callable[[str], list[str]]
) -> str:
    """Return this rank's address. Every rank must call this, since it calls `all_gather`.

    It is the address that routes to the job's rendezvous. On the rendezvous' own machine that may
    be loopback, so there it is the one that routes to another rank.
    """
    address = _find_routed_address([store_host, os.environ.get("MASTER_ADDR", "")])
    addresses = all_gather(address)
    if not spans_machines and not all(addresses):
        return _LOOPBACK
    return (
        address
        or _find_routed_address([*addresses, socket.gethostname(), _DOCUMENTATION_ADDRESS])
        or _LOOPBACK
    )


def find_source_address(host: str) -> str:
    """Return the local address that routes to `host`. It is loopback only if that host is."""
    return _find_routed_address([host]) or _LOOPBACK


def _find_routed_address(hosts: Iterable[str]) -> str:
    """Return the first local address, other than loopback, that routes to one of `hosts`."""
    for host in filter(None, hosts):
        with suppress(OSError):
            # IPv4 comes first, since gloo cannot join ranks of two address families.
            for family, *_, target in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
                with socket.socket(family, socket.SOCK_DGRAM) as handle:
                    handle.connect(target)  # On a UDP socket, this sends nothing.
                    address = handle.getsockname()[0]
                if not ipaddress.ip_address(address).is_loopback:
                    return address
    return ""
