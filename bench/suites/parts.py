"""The parts of `make bench`. Each measures, and gives its targets, tables and plot."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from closeranks.cli.bench.cases import format_size
from closeranks.cli.bench.report import format_number
from harness import hosts
from harness.comparison import Comparison, footnotes
from harness.flags import other_round_trips
from harness.peers import Peer, peers_for, under_our_launcher, variants_of
from harness.programs import CannotRun, Plan, Results, Times, launch, measure
from harness.tables import markdown_table
from harness.targets import Target, from_size, lag, lead

KIB, MIB = 1 << 10, 1 << 20
MEAN_LEADS = {"all_gather": 1.4, "reduce_scatter": 2, "all_to_all": 1.4, "broadcast": 1.3}
CROWDS = (4, 8)
GROWTH = 10
# The interpreter's own heap moves by some pages.
STAGING_NOISE_MIB = 0.1


class Findings(NamedTuple):
    targets: Sequence[Target]
    tables: Sequence[str]
    plotted: Comparison | None = None


def _compare(results: Results, collective: str = "all_reduce", ours: str = "") -> list[Comparison]:
    """One for each kind of buffers. Only closeranks' own failure is an error."""
    if reason := results.reasons.get(ours or results.peers[0].name):
        raise CannotRun(reason)
    return [Comparison(results, collective, buffers, ours) for buffers in results.plan.buffers]


def _run_torch(plan: Plan, job: str, *flags: str, **variables: str) -> Any:
    driver = [sys.executable, str(Path(__file__).with_name("torch_parts.py"))]
    peer = Peer("closeranks", driver, {"OMP_NUM_THREADS": "1", **variables})
    return json.loads(launch(peer, [job, *flags], 5 * plan.time_limit()).splitlines()[-1])


def _torch_results(plan: Plan, job: str, **variables: str) -> Results:
    report = _run_torch(plan, job, "--sizes", *map(str, plan.sizes), **variables)
    results = Results(
        [Peer(name, [], {}) for name in report["times"]], plan._replace(buffers=["warm"])
    )
    for name, times in report["times"].items():
        results.times[name] = dict(zip(results.plan.cases(), map(Times, times), strict=True))
    results.reasons = {f"DeepSpeed, {dtype}": why for dtype, why in report.get("unfit", {}).items()}
    return results


def _tables(comparisons: Sequence[Comparison], prefix: str = "") -> list[str]:
    return [each.table(prefix + each.buffers) for each in comparisons]


def all_reduce(plan: Plan) -> Findings:
    ours, *others = peers_for(2)
    variants = variants_of(ours)
    results = measure([ours, *variants, *others], plan)
    each = _compare(results)
    general, slowed = (_compare(results, ours=peer.name) for peer in variants)
    targets = [
        lag("closeranks / floor at 8 B", 2, each, "floor", range(8, 9)),
        lag("closeranks / floor from 16 KiB, highest", 1.1, each, "floor", from_size(16 * KIB)),
        lead("fastest MPI / closeranks, lowest", 1, each, each[0].mpis, min),
        lead("the same with a slow sched_yield", 1, slowed, each[0].mpis, min),
        lag(
            "general algorithm / floor from 16 KiB, highest",
            1.4,
            general,
            "floor",
            from_size(16 * KIB),
        ),
    ]
    tables = [*_tables(each), footnotes(results)]
    return Findings(targets, tables, each[0])


def collectives(plan: Plan) -> Findings:
    ours, *others = peers_for(2)
    peers = [ours, variants_of(ours)[0], *others]
    plan = plan._replace(collectives=list(MEAN_LEADS), patience=plan.patience * 2)
    targets, tables = [], []
    for round_trip in (plan.round_trip, *other_round_trips(plan.round_trip)):
        results = measure(peers, plan._replace(round_trip=round_trip))
        for name, goal in MEAN_LEADS.items():
            each = _compare(results, name)
            what = f"{name} at {round_trip:.2f} µs: fastest MPI / closeranks"
            targets.append(lead(f"{what}, geometric mean", goal, each, each[0].mpis))
            targets.append(lead(f"{what}, lowest", 0.95, each, each[0].mpis, min))
            tables += _tables(each, f"{name}, ")
        tables.append(footnotes(results))
    return Findings(targets, tables)


