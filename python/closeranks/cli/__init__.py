"""The `closeranks` command. Its flags are public; the modules here are not."""

import argparse
from collections.abc import Sequence

from closeranks import _native
from closeranks.cli import bench, run

# Each has add_parser(subparsers), which sets the default `handler`: arguments -> exit status.
_COMMANDS = (run, bench)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="closeranks",
        description="Collective communication for tensor- and expert-parallel models.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"closeranks {_native.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    status: int = arguments.handler(arguments)
    return status
