"""Times all_reduce in float32, bfloat16 and on an 8-bit wire, on shaped links and on one host.

The floor is plain TCP, which sends one copy of the float32 data each way at once. A turn is a run
of calls back to back, straight after an untimed one that uses up the shaper's allowance for bursts.
"""

import argparse
import functools
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import closeranks as cr
from closeranks.cli.bench.cases import format_size
from harness.cluster_job import MASTER_PORT, TIMEOUT_SECONDS, Failed, report, run_main, start_job
from harness.delay_line import delay_line
from harness.flags import add_sizes, positive_count
from namespaces import Cluster

BYTES_IN_A_TURN = 8 << 20
MOST_CALLS_IN_A_TURN = 300
# Relative to the sum's RMS, with room for the scatter of a few hundred values.
LARGEST_ERROR = {"e4m3": 0.05, "e5m2": 0.1, "hif8": 0.05, "int8": 0.015}
SENDER = ThreadPoolExecutor(1)


class Placement(NamedTuple):
    hosts: int
    ranks_per_host: int
    transport: str
    round_trip: float = 0


PLACEMENTS = {
    "shaped-2x1": Placement(2, 1, "auto"),
    "shaped-2x2": Placement(2, 2, "auto"),
    "10ms-2x1": Placement(2, 1, "auto", round_trip=0.010),
    "10ms-2x2": Placement(2, 2, "auto", round_trip=0.010),
    "loopback-tcp": Placement(1, 2, "tcp"),
    "shared-memory": Placement(1, 2, "auto"),
}


def gaussian(rank: int, count: int) -> NDArray[np.float32]:
    return np.random.default_rng(rank).standard_normal(count, np.float32)


def connect_halves(comm: cr.Communicator) -> socket.socket | None:
    """A plain connection between the first ranks of the job's two halves."""
    address = (os.environ["MASTER_ADDR"], MASTER_PORT + 1)
    if comm.rank == 0:
        with socket.create_server(address) as listener:
            comm.barrier()
            return listener.accept()[0]
    comm.barrier()
    return socket.create_connection(address) if comm.rank == comm.size // 2 else None


def swap(connection: socket.socket | None, x: NDArray[Any], out: NDArray[Any]) -> None:
    if connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sending = SENDER.submit(connection.sendall, x.data)
        if connection.recv_into(out.data, 0, socket.MSG_WAITALL) != out.nbytes:
            raise Failed("the other host hung up")
        sending.result()


def bytes_sent() -> int:
    return int(Path("/proc/self/net/dev").read_text().partition("eth0:")[2].split()[8])


def take_turn(comm: cr.Communicator, call: Callable[[], object], calls: int) -> list[float]:
    """The seconds that a call takes, and the bytes that this host sends for it."""
    comm.barrier()
    before = bytes_sent()
    for _ in ("untimed", "timed"):
        start = time.perf_counter()
        for _call in range(calls):
            call()
    seconds = time.perf_counter() - start
    comm.barrier()  # Checking must not take a core from a rank that is still at work.
    return [seconds / calls, (bytes_sent() - before) / (2 * calls)]


def run_rank(arguments: argparse.Namespace) -> None:
    comm = cr.init(timeout=TIMEOUT_SECONDS)
    connection = connect_halves(comm)
    for size in arguments.sizes:
        x = gaussian(comm.rank, size // 4)
        exact = np.sum([gaussian(rank, size // 4) for rank in range(comm.size)], axis=0)
        forms = [
            (x, None, 1e-6),
            (x.astype(ml_dtypes.bfloat16), None, 0.005),
            (x, arguments.wire, LARGEST_ERROR[arguments.wire]),
        ]
        calls = min(max(BYTES_IN_A_TURN // size, 1), MOST_CALLS_IN_A_TURN)
        turns = []
        for _ in range(arguments.rounds):
            turns.append([take_turn(comm, functools.partial(swap, connection, x, x.copy()), calls)])
            for values, wire, largest_error in forms:
                out = np.full_like(values, np.nan)
                call = functools.partial(comm.all_reduce, values, out=out, wire=wire)
                turns[-1].append(take_turn(comm, call, calls))
                error = np.linalg.norm(out.astype(np.float32) - exact) / np.linalg.norm(exact)
                if not error <= largest_error:
                    raise Failed(f"all_reduce of {out.dtype}, wire={wire}, is off by {error:%}")
        report(np.median(comm.all_reduce(np.array(turns), "max"), axis=0).tolist())


def measure(name: str, arguments: argparse.Namespace) -> None:
    placement = PLACEMENTS[name]
    os.environ["CLOSERANKS_TRANSPORT"] = placement.transport
    os.environ["CLOSERANKS_ENCRYPT"] = str(int(arguments.encrypt))
    with Cluster(0 if placement.round_trip else placement.hosts) as cluster:
        if placement.round_trip:
            hosts = [cluster.add_host() for _ in range(placement.hosts)]
            cluster.enter_context(delay_line(hosts, placement.round_trip))
        shaper = f"tbf rate {arguments.rate}mbit burst 256k latency 10ms"
        for host in cluster.hosts if placement.hosts > 1 else ():
            host.run(f"tc qdisc add dev eth0 root {shaper}")
        with start_job(cluster.hosts, placement.ranks_per_host) as job:
            for index, size in enumerate(arguments.sizes):
                if index != 0:
                    job.go_on()
                cells = (f"{1e6 * s:,.1f} ({sent / 2**20:.3f})" for s, sent in job.reports()[0])
                print(f"| {name} | {format_size(size)} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--wire", choices=LARGEST_ERROR, default="e4m3")
    add("--placements", nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS))
    add_sizes(parser, "of float32", "1k 64k 1M 16M")
    add("--rate", type=positive_count, default=1000, help="of the shaped link, in Mbit/s (1000)")
    add("--encrypt", action="store_true", help="with CLOSERANKS_ENCRYPT=1")
    add("--rounds", type=positive_count, default=7, help="turns for each contender (7)")
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.sizes) < 1024:
        parser.error("--sizes must be at least 1K")
    if arguments.as_rank:
        run_rank(arguments)
        return
    print(
        f"\nMedian microseconds per call (MiB sent by a host). Shaped: {arguments.rate} Mbit/s.\n"
    )
    print(f"| | size | plain TCP | float32 | bfloat16 | {arguments.wire} |\n|---|{'---:|' * 5}")
    for name in arguments.placements:
        measure(name, arguments)


if __name__ == "__main__":
    run_main(main)
