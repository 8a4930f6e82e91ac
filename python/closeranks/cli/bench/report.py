"""What `closeranks bench` prints: results on stdout, as a table or JSON, and progress on stderr."""

import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from closeranks import _native
from closeranks.cli.bench.cases import Case, bus_factor, format_size

_TITLES = ("collective", "dtype", "size", "latency us", "algbw GB/s", "busbw GB/s")
_GLOO_TITLES = ("Gloo us", "speedup")
_WIDTHS = (14, 8, 10, 10, 10, 10, 10, 8)


class Report:
    def __init__(
        self, ranks: int, hosts: int, cases: int, *, compare: str | None, as_json: bool
    ) -> None:
        self._ranks = ranks
        self._hosts = hosts
        self._cases = cases
        self._compare = compare
        self._as_json = as_json
        self._results: list[dict[str, Any]] = []
        if not as_json:
            through = ", through torch.distributed" if compare else ""
            job = f"{ranks} rank{'s' * (ranks > 1)}" + f" on {hosts} hosts" * (hosts > 1)
            print(f"closeranks {_native.__version__}, {job}{through}")
            _print_row(_TITLES + _GLOO_TITLES if compare else _TITLES)

    def announce(self, case: Case) -> None:
        progress = f"[{len(self._results) + 1}/{self._cases}] {case}"
        print(progress, end="" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)

    def clear_progress(self) -> None:
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def add(self, case: Case, seconds: float, gloo_seconds: float | None) -> None:
        algbw = case.size / seconds / 1e9
        figures = {
            "latency_us": seconds * 1e6,
            "algbw_gb_per_s": algbw,
            "busbw_gb_per_s": algbw * bus_factor(case.collective, self._ranks),
        }
        if gloo_seconds is not None:
            figures |= {"gloo_latency_us": gloo_seconds * 1e6, "speedup": gloo_seconds / seconds}
        self._results.append(
            {"collective": case.collective, "dtype": case.dtype, "size_bytes": case.size, **figures}
        )
        if not self._as_json:
            numbers = map(format_number, figures.values())
            _print_row([case.collective, case.dtype, format_size(case.size), *numbers])

    def finish(self) -> None:
        if self._as_json:
            run = {"version": _native.__version__, "ranks": self._ranks, "hosts": self._hosts}
            print(json.dumps({**run, "compare": self._compare, "results": self._results}, indent=2))


def format_number(number: float) -> str:
    """Three significant digits or more, with no exponent."""
    decimals = max(2 - math.floor(math.log10(number)), 0) if number > 0 else 0
    return f"{number:,.{decimals}f}"


def _print_row(cells: Sequence[str]) -> None:
    names = map(str.ljust, cells[:2], _WIDTHS)
    print(*names, *map(str.rjust, cells[2:], _WIDTHS[2:]), sep="  ")
