"""Refuses a program whose collectives are too large for the way in which XLA calls MPI."""

import math
import re

from closeranks._errors import Error

# XLA narrows its counts to an int unchecked, and our library gets back only their low 32 bits.
_LIMIT = 1 << 32

_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?(?P<name>%\S+) = (?P<shape>.*?) (?P<opcode>[a-z-]+)\((?P<operands>[^)]*)",
    re.MULTILINE,
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<dims>[\d,]*)\]")
# Whether XLA counts the result or the operand, and in which unit.
_COUNTED = {
    "all-reduce": ("result", "elements"),
    "reduce-scatter": ("result", "elements"),
    "all-gather": ("operand", "elements"),
    "all-to-all": ("result", "bytes"),
    "collective-permute": ("result", "bytes"),
}


def refuse_large_collectives(hlo: str) -> None:
    shapes = {}
    for instruction in _INSTRUCTION.finditer(hlo):
        shape = shapes[instruction["name"]] = instruction["shape"]
        if (opcode := instruction["opcode"]) not in _COUNTED:
            continue
        side, unit = _COUNTED[opcode]
        if side == "operand":
            shape = " ".join(
                shapes[name] for name in re.findall(r"%[^\s,]+", instruction["operands"])
            )
        for array in _ARRAY.finditer(shape):
            count = math.prod(map(int, re.findall(r"\d+", array["dims"])))
            if unit == "bytes":
                count *= math.ceil(int(array["bits"] or 8) / 8)
            if count >= _LIMIT:
                raise Error(
                    f"under --jax a shard in {opcode} must have fewer than {_LIMIT} {unit}, not "
                    f"{count}, as XLA would cut its size short: move it in parts, or use "
                    "closeranks.jax"
                )
