"""What `closeranks bench` measures: collectives, dtypes and sizes, in nccl-tests' terms."""

import argparse
import itertools
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all"),
    *("broadcast", "reduce", "gather", "scatter"),
)
# The rest have a buffer that is split into a piece for each rank.
IN_PLACE = ("all_reduce", "broadcast", "reduce")


class DType(NamedTuple):
    item_size: int
    exact_bits: int  # it holds every integer up to 2 ** exact_bits
    max_exponent: int | None = None  # of a float: 2 ** max_exponent is finite


DTYPES = {
    "float16": DType(2, 11, 15),
    "bfloat16": DType(2, 8, 127),
    "float32": DType(4, 24, 127),
    "float64": DType(8, 53, 1023),
    "int32": DType(4, 30),
    "int64": DType(8, 62),
}

_UNITS = ("B", "KiB", "MiB", "GiB")


class Case(NamedTuple):
    collective: str
    dtype: str
    elements: int  # of a rank's larger buffer

    @property
    def size(self) -> int:
        return self.elements * DTYPES[self.dtype].item_size

    def __str__(self) -> str:
        return f"{self.collective} {self.dtype} {format_size(self.size)}"


def list_cases(
    collectives: Sequence[str], dtypes: Sequence[str], min_size: int, max_size: int, ranks: int
) -> list[Case]:
    """Sizes double, and shrink to whole elements and equal pieces, but never to nothing."""
    sizes = [min_size << step for step in range((max_size // min_size).bit_length())]
    cases = []
    for collective, dtype, size in itertools.product(collectives, dtypes, [*sizes, max_size]):
        pieces = 1 if collective in IN_PLACE else ranks
        piece = max(size // DTYPES[dtype].item_size // pieces, 1)
        cases.append(Case(collective, dtype, piece * pieces))
    return list(dict.fromkeys(cases))


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth: how much of the size must cross a rank's link."""
    if collective in ("broadcast", "reduce"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


def parse_size(text: str) -> int:
    """The argparse type of a size. As in nccl-tests, every prefix is a power of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmg])i?)?b?", text.strip().lower())
    size = int(Fraction(match[1]) * 1024 ** "bkmg".index(match[2] or "b")) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(
            f"expected a size of at least one byte, such as 8, 4k, 4KiB or 64M, not '{text}'"
        )
    return size


def format_size(size: int) -> str:
    """In the largest unit that gives a whole number."""
    power = max(power for power in range(len(_UNITS)) if size % 1024**power == 0)
    return f"{size // 1024**power} {_UNITS[power]}"
