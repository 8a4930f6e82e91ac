"""Ascend's elastic table, and the barrier that takes one."""

import os
import signal
import time

import numpy as np
import pytest

import closeranks as cr
from clusters import layout
from ranks import FOREVER, FORK, interrupt_once_asleep, run_joined

ELASTIC = {"CLOSERANKS_ELASTIC": "1"}
# Eight ranks, two of them for shared experts, and twelve experts; rank 3 is lost.
WITHOUT_RANK_3 = [1, 7, 2, 10, 0, 1, 2, -1, 3, 4, 5, 6, 0, 1, 2, 4, 5, 6, 7, -1]


def expected_table(out):
    left = [rank for rank in range(8) if rank not in out]
    new_ranks = [left.index(rank) if rank in left else -1 for rank in range(8)]
    return [int(bool(out)), len(left), 2, 2 * (len(left) - 2), *new_ranks, *left, *[-1] * len(out)]


def check_that_it_waits(comm, table, left, arrivals):
    """In each round a different rank comes last, and nobody may pass before it."""
    me = comm.members[comm.rank]
    for round, last in enumerate(left, start=1):
        if me == last:
            time.sleep(0.01)
        arrivals[me] = round
        comm.barrier(timeout=20, elastic_info=table)
        assert min(arrivals[rank] for rank in left) >= round


@pytest.mark.parametrize("hosts", ["a", "aaabbbcc"])
@pytest.mark.parametrize("fate", ["idle", "dead"])
@pytest.mark.parametrize("out", [[], [3], [0, 3, 6]], ids=str)
def test_only_the_ranks_in_the_table_meet(out, fate, hosts):
    left = [rank for rank in range(8) if rank not in out]

    def body(comm):
        table = comm.elastic_info(12, 2, exclude=out)
        assert table.dtype == np.int32 and table.tolist() == expected_table(out)
        if comm.rank in out:
            if fate == "dead":
                os.kill(os.getpid(), signal.SIGKILL)
            return finished.wait(20)
        if fate == "dead" and out:
            with pytest.raises(cr.RankFailure):
                comm.barrier()
        check_that_it_waits(comm, table, left, arrivals)
        finished.set()
        return True

    arrivals, finished = FORK.RawArray("i", 8), FORK.Event()
    with layout(hosts):
        results = run_joined(8, body, env=ELASTIC, may_die=out)
    assert all(results[rank] is True for rank in left)


def test_the_table_of_a_shrunk_communicator_keeps_the_original_ranks():
    def body(comm):
        whole = comm.elastic_info(12, 2)
        if comm.rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(cr.RankFailure) as caught:
            comm.barrier(elastic_info=whole)
        assert caught.value.members == [3]
        comm = comm.shrink()
        with pytest.raises(ValueError, match="original rank 3, which is a member no more"):
            comm.barrier(elastic_info=whole)
        table = comm.elastic_info(num_experts=12, shared_expert_ranks=2)
        check_that_it_waits(comm, table, comm.members, arrivals)
        return table.tolist()

    arrivals = FORK.RawArray("i", 8)
    results = run_joined(8, body, env=ELASTIC, may_die=[3])
    assert results[:3] + results[4:] == [WITHOUT_RANK_3] * 7


def test_a_split_communicator_numbers_its_own_ranks():
    def body(world):
        odd = world.split(world.rank % 2)
        if world.rank % 2 == 0:
            return None
        table = odd.elastic_info(exclude=[3])
        if world.rank != 3:
            odd.barrier(elastic_info=table.tolist())
        return table.tolist()

    assert run_joined(6, body)[1::2] == [[1, 2, 0, 0, 0, -1, 1, 0, 2, -1]] * 3


def test_each_table_counts_its_own_calls():
    def body(comm):
        tables = {out: comm.elastic_info(exclude=[out]) for out in range(3)}
        for out, calls in enumerate([1, 2, 5]):
            for _ in range(calls if out != comm.rank else 0):
                comm.barrier(elastic_info=tables[out])
        pending = [
            comm.barrier(elastic_info=tables[out], async_op=True)
            for out in range(3)
            if out != comm.rank
        ]
        total = comm.all_reduce(np.array([comm.rank + 1]))
        return [work.wait() for work in pending], total.tolist()

    assert run_joined(3, body) == [([None, None], [6])] * 3


def test_an_array_passes_through_unchanged():
    def body(comm):
        x = np.arange(4) + comm.rank
        assert comm.barrier(through=x) is x
        assert comm.barrier(elastic_info=comm.elastic_info(), through=x) is x
        assert comm.barrier(elastic_info=comm.elastic_info(), through=x, async_op=True).wait() is x
        return x.tolist()

    assert run_joined(2, body) == [[0, 1, 2, 3], [1, 2, 3, 4]]


