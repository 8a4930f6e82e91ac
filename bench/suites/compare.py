"""Runs the native benchmark on closeranks and its peers in turn, and prints Markdown tables.

`make bench-native` builds what it needs.
"""

import argparse
import sys

from closeranks.cli.launcher.command import rank_count
from harness.comparison import Comparison, footnotes
from harness.flags import add_sizes, add_timing, chosen_round_trip
from harness.peers import confine_to_cores, peers_for, tcp_peers_for
from harness.programs import BUFFERS, COLLECTIVES, Plan, measure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="ranks", metavar="N", type=rank_count, default=2)
    parser.add_argument("--collective", nargs="+", choices=COLLECTIVES, default=["all_reduce"])
    parser.add_argument("--buffers", nargs="+", choices=BUFFERS, default=["warm"])
    add_sizes(parser, "of a rank's larger buffer")
    parser.add_argument("--peers", nargs="*", metavar="WORD", help="only those with it in the name")
    parser.add_argument("--tcp", action="store_true", help="over loopback TCP, not shared memory")
    add_timing(parser, rounds=5, seconds=0.1)
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    round_trip = 0.0
    if not arguments.tcp and confine_to_cores(arguments.ranks) and arguments.ranks > 1:
        round_trip = chosen_round_trip(arguments)
    ours, *others = (tcp_peers_for if arguments.tcp else peers_for)(arguments.ranks)
    if arguments.peers is not None:
        words = [word.lower() for word in arguments.peers]
        others = [peer for peer in others if any(word in peer.name.lower() for word in words)]
    plan = Plan(
        arguments.collective,
        arguments.buffers,
        arguments.sizes,
        arguments.rounds,
        arguments.seconds,
        round_trip,
    )
    results = measure([ours, *others], plan)
    over = " over loopback TCP" if arguments.tcp else ""
    for collective in plan.collectives:
        for buffers in plan.buffers:
            print(f"\n### {collective}, float32, {arguments.ranks} ranks{over}, {buffers} buffers")
            print(f"\n{Comparison(results, collective, buffers).table()}")
    print(
        f"\nMicroseconds per call: median (p99) †another flag round trip.\n\n{footnotes(results)}"
    )
    return int(ours.name in results.reasons)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
