"""Seeded calls with their right answers, and their check. Knows nothing of how ranks start."""

import math
import random
from dataclasses import dataclass, field

import numpy as np

import oracle
from layouts import Numpy, guarded_memory, random_layout
from oracle import BOOL, COMPLEX, FLOATS, OPS, assert_same_bits, raw

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
MOVEMENTS = ("broadcast", "all_gather", "gather", "scatter", "all_to_all")


@dataclass
class Case:
    """One call. The lists go by rank, and a rank that gets no result expects None."""

    seed: str
    collective: str
    kind: type
    inputs: list = field(default_factory=list)
    arguments: list = field(default_factory=list)
    expected: list = field(default_factory=list)


def random_values(rng, shape, dtype, op=None):
    generator = np.random.default_rng(rng.getrandbits(64))
    count = math.prod(shape)
    if dtype == BOOL:
        chance = {"sum": 0.15, "max": 0.15, "or": 0.15, "xor": 0.5}.get(op, 0.85)
        return (generator.random(count) < chance).reshape(shape)
    bits = np.frombuffer(generator.bytes(count * dtype.itemsize + 1), dtype, count)
    if op is None or dtype not in FLOATS + COMPLEX:
        return (bits | 1 if op == "prod" else bits).reshape(shape)
    if dtype in COMPLEX:
        parts = random_values(rng, (2 * count,), bits.real.dtype, op)
        return parts.view(dtype).reshape(shape)
    values = (generator.standard_normal(count) * rng.choice([0.3, 1, 3])).astype(dtype)
    # Ranks put their oddities in the same places, so that these meet.
    values[5::16] = bits[5::16]
    limits = oracle.ml_dtypes.finfo(dtype)
    tiny, huge = float(limits.smallest_subnormal), float(limits.max)
    for start, choices in [(3, [0.0, -0.0]), (7, [tiny, -3 * tiny]), (9, [huge, -huge, 1.0])]:
        values[start::32] = generator.choice(choices, len(values[start::32]))
    odd = [np.nan, np.inf, -np.inf, *[1.5] * 6]
    values[11::32] = generator.choice(odd, len(values[11::32]))
    return values.reshape(shape)


def _near_power_of_two(rng, most):
    power = 2 ** rng.randint(0, max(most, 1).bit_length() - 1)
    return rng.choice([power - 1, power, power + 1, rng.randint(power, 2 * power)])


