"""Tokens per second of GPT-2 in vLLM with -tp 2, on closeranks and on Gloo."""

import argparse
import contextlib
import statistics
import sys
import time

from harness.flags import positive_count
from harness.targets import Target
from namespaces import Cluster
from vllm_server import Server

PROMPT = "Alan Turing theorized that computers would one day become"
# vLLM's workers spin for a second after a request.
SETTLING_SECONDS = 1.5


def decode_rate(server: Server, tokens: int) -> tuple[float, list[int]]:
    """Takes off the time of a request for one token, which is that of the prompt."""
    start = time.perf_counter()
    server.complete(PROMPT, 1)
    middle = time.perf_counter()
    generated = server.complete(PROMPT, tokens + 1)
    return tokens / (time.perf_counter() - middle - (middle - start)), generated


def compare(arguments: argparse.Namespace, nodes: int) -> dict[str, float]:
    flags = ["-tp", 2, *["--enforce-eager"] * (not arguments.compile)]
    with contextlib.ExitStack() as stack:
        servers = {}
        for name in ("closeranks", "Gloo"):
            hosts = stack.enter_context(Cluster(nodes)).hosts
            server = Server(hosts, "gpt2", *flags, closeranks=name == "closeranks")
            servers[name] = stack.enter_context(server)
        for server in servers.values():
            server.wait_until_ready()
        _, expected = decode_rate(servers["Gloo"], arguments.tokens)
        rates: dict[str, list[float]] = {name: [] for name in servers}
        for name in [*servers] * arguments.rounds:
            time.sleep(SETTLING_SECONDS)
            rate, generated = decode_rate(servers[name], arguments.tokens)
            if generated != expected:
                sys.exit(f"{name} generated other tokens")
            rates[name].append(rate)
    return {name: statistics.median(each) for name, each in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="let vLLM compile the model")
    for name, count in {"tokens": 48, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=positive_count, default=count, help=f"({count})")
    arguments = parser.parse_args()
    for nodes, place, goal in ((1, "one host", 1.5), (2, "two hosts", 1)):
        rates = compare(arguments, nodes)
        ratio = rates["closeranks"] / rates["Gloo"]
        listed = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
        outcome = Target(place, goal, {"": ratio}).outcome
        print(f"{place}: {listed} tokens/s: {ratio:.2f}, goal {goal:g}, {outcome}", flush=True)


if __name__ == "__main__":
    main()
