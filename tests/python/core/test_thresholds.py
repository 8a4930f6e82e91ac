"""Every algorithm, on both sides of each size at which the choice changes.

The tests find those sizes by asking which algorithm ran, so retuning does not weaken them.
"""

import functools
import os
import random
from pathlib import Path

import numpy as np
import pytest

import cases
import closeranks as cr
from closeranks import _native
from oracle import OPS
from ranks import run_joined, run_ranks

COLLECTIVES = cases.REDUCTIONS + cases.MOVEMENTS
MOST_ELEMENTS = 2**18
# Slots, lanes and cache lines have these sizes, with one to three threads.
ROUND_SIZES = [2**power for power in range(4, 18)] + [3 * 2**16, 3 * 2**17]

# Each collective's algorithms, in the order of growing sizes.
ON_ONE_HOST = {
    "all_reduce": ["shm_one_shot", "shm_two_shot"],
    "reduce": ["shm_one_shot", "shm_two_shot"],
    "reduce_scatter": ["shm_reduce_scatter"],
    "broadcast": ["shm_broadcast"],
    "all_gather": ["shm_all_gather"],
    "gather": ["shm_all_gather"],
    "scatter": ["shm_all_to_all"],
    "all_to_all": ["shm_all_to_all"],
}
ON_THREE_HOSTS = {
    "all_reduce": ["bruck_inline", "hierarchical_all_reduce"],
    "reduce": ["bruck_inline", "hierarchical_reduce"],
    "reduce_scatter": ["bruck_inline", "hierarchical_reduce_scatter"],
    "broadcast": ["bruck_inline", "tree_broadcast", "chain_broadcast"],
    "all_gather": ["bruck_inline", "hierarchical_all_gather"],
    "gather": ["bruck_inline", "direct_all_to_all"],
    "scatter": ["bruck_inline", "direct_all_to_all"],
    "all_to_all": ["bruck_inline", "direct_all_to_all"],
}
# These take a wire format, and can take the fast path.
COMMONEST = ["all_reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all"]


def run_checked(comm, collective, count, *, wire=None, blocking=False):
    """Checks a call with `count` elements in each array or piece, and names its algorithm."""
    pieces = comm.size if collective in ("reduce_scatter", "scatter", "all_to_all") else 1
    # Whole numbers, whose sums are exact in any order.
    inputs = np.arange(comm.size * pieces * count, dtype=np.float32).reshape(comm.size, -1)
    own = slice(comm.rank * count, (comm.rank + 1) * count)
    root = comm.size - 1
    expected = {
        "all_reduce": lambda: inputs.sum(0),
        "reduce": lambda: inputs.sum(0) if comm.rank == root else None,
        "reduce_scatter": lambda: inputs[:, own].sum(0),
        "broadcast": lambda: inputs[root],
        "all_gather": inputs.ravel,
        "gather": lambda: inputs.ravel() if comm.rank == root else None,
        "scatter": lambda: inputs[root, own],
        "all_to_all": lambda: inputs[:, own].ravel(),
    }[collective]()
    options = {"wire": wire} if wire else {}
    if collective in ("reduce", "broadcast", "gather", "scatter"):
        options["root"] = root
    result = getattr(comm, collective)(inputs[comm.rank], **options, async_op=not blocking)
    result = result if blocking else result.wait()
    if expected is None:
        assert result is None
    else:
        np.testing.assert_allclose(result, expected, rtol=0, atol=inputs.max() / 32 if wire else 0)
    return _native.last_algorithm(comm)


def first_counts(algorithm_at):
    """Bisects, and so runs both sides of each switch. Gives each algorithm's smallest count."""
    algorithm_at = functools.cache(algorithm_at)

    def switches(low, high):
        if algorithm_at(low) == algorithm_at(high):
            return {}
        if high == low + 1:
            return {algorithm_at(high): high}
        middle = (low + high) // 2
        return switches(low, middle) | switches(middle, high)

    return {algorithm_at(1): 1} | switches(1, MOST_ELEMENTS)


def path_taken(comm, collective, count):
    """A rank whose peers are late leaves the fast path, so this asks all ranks, several times."""
    for _ in range(8):
        fast = run_checked(comm, collective, count, blocking=True) == "fast_path"
        if comm.all_reduce(np.array([fast], np.int32))[0]:
            return "fast"
        # The fast path is for small calls, and large ones would make the test slow.
        if count > MOST_ELEMENTS // 8:
            break
    return "slow"


