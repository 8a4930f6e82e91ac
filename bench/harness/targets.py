"""What closeranks aims at, and whether a run got there."""

import statistics
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.comparison import Comparison
from harness.programs import BUFFERS
from harness.tables import markdown_table


class Target(NamedTuple):
    what: str
    goal: float
    figures: dict[str, float | None]  # by kind of buffers; None if a peer is missing
    at_most: bool = False
    steady: bool = True  # whether all its times are from one placement of the CPUs

    @property
    def outcome(self) -> str:
        figures = [figure for figure in self.figures.values() if figure is not None]
        if any(figure > self.goal if self.at_most else figure < self.goal for figure in figures):
            word = "missed"
        else:
            word = "met" if len(figures) == len(self.figures) else "not measured"
        return word if self.steady else f"{word} †"


def from_size(least: int) -> range:
    return range(least, sys.maxsize)


def lead(
    what: str,
    goal: float,
    comparisons: Sequence[Comparison],
    rivals: Sequence[str],
    summary: Callable[[list[float]], float] = statistics.geometric_mean,
) -> Target:
    """How many times as fast as the fastest rival closeranks is, summed up over the sizes."""
    ratios = {each.buffers: each.ratios(rivals) for each in comparisons}
    figures = {buffers: summary(each) if each else None for buffers, each in ratios.items()}
    return Target(what, goal, figures, steady=all(each.is_steady(rivals) for each in comparisons))


def lag(
    what: str, goal: float, comparisons: Sequence[Comparison], rival: str, sizes: range
) -> Target:
    """How many times as long as the rival closeranks takes, where that is worst."""
    figures = {}
    for each in comparisons:
        pairs = zip(each.sizes, each.ratios([rival]), strict=False)
        lags = [1 / ratio for size, ratio in pairs if size in sizes]
        figures[each.buffers] = max(lags, default=None)
    steady = all(each.is_steady([rival]) for each in comparisons)
    return Target(what, goal, figures, at_most=True, steady=steady)


def targets_table(targets: Sequence[Target]) -> str:
    columns = [name for name in BUFFERS if any(name in target.figures for target in targets)]
    rows = [["target", "goal", *columns, ""]]
    for target in targets:
        figures = (target.figures.get(name) for name in columns)
        cells = ("-" if figure is None else f"{figure:.2f}" for figure in figures)
        goal = f"{'≤' if target.at_most else '≥'} {target.goal:g}"
        rows.append([target.what, goal, *cells, target.outcome])
    return markdown_table(rows)
