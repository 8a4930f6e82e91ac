"""Joins two hosts by a link with a delay. A process holds each packet, so netem is not needed."""

import collections
import contextlib
import fcntl
import multiprocessing
import os
import select
import struct
import time
from collections.abc import Iterator, Sequence

from namespaces import Host

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000
# Large packets leave the cores to the ranks.
_MTU = 32000


def _open_eth0() -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"eth0", _IFF_TUN | _IFF_NO_PI))
    return device


def _relay(first: int, second: int, delay: float) -> None:
    held: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])
        wait = max(0, held[0][0] - time.monotonic()) if held else None
        for source in select.select([first, second], [], [], wait)[0]:
            held.append((time.monotonic() + delay, first + second - source, os.read(source, _MTU)))


@contextlib.contextmanager
def delay_line(hosts: Sequence[Host], round_trip: float) -> Iterator[None]:
    """Gives an eth0 to each of two hosts that have none. `round_trip` is in seconds."""
    with contextlib.ExitStack() as cleanup:
        devices = [host.call(_open_eth0) for host in hosts]
        for number, (host, device) in enumerate(zip(hosts, devices, strict=True), 1):
            cleanup.callback(os.close, device)
            host.ipv4 = f"10.77.0.{number}"
            host.ip(f"address add {host.ipv4}/24 dev eth0", f"link set dev eth0 mtu {_MTU} up")
        fork = multiprocessing.get_context("fork")
        relay = fork.Process(target=_relay, args=(*devices, round_trip / 2))
        relay.start()
        cleanup.callback(relay.join)
        cleanup.callback(relay.kill)
        yield
