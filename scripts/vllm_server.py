"""Starts `vllm serve`, as `make test-vllm` and `make bench-vllm` have installed it."""

import contextlib
import json
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine_process import EngineProcess
from namespaces import Host

ROOT = Path(__file__).resolve().parents[1]
MODELS = ROOT / "build/vllm"
_VLLM = ROOT / "build/venv/vllm/bin/vllm"
_URL = "http://127.0.0.1:8000"
_VARIABLES = {
    "PYTHONPATH": str(ROOT / "tests/engines/vllm_kernels"),
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # With any value, data-parallel ranks may share a NUMA node.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "eth0",
}
_FLAGS = (
    *("--dtype", "float32", "--max-model-len", 256, "--max-num-seqs", 4),
    *("--kv-cache-memory-bytes", 200 << 20, "-cc", '{"custom_ops": ["none"]}'),
    # This warm-up samples in ways for which tests/engines/vllm_kernels has no kernels.
    *("--kernel-config", '{"enable_jit_warmup": false}'),
)


class Server(contextlib.ExitStack):
    """One vLLM node on each of `hosts`. The first takes the requests."""

    def __init__(
        self,
        hosts: Sequence[Host],
        model: str,
        *flags: object,
        closeranks: bool = True,
        variables: Mapping[str, str] = {},
    ) -> None:
        super().__init__()
        self.hosts = hosts
        self.nodes: list[EngineProcess] = []
        cache = self.enter_context(tempfile.TemporaryDirectory())
        plugins = "cpu_kernels,closeranks" if closeranks else "cpu_kernels"
        shared = {**_VARIABLES, "VLLM_PLUGINS": plugins, "VLLM_CACHE_ROOT": cache, **variables}
        for index, host in enumerate(hosts):
            words = [_VLLM, "serve", MODELS / model, *_FLAGS, *flags]
            words += ["--headless"] if index > 0 else ["--host", "127.0.0.1"]
            if len(hosts) > 1:
                words += ["--nnodes", len(hosts), "--node-rank", index]
                words += ["--master-addr", hosts[0].ipv4]
            node = EngineProcess(host, *words, variables=shared | {"VLLM_HOST_IP": host.ipv4})
            self.nodes.append(self.enter_context(node))

    def wait_until_ready(self) -> None:
        self.nodes[0].wait_for(lambda: "Application startup complete" in self.nodes[0].output)

    def complete(self, prompt: str, tokens: int) -> list[int]:
        """The ids of the greedy continuation."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        request = urllib.request.Request(
            f"{_URL}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )

        def ask() -> Any:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(request, timeout=300) as response:
                return json.load(response)

        return list(self.hosts[0].call(ask)["choices"][0]["token_ids"])
