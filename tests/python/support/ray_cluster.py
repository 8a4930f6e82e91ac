"""A real Ray cluster in network namespaces, with all of Ray's look-ups switched off."""

import json
import secrets
import sys
import tempfile
from pathlib import Path

from launching import NamespaceLauncher

PORT = 6379
# Unless this is 0, Ray's processes find their own address by routing to a public name server.
SPANS_HOSTS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# `ray start` needs it at 1 to join a head, and makes that look-up even when given its address.
START_RAY = f"""
import os, sys, ray._private.services as services, ray.scripts.scripts as cli
address = sys.argv.pop(1)
services.node_ip_address_from_perspective = lambda *_: address
os.environ["{SPANS_HOSTS}"] = "0"
cli.main()
"""


def attempts_without_a_route(host):
    counters = host.run("cat /proc/net/snmp").splitlines()
    names, values = (line.split() for line in counters if line.startswith("Ip:"))
    return int(values[names.index("OutNoRoutes")])


class RayCluster(NamespaceLauncher):
    """The first host is the head. All that it starts is killed on exit."""

    def __init__(self, hosts):
        # pytest's folders have names too long for Ray's Unix sockets.
        self._scratch = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        super().__init__(Path(self._scratch.name), hosts)
        self.address = f"{hosts[0].ipv4}:{PORT}"
        # A head that finds this file does not ask the clouds' metadata servers where it is.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            SPANS_HOSTS: "0",
            "HOME": str(self.directory),
            "RAY_TMPDIR": str(self.directory),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray would still report that it does not report. It cannot post to a file.
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            # With these, a machine that has a TPU is not looked up either.
            "TPU_ACCELERATOR_TYPE": "v4-8",
            "TPU_NAME": "none",
            "TPU_WORKER_ID": "0",
            "RAY_enable_worker_prestart": "0",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def start_node(self, host, *, gpus=0, resources):
        head = host is self.hosts[0]
        role = ["--head", f"--port={PORT}", "--include-dashboard=false"]
        flags = [
            *(role if head else [f"--address={self.address}"]),
            "--block",
            f"--node-ip-address={host.ipv4}",
            "--num-cpus=4",
            f"--num-gpus={gpus}",
            f"--resources={json.dumps(resources)}",
            f"--object-store-memory={80 << 20}",
            f"--plasma-directory={self.directory}",
        ]
        command = host.command(sys.executable, "-c", START_RAY, host.ipv4, "start", *flags)
        node = self.start(command, env=self.environment | {SPANS_HOSTS: "1"})
        node.expect("Ray runtime started")

    def start_driver(self, script):
        head = self.hosts[0]
        command = head.command(sys.executable, script, self.address, head.ipv4)
        return self.start(command, env=self.environment)

    def __exit__(self, *details):
        with self._scratch:
            super().__exit__(*details)
