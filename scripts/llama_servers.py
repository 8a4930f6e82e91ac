"""Starts llama.cpp's RPC servers, as `make test-llama` and `make bench-llama` have built them."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from engine_process import EngineProcess
from namespaces import Host

BUILD = Path(__file__).resolve().parents[1] / "build/llama/release"
PLUGIN = {"GGML_BACKEND_PATH": str(BUILD / "closeranks/libggml-closeranks.so")}

# Below the ports that the kernel hands out. The first server also listens 1,000 above its own.
_ports = itertools.count(20000)


class Servers(contextlib.ExitStack):
    """A server with one thread on each of `hosts`, which may repeat."""

    def __init__(self, hosts: Sequence[Host], variables: Mapping[str, str]) -> None:
        super().__init__()
        self.processes: list[EngineProcess] = []
        self._endpoints: list[str] = []
        with contextlib.ExitStack() as stack:
            for host in hosts:
                self.processes.append(stack.enter_context(self._start(host, variables)))
                self._await_listening(host)
            self.enter_context(stack.pop_all())

    def _start(self, host: Host, variables: Mapping[str, str]) -> EngineProcess:
        port = next(_ports)
        self._endpoints.append(f"{host.ipv4}:{port}")
        flags = ("-H", host.ipv4, "-p", port, "-t", 1)
        # A server that writes to a client which has gone would die of SIGPIPE.
        words = ("env", "--ignore-signal=PIPE", BUILD / "bin/ggml-rpc-server", *flags)
        return EngineProcess(host, *words, variables=variables)

    def _await_listening(self, host: Host) -> None:
        self.processes[-1].wait_for(lambda: self._endpoints[-1] in host.run("ss -tlnH"))

    @property
    def client_flags(self) -> list[str]:
        return ["--rpc", ",".join(self._endpoints), "-sm", "tensor", "-ngl", "99"]
