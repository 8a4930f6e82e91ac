"""Supervises a job that outlives its ranks."""

import dataclasses
import math
import signal
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from closeranks.cli import clock, output, processes
from closeranks.cli.launcher import blame
from closeranks.cli.launcher.plan import RankPlan, is_newcomer
from closeranks.cli.launcher.rank_reports import Admission, Loss, LossReports
from closeranks.cli.launcher.ranks import Ranks
from closeranks.cli.launcher.supervisor import GracePeriods, Supervisor

MOST_RESPAWNS_IN_A_ROW = 3
# A replacement that was a member for this long ends the row.
_SETTLED_SECONDS = 60
_SECONDS_BETWEEN_REVIEWS = 0.25


class Elasticity(NamedTuple):
    respawn: bool = False
    members_elsewhere: bool = False  # other launchers have ranks of this job


@dataclasses.dataclass
class _Life:
    """One process in the place of a rank."""

    plan: RankPlan
    pid: int
    member: int | None  # None while the process waits to be admitted
    respawns: int = 0
    admitted_at: float = math.inf
    missed: bool = False  # a call of the others failed for want of it
    evicted_at: float = math.inf  # when the job went on without it
    frozen: bool = False
    killed: bool = False
    dismissed: bool = False  # its end says nothing about the job

    @property
    def evicted(self) -> bool:
        return self.evicted_at < math.inf

    @property
    def working(self) -> bool:
        return self.belongs and not self.frozen

    @property
    def belongs(self) -> bool:
        return self.member is not None and not self.evicted

    @property
    def spare(self) -> bool:
        return self.respawns > 0 and self.member is None

    def evict(self) -> None:
        self.evicted_at = min(self.evicted_at, clock.now())


