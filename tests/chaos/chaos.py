"""Hits jobs of real processes with random faults, and checks every call, outcome and epoch.

A seed fixes the calls and the choice of faults, but not where the scheduler lets them land.
"""

import argparse
import collections
import itertools
import random
import sys
import time

from chaos_faults import FAULTS
from chaos_job import Job, Stuck

# A letter for each rank names its host. Job `seed` takes layout `seed` modulo their number.
# Outages and cuts are encrypted in the jobs with odd seeds.
LAYOUTS = {
    "kills": [
        *[("aaaaa", "auto"), ("aaaa", "tcp"), ("aabbb", "auto"), ("aaa", "auto")],
        *[("abcde", "auto"), ("ababcc", "auto"), ("aaaaaaaa", "auto"), ("aab", "auto")],
        *[("aaaaa", "tcp"), ("aabb", "ucx")],
    ],
    "freezes": [
        *[("aaaaa", "auto"), ("aaaa", "tcp"), ("aabbb", "auto"), ("ababc", "auto")],
        ("aabb", "ucx"),
    ],
    "partitions": [
        *[("aabb", "auto"), ("abcde", "auto"), ("aabbc", "auto"), ("abcd", "auto")],
        ("abab", "ucx"),
    ],
    "outages": [
        ("aabb", "auto"),
        ("abc", "auto"),
        ("ab", "auto"),
        ("abca", "auto"),
        ("aab", "tcp"),
    ],
    "cuts": [("aabb", "auto"), ("abc", "auto"), ("aabbc", "auto")],
}
# A death must be noticed without heartbeats, so for kills their limit is beyond the time limit.
HEARTBEATS = {"kills": 100, "freezes": 0.5, "partitions": 0.5, "outages": 2, "cuts": 0.5}
FULL_COUNTS = {"kills": 1000, "freezes": 100, "partitions": 100, "outages": 1000, "cuts": 200}
FAULTS_PER_JOB = {"kills": 50, "freezes": 20, "partitions": 20, "outages": 25, "cuts": 10}


def strike(job, kind, number, spared):
    """Hits the job with its fault `number`, and waits until it works at full strength again."""
    job.suspects.clear()
    job.tally[kind] += 1
    FAULTS[kind](job, random.Random(f"{job.seed}/{number}/{kind}"), spared)
    if not job.elastic:
        raise Stuck
    job.start_newcomers()
    job.await_work(job.ranks)


def run_job(kind, seed, count, *, elastic=True, until=()):
    """Returns the job. It ends early on a defect named in `until`, or when it cannot regrow."""
    letters, transport = LAYOUTS[kind][seed % len(LAYOUTS[kind])]
    encrypted = kind in ("outages", "cuts") and seed % 2 == 1
    with Job(seed, letters, transport, HEARTBEATS[kind], elastic, encrypted) as job:
        try:
            job.start()
            survivor = None
            for number in range(count):
                # Sparing a rank from the start would soon spare every rank 0.
                if number == count // (4 if kind == "freezes" else 2):
                    survivor = job.ranks[0 if kind in ("partitions", "cuts") else -1]
                job.tally[f"{kind} on {letters} over {transport}"] += 1
                job.tally[f"{kind} with encryption"] += encrypted
                strike(job, kind, number, survivor)
                if any(defect in until for defect, _ in job.defects):
                    break
            if survivor:
                job.check_for_leaks(survivor)
        except Stuck:
            pass
        job.finish()
    return job


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    for kind, count in FULL_COUNTS.items():
        parser.add_argument(f"--{kind}", type=int, metavar="N", help=f"(default: {count})")
    parser.add_argument("--seed", type=int, default=0, help="of the first job of each kind (0)")
    parser.add_argument("--per-job", type=int, metavar="N", help="faults in one job")
    parser.add_argument("--not-elastic", action="store_true", help="to see the checks fail")
    arguments = parser.parse_args()
    if arguments.per_job is not None and arguments.per_job < 1:
        parser.error("--per-job must be above 0")
    return arguments


def main():
    arguments = parse_arguments()
    asked = {kind: count for kind in FULL_COUNTS if (count := getattr(arguments, kind)) is not None}
    tally, defects = collections.Counter(), collections.Counter()
    for kind, total in (asked or FULL_COUNTS).items():
        per_job = arguments.per_job or FAULTS_PER_JOB[kind]
        for seed in itertools.count(arguments.seed):
            count = min(per_job, total - tally[kind])
            if count <= 0:
                break
            start = time.monotonic()
            job = run_job(kind, seed, count, elastic=not arguments.not_elastic)
            took = time.monotonic() - start
            print(f"seed {seed}: {job.tally[kind]} {kind} in {took:.0f} s", flush=True)
            for defect, detail in job.defects[:5]:
                print(f"  {defect}: {detail}", flush=True)
            tally.update(job.tally)
            defects.update(defect for defect, _ in job.defects)
            if not job.tally[kind]:
                break
    for name, count in sorted(tally.items()):
        print(f"{count:9} {name}")
    print("Defects:", dict(defects) or "none")
    return 1 if defects else 0


if __name__ == "__main__":
    sys.exit(main())