def _random_shape(rng, count):
    if count == 1 and rng.random() < 0.5:
        return ()
    extents = [rng.choice([1, 2, 3, 4, 7, 32]) for _ in range(rng.choice([0, 0, 1, 1, 2, 3]))]
    while math.prod(extents) > max(count, 32):
        extents.pop()
    extents.append(-(-count // math.prod(extents)))
    rng.shuffle(extents)
    return tuple(extents)


def make_case(seed, size, collective, dtype, count, op=None, kind=Numpy):
    """`count` is roughly the number of elements in an array, or in a rank's piece of one."""
    rng = random.Random(seed)
    shape = _random_shape(rng, count)
    root = rng.randrange(size)
    dim = rng.randrange(-len(shape), len(shape)) if shape else 0
    uneven = bool(shape) and rng.random() < 0.5
    extent = shape[dim] if shape else 1
    factors = [rng.uniform(-2, 2) if op == "premul_sum" else None for _ in range(size)]
    shared, own = {}, [{} for _ in range(size)]

    def extents():
        choices = [0, 1, extent, extent + 1, rng.randint(0, 2 * extent)] if uneven else [extent]
        return [rng.choice(choices) for _ in range(size)]

    def values(along_dim=None):
        resized = list(shape)
        if along_dim is not None:
            resized = resized or [1]
            resized[dim] = along_dim
        return random_values(rng, tuple(resized), dtype, op)

    def cut(array, splits):
        return np.split(array, np.cumsum(splits)[:-1], dim)

    def join(pieces):
        return np.concatenate([raw(np.atleast_1d(piece)) for piece in pieces], dim).view(dtype)

    if collective in ("all_reduce", "reduce", "broadcast"):
        inputs = [values() for _ in range(size)]
        expected = [oracle.reduce(inputs, op, factors) if op else inputs[root]] * size
    elif collective == "all_to_all":
        sent = [extents() for _ in range(size)]
        inputs = [values(sum(row)) for row in sent]
        pieces = [cut(x, row) for x, row in zip(inputs, sent, strict=True)]
        expected = [join(column) for column in zip(*pieces, strict=True)]
        shared = {"dim": dim}
        for rank in range(size if uneven else 0):
            own[rank] = {"send_splits": sent[rank], "recv_splits": [row[rank] for row in sent]}
    else:
        splits = extents()
        shared = {"dim": dim, "splits": splits if uneven else None}
        if collective in ("all_gather", "gather"):
            inputs = [values(split if shape else None) for split in splits]
            expected = [join(inputs)] * size
        else:
            inputs = [values(sum(splits)) for _ in range(size)]
            expected = cut(oracle.reduce(inputs, op, factors) if op else inputs[root], splits)

    if collective in ("reduce", "broadcast", "gather", "scatter"):
        shared["root"] = root
    if collective in ("reduce", "gather"):
        expected = [result if rank == root else None for rank, result in enumerate(expected)]
    if op:
        own = [{"op": op, "factor": factor} for factor in factors]
    return Case(seed, collective, kind, inputs, [shared | mine for mine in own], expected)


def random_cases(size, number, *, kind=Numpy, most_bytes=2**16):
    """Every collective in turn, with random dtypes and with sizes round powers of two."""
    collectives = REDUCTIONS + MOVEMENTS
    for index in range(number):
        seed = f"random/{size}/{most_bytes}/{index}"
        rng = random.Random(f"choices/{seed}")
        collective = collectives[index % len(collectives)]
        reduces = collective in REDUCTIONS
        dtype = rng.choice([each for each in kind.dtypes if each in OPS or not reduces])
        op = rng.choice(OPS[dtype]) if reduces else None
        count = _near_power_of_two(rng, most_bytes // dtype.itemsize)
        yield make_case(seed, size, collective, dtype, count, op, kind)


def kernel_cases(size):
    """Every dtype with every op, on enough elements for whole vectors and a tail."""
    for dtype, ops in OPS.items():
        for op in ops:
            seed = f"kernel/{size}/{dtype}/{op}"
            rng = random.Random(f"choices/{seed}")
            yield make_case(seed, size, rng.choice(REDUCTIONS), dtype, rng.randint(300, 1500), op)


def boundary_cases(size, most_bytes):
    """Every collective just below, at and just above each power of two."""
    for collective in REDUCTIONS + MOVEMENTS:
        op = "sum" if collective in REDUCTIONS else None
        dtype = np.dtype(np.float32 if op else np.uint8)
        pieces = 1 if collective in ("all_reduce", "reduce", "broadcast") else size
        for power in range(2, (most_bytes // pieces).bit_length()):
            for step in (-1, 0, 1):
                count = 2**power // dtype.itemsize + step
                seed = f"boundary/{size}/{collective}/{power}/{step}"
                yield make_case(seed, size, collective, dtype, count, op)


def _start(comm, case):
    """Makes the call, in a manner that differs by rank. Returns the function that checks it."""
    rng = random.Random(f"{case.seed}/{comm.rank}")
    values, expected = case.inputs[comm.rank], case.expected[comm.rank]
    arguments = case.arguments[comm.rank]
    placing = rng.choice(["new", "apart", "apart", "in place", "overlapping"])
    source = random_layout(rng, values.shape, values.dtype, case.kind)
    target = None
    if expected is not None and placing != "new":
        in_place = placing == "in place" and expected.shape == values.shape
        target = source if in_place else random_layout(rng, expected.shape, values.dtype, case.kind)

    if target and placing != "apart":
        memories = [guarded_memory(source, target)]
    else:
        memories = [guarded_memory(layout) for layout in (source, target) if layout]
    source.fill(memories[0], values)
    snapshots = [memory.copy() for memory in memories]
    x = case.kind.wrap(source.view(memories[0]))
    out = x if target is source else target and case.kind.wrap(target.view(memories[-1]))
    receives_only = case.collective in ("broadcast", "scatter") and arguments["root"] != comm.rank
    if receives_only and target and rng.random() < 0.5:
        x = None
    async_op = rng.random() < 0.4
    returned = getattr(comm, case.collective)(x, **arguments, out=out, async_op=async_op)

    def verify():
        result = returned.wait() if async_op else returned
        if expected is None:
            assert result is None
        else:
            assert out is None or result is out
            actual = case.kind.unwrap(result, values.dtype)
            assert_same_bits(actual, expected, any_nan=case.collective in REDUCTIONS)
        if target:
            target.fill(snapshots[-1], target.view(memories[-1]))
        for memory, snapshot in zip(memories, snapshots, strict=True):
            assert memory.tobytes() == snapshot.tobytes(), "bytes outside the output have changed"

    return verify, f"{case.collective} {arguments} {placing} {async_op=} x={source} out={target}"


def check(comm, cases, in_flight=3):
    """Every rank of `comm` calls this with the same cases."""
    for first in range(0, len(cases), in_flight):
        started = []
        try:
            for case in cases[first : first + in_flight]:
                described = case.seed
                started.append((case.seed, *_start(comm, case)))
            for seed, verify, manner in started:
                described = f"{seed}: {manner}"
                verify()
        except Exception as error:
            raise AssertionError(f"case {described}") from error
