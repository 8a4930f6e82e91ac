"""The doctor's report as text."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from closeranks.cli.doctor.findings import Facts
from closeranks.cli.doctor.hardware import MIB

_WIDTH = 100
_LABEL_WIDTH = 14


def format_report(report: Facts) -> str:
    rows = [*_host_rows(report), *_job_rows(report), ("", ""), *_verdict_rows(report)]
    lines = []
    for label, text in rows:
        lines += textwrap.wrap(
            text,
            _WIDTH,
            initial_indent=label.ljust(_LABEL_WIDTH),
            subsequent_indent=" " * _LABEL_WIDTH,
            break_long_words=False,
            break_on_hyphens=False,
        ) or [""]
    return "\n".join(lines)


def _host_rows(report: Facts) -> Iterator[tuple[str, str]]:
    cpus, limits, network = report["cpus"], report["limits"], report["network"]
    versions = report["versions"]
    yield "Versions", ", ".join(f"{name} {each}" for name, each in versions.items() if each)
    yield "CPUs", f"{cpus['count']} on {cpus['cores']} core(s), {cpus['architecture']}"
    yield "Kernels", f"{cpus['instruction_set']}, of {', '.join(cpus['instruction_sets'])}"
    nodes = [f"{each['node']}: CPUs {_ranges(each['cpus'])}" for each in cpus["numa_nodes"]]
    yield from _section("NUMA nodes", nodes)
    kinds = report["accelerators"]
    yield from _section("Accelerators", [line for kind in kinds for line in _describe_kind(kind)])
    interfaces = [f"{name}: {', '.join(each)}" for name, each in network["interfaces"].items()]
    yield from _section("Interfaces", interfaces)
    yield "RDMA ports", ", ".join(network["rdma_ports"]) or "none"
    quota = "none" if limits["cpu_quota"] is None else f"{limits['cpu_quota']:g}"
    yield "Limits", f"{limits['descriptors']} descriptors, CPU quota {quota}"
    memory, most, shared = (
        limits[f"{name}_bytes"] for name in ("memory", "memory_limit", "dev_shm")
    )
    yield "", f"memory {_size(memory)}, cgroup limit {_size(most)}, /dev/shm {_size(shared)}"


def _describe_kind(kind: Facts) -> Iterator[str]:
    parts = [f"{len(kind['chips'])} {kind['kind']}"]
    if kind["restricted_by"]:
        parts.append(f"{len(kind['visible'])} left by {kind['restricted_by']}")
    if kind["unreachable"]:
        parts.append(f"{kind['unreachable']} more without a device file")
    parts.append(f"runtime {kind['runtime'] or 'not found'}")
    yield ", ".join(parts) + ("" if kind["used"] else " (left alone)")
    for chip in kind["chips"]:
        node = "" if chip["numa_node"] is None else f"NUMA node {chip['numa_node']}"
        if details := ", ".join(filter(None, (chip["address"], chip["model"], node))):
            yield f"  {details}"


def _job_rows(report: Facts) -> Iterator[tuple[str, str]]:
    launcher, ranks, test = report["launcher"], report["ranks"], report["self_test"]
    yield "Launcher", "{name}: rank {rank} of {size}".format(**launcher) if launcher else "unclear"
    yield "Settings", _assignments(report["settings"]) or "none"
    outcome = "passed" if test["passed"] else "FAILED"
    yield "Self-test", f"{outcome} on {test['ranks']} ranks in {test['seconds']:.1f} s"
    if not ranks:
        return
    shared = {
        name: value
        for name, value in ranks[0]["environment"].items()
        if all(rank["environment"].get(name) == value for rank in ranks)
    }
    yield "", ""
    yield "Environment", f"what `closeranks run -n {len(ranks)}` would add"
    yield "  all ranks", _assignments(shared)
    for rank in ranks:
        own = {name: value for name, value in rank["environment"].items() if name not in shared}
        cpus = f"CPUs {_ranges(rank['cpus'])}" if rank["cpus"] else "not pinned"
        yield f"  rank {rank['rank']}", f"({cpus}) {_assignments(own)}"


def _verdict_rows(report: Facts) -> Iterator[tuple[str, str]]:
    for each in sorted(report["problems"], key=lambda each: each["severity"] == "error"):
        yield each["severity"].capitalize(), each["problem"]
        yield "  fix", each["fix"]
    if report["ok"]:
        yield "Result", "no errors" if report["problems"] else "no problems"


def _section(label: str, lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    for index, line in enumerate(lines or ["none"]):
        yield "" if index else label, line


def _assignments(variables: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def _size(count: int | None) -> str:
    if count is None:
        return "none"
    return f"{count / MIB:.0f} MiB" if count < 1024 * MIB else f"{count / 1024 / MIB:.1f} GiB"


def _ranges(numbers: Iterable[int]) -> str:
    """As taskset writes them: 0-3,8."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join("-".join(map(str, run)) for run in runs)
