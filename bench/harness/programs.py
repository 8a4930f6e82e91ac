"""Runs the peers' measuring programs in turn, and gathers their times."""

import itertools
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.peers import PROGRAMS, Peer

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
BUFFERS = ("warm", "fresh")
# Flag round trips within this factor count as the same placement of the CPUs, as in placement.hpp.
SPREAD = 2
LIMIT_SECONDS = 30
LIMIT_SECONDS_PER_BYTE = 3e-7


class CannotRun(Exception):
    pass


class Case(NamedTuple):
    collective: str
    buffers: str
    size: int


class Times(NamedTuple):
    """In microseconds."""

    median: float
    p99: float = 0  # 0 if single calls were not timed
    round_trip: float = 0  # of a flag meanwhile; 0 if it was not watched

    def is_at(self, round_trip: float) -> bool:
        return not self.round_trip or 1 / SPREAD < self.round_trip / round_trip < SPREAD


class Plan(NamedTuple):
    collectives: Sequence[str]
    buffers: Sequence[str]
    sizes: Sequence[int]
    rounds: int
    seconds: float  # for each case and round
    round_trip: float = 0  # the flag round trip at which to measure; 0 for any
    patience: float = 2  # the seconds that a turn may lose in waiting for it

    def cases(self) -> list[Case]:
        return [Case(*case) for case in itertools.product(*self[:3])]

    def time_limit(self) -> float:
        """The seconds after which a turn counts as hung."""
        work = sum(self.seconds + case.size * LIMIT_SECONDS_PER_BYTE for case in self.cases())
        return LIMIT_SECONDS + self.patience + work


@dataclass
class Results:
    peers: Sequence[Peer]  # closeranks comes first
    plan: Plan
    times: dict[str, dict[Case, Times]] = field(default_factory=dict)  # by peer
    reasons: dict[str, str] = field(default_factory=dict)  # why a peer has no times
    round_trips: list[float] = field(default_factory=list)


def flag_round_trips() -> list[float]:
    """Samples of the microseconds for a flag to reach another CPU and come back, if any."""
    try:
        output = subprocess.check_output([PROGRAMS / "bench_round_trip"], timeout=10)
    except (OSError, subprocess.SubprocessError):
        return []
    return [float(line) for line in output.split()]


def launch(peer: Peer, arguments: Sequence[str], limit: float) -> str:
    """What the peer's program prints."""
    for path in (peer.command[0], peer.command[-1]):
        if not os.path.exists(path):
            raise CannotRun(f"{os.path.basename(path)} is missing; `make bench-peers` makes it")
    with subprocess.Popen(
        [*peer.command, *peer.flags, *arguments],
        env={**os.environ, **peer.environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as launcher:
        try:
            output, errors = launcher.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            launcher.terminate()  # unlike a kill, this lets it stop its ranks
            try:
                launcher.wait(timeout=10)
            except subprocess.TimeoutExpired:
                launcher.kill()
            raise CannotRun(f"it did not finish in {limit:.0f} s") from None
    if launcher.returncode != 0:
        sys.stderr.write(errors)
        cause = re.search(r"(?<=error: ).*", errors) or re.search(r"\w.*", errors + output)
        raise CannotRun(f"exit status {launcher.returncode}: {cause[0] if cause else 'no message'}")
    return output


def run_once(peer: Peer, plan: Plan) -> dict[Case, Times]:
    plan = plan._replace(collectives=[name for name in plan.collectives if peer.has(name)])
    cases = plan.cases()
    arguments = [
        *(f"--collective={name}" for name in plan.collectives),
        *(f"--buffers={name}" for name in plan.buffers),
        f"--seconds={plan.seconds}",
        *map(str, plan.sizes),
    ]
    if plan.round_trip:
        arguments[:0] = [f"--round-trip={plan.round_trip}", f"--patience={plan.patience}"]
    output = launch(peer, arguments, plan.time_limit())
    lines = re.findall(r"^(\w+),(\w+),(\d+),([\d.]+),([\d.]+),([\d.]+)$", output, re.MULTILINE)
    times = {
        Case(collective, buffers, int(size)): Times(*map(float, figures))
        for collective, buffers, size, *figures in lines
    }
    if times.keys() != set(cases):
        raise CannotRun(f"it gave {len(times)} of {len(cases)} times")
    return times


def typical(turns: Sequence[Times], round_trip: float) -> Times:
    """The medians over the turns that were at this round trip, or over all if none was."""
    fitting = [times for times in turns if times.is_at(round_trip)] or turns
    return Times(*map(statistics.median, zip(*fitting, strict=True)))


def measure(peers: Sequence[Peer], plan: Plan) -> Results:
    """A peer that fails once has no times."""
    results = Results(peers, plan)
    wanted = [peer for peer in peers if any(map(peer.has, plan.collectives))]
    results.reasons = {peer.name: peer.unfit for peer in wanted if peer.unfit}
    turns: dict[str, list[dict[Case, Times]]] = {peer.name: [] for peer in wanted}
    for number, peer in itertools.product(range(1, plan.rounds + 1), wanted):
        if peer.name in results.reasons:
            continue
        print(f"{' '.join(plan.collectives)}, {number}/{plan.rounds}: {peer.name}", file=sys.stderr)
        if not plan.round_trip:
            results.round_trips += flag_round_trips()
        try:
            turns[peer.name].append(run_once(peer, plan))
        except CannotRun as reason:
            results.reasons[peer.name] = str(reason)
    for name, rounds in turns.items():
        if name not in results.reasons:
            times = {
                case: typical([t[case] for t in rounds], plan.round_trip) for case in rounds[0]
            }
            results.times[name] = times
            results.round_trips += [each.round_trip for each in times.values() if each.round_trip]
    return results
