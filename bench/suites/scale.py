"""Measures start-up time, sockets and memory per rank as a job grows, and prints a Markdown table.

The ranks stand still while their sockets and memory are counted from outside.
"""

import argparse
import os
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import closeranks as cr
from closeranks.cli.bench.cases import format_size, parse_size
from closeranks.cli.launcher.command import rank_count
from harness.cluster_job import TIMEOUT_SECONDS, CheckedSum, Job, report, run_main, start_job
from namespaces import Cluster
from resources import MIB, kernel_sizes

SMALL_BYTES = 8
STAGES = ("small", "large")
FIGURES = ("TCP sockets", "Unix sockets", "MiB")


def run_rank(large_bytes: int) -> None:
    sums = [CheckedSum(SMALL_BYTES), CheckedSum(large_bytes)]
    report()
    start = time.monotonic()
    comm = cr.init(timeout=TIMEOUT_SECONDS)
    report((start, time.monotonic()))
    for data in sums:
        comm.all_reduce(data.input, out=data.output)
        data.check_and_clear()
        report()


def count_sockets(pid: int, protocol: bytes) -> int:
    count = 0
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        try:
            count += os.getxattr(descriptor, "system.sockprotoname").startswith(protocol)
        except OSError:
            continue  # no socket, or closed meanwhile
    return count


def memory_of(job: Job) -> list[int]:
    """Pss divides each shared page among the processes that map it, so a mean counts it once."""
    rollups = [Path(f"/proc/{rank.pid}/smaps_rollup") for rank in job.ranks]
    return [kernel_sizes(rollup.read_text())["Pss"] for rollup in rollups]


def mean_and_largest(values: Sequence[float]) -> str:
    return f"{statistics.mean(values):.1f} / {round(max(values), 1):g}"


def measure(hosts: int, ranks_per_host: int) -> list[str]:
    with Cluster(hosts) as cluster, start_job(cluster.hosts, ranks_per_host) as job:
        job.reports()
        baseline = memory_of(job)
        job.go_on()
        starts, ends = zip(*job.reports(), strict=True)
        cells = [f"{(max(ends) - max(starts)) * 1e3:.0f}"]
        for _ in STAGES:
            job.go_on()
            job.reports()
            for protocol in (b"TCP", b"UNIX"):
                cells.append(mean_and_largest([count_sockets(r.pid, protocol) for r in job.ranks]))
            added = [(now - then) / MIB for now, then in zip(memory_of(job), baseline, strict=True)]
            cells.append(mean_and_largest(added))
    return cells


def print_table(arguments: argparse.Namespace) -> None:
    small, large = format_size(SMALL_BYTES), format_size(arguments.size)
    print(f"\n### Per rank, mean / largest, after all_reduce of {small} and then of {large}\n")
    titles = ["ranks", "hosts", "init, ms"]
    titles += [f"{figure}, {stage}" for stage in STAGES for figure in FIGURES]
    print("|", " | ".join(titles), "|")
    print("|" + "---:|" * len(titles), flush=True)
    for ranks in arguments.ranks:
        hosts = max(count for count in range(1, arguments.hosts + 1) if ranks % count == 0)
        cells = [str(ranks), str(hosts), *measure(hosts, ranks // hosts)]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    doublings = [2**power for power in range(1, 8)]
    parser.add_argument(
        "-n", dest="ranks", type=rank_count, nargs="+", default=doublings, help="(2 4 ... 128)"
    )
    parser.add_argument("--hosts", type=int, default=8, help="at most, all of one size (8)")
    parser.add_argument("--size", type=parse_size, default="4M", help="of the large call (4M)")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not 1 <= arguments.hosts <= 254:
        parser.error("--hosts must be from 1 to 254")
    if arguments.as_rank:
        run_rank(arguments.size)
    else:
        print_table(arguments)


if __name__ == "__main__":
    run_main(main)