@functools.cache
def survey(size, transport):
    """The first counts by collective: of plain calls, with a wire format, and of the two paths."""

    def body(comm):
        def of_each(collectives, run, **options):
            return {
                name: first_counts(functools.partial(run, comm, name, **options))
                for name in collectives
            }

        comm.barrier(async_op=True).wait()
        return {
            "barrier": _native.last_algorithm(comm),
            "plain": of_each(COLLECTIVES, run_checked),
            "wire": of_each(COMMONEST, run_checked, wire="int8"),
            "paths": of_each(COMMONEST, path_taken),
        }

    found = run_joined(size, body, env={"CLOSERANKS_TRANSPORT": transport}, timeout=120)
    assert found == [found[0]] * size
    return found[0]


@pytest.mark.parametrize(
    ("size", "transport", "expected"),
    [(2, "auto", ON_ONE_HOST), (3, "auto", ON_ONE_HOST), (3, "tcp", ON_THREE_HOSTS)],
)
def test_each_algorithm_is_right_on_both_sides_of_its_thresholds(size, transport, expected):
    found = survey(size, transport)
    one_host = transport == "auto"
    assert found["barrier"] == ("shm_barrier" if one_host else "bruck_barrier")
    assert {name: list(counts) for name, counts in found["plain"].items()} == expected
    for name in COMMONEST:
        chain = ["compressed_chain_broadcast"] if name == "broadcast" and not one_host else []
        assert list(found["wire"][name]) == [f"compressed_{name}", *chain]
        assert list(found["paths"][name]) == (["fast", "slow"] if one_host else ["slow"])


def test_a_call_that_fails_its_check_has_no_algorithm():
    def body(comm):
        with pytest.raises(cr.Mismatch):
            comm.all_reduce(np.ones(comm.rank + 1))
        assert _native.last_algorithm(comm) == "none"

    run_joined(2, body)


def edges(size):
    """In bytes, of a rank's piece or of the whole array."""
    found = survey(size, "auto")
    by_collective = [*found["plain"].values(), *found["paths"].values()]
    switches = {4 * (count - 1) for counts in by_collective for count in counts.values()}
    return sorted((switches - {0}) | set(ROUND_SIZES))


def case_near(seed, size, collective, nbytes):
    rng = random.Random(f"choices/{seed}")
    dtype = rng.choice(list(OPS))
    op = rng.choice(OPS[dtype]) if collective in cases.REDUCTIONS else None
    count = max(nbytes // dtype.itemsize + rng.choice([-1, 0, 0, 1]), 0)
    return cases.make_case(seed, size, collective, dtype, count, op)


def small_cases(seed, size, number):
    rng = random.Random(seed)
    for index in range(number):
        nbytes = rng.choice(edges(size)) // rng.choice([1, size])
        yield case_near(f"{seed}/{index}", size, rng.choice(COLLECTIVES), nbytes)


def large_cases(seed, size):
    for collective in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all"):
        pieces = 1 if collective == "all_reduce" else size
        op = "sum" if collective in cases.REDUCTIONS else None
        count = (2**23 + 2**16) // pieces // 8
        yield cases.make_case(f"{seed}/{collective}", size, collective, np.dtype("f8"), count, op)


def disagree(comm, rng):
    """Each rank's own call is sound, and may take another algorithm than its peers'."""
    collective = rng.choice(["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
    usual, odd = rng.sample(ROUND_SIZES, 2)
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
        # Otherwise the large cases have become too small for the copy threads.
        names = [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]
        assert ("cr-copy" in names) == (threads[rank] != "1")

    run_ranks(len(threads), body, timeout=120)


# Two ranks trade their slots from step to step, so a call can go wrong because of the one before.
# The first rank's threads decide the size of the slots.
@pytest.mark.parametrize(("threads", "elastic"), [("13", False), ("33", True), ("313", False)])
def test_a_mix_of_calls_round_the_thresholds(threads, elastic):
    seed, size = f"thresholds/{threads}", len(threads)
    mix_on(threads, [*small_cases(seed, size, 120), *large_cases(seed, size)], seed, elastic)
