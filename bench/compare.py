"""Runs the native benchmark on closeranks and its peers in turn, and prints a Markdown table.

`make bench-native` builds what it needs.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence

from peers import Peer, peers_for, tcp_peers_for

from closeranks.cli.bench_cases import format_size, parse_size
from closeranks.cli.bench_report import format_number
from closeranks.cli.run import rank_count

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
DEFAULT_SIZES = "8 64 1k 16k 64k 256k 1M 4M 16M 64M"
PATIENCE_SECONDS_PER_SIZE = 60


class CannotRun(Exception):
    pass


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="ranks", metavar="N", type=rank_count, default=2)
    parser.add_argument("--collective", nargs="+", choices=COLLECTIVES, default=["all_reduce"])
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=[parse_size(size) for size in DEFAULT_SIZES.split()],
        help=f"of a rank's larger buffer (default: {DEFAULT_SIZES})",
    )
    parser.add_argument("--tcp", action="store_true", help="over loopback TCP, not shared memory")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each peer (default: 5)")
    parser.add_argument("--seconds", type=float, default=0.1, help="per size and turn (0.1)")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not arguments.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    return arguments


def run_once(peer: Peer, collective: str, sizes: Sequence[int], seconds: float) -> list[float]:
    """Microseconds per call at each size."""
    for path in (peer.command[0], peer.command[-1]):
        if not os.path.exists(path):
            raise CannotRun(f"{os.path.relpath(path)} is missing; `make bench-native` makes it")
    with subprocess.Popen(
        [*peer.command, "--collective", collective, "--seconds", str(seconds), *map(str, sizes)],
        env={**os.environ, **peer.environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            patience = len(sizes) * (PATIENCE_SECONDS_PER_SIZE + seconds)
            output, errors = launcher.communicate(timeout=patience)
        except subprocess.TimeoutExpired:
            launcher.terminate()  # unlike a kill, this lets it stop its ranks
            raise CannotRun(f"it did not finish in {patience:.0f} s") from None
    times = re.findall(rf"^{collective},\d+,([\d.]+)$", output, re.MULTILINE)
    if launcher.returncode != 0 or len(times) != len(sizes):
        sys.stderr.write(errors)
        first_words = re.search(r"\w.*", errors)
        raise CannotRun(f"exit status {launcher.returncode}: {first_words and first_words[0]}")
    return [float(time) for time in times]


def measure(
    peers: Sequence[Peer], collective: str, arguments: argparse.Namespace
) -> tuple[dict[str, list[float]], dict[str, str]]:
    """By peer: the median at each size, or why there is none."""
    turns: dict[str, list[list[float]]] = {peer.name: [] for peer in peers if not peer.unfit}
    reasons = {peer.name: peer.unfit for peer in peers if peer.unfit}
    for number in range(1, arguments.rounds + 1):
        for peer in (peer for peer in peers if peer.name not in reasons):
            print(f"{collective}, round {number}/{arguments.rounds}: {peer.name}", file=sys.stderr)
            try:
                times = run_once(peer, collective, arguments.sizes, arguments.seconds)
                turns[peer.name].append(times)
            except CannotRun as reason:
                reasons[peer.name] = str(reason)
                del turns[peer.name]
    medians = {
        name: [statistics.median(times) for times in zip(*rounds, strict=True)]
        for name, rounds in turns.items()
    }
    return medians, reasons


def print_table(
    peers: Sequence[Peer], sizes: Sequence[int], medians: Mapping[str, Sequence[float]]
) -> None:
    columns = {"size": [format_size(size) for size in sizes]}
    columns |= {name: [format_number(time) for time in times] for name, times in medians.items()}
    ours = medians.get(peers[0].name)
    mpis = [medians[peer.name] for peer in peers if peer.is_mpi and peer.name in medians]
    ratios = []
    if ours and mpis:
        ratios = [min(theirs) / own for own, *theirs in zip(ours, *mpis, strict=True)]
        columns["fastest MPI / closeranks"] = [f"{ratio:.2f}" for ratio in ratios]
    widths = [max(map(len, [title, *cells])) for title, cells in columns.items()]
    rule = ["-" * (width - 1) + ":" for width in widths]
    for row in (list(columns), rule, *zip(*columns.values(), strict=True)):
        print("|", " | ".join(map(str.rjust, row, widths)), "|")
    if ratios:
        print(f"\nGeometric mean of the ratio: {statistics.geometric_mean(ratios):.2f}")


def main() -> int:
    arguments = parse_arguments()
    ranks = arguments.ranks
    over = " over loopback TCP" if arguments.tcp else ""
    status = 0
    for collective in arguments.collective:
        peers = tcp_peers_for(ranks) if arguments.tcp else peers_for(collective, ranks)
        medians, reasons = measure(peers, collective, arguments)
        print(f"\n### {collective}, float32, {ranks} ranks{over}: microseconds per call\n")
        print_table(peers, arguments.sizes, medians)
        for name, reason in reasons.items():
            print(f"\nNot measured: {name} ({reason})")
        print(flush=True)
        if peers[0].name in reasons:
            status = 1
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
