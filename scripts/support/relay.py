"""Forwards IP packets between tun devices after a delay, for kernels that have no netem."""

import fcntl
import os
import selectors
import socket
import struct
import time
from collections import deque
from collections.abc import Mapping

_ATTACH = 0x400454CA
_BARE_IP_PACKETS = 0x1001
_IPV4 = 4
_DESTINATION = slice(16, 20)


def open_tunnel(interface: str) -> int:
    """Create a tun interface in this namespace. Return a descriptor that reads its packets."""
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, _ATTACH, struct.pack("16sH22x", interface.encode(), _BARE_IP_PACKETS))
    return tunnel


def forward_packets(tunnels: Mapping[str, int], delay_seconds: float) -> None:
    """Forward packets forever, after the one-way `delay_seconds`. `tunnels` is keyed by address."""
    routes = {socket.inet_aton(address): tunnel for address, tunnel in tunnels.items()}
    selector = selectors.SelectSelector()
    for tunnel in routes.values():
        selector.register(tunnel, selectors.EVENT_READ)
    in_flight: deque[tuple[float, bytes]] = deque()
    while True:
        for key, _ in selector.select(in_flight[0][0] - time.monotonic() if in_flight else None):
            packet = os.read(key.fd, 1 << 16)
            if packet[0] >> 4 == _IPV4 and packet[_DESTINATION] in routes:
                in_flight.append((time.monotonic() + delay_seconds, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, packet = in_flight.popleft()
            os.write(routes[packet[_DESTINATION]], packet)
