"""What the benchmarks share that run as the two ranks of one job."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch.distributed as dist

RANKS = 2
_ALL_CPUS = "BENCH_ALL_CPUS"
_LAUNCHER = [sys.executable, "-m", "closeranks", "run", "-n", str(RANKS)]


def in_job() -> bool:
    return _ALL_CPUS in os.environ


def run_as_job() -> NoReturn:
    """Runs this script again as the ranks, and exits as they do."""
    cpus = ",".join(map(str, os.sched_getaffinity(0)))
    environment = {**os.environ, _ALL_CPUS: cpus, "GLOO_SOCKET_IFNAME": "lo"}
    try:
        sys.exit(subprocess.call([*_LAUNCHER, *sys.argv], env=environment))
    except KeyboardInterrupt:
        sys.exit(130)


@contextlib.contextmanager
def _unpinned() -> Iterator[None]:
    """Threads and processes that start meanwhile may use all the CPUs that the launcher had."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, map(int, os.environ[_ALL_CPUS].split(",")))
    yield
    os.sched_setaffinity(0, own)


def run_another_job(command: Sequence[str]) -> str:
    """From a rank. Returns what the job prints."""
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    with _unpinned():
        return subprocess.check_output([*_LAUNCHER, *command], env=environment, text=True)


def gloo_groups() -> dict[str, Any]:
    """Gloo with its threads on the rank's own CPUs, and on all. Which is better varies."""
    with _unpinned():
        unpinned = dist.new_group(backend="gloo")
    return {"Gloo, threads unpinned": unpinned, "Gloo, pinned": dist.new_group(backend="gloo")}


def above_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number_above_zero(text: str) -> float:
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return number_above_zero


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    if dist.get_rank() == 0:
        print(f"\n### {title}\n")
        for row in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
            print("|", " | ".join(row), "|", flush=True)
