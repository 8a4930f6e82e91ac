"""The oracle's bits on every transport and placement."""

import socket

import ml_dtypes
import numpy as np
import pytest

import cases
from clusters import layout
from ranks import run_joined

LAYOUTS = [
    ("aa", "tcp"),
    ("aaaaa", "tcp"),
    ("aaa", "ucx"),
    ("aabb", "shm+ucx"),
    ("aabb", "auto"),
    ("aaab", "auto"),
    ("abab", "auto"),
    ("abbcacd", "auto"),
]


def large_cases(size, seed):
    """Every collective at sizes that do not ride on the check, with narrow and wide sums."""
    dtypes = [np.dtype(each) for each in (np.float32, ml_dtypes.bfloat16, np.float64)]
    for index, collective in enumerate(cases.REDUCTIONS + cases.MOVEMENTS):
        reduces = collective in cases.REDUCTIONS
        pieces = 1 if collective in ("all_reduce", "reduce", "broadcast") else size
        for turn, piece_bytes in enumerate([70_000, 300_000, 2_500_000 // pieces]):
            for dtype in dtypes[: 2 + turn % 2] if reduces else dtypes[index % 3 :][:1]:
                op = ("sum", "avg", "sum")[turn] if reduces else None
                name = f"{seed}/{collective}/{piece_bytes}/{dtype}"
                count = piece_bytes // dtype.itemsize + 5
                yield cases.make_case(name, size, collective, dtype, count, op)


@pytest.mark.parametrize(("letters", "transport"), LAYOUTS)
def test_the_same_bits_as_on_one_host(letters, transport):
    size = len(letters)
    listed = [
        *cases.random_cases(size, 160, most_bytes=2**16),
        *cases.kernel_cases(size),
        *cases.boundary_cases(size, 2**17),
        *large_cases(size, letters),
    ]
    with layout(letters, transport):
        run_joined(size, lambda comm: cases.check(comm, listed), timeout=120)


def test_128_ranks_on_8_hosts():
    dtype = np.dtype(np.float32)
    listed = [
        cases.make_case(f"128/{count}", 128, collective, dtype, count, "sum")
        for collective, count in [("all_reduce", 7), ("all_reduce", 40_000), ("reduce_scatter", 9)]
    ]

    def body(comm):
        cases.check(comm, listed)
        return comm.node, comm.local_rank

    with layout(sorted("abcdefgh" * 16)):
        assert run_joined(128, body, timeout=120) == [divmod(rank, 16) for rank in range(128)]


def whereabouts(comm):
    return comm.node, comm.nodes, comm.local_rank, comm.local_size


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_ranks_know_where_they_are_whatever_the_hostname_and_the_launcher_say(transport):
    def body(comm):
        child = comm.split(comm.rank // 3, -comm.rank)
        return socket.gethostname(), whereabouts(comm), whereabouts(child)

    with layout("babbc", transport):
        found = run_joined(5, body, env={"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"})
    names, places, in_children = zip(*found, strict=True)
    assert len(set(names)) == 1
    assert places == ((0, 3, 0, 3), (1, 3, 0, 1), (0, 3, 1, 3), (0, 3, 2, 3), (2, 3, 0, 1))
    assert in_children == ((0, 2, 1, 2), (1, 2, 0, 1), (0, 2, 0, 2), (1, 2, 0, 1), (0, 2, 0, 1))


def test_groups_within_and_across_hosts_work_side_by_side():
    listed = list(cases.random_cases(3, 32, most_bytes=2**17))

    def body(comm):
        within, across = comm.split(comm.rank // 3), comm.split(comm.rank % 2, -comm.rank)
        assert (within.nodes, across.nodes) == (1, 2)
        pending = comm.all_reduce(np.ones(2**18), async_op=True)
        cases.check(across, listed)
        cases.check(within, listed)
        assert (pending.wait() == 6).all()

    with layout("aaabbb"):
        run_joined(6, body)
