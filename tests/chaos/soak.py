"""Runs one job through mixed collectives, kills and rejoins, and checks that nothing piles up.

One rank is never killed. It measures itself whenever the job is whole again.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time

from chaos import HEARTBEATS, strike
from chaos_job import SLACK, Job, Stuck

STRETCHES = 10
# Until the largest calls have come up often enough for every buffer to have its full size.
WARM_UP_KILLS = 150
# The allocator may keep freed buffers resident, and the largest call has 16 MiB.
LIMITS = SLACK | {"resident bytes": 32 << 20}


def run_soak(seconds, seed, letters, transport, warm_up=WARM_UP_KILLS):
    """Returns the job, and the median of each measure in each stretch of the run."""
    with Job(seed, letters, transport, HEARTBEATS["kills"]) as job:
        samples = []
        with contextlib.suppress(Stuck):
            job.start()
            survivor = job.ranks[-1]
            for number in range(warm_up):
                strike(job, "kills", number, survivor)
            end = time.monotonic() + seconds
            while not job.defects and (time.monotonic() < end or len(samples) < STRETCHES):
                strike(job, "kills", job.tally["kills"], survivor)
                samples.append({"epoch": survivor.epoch} | survivor.resources[-1])
        job.finish()
    medians = medians_by_stretch(samples) if len(samples) >= STRETCHES else []
    job.defects += leaks_between(medians[0], medians[-1]) if medians else []
    return job, medians


def medians_by_stretch(samples):
    bounds = [len(samples) * number // STRETCHES for number in range(STRETCHES + 1)]
    stretches = [samples[start:end] for start, end in itertools.pairwise(bounds)]
    return [
        {name: statistics.median_low(each[name] for each in stretch) for name in samples[0]}
        for stretch in stretches
    ]


def leaks_between(early, late):
    return [
        ("leak", f"{name} grew from {early[name]} to {late[name]}")
        for name, limit in LIMITS.items()
        if late[name] - early[name] > limit
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    parser.add_argument(
        "--hosts", default="aabb", help="a letter for each rank names its host (%(default)s)"
    )
    parser.add_argument("--transport", default="auto", help="as CLOSERANKS_TRANSPORT (%(default)s)")
    arguments = parser.parse_args()
    if len(arguments.hosts) < 3:
        parser.error("--hosts needs three letters or more: two ranks may die at once")
    return arguments


def main():
    arguments = parse_arguments()
    print(f"{WARM_UP_KILLS} rounds to warm up, then {arguments.minutes:g} min", flush=True)
    job, medians = run_soak(
        60 * arguments.minutes, arguments.seed, arguments.hosts, arguments.transport
    )
    if medians:
        print(*(f"{name:>15}" for name in medians[0]))
        for row in medians:
            print(*(f"{value:15,}" for value in row.values()))
        grown = {name: medians[-1][name] - medians[0][name] for name in medians[0]}
        print(f"The heap grew by {grown['heap bytes'] / grown['epoch']:.0f} bytes an epoch")
    print(f"{job.tally['kills']} rounds of kills, {job.tally['calls with one outcome']} calls")
    for defect, detail in job.defects[:5]:
        print(f"{defect}: {detail}")
    print("Defects:", len(job.defects) or "none")
    return 1 if job.defects else 0


if __name__ == "__main__":
    sys.exit(main())
