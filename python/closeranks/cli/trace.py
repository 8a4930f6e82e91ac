"""`closeranks trace`: runs a job, and beside it a process that writes its timeline."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import signal
import socket
from collections.abc import Callable
from typing import NoReturn

from closeranks import _native
from closeranks._errors import Error
from closeranks.cli import output
from closeranks.cli.launcher import command as run_command
from closeranks.cli.launcher.supervisor import TERMINATING_SIGNALS, USER_SIGNALS

_DESCRIPTION = """\
Run a job as `closeranks run` does, write the calls, failures and recoveries of this
host's ranks to one timeline, and print who kept the others waiting. Open the file in
Perfetto or in chrome://tracing. It is complete even if ranks are killed.
"""

_EXAMPLES = """\
examples:
  closeranks trace -n 4 train.py --steps 100
  closeranks trace -n 4 --respawn -o recovery.json train.py
"""


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "trace",
        help="run a job, write its timeline and name the slow ranks",
        usage=run_command.USAGE,
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=_writable_path,
        default="closeranks-trace.json",
        help="where to write the timeline (default: %(default)s)",
    )
    parser.add_argument(
        "--max-spans",
        metavar="N",
        type=_span_count,
        default=1_000_000,
        help="after this many spans, of about 200 bytes each, write only those of 1 ms or more "
        "(default: %(default)s)",
    )
    run_command.add_job_arguments(parser)
    parser.set_defaults(handler=functools.partial(_trace, parser.get_default("handler")))


def _writable_path(path: str) -> str:
    directory = os.path.dirname(path) or "."
    if not path or os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"expected the name of a file, not '{path}'")
    if not os.path.isdir(directory):
        raise argparse.ArgumentTypeError(f"the directory '{directory}' does not exist")
    if not os.access(path if os.path.exists(path) else directory, os.W_OK):
        raise argparse.ArgumentTypeError(f"'{path}' is not writable")
    return path


def _span_count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 1 << 63:
        raise argparse.ArgumentTypeError(f"expected a number of spans, not '{text}'")
    return int(text)


def _same_file(one: str, other: str) -> bool:
    return os.path.isfile(one) and os.path.isfile(other) and os.path.samefile(one, other)


def _trace(run_job: Callable[[argparse.Namespace], int], arguments: argparse.Namespace) -> int:
    if any(_same_file(word, arguments.output) for word in arguments.words):
        output.say(f"the job uses '{arguments.output}'; give -o another file for the timeline")
        return 2
    to_tracer, to_launcher = socket.socketpair()
    tracer = os.fork()
    if tracer == 0:
        to_tracer.close()
        _be_tracer(to_launcher, arguments)
    to_launcher.close()
    with to_tracer, to_tracer.makefile("rb") as lines:
        # If it could not start, the line is empty and the cause follows.
        os.environ[_native.TRACER_VARIABLE] = name = lines.readline().strip().decode()
        try:
            status = run_job(arguments) if name else 1
        finally:
            del os.environ[_native.TRACER_VARIABLE]
            to_tracer.shutdown(socket.SHUT_WR)
            outcome, _, text = os.fsdecode(lines.read()).partition("\n")
            with contextlib.suppress(ChildProcessError):
                os.waitpid(tracer, 0)
    output.say(text.rstrip() or "the tracer was killed, so the timeline is incomplete")
    return status or (0 if outcome == "done" else 1)


def _be_tracer(to_launcher: socket.socket, arguments: argparse.Namespace) -> NoReturn:
    """Ends when the job has, even if the launcher was killed. It sends its name, then its news."""
    try:
        # Signals are for the job, whether a terminal or a scheduler sends them.
        os.setsid()
        for number in (*TERMINATING_SIGNALS, *USER_SIGNALS):
            signal.signal(number, signal.SIG_IGN)
        try:
            tracer = _native.Tracer(os.fsencode(arguments.output), arguments.max_spans)
        except Error as error:
            to_launcher.sendall(os.fsencode(f"\nfailed\n{error}"))
        else:
            to_launcher.sendall(f"{tracer.name}\n".encode())
            to_launcher.sendall(os.fsencode(_collect(tracer, to_launcher, arguments.output)))
    finally:
        os._exit(0)


def _collect(tracer: _native.Tracer, to_launcher: socket.socket, path: str) -> str:
    try:
        summary = tracer.run(to_launcher.fileno())
    except Error as error:
        return f"failed\n{error}"
    if not summary:
        return "done\nno rank used closeranks, so there is no timeline"
    return f"done\nthe timeline is in {path}\n{summary}"
