"""Times recovery from a SIGKILL beside Open MPI's ULFM.

`make bench-recovery` builds what it needs.
"""

import argparse
import contextlib
import os
import re
import secrets
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence

from closeranks.cli.bench.cases import format_size, parse_size
from closeranks.cli.bench.report import format_number
from closeranks.cli.launcher.command import rank_count
from harness.peers import BUILD, PROGRAMS, Peer, tcp_peers_for
from harness.programs import CannotRun
from harness.tables import markdown_table

ULFM_PROGRAM = BUILD / "bench" / "bench" / "bench_recovery_ulfm"
PATIENCE_SECONDS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="ranks", metavar="N", type=rank_count, default=4, help="(4)")
    parser.add_argument("--size", type=parse_size, default=16 << 10, help="amid the kill (16k)")
    parser.add_argument("--rounds", type=int, default=20, help="kills for each peer (20)")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.ranks < 2:
        parser.error("--rounds must be above 0, and -n above 1")
    return arguments


def ulfm_peers(ranks: int) -> list[Peer]:
    _, open_mpi = tcp_peers_for(ranks)
    launcher, *options, _ = open_mpi.command
    command = [launcher, "--with-ft", "ulfm", *options, str(ULFM_PROGRAM)]
    environment = {
        name: value for name, value in open_mpi.environment.items() if name != "OMPI_MCA_coll"
    } | {"OMPI_MCA_btl": "self,sm"}
    # News of a death comes through its event loop, which by default runs every 10 ms.
    ticks = {"": "-1", ", events every 1 ms": "1000", ", every 0.1 ms": "100"}
    return [
        Peer(f"ULFM{name}", command, environment | {"OMPI_MCA_mpi_event_tick_rate": tick}, True)
        for name, tick in ticks.items()
    ]


def output_of(
    command: Sequence[str], environments: Sequence[Mapping[str, str]], limit: float
) -> str:
    """Runs the command once in each environment, all at the same time."""
    with contextlib.ExitStack() as stack:
        processes = []
        for environment in environments:
            try:
                process = subprocess.Popen(
                    command,
                    env={**os.environ, **environment},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            except FileNotFoundError:
                raise CannotRun(
                    f"{command[0]} is missing; `make bench-recovery` makes it"
                ) from None
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)  # unlike a kill, this lets a launcher stop its ranks
        outputs = []
        for process in processes:
            try:
                outputs.append(process.communicate(timeout=limit)[0])
            except subprocess.TimeoutExpired:
                # One that hangs only as it exits has recovered, and has said so.
                process.terminate()
                outputs += [f"it did not finish in {limit:.0f} s\n", process.communicate()[0]]
        return "".join(outputs)


def time_one_kill(peer: Peer, ranks: int, victim: int, size: int) -> tuple[float, float]:
    """Milliseconds until all survivors have had an error, and a good result."""
    environments = [peer.environment]
    if not peer.is_mpi:
        job = {"WORLD_SIZE": str(ranks), "CLOSERANKS_JOB": secrets.token_hex(16)}
        environments = [job | {"RANK": str(rank)} for rank in range(ranks)]
    output = output_of([*peer.command, str(victim), str(size)], environments, PATIENCE_SECONDS)
    times = re.search(r"^recovery,\d+,([\d.]+),([\d.]+)$", output, re.MULTILINE)
    if not times:
        first_words = re.search(r"\w.*", output)
        raise CannotRun(first_words[0] if first_words else "it printed nothing")
    return float(times[1]) / 1000, float(times[2]) / 1000


def compare_recovery(ranks: int, size: int, rounds: int) -> None:
    ours = Peer("closeranks", [str(PROGRAMS / "bench_recovery_closeranks")], {})
    peers = [ours, *ulfm_peers(ranks)]
    samples: dict[str, list[tuple[float, float]]] = {peer.name: [] for peer in peers}
    for number in range(rounds):
        print(f"kill, round {number + 1}/{rounds}", file=sys.stderr)
        for peer in peers:
            try:
                samples[peer.name].append(time_one_kill(peer, ranks, number % ranks, size))
            except CannotRun as reason:
                if peer is ours:
                    raise
                print(f"{peer.name} did not recover: {reason}", file=sys.stderr)

    print(f"\n### {ranks} ranks, {format_size(size)}: milliseconds from SIGKILL\n")
    rows = [["", "recovered", "to the error", "to a good all_reduce", "fastest", "slowest"]]
    medians = {}
    for name, pairs in samples.items():
        figures = ["-"] * 4
        if pairs:
            errors, results = zip(*pairs, strict=True)
            medians[name] = statistics.median(results)
            times = statistics.median(errors), medians[name], min(results), max(results)
            figures = [format_number(time) for time in times]
        rows.append([name, f"{len(pairs)} of {rounds}", *figures])
    print(markdown_table(rows))
    own = medians.pop(ours.name)
    if medians:
        print(f"\nFastest ULFM / closeranks: {min(medians.values()) / own:.2f}")


def main() -> int:
    arguments = parse_arguments()
    try:
        compare_recovery(arguments.ranks, arguments.size, arguments.rounds)
    except CannotRun as reason:
        print(f"closeranks failed: {reason}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
