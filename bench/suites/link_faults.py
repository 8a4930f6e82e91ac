"""Times how long a loop of all_reduce on two hosts is held up by a reset, and by a SIGKILL."""

import argparse
import os
import statistics
import time

import numpy as np

import closeranks as cr
from harness.cluster_job import TIMEOUT_SECONDS, Failed, report, run_main, start_job
from harness.flags import positive_count
from namespaces import Cluster


def run_rank() -> None:
    """Reports the time of its longest call, and then when a call failed."""
    comm = cr.init(timeout=TIMEOUT_SECONDS)
    x = np.ones(4096, np.float32)
    report()
    longest, stop = 0.0, time.monotonic() + 0.2
    while True:
        start = time.monotonic()
        x[0] = start > stop
        if comm.all_reduce(x, "max")[0]:
            break
        longest = max(longest, time.monotonic() - start)
    report(longest)
    try:
        while True:
            comm.all_reduce(x, "max")
    except cr.RankFailure as error:
        report([time.monotonic(), str(error)])


def measure(cluster: Cluster) -> tuple[float, float]:
    with start_job(cluster.hosts, 1) as job:
        job.reports()
        job.go_on()
        time.sleep(0.05)
        cluster.hosts[0].run(f"ss -K -t dst {cluster.hosts[1].ipv4}")
        held_up = max(job.reports())
        job.go_on()
        time.sleep(0.05)
        killed_at = time.monotonic()
        job.ranks.pop().kill()
        ((failed_at, error),) = job.reports()
        if "rank 1 died" not in error:
            raise Failed(error)
    return held_up, failed_at - killed_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive_count, default=20, help="jobs of each kind (20)")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        run_rank()
        return
    print("\nMilliseconds: the median, and the worst.\n")
    print("| | The longest call around a reset | From SIGKILL to the error |\n|---|--:|--:|")
    with Cluster(2) as cluster:
        for encrypt, name in enumerate(["Plain", "Encrypted"]):
            os.environ["CLOSERANKS_ENCRYPT"] = str(encrypt)
            columns = zip(*(measure(cluster) for _ in range(arguments.rounds)), strict=True)
            cells = (
                f"{1e3 * statistics.median(each):.1f}, {1e3 * max(each):.1f}" for each in columns
            )
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    run_main(main)
