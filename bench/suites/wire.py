"""Times all_reduce on an 8-bit wire, in turn with float32 and bfloat16 of as many elements.

It runs on a shaped link, where 8 bits pay, and on one host, where they may not. A turn is a run of
calls back to back, straight after an untimed one that uses up the shaper's allowance for bursts.
"""

import argparse
import os
import statistics
import time
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import closeranks as cr
from closeranks.cli.bench.cases import format_size, parse_size
from harness.cluster_job import TIMEOUT_SECONDS, Failed, report, run_main, start_job
from namespaces import Cluster
from shaped import shape

BYTES_IN_A_TURN = 8 << 20
MOST_CALLS_IN_A_TURN = 300
# Relative to the sum's RMS, with room for the scatter of a few hundred values.
LARGEST_ERROR = {"e4m3": 0.05, "e5m2": 0.1, "hif8": 0.05, "int8": 0.015}


class Placement(NamedTuple):
    hosts: int
    ranks_per_host: int
    transport: str


PLACEMENTS = {
    "shaped-2x1": Placement(2, 1, "auto"),
    "shaped-2x2": Placement(2, 2, "auto"),
    "loopback-tcp": Placement(1, 2, "tcp"),
    "shared-memory": Placement(1, 2, "auto"),
}


def gaussian(rank: int, count: int) -> NDArray[np.float32]:
    return np.random.default_rng(rank).standard_normal(count, np.float32)


class Contender:
    def __init__(self, values: NDArray[Any], wire: str | None, largest_error: float) -> None:
        self.input = values
        self.output = np.zeros_like(values)
        self.wire = wire
        self.largest_error = largest_error

    def take_turn(self, comm: cr.Communicator, calls: int) -> float:
        """Seconds per call."""
        comm.barrier()
        for _ in ("untimed", "timed"):
            start = time.perf_counter()
            for _call in range(calls):
                comm.all_reduce(self.input, out=self.output, wire=self.wire)
        seconds = time.perf_counter() - start
        comm.barrier()  # Checking must not take a core from a rank that is still at work.
        return seconds / calls

    def check_and_clear(self, exact: NDArray[np.float32]) -> None:
        error = np.linalg.norm(self.output.astype(np.float32) - exact) / np.linalg.norm(exact)
        if not error <= self.largest_error:
            raise Failed(f"all_reduce of {self.input.dtype}, wire={self.wire}, is off by {error:%}")
        self.output.fill(0)


def run_rank(arguments: argparse.Namespace) -> None:
    comm = cr.init(timeout=TIMEOUT_SECONDS)
    for size in arguments.sizes:
        values = gaussian(comm.rank, size // 4)
        exact = np.sum([gaussian(rank, size // 4) for rank in range(comm.size)], axis=0)
        contenders = [
            Contender(values, None, 1e-6),
            Contender(values.astype(ml_dtypes.bfloat16), None, 0.005),
            Contender(values, arguments.wire, LARGEST_ERROR[arguments.wire]),
        ]
        calls = min(max(BYTES_IN_A_TURN // size, 1), MOST_CALLS_IN_A_TURN)
        seconds = np.zeros((len(contenders), arguments.rounds))
        for turn in range(arguments.rounds):
            for index, contender in enumerate(contenders):
                seconds[index, turn] = contender.take_turn(comm, calls)
                contender.check_and_clear(exact)
        report(comm.all_reduce(seconds, "max").tolist())


def measure(name: str, arguments: argparse.Namespace) -> None:
    placement = PLACEMENTS[name]
    os.environ["CLOSERANKS_TRANSPORT"] = placement.transport
    with Cluster(placement.hosts) as cluster:
        if placement.hosts > 1:
            shape(cluster, arguments.rate)
        with start_job(cluster.hosts, placement.ranks_per_host) as job:
            for index, size in enumerate(arguments.sizes):
                if index != 0:
                    job.go_on()
                print_row(name, size, job.reports()[0])


def print_row(name: str, size: int, seconds: list[list[float]]) -> None:
    float32, bfloat16, wire = (statistics.median(turns) * 1e6 for turns in seconds)
    spread = f"{min(seconds[2]) * 1e6:,.1f} to {max(seconds[2]) * 1e6:,.1f}"
    times = f"{float32:,.1f} | {bfloat16:,.1f} | {wire:,.1f} | {spread}"
    gains = f"{float32 / wire:.2f}x | {bfloat16 / wire:.2f}x"
    print(f"| {name} | {format_size(size)} | {times} | {gains} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--wire", choices=LARGEST_ERROR, default="e4m3")
    add("--placements", nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS))
    sizes = [1 << 10, 64 << 10, 1 << 20, 16 << 20]
    add("--sizes", nargs="+", type=parse_size, default=sizes, help="of float32 (1K 64K 1M 16M)")
    add("--rate", type=int, default=1000, help="of the shaped link, in Mbit/s (1000)")
    add("--rounds", type=int, default=7, help="turns for each contender (7)")
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.rate, arguments.rounds) < 1 or min(arguments.sizes) < 1024:
        parser.error("--rate and --rounds must be at least 1, and --sizes at least 1K")
    if arguments.as_rank:
        run_rank(arguments)
        return
    print(f"\nMedian microseconds per all_reduce. Shaped: {arguments.rate} Mbit/s each way.\n")
    print(f"| | size | float32 | bfloat16 | {arguments.wire} | range | vs float32 | vs bfloat16 |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    for name in arguments.placements:
        measure(name, arguments)


if __name__ == "__main__":
    run_main(main)
