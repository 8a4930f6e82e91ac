"""Measures the CPU that a waiting rank uses, and the memory that a communicator stages in."""

import argparse
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import closeranks as cr
from closeranks.cli.bench.cases import format_size, parse_size
from closeranks.cli.launcher.command import rank_count
from closeranks.cli.launcher.job import run_job

MIB = 1 << 20
WAIT_SECONDS = 3
STAGING_TARGET = 16 * MIB
# Enough small calls to go round every ring of slots.
SMALL_CALLS = 20

Floats = NDArray[np.float32]


def report_waiting(comm: cr.Communicator) -> None:
    x = np.ones(2, np.float32)
    used = {}
    for kind in ("blocking", "asynchronous"):
        comm.barrier()
        if comm.rank == 1:
            time.sleep(WAIT_SECONDS)
        start = time.process_time()  # of all the process's threads
        if kind == "blocking":
            comm.all_reduce(x, out=x)
        else:
            comm.all_reduce(x, out=x, async_op=True).wait()
        used[kind] = time.process_time() - start
    if comm.rank == 0:
        print(f"| a wait of {WAIT_SECONDS} s | CPU, ms |\n|---|---:|")
        for kind, seconds in used.items():
            print(f"| {kind} | {1e3 * seconds:.2f} |")


def kernel_sizes(text: str) -> Counter[str]:
    """The lines of a /proc file that give a size, in bytes."""
    lines = re.findall(r"^(\w+):\s+(\d+) kB", text, re.MULTILINE)
    return Counter({name: int(kib) * 1024 for name, kib in lines})


def process_sizes() -> Counter[str]:
    return kernel_sizes(Path("/proc/self/status").read_text())


def segment_sizes() -> Counter[str]:
    sizes: Counter[str] = Counter()
    is_segment = False
    # Line by line: the whole text would grow the very heap that is being measured.
    with Path("/proc/self/smaps").open() as lines:
        for line in lines:
            if re.match(r"[0-9a-f]+-", line):
                is_segment = "memfd:closeranks" in line
            elif is_segment:
                sizes += kernel_sizes(line)
    if not sizes:
        raise RuntimeError("found no mapping of memfd:closeranks")
    return sizes


def call_everything(comm: cr.Communicator, x: Floats, y: Floats) -> None:
    piece = len(x) // comm.size
    comm.all_reduce(x, out=y)
    comm.all_reduce(y, out=y)
    comm.all_reduce(x, out=y, async_op=True).wait()
    comm.all_gather(x[:piece], out=y)
    comm.reduce_scatter(x, out=y[:piece])
    comm.all_to_all(x, out=y)
    for root in range(comm.size):
        comm.broadcast(x, root, out=y)
        comm.reduce(x, root, out=y if comm.rank == root else None)
        comm.gather(x[:piece], root, out=y if comm.rank == root else None)
        comm.scatter(x if comm.rank == root else None, root, out=y[:piece])
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    sends = [comm.send(x, rank, async_op=True) for rank in others]
    comm.barrier()  # so that every message is under way before its recv
    for rank in others:
        comm.recv(y, rank)
    for send in sends:
        send.wait()


class Staging(NamedTuple):
    """Bytes per rank, after calls of a size."""

    size: int
    shared: float
    private: float
    mapped: float


def measure_staging(sizes: Sequence[int]) -> tuple[cr.Communicator, list[Staging]]:
    """After small calls of every kind, and then after those of each size."""
    x, y = np.ones(max(sizes) // 4, np.float32), np.ones(max(sizes) // 4, np.float32)
    before = process_sizes()
    comm = cr.init()
    stages = []
    large = ((size // 4 // comm.size * comm.size, 1) for size in sizes)
    for count, repeats in ((comm.size, SMALL_CALLS), *large):
        for _ in range(repeats):
            call_everything(comm, x[:count], y[:count])
        comm.barrier()
        segment, after = segment_sizes(), process_sizes()
        # The peak counts memory that a call has since given back.
        freed = after["VmHWM"] - after["VmRSS"]
        growth = after["RssAnon"] - before["RssAnon"] + freed
        comm.barrier()
        # Pss divides each page among the ranks that map it, so the mean counts it once.
        shared = comm.all_reduce(np.array([segment["Pss"]], float), "avg")[0]
        private = comm.all_reduce(np.array([growth], float), "max")[0]
        stages.append(Staging(count * 4, shared, private, segment["Size"] / comm.size))
    return comm, stages


def report_staging(size: int) -> None:
    comm, stages = measure_staging([size])
    if comm.rank != 0:
        return
    target = format_size(STAGING_TARGET)
    print(f"\n### Staging, {comm.size} ranks: MiB per rank (target: at most {target})\n")
    print("| after calls of | shared | private | total | shared, if all were touched |")
    print("|---|---:|---:|---:|---:|")
    for stage in stages:
        figures = (stage.shared, stage.private, stage.shared + stage.private, stage.mapped)
        cells = [format_size(stage.size), *(f"{figure / MIB:.2f}" for figure in figures)]
        print("|", " | ".join(cells), "|")


def report_growth(size: int, factor: int) -> None:
    """Prints the bytes at both sizes, for `make bench`."""
    comm, (_, *stages) = measure_staging([size, factor * size])
    if comm.rank == 0:
        print(*(stage.shared + stage.private for stage in stages))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="ranks", metavar="N", type=rank_count, default=8)
    parser.add_argument("--size", type=parse_size, default="64M", help="of the large calls")
    parser.add_argument(
        "--as-rank", choices=("waiting", "staging", "growth"), help=argparse.SUPPRESS
    )
    parser.add_argument("--factor", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.ranks < 2 or arguments.size < 4 * arguments.ranks:
        parser.error("staging needs at least 2 ranks, and 4 bytes for each")
    if arguments.as_rank == "waiting":
        report_waiting(cr.init())
    elif arguments.as_rank == "staging":
        report_staging(arguments.size)
    elif arguments.as_rank == "growth":
        report_growth(arguments.size, arguments.factor)
    else:
        rank = [sys.executable, __file__, *sys.argv[1:], "--as-rank"]
        return run_job([*rank, "waiting"], 2) or run_job([*rank, "staging"], arguments.ranks)
    return 0


if __name__ == "__main__":
    sys.exit(main())
