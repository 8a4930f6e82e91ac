"""Times dispatch + combine on two ranks beside the usual torch code, and prints a Markdown table.

All sides take turns in the same two processes, which Open MPI starts so that its all-to-all-v can
be one of them. `make bench-experts` installs what it needs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import closeranks as cr
from closeranks.cli.bench.report import format_number
from experts_contenders import Case, OpenMpi, copying_twice, with_experts, with_torch
from harness.peers import peers_for

RANKS = 2
CASES = [(8, 7, 8), (128, 8, 256)]  # tokens on each rank, k, experts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=7168, help="(default: 7168)")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each side (default: 9)")
    parser.add_argument("--seconds", type=float, default=0.2, help="per case and turn (0.2)")
    parser.add_argument("--meet-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.hidden < 1 or arguments.rounds < 1 or not arguments.seconds > 0:
        parser.error("--hidden, --rounds and --seconds must be above 0")
    return arguments


def seconds_per_call(comm: cr.Communicator, call: Callable[[], object], calls: int) -> float:
    """On the slower rank."""
    call()
    comm.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return float(comm.all_reduce(torch.tensor(time.perf_counter() - start), "max")) / calls


def measure(
    comm: cr.Communicator, sides: dict[str, Callable[[], object]], rounds: int, seconds: float
) -> dict[str, list[float]]:
    calls = {name: int(seconds / seconds_per_call(comm, sides[name], 3)) + 1 for name in sides}
    turns: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, call in sides.items():
            turns[name].append(1e6 * seconds_per_call(comm, call, calls[name]))
    return turns


def print_table(title: str, turns: dict[str, list[float]]) -> None:
    print(f"\n### {title}\n\n| Side | Median, µs | Range | Over closeranks |\n|---|--:|--:|--:|")
    ours = statistics.median(turns["closeranks"])
    for name, times in turns.items():
        median = statistics.median(times)
        spread = f"{format_number(min(times))} to {format_number(max(times))}"
        print(f"| {name} | {format_number(median)} | {spread} | {median / ours:.2f} |", flush=True)


def run_rank(arguments: argparse.Namespace, mpi: OpenMpi) -> None:
    torch.set_num_threads(1)
    comm = cr.init()
    store = (arguments.meet_in / "torch").as_uri()
    dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
    ours = dist.new_group(backend="closeranks")
    assert isinstance(ours, dist.ProcessGroup)
    for tokens, top_k, experts in CASES:
        case = Case.random(comm.rank, tokens, top_k, experts, arguments.hidden)
        sides = {
            "closeranks": with_experts(case, comm),
            "torch code on Gloo": with_torch(case, None),
            "torch code on closeranks": with_torch(case, ours),
            "Open MPI's all-to-all-v alone, there and back": mpi.there_and_back(case, comm),
            "copying the rows twice": copying_twice(case),
        }
        turns = measure(comm, sides, arguments.rounds, arguments.seconds)
        if comm.rank == 0:
            shape = f"{tokens} tokens a rank, top-{top_k} of {experts}, hidden {arguments.hidden}"
            print_table(f"{shape}, bfloat16, {comm.size} ranks", turns)
    dist.destroy_process_group()


def main() -> int:
    arguments = parse_arguments()
    peer = next(peer for peer in peers_for(RANKS) if peer.name == "Open MPI")
    mpirun = Path(peer.command[0])
    if not mpirun.exists():
        sys.exit(f"{os.path.relpath(mpirun)} is missing; `make bench-experts` makes it")
    if arguments.meet_in:
        mpi = OpenMpi(mpirun.parent.parent / "lib" / "libmpi.so.40")
        run_rank(arguments, mpi)
        mpi.finalize()
        return 0
    with tempfile.TemporaryDirectory() as directory:
        variables = {"CLOSERANKS_STORE": f"file://{directory}", "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.call(
            [*peer.command[:-1], sys.executable, *sys.argv, "--meet-in", directory],
            env={**os.environ, **peer.environment, **variables},
            stdin=subprocess.DEVNULL,
        )


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
