"""Calls on both sides of each threshold of src/base/tuning.hpp, with mismatches among them.

Two ranks trade their slots from step to step, so a call can go wrong because of the one before.
"""

import os
import random

import numpy as np
import pytest

import cases
import closeranks as cr
from oracle import OPS
from ranks import run_ranks

KIB = 1024
COLLECTIVES = cases.REDUCTIONS + cases.MOVEMENTS
# Of a rank's piece or of the whole array. The last three are slots for one to three threads.
THRESHOLDS = [16, 32, 4 * KIB, 16 * KIB // 3 + 256, *(n * KIB for n in (16, 32, 64, 128, 192, 384))]
FOR_THREADS = 8192 * KIB


def case_near(seed, size, collective, nbytes):
    rng = random.Random(f"choices/{seed}")
    dtype = rng.choice(list(OPS))
    op = rng.choice(OPS[dtype]) if collective in cases.REDUCTIONS else None
    count = max(nbytes // dtype.itemsize + rng.choice([-1, 0, 0, 1]), 0)
    return cases.make_case(seed, size, collective, dtype, count, op)


def small_cases(seed, size, number):
    rng = random.Random(seed)
    for index in range(number):
        nbytes = rng.choice(THRESHOLDS) // rng.choice([1, size])
        yield case_near(f"{seed}/{index}", size, rng.choice(COLLECTIVES), nbytes)


def large_cases(seed, size):
    for collective in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all"):
        pieces = 1 if collective == "all_reduce" else size
        op = "sum" if collective in cases.REDUCTIONS else None
        count = (FOR_THREADS + 64 * KIB) // pieces // 8
        yield cases.make_case(f"{seed}/{collective}", size, collective, np.dtype("f8"), count, op)


def disagree(comm, rng):
    """Each rank's own call is sound, and may take another way than its peers'."""
    collective = rng.choice(["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
    usual, odd = rng.sample(THRESHOLDS, 2)
    count = (odd if comm.rank == rng.randrange(comm.size) else usual) // 4 * comm.size
    x = np.arange(count, dtype=np.float32)
    out = None if collective in ("all_gather", "reduce_scatter") else x
    with pytest.raises(cr.Mismatch, match="disagree"):
        getattr(comm, collective)(x, out=out)
    assert np.array_equal(x, np.arange(count, dtype=np.float32))


def mix_on(threads, listed, seed, elastic):
    def body(rank):
        os.environ["CLOSERANKS_THREADS"] = threads[rank]
        comm = cr.init(elastic=elastic)
        rng = random.Random(seed)
        for first in range(0, len(listed), 4):
            cases.check(comm, listed[first : first + 4])
            disagree(comm, rng)
            for _ in range(rng.randrange(3)):
                comm.barrier()

    run_ranks(len(threads), body, timeout=120)


# The first rank's threads decide the size of the slots.
@pytest.mark.parametrize(("threads", "elastic"), [("13", False), ("33", True), ("313", False)])
def test_a_mix_of_calls_round_the_thresholds(threads, elastic):
    seed, size = f"thresholds/{threads}", len(threads)
    mix_on(threads, [*small_cases(seed, size, 120), *large_cases(seed, size)], seed, elastic)
