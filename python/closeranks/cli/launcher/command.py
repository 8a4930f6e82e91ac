"""`closeranks run`: turns a command line into a job."""

from __future__ import annotations

import argparse
import functools
import os
import shutil
import sys

from closeranks import _native
from closeranks.cli.launcher import outer_launcher
from closeranks.cli.launcher.elastic import MOST_RESPAWNS_IN_A_ROW
from closeranks.cli.launcher.jax_plan import for_jax
from closeranks.cli.launcher.job import run_job
from closeranks.cli.launcher.plan import Nodes, has_secret, is_newcomer
from closeranks.cli.launcher.supervisor import GracePeriods

# Far beyond any host's CPUs: a larger number is a slip that would swamp the machine.
_MAX_RANKS = 4096
_TORCH_DEFAULT_PORT = 29500

USAGE = "%(prog)s -n N [OPTIONS] (SCRIPT.py | -m MODULE | PROGRAM) [ARGS ...]"

_DESCRIPTION = """\
Start N ranks of a program on this host, each on its own share of the cores, with
torchrun's environment variables. Everything after the program goes to it untouched.

If a rank fails, the rest are stopped and the exit status is that of the first to fail.
Signals are passed on to every rank; a second Ctrl-C kills them. Rank 0 reads stdin.

On a host with TPUs, NPUs or GPUs each rank also gets the variables for its device, which
`closeranks doctor -n N` shows. CLOSERANKS_ACCELERATOR=none leaves them out.

For a job on several hosts, run it on each with the same N. Set CLOSERANKS_JOB to one
secret on all of them, or anyone who can reach the master's port can join the job. Under
srun or mpirun, start one for each host with --nnodes, and leave out --node-rank.
"""

_ELASTIC_DESCRIPTION = """\
A rank's failure fails the job unless the others go on without it by comm.shrink() and
finish well. Until the first init() has completed, a failure stops the job as usual.
Ranks that still wait to join at the end, or were evicted, are killed. To add ranks
later, start the job with a CLOSERANKS_JOB and a --master-port of your own, and the new
ranks with the same two and CLOSERANKS_JOIN=1. The members admit them in comm.grow().
"""

