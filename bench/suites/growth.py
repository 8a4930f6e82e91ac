"""Measures how the CPU time of a job grows with what it keeps pending, idle or placed.

Each workload runs at a size and at ten times that size, in turn. Linear growth gives a ratio of 10.
"""

import argparse
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import closeranks as cr
from closeranks.cli.launcher.job import run_job

TARGET = 15
# Above the largest eager message, so that a send stays pending until its receive.
RENDEZVOUS = np.zeros(2100)
SMALL = np.zeros(1)

Workload = Callable[[cr.Communicator, int], Callable[[], object]]


def sends(comm: cr.Communicator, count: int) -> Callable[[], object]:
    def run() -> None:
        own = range(count if comm.rank == 0 else 0)
        works = [comm.send(RENDEZVOUS, 1, tag, async_op=True) for tag in own]
        comm.barrier()
        for tag in reversed(range(count - len(works))):
            comm.recv(RENDEZVOUS, 0, tag)
        for work in works:
            work.wait()

    return run


def receives(comm: cr.Communicator, count: int) -> Callable[[], object]:
    def run() -> None:
        own = range(count if comm.rank == 0 else 0)
        works = [comm.recv(SMALL, 1, tag, async_op=True) for tag in own]
        comm.barrier()
        for tag in reversed(range(count - len(works))):
            comm.send(SMALL, 0, tag)
        for work in works:
            work.wait()

    return run


def collectives(comm: cr.Communicator, count: int) -> Callable[[], object]:
    """The Works are dropped, and each call has a deadline of its own."""

    def run() -> None:
        if comm.rank == 1:
            comm.recv(SMALL, 0)
        for _ in range(count):
            comm.barrier(timeout=600, async_op=True)
        if comm.rank == 0:
            comm.send(SMALL, 1)
        comm.barrier()

    return run


def communicators(comm: cr.Communicator, count: int) -> Callable[[], object]:
    """Each has a receive pending while all the others make a call in the background."""
    x = np.zeros(1 << 13)

    def run() -> None:
        parts = [part for _ in range(count) if (part := comm.split(0))]
        works = [part.recv(SMALL, 1 - comm.rank, async_op=True) for part in parts]
        for part in parts:
            work = part.all_reduce(x, out=x, async_op=True)
            while not work.done():
                time.sleep(0.0001)
        for part, pending in zip(parts, works, strict=True):
            part.send(SMALL, 1 - comm.rank)
            pending.wait()
            part.close()

    return run


def experts(comm: cr.Communicator, count: int) -> Callable[[], object]:
    """A dispatch and a combine, and then the move of half the experts after a loss."""
    part = comm.split(0)
    assert part is not None
    x, weights = np.ones((64, 16), np.float32), np.ones((64, 2), np.float32)
    ids = np.arange(128).reshape(64, 2) % count

    def run() -> None:
        layer = cr.Experts(part, count)
        batch = layer.dispatch(x, ids)
        layer.combine(batch.rows, batch, weights)
        try:
            with part.shrink(exclude=[1]):
                layer.rebalance()
        except cr.Evicted:
            part.close()

    return run


WORKLOADS: dict[str, tuple[Workload, int]] = {
    "pending sends": (sends, 3000),
    "pending receives": (receives, 3000),
    "pending collectives": (collectives, 3000),
    "communicators": (communicators, 50),
    "experts": (experts, 10000),
}


def cpu_seconds(comm: cr.Communicator, workload: Workload, count: int) -> float:
    """Of all threads of both ranks."""
    run = workload(comm, count)
    comm.barrier()
    start = time.process_time()
    run()
    return float(comm.all_reduce(np.array([time.process_time() - start]))[0])


def measure(rounds: int) -> None:
    gc.disable()  # Python's collector is itself superlinear in the number of live objects.
    with cr.init(elastic=True) as comm:
        lines = [
            "| Workload | Size | CPU, ms | At ten times | Ratio | |",
            "|---|--:|--:|--:|--:|---|",
        ]
        for name, (workload, count) in WORKLOADS.items():
            pairs = [
                [cpu_seconds(comm, workload, count * factor) for factor in (1, 10)]
                for _ in range(rounds)
            ]
            small, large = (1e3 * statistics.median(side) for side in zip(*pairs, strict=True))
            outcome = "met" if large / small <= TARGET else "missed"
            figures = " | ".join(f"{each:.1f}" for each in (small, large, large / small))
            lines.append(f"| {name} | {count} | {figures} | {outcome} |")
        if comm.rank == 0:
            print(*lines, sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="(default: %(default)s)")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        measure(arguments.rounds)
        return 0
    for transport in ("auto", "tcp"):
        print(
            f"\nCLOSERANKS_TRANSPORT={transport} (target: a ratio of at most {TARGET})\n",
            flush=True,
        )
        os.environ["CLOSERANKS_TRANSPORT"] = transport
        if status := run_job([sys.executable, *sys.argv], 2):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
