"""Tokens per second of llama.cpp's servers, with and without closeranks, and of one process."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
from collections.abc import Sequence

from harness.flags import positive_count
from harness.tables import markdown_table
from harness.targets import Target
from llama_servers import BUILD, PLUGIN, Servers
from namespaces import Cluster, Host

PLUGINS = {
    "stock": {},
    "closeranks": PLUGIN,
    "closeranks, int8": PLUGIN | {"GGML_CLOSERANKS_WIRE": "int8"},
}
SHAPER = "tc qdisc add dev eth0 root tbf rate 1gbit burst 256k latency 10ms"


def measure(arguments: argparse.Namespace, host: Host, flags: Sequence[str]) -> list[float]:
    """Tokens per second in the prompt, and in decoding."""
    sizes = ("-p", arguments.prompt, "-n", arguments.tokens, "-r", 1, "-fa", 1)
    words = (BUILD / "bin/llama-bench", "-m", arguments.model, *sizes, "-o", "json", *flags)
    # The client of servers spins while it waits, on the cores that the servers need.
    priority = ("chrt", "--idle", 0) if "--rpc" in flags else ()
    printed = subprocess.run(host.command(*priority, *words), capture_output=True, text=True)
    if printed.returncode != 0:
        raise RuntimeError(printed.stderr)
    return [each["avg_ts"] for each in json.loads(printed.stdout)]


def contenders(stack: contextlib.ExitStack) -> tuple[Host, dict[str, list[str]]]:
    """The client's host, and its flags for each contender. An idle server uses no CPU."""
    hosts = stack.enter_context(Cluster(3)).hosts
    for host in hosts:
        host.run(SHAPER)
    flags = {"one process, 1 thread": ["-t", "1"], "one process, 2 threads": ["-t", "2"]}
    for count in (2, 3):
        for place, chosen in (("one host", hosts[:1] * count), ("1 Gbit/s", hosts[:count])):
            for name, variables in PLUGINS.items():
                if place == "one host" and "int8" in name:
                    continue
                servers = stack.enter_context(Servers(chosen, variables))
                if count <= len(cpus := os.sched_getaffinity(0)):
                    for server, cpu in zip(servers.processes, cpus, strict=False):
                        os.sched_setaffinity(server.process.pid, {cpu})
                flags[f"{count} servers, {place}, {name}"] = ["-t", "1", *servers.client_flags]
    return hosts[0], flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    for name, count in {"prompt": 128, "tokens": 32, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=positive_count, default=count, help=f"({count})")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        host, flags = contenders(stack)
        runs: dict[str, list[list[float]]] = {name: [] for name in flags}
        for name in [*flags] * arguments.rounds:
            runs[name].append(measure(arguments, host, flags[name]))
    medians = {
        name: [*map(statistics.median, zip(*each, strict=True))] for name, each in runs.items()
    }
    rows = [[name, *(f"{rate:.1f}" for rate in rates)] for name, rates in medians.items()]
    print(markdown_table([["tokens per second", "prompt", "decode"], *rows]), "\n")

    for count, rival, goal in (
        (3, "3 servers, one host, stock", 3),
        (2, "2 servers, one host, stock", 1),
        (2, "one process, 2 threads", 0.85),
    ):
        ratio = medians[f"{count} servers, one host, closeranks"][1] / medians[rival][1]
        target = Target(f"decoding on {count} servers against {rival}", goal, {"": ratio})
        print(f"{target.what}: {ratio:.2f}, goal {goal:g}, {target.outcome}")


if __name__ == "__main__":
    main()