def bfloat16(plan: Plan) -> Findings:
    results = _torch_results(plan, "deepspeed")
    each = _compare(results)
    # Its float32 kernel, which has nothing to convert, stands in on a CPU that lacks the other.
    rival = (
        "DeepSpeed, float32" if "DeepSpeed, bfloat16" in results.reasons else "DeepSpeed, bfloat16"
    )
    own = "bfloat16 / float32 from 256 KiB, highest"
    targets = [
        lead(f"{rival} / closeranks, geometric mean", 1.3, each, [rival]),
        lag(own, 1.3, each, "closeranks, float32", from_size(256 * KIB)),
    ]
    return Findings(targets, [*_tables(each), footnotes(results)])


def busy(plan: Plan) -> Findings:
    targets, tables = [], []
    for what, goal, condition, variables in (
        ("busy host", 4, hosts.busy, {}),
        ("busy host, unpinned", 4, hosts.busy, {"BENCH_UNPINNED": "1"}),
        ("busy host, TCP", 1.3, hosts.busy, {"CLOSERANKS_TRANSPORT": "tcp"}),
        ("quota of one CPU", 1, hosts.quota_of_one_cpu, {}),
    ):
        title = f"{what}: Gloo / closeranks, lowest"
        try:
            with condition():
                each = _compare(_torch_results(plan, "gloo", **variables))
        except OSError as error:
            targets.append(Target(title, goal, {"warm": None}))
            tables.append(f"Not measured: {what} ({error}).")
            continue
        targets.append(lead(title, goal, each, ["Gloo, pinned", "Gloo, unpinned"], min))
        tables.append(each[0].table(what))
    return Findings(targets, tables)


def torch(plan: Plan) -> Findings:
    report = _run_torch(plan, "fake")
    targets, tables = [], []
    for kind, goal, corner in (("calls", 1.3, "2 KiB, µs"), ("steps", 1.1, "a step, ms")):
        rows = [[corner, "closeranks", "fake backend"]]
        for name, times in report[kind].items():
            ratio = {"warm": times["closeranks"] / times["fake"]}
            targets.append(Target(f"{name}: closeranks / fake backend", goal, ratio, at_most=True))
            rows.append([name, *map(format_number, times.values())])
        tables.append(markdown_table(rows))
    return Findings(targets, tables)


def elastic(plan: Plan) -> Findings:
    plain = peers_for(2)[0]
    ours = plain._replace(name="elastic", environment={"CLOSERANKS_ELASTIC": "1"})
    apart = [
        peer._replace(name=f"{peer.name}, out of place", flags=["--out-of-place"])
        for peer in (ours, plain)
    ]
    results = measure([ours, plain, *apart], plan)
    each = _compare(results)
    what = "elastic in place / plain from 4 MiB, highest"
    target = lag(what, 1.4, each, plain.name, from_size(4 * MIB))
    return Findings([target], [*_tables(each), footnotes(results)])


def waiting(plan: Plan) -> Findings:
    command = under_our_launcher(2, sys.executable, Path(__file__).with_name("resources.py"))
    output = launch(Peer("closeranks", command, {}), ["--as-rank=waiting"], plan.time_limit())
    worst = max(map(float, re.findall(r"\| ([\d.]+) \|", output)))
    target = Target("CPU in a wait of 3 s, ms", 10, {"warm": worst}, at_most=True)
    return Findings([target], [output.strip()])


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
        targets.append(lead(what, 1.8, each, each[0].mpis))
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


PARTS = {
    part.__name__: part
    for part in (all_reduce, collectives, bfloat16, busy, crowded, torch, elastic, waiting, large)
}
