"""The parts of `make bench`. Each measures, and gives its targets, tables and plot."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from closeranks.cli.bench.cases import format_size
from harness.comparison import Comparison, footnotes
from harness.peers import Peer, peers_for, under_our_launcher
from harness.programs import COLLECTIVES, CannotRun, Plan, Results, Times, launch, measure
from harness.tables import markdown_table
from harness.targets import Target, lag, lead

KIB, MIB = 1 << 10, 1 << 20
CROWDS = (4, 8)
GROWTH = 10
# The interpreter's own heap moves by some pages.
STAGING_NOISE_MIB = 0.1


class Findings(NamedTuple):
    targets: Sequence[Target]
    tables: Sequence[str]
    plotted: Comparison | None = None


def _compare(results: Results, collective: str = "all_reduce") -> list[Comparison]:
    """One for each kind of buffers. Only closeranks' own failure is an error."""
    if reason := results.reasons.get(results.peers[0].name):
        raise CannotRun(reason)
    return [Comparison(results, collective, buffers) for buffers in results.plan.buffers]


def _tables(comparisons: Sequence[Comparison], prefix: str = "") -> list[str]:
    return [each.table(prefix + each.buffers) for each in comparisons]


def all_reduce(plan: Plan) -> Findings:
    results = measure(peers_for(2), plan)
    each = _compare(results)
    targets = [
        lead("fastest MPI / closeranks, geometric mean", 2.2, each, each[0].mpis),
        lead("fastest MPI / closeranks, lowest", 1, each, each[0].mpis, min),
        lag("closeranks / floor from 16 KiB, highest", 1.25, each, "floor", 16 * KIB),
    ]
    tables = [*_tables(each), footnotes(results)]
    return Findings(targets, tables, each[0])


def collectives(plan: Plan) -> Findings:
    others = COLLECTIVES[1:]
    plan = plan._replace(collectives=others, patience=plan.patience * 2)
    results = measure(peers_for(2), plan)
    by_name = {name: _compare(results, name) for name in others}
    targets = [
        lead(f"{name}: fastest MPI / closeranks, geometric mean", 1.3, each, each[0].mpis)
        for name, each in by_name.items()
    ]
    tables = [table for name, each in by_name.items() for table in _tables(each, f"{name}, ")]
    return Findings(targets, [*tables, footnotes(results)])


def bfloat16(plan: Plan) -> Findings:
    driver = Path(__file__).with_name("through_torch.py")
    ours = Peer("closeranks, bfloat16", [sys.executable, str(driver)], {"OMP_NUM_THREADS": "1"})
    results = Results([ours], plan._replace(buffers=["warm"]))
    output = launch(ours, ["tensors", "--sizes", *map(str, plan.sizes)], 5 * plan.time_limit())
    report = json.loads(output.splitlines()[-1])
    for name, times in report["times"].items():
        results.times[name] = dict(zip(results.plan.cases(), map(Times, times), strict=True))
    results.reasons = {f"DeepSpeed, {dtype}": why for dtype, why in report["unfit"].items()}
    each = _compare(results)
    # Its float32 kernel, which has nothing to convert, stands in on a CPU that lacks the other.
    rival = "DeepSpeed, float32" if "bfloat16" in report["unfit"] else "DeepSpeed, bfloat16"
    own = "bfloat16 / float32 from 256 KiB, highest"
    targets = [
        lead(f"{rival} / closeranks, geometric mean", 1.3, each, [rival]),
        lag(own, 1.3, each, "closeranks, float32", 256 * KIB),
    ]
    return Findings(targets, [*_tables(each), footnotes(results)])


def crowded(plan: Plan) -> Findings:
    # Ranks that share a core cannot spin on a flag, and would time each other's rewriting.
    plan = plan._replace(buffers=["warm"], round_trip=0)
    targets, tables = [], []
    for ranks in CROWDS:
        ours, *others = peers_for(ranks)
        # Its sm component is far slower than its default when ranks share a core.
        rivals = [peer for peer in others if peer.name.startswith("Open MPI")]
        results = measure([ours, *(peer for peer in rivals if peer.name != "Open MPI sm")], plan)
        each = _compare(results)
        what = f"{ranks} ranks: fastest Open MPI / closeranks, geometric mean"
        targets.append(lead(what, 1.3, each, each[0].mpis))
        tables += [each[0].table(f"{ranks} ranks"), footnotes(results)]
    return Findings(targets, tables)


def large(plan: Plan) -> Findings:
    sizes = [max(plan.sizes), GROWTH * max(plan.sizes)]
    ours = peers_for(2)[0]
    results = measure([ours], plan._replace(sizes=sizes))
    each = _compare(results)
    ratios: dict[str, float | None] = {}
    for comparison in each:
        small, large = comparison.times[ours.name]
        ratios[comparison.buffers] = large.median / small.median
    command = under_our_launcher(2, sys.executable, Path(__file__).with_name("resources.py"))
    flags = ["-n2", "--as-rank=growth", f"--size={sizes[0]}", f"--factor={GROWTH}"]
    output = launch(Peer(ours.name, command, {}), flags, results.plan.time_limit())
    before, after = (float(line) / MIB for line in output.split())
    span = " to ".join(map(format_size, sizes))
    steady = all(comparison.is_steady([]) for comparison in each)
    targets = [
        Target(f"time from {span}, ratio", 1.1 * GROWTH, ratios, at_most=True, steady=steady),
        Target("staging that adds, MiB", STAGING_NOISE_MIB, {"warm": after - before}, at_most=True),
    ]
    rows = [
        ["", *map(format_size, sizes)],
        *([c.buffers, *c.cells(ours.name)] for c in each),
        ["staging per rank, MiB", f"{before:.2f}", f"{after:.2f}"],
    ]
    return Findings(targets, [markdown_table(rows), footnotes(results)])


PARTS = {part.__name__: part for part in (all_reduce, collectives, bfloat16, crowded, large)}
