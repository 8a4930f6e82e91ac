"""`closeranks bench`: turns a command line into a job that times collectives."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import os

from closeranks import _native
from closeranks._bootstrap import CPUS_ONLY
from closeranks.cli.bench.cases import COLLECTIVES, DTYPES, format_size, parse_size
from closeranks.cli.launcher.command import rank_count
from closeranks.cli.launcher.job import run_job
from closeranks.cli.processes import own_module_command

_DEFAULT_MIN_SIZE = 8
_DEFAULT_MAX_SIZE = 64 << 20
# A rank holds an input, a copy of it, an output and the expected output.
_BUFFERS_PER_RANK = 4

_DESCRIPTION = """\
Time collectives on random data, and check their results. Started once, the command
makes a job on this host. Started as each rank by a launcher, such as srun, mpirun or
torchrun, it times that job across its hosts. Sizes double from --min-size to
--max-size. The terms are those of nccl-tests:

  size     bytes in the larger of a rank's input and output
  latency  median time of a call from Python, on the slowest rank
  algbw    size / latency, in 10^9 bytes per second
  busbw    algbw times 2(N-1)/N for all_reduce, 1 for broadcast and reduce,
           and (N-1)/N for the rest
"""

_EXAMPLES = """\
examples:
  closeranks bench
  srun --nodes 4 --ntasks-per-node 8 closeranks bench
  closeranks bench -n 4 --collective all_gather reduce_scatter --max-size 1M
  closeranks bench --dtype float32 bfloat16 --compare gloo --json > results.json
"""


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="measure latency and bandwidth, on this host or under a launcher",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "-n",
        dest="ranks",
        metavar="N",
        type=rank_count,
        help="ranks to start on this host (default: 2, or be one rank of a launcher's job)",
    )
    for flag, names, default in (
        ("--collective", COLLECTIVES, "all_reduce"),
        ("--dtype", tuple(DTYPES), "float32"),
    ):
        parser.add_argument(
            flag,
            nargs="+",
            action="extend",
            choices=names,
            metavar="NAME",
            help=f"any of {', '.join(names)} (default: {default})",
        )
    parser.add_argument(
        "--min-size", metavar="SIZE", type=parse_size, help="such as 512 or 4k (default: 8)"
    )
    parser.add_argument("--max-size", metavar="SIZE", type=parse_size, help="(default: 64M)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--compare",
        choices=["gloo"],
        help="time Gloo too, with both going through torch.distributed",
    )
    parser.set_defaults(handler=functools.partial(_bench, parser))


def _bench(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    dtypes = arguments.dtype or ["float32"]
    # A default gives way to the other bound.
    max_size = arguments.max_size or max(_DEFAULT_MAX_SIZE, arguments.min_size or 0)
    min_size = arguments.min_size or min(_DEFAULT_MIN_SIZE, max_size)
    if min_size > max_size:
        parser.error(
            f"--min-size ({format_size(min_size)}) is above --max-size ({format_size(max_size)})"
        )
    try:
        launched = arguments.ranks is None and _native.describe_launch()[2] > 1
    except ValueError as error:
        parser.error(str(error))
    if launched and arguments.compare and "MASTER_ADDR" not in os.environ:
        parser.error(
            "--compare gloo needs a launcher that sets torch's variables, such as torchrun"
        )
    ranks = 1 if launched else arguments.ranks or 2
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if max_size * ranks * _BUFFERS_PER_RANK > memory:
        parser.error(
            f"{ranks} rank(s) at {format_size(max_size)} need more than this host's "
            f"{memory / 2**30:.1f} GiB of memory; lower --max-size or -n"
        )
    if arguments.compare and not _installed("torch"):
        parser.error("--compare gloo needs torch: pip install torch")
    if "bfloat16" in dtypes and not (_installed("ml_dtypes") or _installed("torch")):
        parser.error("NumPy has no bfloat16, so it needs ml_dtypes or torch: pip install ml_dtypes")
    plan = {
        "collectives": arguments.collective or ["all_reduce"],
        "dtypes": dtypes,
        "min_size": min_size,
        "max_size": max_size,
        "as_json": arguments.json,
        "compare": arguments.compare,
        "cpus": sorted(os.sched_getaffinity(0)),
    }
    command = [*own_module_command("closeranks.cli.bench.rank"), json.dumps(plan)]
    environment = {"CLOSERANKS_REPLACE_GLOO": "0", **CPUS_ONLY}  # or Gloo would be closeranks
    if launched:
        os.execve(command[0], command, os.environ | environment)
    environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME") or "lo"
    return run_job(command, ranks, environment=environment)


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
