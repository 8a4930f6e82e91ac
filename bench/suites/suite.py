"""Measures closeranks beside its peers on two cores, says which targets it meets, and rewrites
the tables and plots of docs/benchmarks.md.

`make bench` installs and builds what it needs. Only a failure of closeranks itself is an error.
"""

import argparse
import re
import sys
import time
from pathlib import Path

from harness.flags import add_sizes, add_timing, chosen_round_trip
from harness.page import Section
from harness.peers import confine_to_cores
from harness.programs import BUFFERS, CannotRun, Plan
from harness.targets import Target, targets_table
from parts import PARTS

PAGE = Path(__file__).resolve().parents[2] / "docs" / "benchmarks.md"


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Section]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    add_sizes(parser, "of a rank's larger buffer", "8 16k 256k 4M 64M")
    add_timing(parser, rounds=3, seconds=0.03)
    parser.add_argument("--page", type=Path, default=PAGE, help="to rewrite; plots go beside it")
    parser.add_argument("--print-only", action="store_true", help="change no file")
    arguments = parser.parse_args()
    if any(size % 8 for size in arguments.sizes):
        parser.error("--sizes must be multiples of 8 bytes")
    if not confine_to_cores(2):
        parser.error("it needs two cores")
    try:
        names = [] if arguments.print_only else arguments.only
        return arguments, {name: Section(arguments.page, name) for name in names}
    except (OSError, ValueError) as error:
        parser.error(str(error))


def processor() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return name[1] if name else "an unnamed processor"


def main() -> int:
    arguments, sections = parse_arguments()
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
        if name in sections:
            sections[name].write(text)
            if findings.plotted:
                from harness import plots  # matplotlib is slow to load

                plots.draw(findings.plotted, arguments.page.with_name(f"{name}.svg"))
    print(f"## Targets\n\n{targets_table(summary)}")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
