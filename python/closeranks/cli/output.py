"""What the commands write to stdout and stderr."""

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Sequence


def name_ranks(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks))


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def descriptor_advice(error: OSError) -> str:
    if error.errno != errno.EMFILE:
        return ""
    return f" (the limit is {os.sysconf('SC_OPEN_MAX')}; raise it with ulimit -n)"


def explain_if_out_of_descriptors(error: BaseException) -> bool:
    if not isinstance(error, OSError) or error.errno != errno.EMFILE:
        return False
    say(f"{error.strerror}{descriptor_advice(error)}")
    return True


def show(text: bytes) -> bool:
    """Writes a command's result. A reader that has left, as `head` does, is no failure."""
    if sys.__stdout__ is None:
        say("could not write the output: stdout is closed")
        return False
    try:
        with open(1, "wb", closefd=False) as stdout:
            stdout.write(text)
    except BrokenPipeError:
        pass
    except OSError as error:
        say(f"could not write the output: {error.strerror}")
        return False
    return True


def say(message: str) -> None:
    # One write stays whole among the ranks' output. The terminal or pipe may be gone.
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"closeranks: {message}\n"))
