"""Runs a benchmark's ranks on hosts made of network namespaces, and steps them from outside."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from namespaces import Host, Unavailable

# Every port is free in a new namespace.
MASTER_PORT = 29500
TIMEOUT_SECONDS = 120


class Failed(Exception):
    pass


class Job:
    def __init__(self) -> None:
        self.ranks: list[subprocess.Popen[str]] = []

    def reports(self) -> list[Any]:
        """What each rank passes to its next report(). They stand still until go_on()."""
        lines = [rank.stdout.readline() if rank.stdout else "" for rank in self.ranks]
        if "" in lines:
            raise Failed(f"rank {lines.index('')} ended early")
        return [json.loads(line) for line in lines]

    def go_on(self) -> None:
        for rank in self.ranks:
            print(file=rank.stdin, flush=True)


def report(value: object = None) -> None:
    """On a rank: the other end of Job.reports()."""
    print(json.dumps(value), flush=True)
    if not sys.stdin.readline():
        sys.exit()


@contextlib.contextmanager
def start_job(hosts: Sequence[Host], ranks_per_host: int) -> Iterator[Job]:
    """Runs this same script with --as-rank. The ranks share the CPUs and are not pinned."""
    size = len(hosts) * ranks_per_host
    environment = os.environ | {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(ranks_per_host),
        "MASTER_ADDR": hosts[0].ipv4,
        "MASTER_PORT": str(MASTER_PORT),
        "CLOSERANKS_JOB": secrets.token_hex(),
        "OMP_NUM_THREADS": "1",
    }
    job = Job()
    with contextlib.ExitStack() as cleanup:
        for rank in range(size):
            process = subprocess.Popen(
                hosts[rank // ranks_per_host].command(sys.executable, *sys.argv, "--as-rank"),
                env=environment | {"RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            job.ranks.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        yield job


class CheckedSum:
    """A rank's buffers for an all_reduce, all touched. Whole numbers keep the sum exact."""

    def __init__(self, size: int) -> None:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        ramp = np.resize(np.arange(1021, dtype=np.float32), size // 4)
        self.input: NDArray[np.float32] = ramp + rank
        self.output: NDArray[np.float32] = np.full_like(ramp, -1)
        self._expected = ramp * ranks + sum(range(ranks))

    def check_and_clear(self) -> None:
        # In place, since a temporary array could count as the library's memory.
        self.output -= self._expected
        if self.output.any():
            raise Failed("all_reduce gave a wrong result")
        self.output.fill(-1)


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except (Failed, Unavailable) as error:
        sys.exit(f"{sys.argv[0]}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
