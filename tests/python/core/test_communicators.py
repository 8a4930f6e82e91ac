"""Asynchronous calls, split, and many communicators at once."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cases
import closeranks as cr
from ranks import FORK, run_joined

pytestmark = pytest.mark.across_hosts("abab")

LARGE = 2**19


def test_calls_progress_without_being_polled():
    def body(comm):
        x, inbox = np.full(LARGE, comm.rank + 1.0), np.zeros(LARGE)
        if comm.rank == 0:
            reducing = comm.all_reduce(x, async_op=True)
            output = reducing.output
            works = reducing, comm.send(x, 1, async_op=True), comm.recv(inbox, 1, async_op=True)
            peer_finished.wait()
            assert reducing.wait() is output and (output == 3).all()
            for work in works:
                work.wait()
                assert work.done()
        else:
            comm.all_reduce(x)
            comm.recv(inbox, 0)
            comm.send(x, 0)
            peer_finished.set()
        assert (inbox == 2 - comm.rank).all()

    peer_finished = FORK.Event()
    run_joined(2, body, timeout=20)


def test_a_dropped_work_keeps_its_arrays_until_it_ends():
    def body(comm):
        x, out = np.full(LARGE, comm.rank + 1.0), np.zeros(LARGE)
        if comm.rank == 1:
            dropped.wait()
        comm.all_reduce(x, out=out, async_op=True)
        lent = weakref.ref(x)
        del x
        gc.collect()
        if comm.rank == 0:
            assert lent() is not None
            dropped.set()
        comm.barrier()
        assert (out == 3).all() and lent() is None

    dropped = FORK.Event()
    run_joined(2, body)


@pytest.mark.parametrize("keeps_work", [False, True])
def test_a_call_outlives_its_dropped_communicator(keeps_work):
    def body(comm):
        time.sleep(0.1 * comm.rank)
        child = comm.split(0)
        x = np.ones(LARGE)
        time.sleep(0.1 * comm.rank)
        work = child.all_reduce(x, out=x, async_op=True)
        del child
        if keeps_work or comm.rank == 1:
            work.wait()
            assert (x == 2).all()
        del work
        comm.barrier()

    run_joined(2, body)


def test_a_long_queue_may_be_awaited_in_any_order_and_by_several_threads():
    def body(comm):
        works = [comm.all_reduce(np.full(i * 20, i), async_op=True) for i in range(500)]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(cr.Work.wait, works[::-1] + works))
        assert all((result == 3 * i).all() for i, result in enumerate(results[500:]))

    run_joined(3, body)


def test_close_finishes_pending_collectives():
    def body(comm):
        with comm as entered:
            assert entered is comm
            time.sleep(0.1 * comm.rank)
            work = comm.all_reduce(np.ones(LARGE), async_op=True)
        assert work.done() and (work.wait() == 2).all()

    run_joined(2, body)


def test_close_from_another_thread_ends_a_receive():
    def body(comm):
        with ThreadPoolExecutor(1) as pool:
            receiving = pool.submit(comm.recv, np.ones(1), 1 - comm.rank)
            time.sleep(0.1)
            comm.close()
            with pytest.raises(cr.Error, match="closed"):
                receiving.result()

    run_joined(2, body, timeout=20)


def test_split_orders_by_key_then_rank_and_keeps_the_ids():
    colors = [7, -1, 7, None, -1, 7]
    keys = [5, 0, -2, 0, 0, 5]
    groups = {7: [2, 0, 5], -1: [1, 4]}

    def body(comm):
        assert (comm.members, comm.epoch) == (list(range(6)), 0)
        child = comm.split(colors[comm.rank], keys[comm.rank])
        if colors[comm.rank] is None:
            assert child is None
        else:
            members = groups[colors[comm.rank]]
            assert (child.members, child.size) == (members, len(members))
            assert child.rank == members.index(comm.rank)
            assert child.all_gather(np.array([comm.rank])).tolist() == members
            assert child.split(0, -child.rank).members == members[::-1]
        assert comm.split(None) is None
        assert comm.split(comm.rank).members == [comm.rank]

    run_joined(6, body)


def test_a_child_outlives_its_parent():
    def body(comm):
        child = comm.split(0)
        comm.close()
        assert child.all_reduce(np.ones(1)) == 3

    run_joined(3, body)


def test_communicators_have_orders_of_their_own():
    def body(comm):
        children = list(enumerate(comm.split(0) for _ in range(100)))
        order = children if comm.rank == 0 else children[::-1]
        works = {i: child.all_reduce(np.full(5000, i), async_op=True) for i, child in order}
        assert all((work.wait() == 2 * i).all() for i, work in works.items())

    run_joined(2, body)


def test_each_thread_drives_a_communicator_and_splits_it():
    listed = list(cases.random_cases(3, 48, most_bytes=2**17))

    def drive(comm):
        for start in range(0, len(listed), 16):
            with comm.split(0, -comm.rank) as child:
                cases.check(child, listed[start : start + 16])

    def body(comm):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(drive, [comm.split(0) for _ in range(6)]))

    run_joined(3, body)


def test_threads_share_a_communicator_by_tag():
    def body(comm):
        def converse(tag):
            for turn in range(100):
                x = np.full((10, 5000)[turn % 2], 1000 * tag + turn)
                if comm.rank == turn % 3 % 2:
                    comm.send(x, 1 - comm.rank, tag)
                else:
                    inbox = np.empty_like(x)
                    comm.recv(inbox, 1 - comm.rank, tag)
                    assert (inbox == x).all()

        with ThreadPoolExecutor(4) as pool:
            conversations = pool.map(converse, range(4))
            for turn in range(100):
                assert comm.all_reduce(np.array(turn)) == 2 * turn
            list(conversations)

    run_joined(2, body)
