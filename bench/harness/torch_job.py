"""Runs a benchmark's subcommand as a torch job of two ranks."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from closeranks.cli.launcher.job import run_job
from harness.flags import positive_count

RANKS = 2
ALL_CPUS = "BENCH_ALL_CPUS"


def backends() -> dict[str, Any]:
    """Gloo runs with its threads on all CPUs, and on the rank's own. Which is better varies."""
    groups: dict[str, Any] = {"closeranks": dist.group.WORLD}
    all_cpus = set(map(int, os.environ[ALL_CPUS].split(",")))
    for name, cpus in (("Gloo, unpinned", all_cpus), ("Gloo, pinned", os.sched_getaffinity(0))):
        os.sched_setaffinity(0, cpus)  # The group's threads inherit it.
        groups[name] = dist.new_group(backend="gloo")
    return groups


class Commands:
    def __init__(self, description: str | None) -> None:
        self._parser = argparse.ArgumentParser(description=description)
        self._commands = self._parser.add_subparsers(required=True)

    def add(
        self, run: Callable[[argparse.Namespace], None], **counts: int
    ) -> argparse.ArgumentParser:
        command = self._commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        for name, count in counts.items():
            command.add_argument(f"--{name}", type=positive_count, default=count, help=f"({count})")
        return command

    def run(self) -> None:
        arguments = self._parser.parse_args()
        if ALL_CPUS not in os.environ:
            cpus = ",".join(map(str, os.sched_getaffinity(0)))
            variables = {ALL_CPUS: cpus, "GLOO_SOCKET_IFNAME": "lo", "CLOSERANKS_REPLACE_GLOO": "0"}
            sys.exit(
                run_job(
                    [sys.executable, *sys.argv],
                    RANKS,
                    bind="BENCH_UNPINNED" not in os.environ,
                    environment=variables,
                )
            )
        dist.init_process_group("closeranks")
        arguments.run(arguments)
        dist.destroy_process_group()
