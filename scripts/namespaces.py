"""Hosts for tests and benchmarks: network namespaces on bridges, with no route out.

    with Cluster(2) as cluster:
        first, second = cluster.hosts                # eth0 has .ipv4 and .ipv6
        first.run("tc qdisc add dev eth0 root tbf rate 1gbit burst 256k latency 10ms")
        subprocess.run(second.command("ping", "-c1", first.ipv4))    # or fork, and second.enter()

The namespaces have no names, only descriptors, so the kernel removes them with the last process
that uses them, even after SIGKILL. The bridges live in one more, so the machine's own is untouched.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")
_LIBC = ctypes.CDLL(None, use_errno=True)
_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_TOOL_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


class Unavailable(Exception):
    """This process cannot make namespaces. The message says why."""


def _check(status: int) -> None:
    if status != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source: str, target: str, flags: int, kind: str = "") -> None:
    _check(_LIBC.mount(source.encode(), target.encode(), kind.encode(), flags, None))


def _cover(path: str, text: str) -> None:
    if os.path.exists(path):
        with tempfile.NamedTemporaryFile("w") as cover:
            print(text, file=cover, flush=True)
            _mount(cover.name, path, _BIND)


def _join_network(path: str) -> None:
    with open(path, "rb") as namespace:
        _check(_LIBC.setns(namespace.fileno(), _NEW_NETWORK))


def _enter(path: str) -> None:
    _join_network(path)
    _check(_LIBC.unshare(_NEW_MOUNTS))
    _mount("", "/", _RECURSIVE | _PRIVATE)
    # UCX finds interfaces in /sys, which shows those of whoever mounted it.
    cgroups = os.open("/sys/fs/cgroup", os.O_PATH)
    _mount("sysfs", "/sys", 0, "sysfs")
    _mount(f"/proc/self/fd/{cgroups}", "/sys/fs/cgroup", _BIND | _RECURSIVE)
    os.close(cgroups)
    # No name server is in reach, so none is asked. Some resolvers read only the second file.
    _cover("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files")
    _cover("/etc/resolv.conf", "nameserver 127.0.0.1")


class Host:
    """One namespace. Its addresses are those of eth0, and empty for a family that it lacks."""

    def __init__(self) -> None:
        def create() -> int:
            _check(_LIBC.unshare(_NEW_NETWORK))
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        # Only the thread that asks moves into the new namespace.
        with ThreadPoolExecutor(1) as thread:
            try:
                self._descriptor = thread.submit(create).result()
            except OSError as error:
                raise Unavailable(f"network namespaces need root: {error}") from error
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.ipv4 = self.ipv6 = ""

    def enter(self) -> None:
        """Moves this process here for good. Call it after fork, before any thread starts."""
        _enter(self.path)

    def command(self, *words: object) -> list[str]:
        """A command line that runs `words` here, in the process that it starts as."""
        return [sys.executable, "-IS", os.path.abspath(__file__), self.path, *map(str, words)]

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Calls `function` on a thread that is here. A socket that it opens stays here."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_join_network, self.path).result()
            return thread.submit(function).result()

    def run(self, line: str, stdin: str = "") -> str:
        """Runs a tool such as ip or tc here, and returns its output."""

        def run_here() -> subprocess.CompletedProcess[str]:
            environment = os.environ | {"PATH": _TOOL_PATH}
            return subprocess.run(
                line.split(), input=stdin, env=environment, capture_output=True, text=True
            )

        ended = self.call(run_here)
        if ended.returncode != 0:
            raise RuntimeError(f"{line}: {ended.stderr}{stdin}")
        return ended.stdout

    def ip(self, *commands: str) -> None:
        self.run("ip -batch -", "".join(f"{command}\n" for command in commands))

    def close(self) -> None:
        os.close(self._descriptor)


class Cluster(contextlib.ExitStack):
    """`size` hosts, whose eth0 share a bridge. add_host() and plug() build any other network."""

    def __init__(self, size: int = 0) -> None:
        super().__init__()
        if not shutil.which("ip", path=_TOOL_PATH):
            raise Unavailable("network namespaces need iproute2")
        self.hosts: list[Host] = []
        self._bridges: set[str] = set()
        self._ports = 0
        self._switch = self.enter_context(contextlib.closing(Host()))
        try:
            for _ in range(size):
                self.plug_eth0(self.add_host())
        except BaseException:
            self.close()
            raise

    def add_host(self) -> Host:
        """A host with only loopback."""
        host = self.enter_context(contextlib.closing(Host()))
        host.ip("link set lo up")
        self.hosts.append(host)
        return host

    def plug_eth0(self, host: Host, *, ipv4: bool = True, ipv6: bool = True) -> None:
        number = self.hosts.index(host) + 1
        host.ipv4 = f"10.77.0.{number}" if ipv4 else ""
        host.ipv6 = f"fd77::{number}" if ipv6 else ""
        self.plug(host, "eth0", "main", *[f"{host.ipv4}/24"] * ipv4, *[f"{host.ipv6}/64"] * ipv6)

    def plug(self, host: Host, interface: str, bridge: str, *addresses: str) -> None:
        """Gives `host` an interface on `bridge`, which is made on first use."""
        if bridge not in self._bridges:
            self._switch.ip(f"link add name {bridge} up type bridge mcast_snooping 0")
            self._bridges.add(bridge)
        self._ports += 1
        port = f"port{self._ports}"
        self._switch.ip(
            f"link add name {port} type veth peer name {interface} netns {host.path}",
            f"link set dev {port} master {bridge} up",
        )
        host.ip(
            # Without nodad, an IPv6 address is unusable for its first second.
            *[
                f"address add {each} dev {interface} {'nodad' * (':' in each)}"
                for each in addresses
            ],
            f"link set dev {interface} up",
        )


if __name__ == "__main__":
    _enter(sys.argv[1])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(sys.argv[2], sys.argv[2:])
