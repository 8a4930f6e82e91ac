"""The process that parents the ranks and decides when, and how, the job ends."""

import errno
import math
import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from closeranks.cli import clock, output, processes
from closeranks.cli.launcher import blame
from closeranks.cli.launcher.plan import RankPlan
from closeranks.cli.launcher.rank_reports import Admission, Loss, LossReports
from closeranks.cli.launcher.ranks import Ranks

TERMINATING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

# Added to a signal's number if the ranks have had the signal from its sender.
ALREADY_DELIVERED = 0x80

# timeout(1) and the like signal both a process and its group, which is one request.
_ECHO_SECONDS = 0.2


class GracePeriods(NamedTuple):
    """Seconds to wait before the next, harsher step."""

    after_failure: float = 3.0  # for the other ranks to print their own error; then SIGTERM
    after_signal: float = 30.0  # for ranks to obey a terminating signal; then SIGKILL
    after_job: float = 0.5  # for the ranks' helpers to tidy up; then SIGKILL
    # In an elastic job, once no member works on this host; then SIGKILL.
    for_stragglers: float = 1.0  # for ranks that wait to be admitted, or are frozen and evicted
    for_other_hosts: float = 600.0  # for them, if the job may be going on elsewhere
    after_eviction: float = 1.0  # for a rank that is to be replaced to end; then SIGKILL


class Supervisor:
    """Each byte from `launcher` is a signal to pass on, and a hang-up is the launcher's death."""

    def __init__(
        self, ranks: Ranks, losses: LossReports, launcher: socket.socket, grace: GracePeriods
    ) -> None:
        self._ranks = ranks
        self._losses = losses
        self._launcher = launcher
        self._grace = grace
        self._failures: list[blame.Failure] = []
        self._named: list[set[int]] = []  # the ranks that each report of a loss names
        self._received: dict[int, float] = {}  # terminating signal -> when, first one first
        self._all_succeeded = True
        self._stopping = False
        self._terminate_at = math.inf
        self._kill_at = math.inf

    def run(self, plans: Sequence[RankPlan]) -> int:
        """Returns the job's exit status once no descendant is left."""
        processes.adopt_orphans()
        child_ended = _open_child_alarm()
        try:
            for plan in plans:
                try:
                    self._start(plan)
                except OSError as error:
                    return _report_start_error(plan, error)
            self._watch(child_ended)
        finally:
            self._ranks.signal_groups(signal.SIGKILL)
            processes.kill_descendants(self._grace.after_job)
        return self._conclude()

    def _start(self, plan: RankPlan) -> None:
        self._ranks.start(plan)

    def _next_deadline(self) -> float:
        return min(self._terminate_at, self._kill_at)

    def _watch(self, child_ended: int) -> None:
        events = select.poll()
        for descriptor in (child_ended, self._launcher.fileno(), self._losses.fileno()):
            events.register(descriptor, select.POLLIN)
        while self._ranks.running:
            remaining = self._next_deadline() - clock.now()
            nap = min(max(remaining, 0), clock.SECONDS_BETWEEN_READINGS)
            ready = dict(events.poll(None if remaining == math.inf else nap * 1000))
            if child_ended in ready:
                os.read(child_ended, 4096)
            exits = self._ranks.reap()
            self._read_reports()  # after reaping, to have all that those ranks said
            self._on_exits(exits)
            if self._launcher.fileno() in ready:
                if not (numbers := self._launcher.recv(64)):
                    return
                for number in numbers:
                    self._on_signal(number % ALREADY_DELIVERED, number >= ALREADY_DELIVERED)
            self._enforce_deadlines()

    def _read_reports(self) -> None:
        for report in self._losses.take():
            if isinstance(report, Admission):
                self._on_admission(report)
            else:
                self._on_loss(report)

    def _on_admission(self, admission: Admission) -> None:
        """Matters only to an elastic job."""

    def _on_loss(self, loss: Loss) -> None:
        if loss.members not in self._named:
            self._named.append(loss.members)

    def _on_exits(self, exits: Sequence[tuple[int, int, int]]) -> None:
        for rank, pid, code in exits:
            self._on_exit(rank, pid, code)

    def _on_exit(self, rank: int, pid: int, code: int) -> None:
        if code == 0:
            return
        self._all_succeeded = False
        if not self._stopping:
            self._failures.append(blame.Failure(rank, pid, code, time.monotonic()))
            self._terminate_soon()

    def _terminate_soon(self) -> None:
        deadline = clock.now() + self._grace.after_failure
        self._terminate_at = min(self._terminate_at, deadline)

    def _on_signal(self, number: int, delivered: bool) -> None:
        if number in (signal.SIGSTOP, signal.SIGCONT):
            clock.set_paused(number == signal.SIGSTOP)
        if number in USER_SIGNALS:
            # These would kill a rank's children, such as data loaders, which expect none.
            if not delivered:
                self._ranks.signal_ranks(number)
        elif number not in TERMINATING_SIGNALS:
            self._ranks.signal_groups(number)
        elif time.monotonic() - self._received.get(number, -math.inf) > _ECHO_SECONDS:
            if number == signal.SIGINT and self._stopping:
                self._kill_at = clock.now()
            else:
                self._stop(None if delivered else number)
            self._received[number] = time.monotonic()

    def _stop(self, number: int | None) -> None:
        if number is not None:
            self._ranks.signal_groups(number)
        self._ranks.signal_groups(signal.SIGCONT)  # a frozen rank cannot obey
        self._stopping = True
        self._terminate_at = math.inf
        self._kill_at = min(self._kill_at, clock.now() + self._grace.after_signal)

    def _enforce_deadlines(self) -> None:
        if not self._ranks.running:
            return
        if clock.now() >= self._terminate_at:
            culprit = blame.first_failure(self._failures, self._named).rank
            output.say(f"rank {culprit} has failed; terminating {self._running_text()}")
            self._stop(signal.SIGTERM)
        if clock.now() >= self._kill_at:
            self._ranks.signal_groups(signal.SIGKILL)
            self._kill_at = math.inf
            output.say(f"killed {self._running_text()}, which did not stop")

    def _running_text(self) -> str:
        return output.name_ranks(self._ranks.running)

    def _conclude(self) -> int:
        if self._failures:
            return blame.report(self._failures, self._named)
        if self._all_succeeded:
            return 0
        number = next(iter(self._received))
        output.say(f"stopped by {output.signal_name(number)}")
        return 128 + number


def _open_child_alarm() -> int:
    """A descriptor that becomes readable at each SIGCHLD."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return reader


def _report_start_error(plan: RankPlan, error: OSError) -> int:
    hint = " (is its #! line right?)" if error.errno in (errno.ENOEXEC, errno.ENOENT) else ""
    hint += output.descriptor_advice(error)
    output.say(f"cannot start '{plan.command[0]}' as rank {plan.rank}: {error.strerror}{hint}")
    return 127 if error.errno == errno.ENOENT else 126