class ElasticSupervisor(Supervisor):
    """Forgives the failure of a rank that the members shrank away, if one of them finishes.

    Until the first init has completed nobody can shrink or grow, so a failure ends the job.
    """

    def __init__(
        self,
        ranks: Ranks,
        losses: LossReports,
        launcher: socket.socket,
        grace: GracePeriods,
        elasticity: Elasticity,
    ) -> None:
        super().__init__(ranks, losses, launcher, grace)
        self._elasticity = elasticity
        self._lives: dict[int, _Life] = {}
        self._ended: dict[int, _Life] = {}  # by pid, for self._failures
        self._founded = False
        self._finished = False
        self._suspended = False
        self._given_up_on = False  # a rank has failed by itself while all the others were frozen
        self._idle_since = math.inf
        self._review_at = 0.0

    def _start(self, plan: RankPlan) -> None:
        member = None if is_newcomer(plan.environment) else plan.rank
        self._founded |= member is None
        self._lives[plan.rank] = _Life(plan, self._ranks.start(plan), member)

    def _next_deadline(self) -> float:
        return min(super()._next_deadline(), self._review_at)

    def _on_signal(self, number: int, delivered: bool) -> None:
        if number in (signal.SIGSTOP, signal.SIGCONT):
            self._suspended = number == signal.SIGSTOP
            self._idle_since = math.inf
        super()._on_signal(number, delivered)

    def _on_admission(self, admission: Admission) -> None:
        if not (self._founded or self._stopping):
            self._on_founding()
        life = self._lives.get(admission.rank)
        if life is None or life.belongs or life.member == admission.member:
            return
        life.member, life.admitted_at = admission.member, clock.now()
        life.missed, life.evicted_at = False, math.inf
        # The members that shrank its predecessors away may all be on other hosts.
        for earlier in self._ended.values():
            if earlier.plan.rank == admission.rank:
                earlier.evict()

    def _on_founding(self) -> None:
        """One founder's report speaks for all, even for those that died before they sent theirs."""
        self._founded = True
        self._terminate_at = math.inf
        for failure in self._failures:
            self._go_on_after(failure, self._ended[failure.pid])

    def _on_loss(self, loss: Loss) -> None:
        lives = [*self._lives.values(), *self._ended.values()]
        named = [life for life in lives if life.member in loss.members]
        if any(not life.missed for life in named):
            self._named.append({life.plan.rank for life in named})
        for life in named:
            life.missed = True
            if loss.evicted:
                life.evict()

    def _on_exits(self, exits: Sequence[tuple[int, int, int]]) -> None:
        ended = [(self._lives.pop(rank), code) for rank, _, code in exits]
        for life, code in ended:
            if life.dismissed:
                continue
            if self._stopping:
                self._all_succeeded &= code == 0 or not life.working
                self._finished |= code == 0 and life.working
            elif code != 0:
                self._on_failure(life, code)
            elif not (life.spare or life.evicted):
                self._finished = True

    def _on_failure(self, life: _Life, code: int) -> None:
        failure = blame.Failure(life.plan.rank, life.pid, code, time.monotonic())
        if not life.spare:
            self._failures.append(failure)
            self._ended[life.pid] = life
            others = [other.pid for other in self._lives.values() if other.belongs]
            if code > 0 and others and all(map(processes.is_stopped, others)):
                self._given_up_on = True
        if self._founded:
            self._go_on_after(failure, life)
        else:
            self._terminate_soon()

    def _go_on_after(self, failure: blame.Failure, life: _Life) -> None:
        who = f"{'the replacement for ' * (life.respawns > 0)}rank {failure.rank} (pid {life.pid})"
        outcome = self._replace(life) if self._elasticity.respawn else ""
        if not outcome and any(other.working for other in self._lives.values()):
            outcome = "the others go on"
        if outcome or life.spare or self._finished:
            output.say(f"{who} failed: {failure.how}{'; ' * bool(outcome)}{outcome}")

    def _replace(self, life: _Life) -> str:
        """Starts a replacement if somebody may still admit it. Returns what to tell the user."""
        here = any(other.belongs for other in self._lives.values())
        # Only a member's failure is a sign that the job still ran on the other hosts.
        elsewhere = self._elasticity.members_elsewhere and not self._finished
        if not (here or (elsewhere and life.member is not None)):
            return ""
        settled = clock.now() - life.admitted_at >= _SETTLED_SECONDS
        respawns = 1 if settled else life.respawns + 1
        if respawns > MOST_RESPAWNS_IN_A_ROW:
            return f"that is {MOST_RESPAWNS_IN_A_ROW} in a row, so no other is started"
        plan = life.plan._replace(environment={**life.plan.environment, "CLOSERANKS_JOIN": "1"})
        try:
            self._start(plan)
        except OSError as error:
            return f"cannot start a replacement: {error.strerror}"
        self._lives[plan.rank].respawns = respawns
        return "starting a replacement"

    def _enforce_deadlines(self) -> None:
        super()._enforce_deadlines()
        if (now := clock.now()) < self._review_at:
            return
        self._review_at = now + _SECONDS_BETWEEN_REVIEWS
        if self._stopping or self._suspended:
            return
        lives = [life for life in self._lives.values() if not life.killed]
        for life in lives:
            life.frozen = processes.is_stopped(life.pid)
        if any(life.working for life in lives):
            self._idle_since = math.inf
            self._given_up_on = False
            if self._elasticity.respawn:
                self._kill_evicted(lives, now)
            return
        self._idle_since = min(self._idle_since, now)
        for life in lives:
            if now - self._idle_since >= self._seconds_to_linger(life):
                self._dismiss(life)

    def _kill_evicted(self, lives: Sequence[_Life], now: float) -> None:
        """Makes room for their replacements."""
        for life in lives:
            if life.evicted and life.frozen:
                self._kill(life, "was frozen and evicted")
            elif now - life.evicted_at >= self._grace.after_eviction:
                self._kill(life, "had been evicted")

    def _seconds_to_linger(self, life: _Life) -> float:
        """How long `life` may stay once no member works on this host."""
        if not self._finished:
            if life.member is None and not life.spare:
                return math.inf  # a newcomer has a timeout of its own
            if self._elasticity.members_elsewhere:
                return self._grace.for_other_hosts
            if any(other.belongs for other in self._lives.values()):
                # Whoever stopped the job may let it go on.
                return self._grace.after_signal if self._given_up_on else math.inf
        if life.member is None or (life.frozen and life.missed):
            return self._grace.for_stragglers
        return self._grace.after_signal

    def _dismiss(self, life: _Life) -> None:
        life.dismissed = life.spare or (self._finished and not life.belongs)
        if life.member is None:
            self._kill(life, "was still waiting to join")
        else:
            self._kill(life, "was frozen" if life.frozen else "had been evicted")

    def _kill(self, life: _Life, reason: str) -> None:
        life.killed = True
        self._ranks.signal_groups(signal.SIGKILL, only=life.pid)
        output.say(f"killed rank {life.plan.rank} (pid {life.pid}), which {reason}")

    def _conclude(self) -> int:
        if self._founded and (self._finished or self._stopping):
            self._failures = [f for f in self._failures if self._ended[f.pid].belongs]
        if self._stopping:
            self._all_succeeded &= self._finished
        return super()._conclude()
