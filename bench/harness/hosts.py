"""Makes this host busy, or short of CPU time, for the programs that a benchmark starts."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

PERIOD_MICROSECONDS = 100_000


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """One process that never sleeps on each CPU, as a DataLoader's workers would be."""
    with contextlib.ExitStack() as stack:
        for cpu in os.sched_getaffinity(0):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, {cpu})
        yield


@contextlib.contextmanager
def quota_of_one_cpu() -> Iterator[None]:
    """Raises OSError unless this process may make a cgroup with a CPU controller below its own."""
    listing = Path("/proc/self/cgroup").read_text()
    if version_1 := re.search(r"^\d+:cpu(?:,cpuacct)?:/(.*)", listing, re.MULTILINE):
        own, setting = Path("/sys/fs/cgroup/cpu", version_1[1]), "cpu.cfs_quota_us"
    else:
        own, setting = Path("/sys/fs/cgroup", listing.partition("0::/")[2].strip()), "cpu.max"
    limited = own / f"closeranks-bench-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        limited.mkdir()
        stack.callback(limited.rmdir)
        (limited / setting).write_text(str(PERIOD_MICROSECONDS))
        (limited / "cgroup.procs").write_text(str(os.getpid()))
        stack.callback((own / "cgroup.procs").write_text, str(os.getpid()))
        yield