@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_timeout_names_all_who_are_missing_and_breaks_only_that_table(calls_before):
    def body(comm):
        table = comm.elastic_info(exclude=[1])
        named = None
        for _ in range(calls_before if comm.rank != 1 else 0):
            comm.barrier(elastic_info=table)
        if comm.rank in (2, 4):
            with pytest.raises(cr.Timeout) as caught:
                comm.barrier(timeout=0.3, elastic_info=table)
            named = caught.value.members
        comm.barrier()
        if comm.rank != 1:
            with pytest.raises(cr.Timeout):
                comm.barrier(elastic_info=table)
        comm.barrier()
        return named

    assert run_joined(5, body, env=ELASTIC) == [None, None, [0, 3], None, [0, 3]]


@pytest.mark.parametrize("hosts", ["a", "abc"])
@pytest.mark.parametrize("quitter", [0, 2])
def test_a_rank_that_is_interrupted_in_a_tables_first_barrier_tells_the_others(quitter, hosts):
    def body(comm):
        table = comm.elastic_info()
        if comm.rank == quitter:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            interrupt_once_asleep()
            with pytest.raises(KeyboardInterrupt):
                comm.barrier(elastic_info=table)
        comm.barrier()
        with pytest.raises(cr.Error, match=f"rank {quitter} was interrupted") as caught:
            comm.barrier(timeout=FOREVER, elastic_info=table)
        assert caught.value.members == [quitter]
        comm.barrier()

    with layout(hosts):
        run_joined(3, body, env=ELASTIC)


@pytest.mark.parametrize("quitter", [0, 2])
def test_a_rank_that_closes_in_a_tables_first_barrier_tells_the_others(quitter):
    def body(world):
        comm = world.split(0)
        table = comm.elastic_info()
        if world.rank == quitter:
            signal.signal(signal.SIGINT, lambda *_: comm.close())
            interrupt_once_asleep()
            with pytest.raises(cr.Error, match="is closed"):
                comm.barrier(elastic_info=table)
        world.barrier()
        if world.rank != quitter:
            with pytest.raises(cr.Error, match=f"rank {quitter} failed .* is closed"):
                comm.barrier(timeout=FOREVER, elastic_info=table)
        world.barrier()

    run_joined(3, body)


def test_tables_that_differ_time_out():
    def body(comm):
        if comm.rank == 2:
            return comm.barrier()
        with pytest.raises(cr.Timeout, match="the same elastic_info") as caught:
            comm.barrier(0.2, elastic_info=comm.elastic_info(3 + 3 * comm.rank, exclude=[2]))
        comm.barrier()
        return caught.value.members

    assert run_joined(3, body) == [[1], [0], None]


def test_bad_tables_are_explained():
    def body(comm):
        for table, message in [
            ([1, 2, 0, 0, 0, 1, 0], "has 7 entries, but needs 8"),
            ([2, 2, 0, 0, 0, 1, 0, 1], r"elastic_info\[0\], the flag, is 2"),
            ([1, 3, 0, 0, 0, 1, 0, 1], "the number of ranks, is 3, but must be from 1 to 2"),
            ([1, 2, 3, 0, 0, 1, 0, 1], "shared-expert ranks, is 3"),
            ([1, 2, 0, 0, 0, 2, 0, 1], r"elastic_info\[5\], a new rank, is 2"),
            ([1, 2, 0, 0, 0, 1, -1, 1], r"elastic_info\[6\], an original rank, is -1"),
            ([1, 2, 0, 0, 0, 1, 1, 0], "not inverse"),
            ([1, 2, 0, 0, 0, -1, 0, 1], "not inverse"),
            (comm.elastic_info(exclude=[comm.rank]), "leaves out this rank"),
        ]:
            with pytest.raises(ValueError, match=message):
                comm.barrier(elastic_info=table)
        with pytest.raises(TypeError, match="each entry of elastic_info must be an integer"):
            comm.barrier(elastic_info=np.zeros(8))
        for arguments, exclude, message in [
            ((3,), [], "3 experts do not divide among the 2"),
            ((2, 1), [1], "needs one more than its 1 shared"),
            ((), [5], "5 is not among the members"),
        ]:
            with pytest.raises(ValueError, match=message):
                comm.elastic_info(*arguments, exclude=exclude)
        # With the flag at 0 the rest is ignored.
        comm.barrier(elastic_info=[0] + [comm.rank + 9] * 7)

    run_joined(2, body)
