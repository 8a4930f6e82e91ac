"""One collective's times over the sizes, peer beside peer."""

import statistics
from collections.abc import Iterable

from closeranks.cli.bench.cases import format_size
from closeranks.cli.bench.report import format_number
from harness.programs import Case, Results, Times
from harness.tables import markdown_table


class Comparison:
    def __init__(self, results: Results, collective: str, buffers: str, ours: str = "") -> None:
        """`ours` names the peer that the ratios are about, unless that is the first."""
        self.collective = collective
        self.buffers = buffers
        self.sizes = results.plan.sizes
        self.round_trip = results.plan.round_trip
        self.ours = ours or results.peers[0].name
        self.mpis = [peer.name for peer in results.peers if peer.is_mpi]
        cases = [Case(collective, buffers, size) for size in self.sizes]
        self.times = {
            name: [times[case] for case in cases]
            for name, times in results.times.items()
            if cases[0] in times
        }

    def ratios(self, rivals: Iterable[str]) -> list[float]:
        """The fastest rival's median over ours at each size; empty if either is missing."""
        theirs = [self.times[name] for name in rivals if name in self.times]
        if not theirs or self.ours not in self.times:
            return []
        return [
            min(times.median for times in others) / own.median
            for own, *others in zip(self.times[self.ours], *theirs, strict=True)
        ]

    def is_steady(self, rivals: Iterable[str]) -> bool:
        """Whether our times and the rivals' are all from one placement of the CPUs."""
        rows = (self.times.get(name, []) for name in (self.ours, *rivals))
        return all(times.is_at(self.round_trip) for row in rows for times in row)

    def cells(self, name: str) -> list[str]:
        return [self._cell(times) for times in self.times[name]]

    def table(self, corner: str = "") -> str:
        rows = [[corner, *map(format_size, self.sizes), "geometric mean"]]
        rows += ([name, *self.cells(name), ""] for name in self.times)
        if ratios := self.ratios(self.mpis):
            cells = (f"{ratio:.2f}" for ratio in [*ratios, statistics.geometric_mean(ratios)])
            rows.append([f"fastest MPI / {self.ours}", *cells])
            return markdown_table(rows)
        return markdown_table([row[:-1] for row in rows])

    def _cell(self, times: Times) -> str:
        cell = format_number(times.median) + f" ({format_number(times.p99)})" * bool(times.p99)
        return cell if times.is_at(self.round_trip) else f"{cell} †{times.round_trip:.2f}"


def footnotes(results: Results) -> str:
    notes = [f"Not measured: {name} ({reason})." for name, reason in results.reasons.items()]
    if trips := results.round_trips:
        typical = f"{statistics.median(trips):.2f} µs, from {min(trips):.2f} to {max(trips):.2f}"
        notes.append(f"A flag's round trip between the CPUs took {typical}.")
    return "\n\n".join(notes)
