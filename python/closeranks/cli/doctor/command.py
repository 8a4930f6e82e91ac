"""`closeranks doctor`: says what this host offers a job, and what would get in its way."""

from __future__ import annotations

import argparse
import json

from closeranks.cli import output
from closeranks.cli.launcher.command import rank_count

_DESCRIPTION = """\
Show what closeranks finds on this host: CPUs, accelerators, interfaces, limits, the
launcher, frameworks and settings, and the environment that `closeranks run` would give
each rank. Then run a short job on the CPUs, in which one rank exits and the rest go on.

Each finding comes with its fix. The exit status is 1 if there is an error, and 0 if
there are only warnings. It loads no framework and contacts no other host.
"""

_EXAMPLES = """\
examples:
  closeranks doctor
  closeranks doctor -n 8
  closeranks doctor --json > host.json
  CLOSERANKS_TRANSPORT=tcp closeranks doctor
  srun closeranks doctor
"""


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check this host and its settings",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "-n",
        dest="ranks",
        metavar="N",
        type=rank_count,
        help="the ranks that you mean to start here (default: one per accelerator, else 2)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    # The other commands should not wait for what these import.
    from closeranks.cli.doctor.checks import examine
    from closeranks.cli.doctor.report import format_report

    report = examine(arguments.ranks)
    text = json.dumps(report, indent=2) if arguments.json else format_report(report)
    # A variable need not hold valid text.
    shown = output.show(f"{text}\n".encode(errors="backslashreplace"))
    return 0 if shown and report["ok"] else 1
