"""Times dispatch + combine on two ranks beside the usual torch code, and prints a Markdown table.

All contenders take turns in the same two processes, which Open MPI starts so that its all-to-all-v
can be one of them. `make bench-experts` installs what it needs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import closeranks as cr
from closeranks.cli.bench.report import format_number
from experts_contenders import Case, OpenMpi, copying_twice, with_experts, with_torch
from harness.flags import positive_count
from harness.peers import peers_for
from harness.tables import markdown_table
from harness.turns import time_in_turn

RANKS = 2
CASES = [(8, 7, 8), (128, 8, 256)]  # tokens on each rank, k, experts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=positive_count, default=7168, help="(default: 7168)")
    parser.add_argument("--store", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_rank(arguments: argparse.Namespace, mpi: OpenMpi) -> None:
    torch.set_num_threads(1)
    comm = cr.init()
    store = (arguments.store / "torch").as_uri()
    dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
    ours = dist.new_group(backend="closeranks")
    assert isinstance(ours, dist.ProcessGroup)
    for tokens, top_k, experts in CASES:
        case = Case.random(comm.rank, tokens, top_k, experts, arguments.hidden)
        contenders = {
            "closeranks": with_experts(case, comm),
            "torch code on Gloo": with_torch(case, None),
            "torch code on closeranks": with_torch(case, ours),
            "Open MPI's all-to-all-v alone, there and back": mpi.there_and_back(case, comm),
            "copying the rows twice": copying_twice(case),
        }
        times = time_in_turn(comm, contenders)
        if comm.rank == 0:
            shape = f"{tokens} tokens a rank, top-{top_k} of {experts}, hidden {arguments.hidden}"
            rows = [
                [name, format_number(each), f"{each / times['closeranks']:.2f}"]
                for name, each in times.items()
            ]
            print(f"\n{markdown_table([[shape, 'µs', 'ratio'], *rows])}", flush=True)
    dist.destroy_process_group()


def main() -> int:
    arguments = parse_arguments()
    peer = next(peer for peer in peers_for(RANKS) if peer.name == "Open MPI")
    mpirun = Path(peer.command[0])
    if not mpirun.exists():
        sys.exit(f"{os.path.relpath(mpirun)} is missing; `make bench-experts` makes it")
    if arguments.store:
        mpi = OpenMpi(mpirun.parent.parent / "lib" / "libmpi.so.40")
        run_rank(arguments, mpi)
        mpi.finalize()
        return 0
    with tempfile.TemporaryDirectory() as directory:
        variables = {"CLOSERANKS_STORE": f"file://{directory}", "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.call(
            [*peer.command[:-1], sys.executable, *sys.argv, "--store", directory],
            env={**os.environ, **peer.environment, **variables},
            stdin=subprocess.DEVNULL,
        )


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
