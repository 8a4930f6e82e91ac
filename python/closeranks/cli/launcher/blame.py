"""Which rank is to blame for a failed job, and how to say so."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from closeranks.cli.output import name_ranks, say, signal_name

# A victim's reaction to losing a peer: an uncaught C++ exception, a write to a closed socket.
_REACTIONS = (signal.SIGABRT, signal.SIGPIPE)
_SAME_MOMENT_SECONDS = 0.5


class Failure(NamedTuple):
    rank: int
    pid: int
    code: int  # the exit code, or minus the signal
    time: float

    @property
    def status(self) -> int:
        return self.code if self.code > 0 else 128 - self.code

    @property
    def how(self) -> str:
        return f"exit code {self.code}" if self.code > 0 else f"killed by {signal_name(-self.code)}"


def first_failure(failures: Sequence[Failure], losses: Sequence[set[int]] = ()) -> Failure:
    """Picks the culprit from failures in the order in which the processes ended.

    A dying process drops its connections before it ends, so its victims can overtake it. But
    they do not die of SIGKILL or SIGSEGV, so such a death at much the same moment came first.
    `losses` are the ranks that the victims themselves named, which is better evidence.
    """
    failures = _first_named(failures, losses) or failures
    for failure in failures:
        struck = failure.code < 0 and -failure.code not in _REACTIONS
        if struck and failure.time - failures[0].time <= _SAME_MOMENT_SECONDS:
            return failure
    return failures[0]


def _first_named(failures: Sequence[Failure], losses: Sequence[set[int]]) -> list[Failure]:
    """Later reports may name victims, whose leaving fails further calls."""
    for lost in losses:
        if named := [failure for failure in failures if failure.rank in lost]:
            return named
    return []


def report(failures: Sequence[Failure], losses: Sequence[set[int]]) -> int:
    """Tells the user what failed, the culprit last, and returns the job's exit status."""
    first = first_failure(failures, losses)
    later: dict[str, list[int]] = {}
    for failure in sorted(failures):
        if failure is not first:
            later.setdefault(failure.how, []).append(failure.rank)
    for how, ranks in later.items():
        say(f"{name_ranks(ranks)} failed later: {how}")
    hint = _hint(first, _first_named(failures, losses) or failures)
    say(f"rank {first.rank} (pid {first.pid}) failed first: {first.how}{hint}")
    return first.status


def _hint(first: Failure, failures: Sequence[Failure]) -> str:
    if first.code == -signal.SIGKILL:
        return " (often the kernel's answer to running out of memory; see dmesg)"
    # A rank that disconnects in a `finally` block may exit after its victims, and just like them.
    alike = [other for other in failures if other is not first and other.code == first.code]
    if alike and alike[0].time - first.time <= _SAME_MOMENT_SECONDS:
        return " (only just: if its error is a lost peer, the cause is in that peer's error)"
    return ""
