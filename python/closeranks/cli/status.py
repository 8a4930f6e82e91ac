"""`closeranks status`: asks the running jobs on this host what their ranks are doing."""

from __future__ import annotations

import argparse

from closeranks import _native
from closeranks._errors import Error
from closeranks.cli import output

_DESCRIPTION = """\
Show what each rank on this host is doing, for how long, and whom it waits for, and name
the ranks that hold up the rest. It works under any launcher and needs no set-up. A job
answers only the user who runs it. The exit status is 1 if no job is found.
"""

_EXAMPLES = """\
examples:
  closeranks status
  closeranks status --calls 41234
  watch closeranks status
  srun --jobid 1234 --overlap --ntasks-per-node 1 closeranks status
"""


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show what the ranks of running jobs are doing",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "pids",
        metavar="PID",
        nargs="*",
        type=_pid,
        help="a rank or a launcher whose job to show (default: all your jobs)",
    )
    parser.add_argument("--calls", action="store_true", help="list each rank's last calls too")
    parser.set_defaults(handler=_show)


def _pid(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"expected a process id, not '{text}'")
    return int(text)


def _show(arguments: argparse.Namespace) -> int:
    try:
        jobs, foreign = _native.ask_jobs(arguments.pids, arguments.calls)
    except Error as error:
        output.say(str(error))
        return 1
    headed = (b"Job %d: %s" % numbered for numbered in enumerate(jobs, 1))
    shown = output.show(b"\n".join(headed))
    if not jobs:
        where = f"under pid {', '.join(map(str, arguments.pids))}" if arguments.pids else "here"
        output.say(f"no job of yours is running {where}; a rank shows once it has called init()")
    if foreign:
        output.say(f"not shown: {foreign} of other users' ranks, which answer only those users")
    return 0 if jobs and shown else 1
