"""Command-line flags that the benchmarks share."""

import argparse
import statistics

from closeranks.cli.bench.cases import parse_size
from harness.programs import SPREAD, flag_round_trips


def add_sizes(
    parser: argparse.ArgumentParser, what: str, default: str = "8 64 1k 16k 64k 256k 1M 4M 16M 64M"
) -> None:
    sizes = [parse_size(size) for size in default.split()]
    parser.add_argument(
        "--sizes", nargs="+", type=parse_size, default=sizes, help=f"{what} (default: {default})"
    )


def positive_count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_timing(parser: argparse.ArgumentParser, rounds: int, seconds: float) -> None:
    def time(text: str) -> float:
        if not 0 <= float(text) <= 3600:
            raise ValueError(text)
        return float(text)

    def positive_time(text: str) -> float:
        if not time(text):
            raise ValueError(text)
        return time(text)

    parser.add_argument(
        "--rounds", type=positive_count, default=rounds, help=f"turns for each peer ({rounds})"
    )
    parser.add_argument(
        "--seconds", type=positive_time, default=seconds, help=f"per case and turn ({seconds})"
    )
    parser.add_argument(
        "--round-trip",
        type=time,
        metavar="MICROSECONDS",
        help="of a flag, at which to measure (default: the usual one here; 0 for any)",
    )


def usual_round_trip() -> float:
    return statistics.median_low([trip for _ in range(9) for trip in flag_round_trips()] or [0])


def other_round_trips(known: float) -> list[float]:
    """The typical round trip of the placements that are nearer, and of those that are further."""
    trips = [trip for _ in range(20) for trip in flag_round_trips()] if known else []
    nearer = [trip for trip in trips if trip * SPREAD < known]
    further = [trip for trip in trips if trip > known * SPREAD]
    # A few slow samples are interruptions, and no placement.
    return [
        statistics.median_low(each) for each in (nearer, further) if len(each) > len(trips) / 20
    ]


def chosen_round_trip(arguments: argparse.Namespace) -> float:
    return usual_round_trip() if arguments.round_trip is None else float(arguments.round_trip)
