"""The `closeranks` command. Its flags are public; the modules here are not."""

import argparse
from collections.abc import Sequence
from typing import Any

from closeranks import _native
from closeranks.cli import paths, processes, status, trace
from closeranks.cli.bench import command as bench_command
from closeranks.cli.doctor import command as doctor_command
from closeranks.cli.launcher import command as run_command
from closeranks.cli.output import explain_if_out_of_descriptors

# Each has add_parser(subparsers), which sets the default `handler`: arguments -> exit status.
_COMMANDS = (run_command, bench_command, doctor_command, status, trace, paths)

_EXAMPLES = """\
examples:
  closeranks run -n 4 train.py             four ranks on this host
  closeranks run -n 4 --elastic train.py   the same, going on if one of them dies
  closeranks bench                         how fast all_reduce is here
  closeranks bench --compare gloo          the same through torch, beside Gloo
  closeranks doctor                        what this host has, and what to mend
  closeranks status                        what each rank of a running job is doing
  closeranks trace -n 4 train.py           a timeline, and who kept the others waiting

`closeranks COMMAND --help` tells more.
"""


class _Parser(argparse.ArgumentParser):
    """argparse makes each command's parser of this class too."""

    def __init__(self, **options: Any) -> None:
        super().__init__(
            formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options
        )


def main(argv: Sequence[str] | None = None) -> int:
    parser: argparse.ArgumentParser = _Parser(
        prog="closeranks",
        description="Collective communication for tensor- and expert-parallel models.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--version", action="version", version=f"closeranks {_native.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        processes.fill_standard_descriptors()
        exit_status: int = arguments.handler(arguments)
    except OSError as error:
        if not explain_if_out_of_descriptors(error):
            raise
        return 1
    return exit_status