_EXAMPLES = """\
examples:
  closeranks run -n 4 train.py --steps 100
  closeranks run -n 4 -m package.module
  closeranks run -n 2 ./build/program
  closeranks run -n 4 --jax train.py
  closeranks run -n 4 --nnodes 2 --node-rank 0 --master-addr host0 train.py
  srun -N 2 --ntasks-per-node 1 closeranks run -n 4 --nnodes 2 train.py
  closeranks run -n 4 --respawn train.py
  export CLOSERANKS_JOB=$(openssl rand -hex 16)
  closeranks run -n 4 --elastic --master-port 29400 train.py
  CLOSERANKS_JOIN=1 closeranks run -n 2 --elastic --master-port 29400 train.py
  OMP_NUM_THREADS=2 taskset -c 0-7 closeranks run -n 4 train.py
"""


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "run",
        help="start the ranks of a job on this host",
        usage=USAGE,
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    add_job_arguments(parser)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds all that describes a job, and sets the handler that runs it."""
    parser.add_argument(
        "-n", dest="ranks", metavar="N", type=rank_count, required=True, help="ranks on this host"
    )
    parser.add_argument("--no-bind", action="store_true", help="do not pin the ranks to cores")
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a Python module, as python -m does"
    )
    parser.add_argument(
        "--jax",
        action="store_true",
        help="set up jax.distributed.initialize(), and run JAX's CPU collectives on closeranks",
    )
    parser.add_argument(
        "--shutdown-timeout",
        "--shutdown_timeout",
        metavar="T",
        type=_seconds,
        default=os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "").strip()
        or GracePeriods().after_signal,
        help="how long ranks may take to end after SIGTERM or Ctrl-C, such as 90 or 5min "
        f"(default: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or {GracePeriods().after_signal:g} s)",
    )
    _add_elastic_flags(parser)
    _add_node_flags(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(handler=functools.partial(_run, parser))


def _add_elastic_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("surviving failures", _ELASTIC_DESCRIPTION)
    group.add_argument(
        "--elastic",
        action="store_true",
        help="keep the others running when a rank fails, and make elastic=True the default",
    )
    group.add_argument(
        "--respawn",
        action="store_true",
        help="as --elastic, and start a replacement for a rank that fails, or that lingers "
        f"after its eviction, at most {MOST_RESPAWNS_IN_A_ROW} times in a row",
    )


def _add_node_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument("--nnodes", metavar="M", type=int, help="number of hosts (default: 1)")
    for flag, metavar, kind, text in (
        ("node-rank", "I", int, "this host's number, from 0; its ranks start at I*N"),
        ("master-addr", "HOST", str, "name or address of host 0"),
        (
            "master-port",
            "P",
            int,
            f"a free port on host 0 (default: {_TORCH_DEFAULT_PORT}; one host: any)",
        ),
    ):
        group.add_argument(f"--{flag}", metavar=metavar, type=kind, help=text)
        group.add_argument(f"--{flag.replace('-', '_')}", type=kind, help=argparse.SUPPRESS)


def _follow_outer_launcher(arguments: argparse.Namespace) -> None:
    """Fills in the flags that srun's or mpirun's variables stand for."""
    task = outer_launcher.own_task()
    if task is not None and arguments.nnodes is None and not is_newcomer(os.environ):
        raise ValueError(
            f"{task.launcher} has started {task.size} copies of this launcher: pass "
            f"--nnodes {task.size} if they are one job, or --nnodes 1 if each is a job of its own"
        )
    if arguments.nnodes is None:
        arguments.nnodes = 1
    if task is None or arguments.nnodes != task.size:
        return
    if arguments.node_rank is None:
        arguments.node_rank = task.rank
    if not arguments.master_addr:
        host, port = _native.describe_store()
        arguments.master_addr = host
        if arguments.master_port is None and host:
            arguments.master_port = port


def _nodes(arguments: argparse.Namespace) -> Nodes:
    _follow_outer_launcher(arguments)
    total, this, port = arguments.nnodes, arguments.node_rank, arguments.master_port
    if total < 1:
        raise ValueError(f"--nnodes must be at least 1, not {total}")
    if total > 1 and (this is None or not arguments.master_addr):
        raise ValueError("several hosts need --node-rank and --master-addr")
    if not 0 <= (this or 0) < total:
        raise ValueError(f"--node-rank must be from 0 to {total - 1}, not {this}")
    if port is not None and not 0 < port < 1 << 16:
        raise ValueError(f"--master-port must be from 1 to 65535, not {port}")
    if is_newcomer(os.environ):
        if port is None or not has_secret(os.environ):
            raise ValueError("CLOSERANKS_JOIN needs the job's CLOSERANKS_JOB and its --master-port")
        if total > 1:
            raise ValueError("ranks that join need no --nnodes: start them on each host by itself")
    if port is None and total > 1:
        port = _TORCH_DEFAULT_PORT
    return Nodes(total, this or 0, arguments.master_addr or Nodes().master_addr, port)


def rank_count(text: str) -> int:
    """The argparse type of -n."""
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_RANKS:
        raise argparse.ArgumentTypeError(f"expected 1 to {_MAX_RANKS} ranks, not '{text}'")
    return int(text)


def _seconds(text: str) -> float:
    seconds = _native.parse_seconds(text.strip())
    if seconds is None or not seconds >= 0:
        raise argparse.ArgumentTypeError(f"expected a time such as 90, 90s or 5min, not '{text}'")
    return seconds


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        parser.error("name a script, a module or a program to run")
    try:
        nodes = _nodes(arguments)
        program = _module_command(words[0]) if arguments.is_module else _file_command(words[0])
    except ValueError as error:
        parser.error(str(error))
    return run_job(
        [*program, *words[1:]],
        arguments.ranks,
        nodes=nodes,
        bind=not arguments.no_bind,
        elastic=arguments.elastic,
        respawn=arguments.respawn,
        grace=GracePeriods(after_signal=arguments.shutdown_timeout),
        amend=for_jax if arguments.jax else None,
    )


def _module_command(name: str) -> list[str]:
    if name.endswith(".py") and os.path.isfile(name):
        raise ValueError(f"'{name}' is a script, not a module; leave out -m")
    return [sys.executable, "-m", name]


def _file_command(name: str) -> list[str]:
    if os.path.isdir(name) and not shutil.which(name):
        raise ValueError(f"'{name}' is a directory; to run a Python package, use -m")
    if name.endswith(".py"):
        script = name if os.path.exists(name) else shutil.which(name)
        if script is None:
            raise ValueError(f"the script '{name}' does not exist")
        return [sys.executable, "--", script] if script[0] == "-" else [sys.executable, script]
    if shutil.which(name):
        return [name]
    if not os.path.exists(name):
        raise ValueError(f"'{name}' does not exist" if "/" in name else f"'{name}' is not on PATH")
    if os.access(name, os.X_OK):
        raise ValueError(f"'{name}' is not on PATH; did you mean './{name}'?")
    raise ValueError(f"'{name}' is not executable, and its name does not end in .py")
