"""Times all_reduce between two hosts on a shaped link, in turn with plain TCP on the same link.

Plain TCP sends one copy of the data each way at once, which is the least that all_reduce needs.
"""

import argparse
import os
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import closeranks as cr
from closeranks.cli.bench.cases import format_size, parse_size
from closeranks.cli.launcher.command import rank_count
from harness.cluster_job import (
    MASTER_PORT,
    TIMEOUT_SECONDS,
    CheckedSum,
    Job,
    report,
    run_main,
    start_job,
)
from namespaces import Cluster

MIB = 1 << 20
TRANSFERS = ("plain TCP", "all_reduce")


class Sample(NamedTuple):
    seconds: float
    bytes_sent: tuple[int, ...]  # by each host


def connect_first_ranks(comm: cr.Communicator) -> socket.socket | None:
    address = (os.environ["MASTER_ADDR"], MASTER_PORT + 1)
    if comm.rank == 0:
        with socket.create_server(address) as listener:
            comm.barrier()
            return listener.accept()[0]
    comm.barrier()
    return socket.create_connection(address) if comm.rank == comm.size // 2 else None


def swap(connection: socket.socket, data: CheckedSum) -> None:
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(connection.sendall, data.input.data)
        if connection.recv_into(data.output.data, 0, socket.MSG_WAITALL) != data.output.nbytes:
            raise ConnectionError("the other host hung up")
        sending.result()


def run_rank(size: int) -> None:
    data = CheckedSum(size)
    comm = cr.init(timeout=TIMEOUT_SECONDS)
    connection = connect_first_ranks(comm)

    def time_and_report(transfer: Callable[[], object]) -> None:
        comm.barrier()
        start = time.monotonic()
        transfer()
        report((start, time.monotonic()))

    report()
    while True:
        time_and_report(lambda: swap(connection, data) if connection else None)
        time_and_report(lambda: comm.all_reduce(data.input, out=data.output))
        data.check_and_clear()
        report()


def bytes_sent(job: Job) -> list[int]:
    """By eth0 of each host."""
    tables = [Path(f"/proc/{job.ranks[rank].pid}/net/dev").read_text() for rank in (0, -1)]
    return [int(table.partition("eth0:")[2].split()[8]) for table in tables]


def take_sample(job: Job) -> Sample:
    before = bytes_sent(job)
    job.go_on()
    starts, ends = zip(*job.reports(), strict=True)
    sent = tuple(now - then for now, then in zip(bytes_sent(job), before, strict=True))
    return Sample(max(ends) - min(starts), sent)


def shape(cluster: Cluster, megabits: int) -> None:
    for host in cluster.hosts:
        host.run(f"tc qdisc add dev eth0 root tbf rate {megabits}mbit burst 256k latency 10ms")


def measure(arguments: argparse.Namespace) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = {name: [] for name in TRANSFERS}
    with Cluster(2) as cluster:
        shape(cluster, arguments.rate)
        with start_job(cluster.hosts, arguments.ranks) as job:
            job.reports()
            for _ in range(1 + arguments.rounds):
                for name in TRANSFERS:
                    samples[name].append(take_sample(job))
                job.go_on()
                job.reports()
    # The first round opens the links and their windows.
    return {name: taken[1:] for name, taken in samples.items()}


def print_table(samples: dict[str, list[Sample]], arguments: argparse.Namespace) -> None:
    size, rate = arguments.size, arguments.rate
    print(f"\n### {format_size(size)}, 2 hosts x {arguments.ranks} ranks, {rate} Mbit/s each way\n")
    print("| | median ms | range | share of the nominal rate | MiB sent by each host |")
    print("|---|---:|---:|---:|---:|")
    medians = []
    for name, taken in samples.items():
        times = [sample.seconds * 1e3 for sample in taken]
        medians.append(statistics.median(times))
        share = size * 8 / (rate * 1e3) / medians[-1]
        by_host = zip(*(sample.bytes_sent for sample in taken), strict=True)
        sent = ", ".join(f"{statistics.median(counts) / MIB:.2f}" for counts in by_host)
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"| {name} | {medians[-1]:.1f} | {spread} | {share:.1%} | {sent} |")
    print(f"\nall_reduce reaches {medians[0] / medians[1]:.1%} of the speed of plain TCP.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="ranks", type=rank_count, default=2, help="on each host (2)")
    parser.add_argument("--size", type=parse_size, default="64M", help="of float32 (64M)")
    parser.add_argument("--rate", type=int, default=1000, help="in Mbit/s (1000)")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each transfer (5)")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.rate, arguments.rounds, arguments.size // 4) < 1:
        parser.error("--rate and --rounds must be at least 1, and --size at least 4")
    if arguments.as_rank:
        run_rank(arguments.size)
    else:
        print_table(measure(arguments), arguments)


if __name__ == "__main__":
    run_main(main)
