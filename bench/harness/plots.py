"""The plot of all_reduce in the manual, as a small SVG file."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from closeranks.cli.bench.cases import format_size
from closeranks.cli.bench.report import format_number
from harness.comparison import Comparison

OURS, PEER, FLOOR = "#0b6bcb", "#9aa5b1", "#d9dee3"


def draw(comparison: Comparison, path: Path) -> None:
    figure = times_by_size(comparison)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "closeranks"}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def times_by_size(comparison: Comparison) -> Figure:
    """A panel of bars for each size, each on a linear scale of its own."""
    names = [name for name in comparison.times if not name.startswith(f"{comparison.ours}, ")]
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
