"""The plots of docs/benchmarks.md, as small SVG files."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from closeranks.cli.bench.cases import format_size
from closeranks.cli.bench.report import format_number
from harness.comparison import Comparison

OURS, PEER, FLOOR = "#0b6bcb", "#9aa5b1", "#d9dee3"


def draw(comparisons: Sequence[Comparison], path: Path) -> None:
    one = len(comparisons) == 1
    figure = times_by_size(comparisons[0]) if one else leads_by_size(comparisons)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "closeranks"}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def times_by_size(comparison: Comparison) -> Figure:
    """A panel of bars for each size, each on a linear scale of its own."""
    names = list(comparison.times)
    labels = ["bare loop, no checks" if name == "floor" else name for name in names]
    colours = [{comparison.ours: OURS, "floor": FLOOR}.get(name, PEER) for name in names]
    figure = Figure(figsize=(9, 0.9 + 0.27 * len(names)), layout="constrained")
    figure.suptitle("float32 all_reduce on 2 ranks: microseconds per call (shorter is better)")
    panels = figure.subplots(1, len(comparison.sizes), sharey=True, squeeze=False)[0]
    for column, (panel, size) in enumerate(zip(panels, comparison.sizes, strict=True)):
        times = [comparison.times[name][column].median for name in names]
        bars = panel.barh(labels, times, color=colours)
        panel.bar_label(bars, [format_number(time) for time in times], padding=2, fontsize=8)
        panel.set(xticks=[], xlim=(0, 1.55 * max(times)))
        panel.set_title(format_size(size), loc="left", fontsize=10)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    return figure


def leads_by_size(comparisons: Sequence[Comparison]) -> Figure:
    """A panel for each collective, with the fastest MPI's time over ours at each size."""
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    figure.suptitle("Speed on 2 ranks, as a multiple of the fastest MPI's at each size")
    panels = figure.subplots(1, len(comparisons), sharey=True, squeeze=False)[0]
    for panel, comparison in zip(panels, comparisons, strict=True):
        ratios = comparison.ratios(comparison.mpis)
        sizes = [format_size(size).replace(" ", "\n") for size in comparison.sizes[: len(ratios)]]
        bars = panel.bar(sizes, ratios, color=OURS)
        panel.bar_label(bars, fmt="%.1f", fontsize=8)
        panel.axhline(1, color=PEER, linewidth=1, zorder=0)
        panel.set_title(comparison.collective, fontsize=10)
        panel.tick_params(labelsize=8)
        panel.margins(y=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    return figure
