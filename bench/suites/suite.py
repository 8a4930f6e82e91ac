"""Measures closeranks beside its peers on two cores, and says which targets it meets.

`make bench` installs and builds what it needs. Only a failure of closeranks itself is an error.
"""

import argparse
import re
import sys
import time
from pathlib import Path

from harness.flags import add_sizes, add_timing, chosen_round_trip
from harness.peers import confine_to_cores
from harness.programs import BUFFERS, CannotRun, Plan
from harness.targets import Target, targets_table
from parts import PARTS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    add_sizes(parser, "of a rank's larger buffer", "8 16k 256k 4M 64M")
    add_timing(parser, rounds=3, seconds=0.03)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draws all_reduce there")
    arguments = parser.parse_args()
    if any(size % 8 for size in arguments.sizes):
        parser.error("--sizes must be multiples of 8 bytes")
    if arguments.plot and "all_reduce" not in arguments.only:
        parser.error("--plot needs all_reduce")
    if not confine_to_cores(2):
        parser.error("it needs two cores")
    return arguments


def processor() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return name[1] if name else "an unnamed processor"


def main() -> int:
    arguments = parse_arguments()
    summary: list[Target] = []
    status = 0
    for name in arguments.only:
        start = time.monotonic()
        timing = arguments.rounds, arguments.seconds, chosen_round_trip(arguments)
        try:
            findings = PARTS[name](Plan(["all_reduce"], BUFFERS, arguments.sizes, *timing))
        except CannotRun as reason:
            print(f"closeranks failed in {name}: {reason}", file=sys.stderr)
            status = 1
            continue
        summary += findings.targets
        text = "\n\n".join(filter(None, [targets_table(findings.targets), *findings.tables]))
        text += f" Measured on {processor()}."
        print(f"\n## {name} ({time.monotonic() - start:.0f} s)\n\n{text}\n", flush=True)
        if arguments.plot and findings.plotted:
            from harness import plots  # matplotlib is slow to load

            plots.draw(findings.plotted, arguments.plot)
    print(f"## Targets\n\n{targets_table(summary)}")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
