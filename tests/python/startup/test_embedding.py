"""Joining through a host program's all-gather, with no launcher, store or variable."""

import contextlib
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import closeranks as cr
from clusters import layout
from ranks import FORK, run_ranks


class Host:
    """An all-gather through a queue from each rank to each rank."""

    def __init__(self, size):
        self.queues = [[FORK.SimpleQueue() for _ in range(size)] for _ in range(size)]

    def all_gather_of(self, rank):
        def all_gather(data):
            for inboxes in self.queues:
                inboxes[rank].put(data)
            return [inbox.get() for inbox in self.queues[rank]]

        return all_gather

    def arguments(self, rank):
        return {"rank": rank, "size": len(self.queues), "all_gather": self.all_gather_of(rank)}


def check_sum(comm):
    values = np.arange(1000)
    assert (comm.all_reduce(values * (comm.rank + 1)) == values * 6).all()


@pytest.mark.parametrize("letters", ["aaa", "aba"])
def test_joins_in_the_programs_order_whatever_the_launcher_says(letters):
    host = Host(3)

    def body(process):
        rank = 2 - process
        all_gather = host.all_gather_of(rank)

        def flat(data):
            calls.append(len(data))
            return bytearray().join(all_gather(data))

        with cr.init(rank=rank, size=3, all_gather=all_gather, elastic=True) as comm:
            assert (comm.rank, comm.elastic, comm.nodes) == (rank, True, len(set(letters)))
            check_sum(comm)
            os.environ.clear()
            calls = []
            check_sum(cr.init(rank=rank, size=3, all_gather=flat))
            assert calls == [2048] * 2
            comm.barrier()

    with layout(letters) if "b" in letters else contextlib.nullcontext():
        run_ranks(3, body)


def test_a_failure_of_one_rank_reaches_all_and_they_can_try_again():
    host = Host(3)

    def body(rank):
        def fails(match, variables=(), **arguments):
            os.environ.update(variables if rank == 1 else {})
            with pytest.raises((cr.Error, ValueError), match=match):
                cr.init(**host.arguments(rank) | (arguments if rank == 1 else {}))
            for name in variables:
                os.environ.pop(name, None)

        fails("elastic", elastic=True)
        fails("entry 1 .* order of the ranks|entry 0", rank=0)
        fails("expects 4 ranks|has 3 of 4 entries", size=4)
        fails("another CLOSERANKS_TRANSPORT", {"CLOSERANKS_TRANSPORT": "tcp"})
        fails("'pigeon'", {"CLOSERANKS_TRANSPORT": "pigeon"})
        os.environ["CLOSERANKS_TRANSPORT"] = "tcp"
        fails("CLOSERANKS_INTERFACE", {"CLOSERANKS_INTERFACE": "nothing0"})
        check_sum(comm := cr.init(**host.arguments(rank)))
        comm.close()

    run_ranks(3, body)


def test_a_rank_that_is_left_alone_in_init_is_not_evicted():
    host = Host(3)

    def body(rank):
        os.environ.update(CLOSERANKS_TRANSPORT="tcp", CLOSERANKS_HEARTBEAT="1")
        gather = host.all_gather_of(rank)
        rounds = itertools.count(1)

        def all_gather(data):
            entries = gather(data)
            if next(rounds) == 2 and rank != 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return entries

        with pytest.raises(cr.RankFailure, match="init failed: rank") as failure:
            cr.init(rank=rank, size=3, all_gather=all_gather, elastic=True)
        assert failure.value.members
        assert 2 not in failure.value.members

    run_ranks(3, body, may_die={0, 1})


def test_neighbours_with_different_secrets_are_told_so():
    host = Host(2)

    def body(rank):
        os.environ["CLOSERANKS_JOB"] = f"secret {rank}"
        with pytest.raises(cr.Error, match="another CLOSERANKS_JOB"):
            cr.init(**host.arguments(rank))

    run_ranks(2, body)


def test_a_wrong_callback_or_argument_is_named():
    def interrupted(_):
        raise KeyboardInterrupt

    def body(_):
        first = []
        for all_gather, kind, text in [
            (None, TypeError, "together"),
            (3, TypeError, "callable"),
            (lambda _: 1 / 0, ZeroDivisionError, "division"),
            (interrupted, KeyboardInterrupt, None),
            (lambda _: None, TypeError, "is NoneType, not a list"),
            (lambda _: [], ValueError, "0 of 1 entries"),
            (itertools.repeat, ValueError, "more entries"),
            (lambda data: [data.hex()], TypeError, "entry 0 .* is str"),
            (lambda data: [data[1:]], ValueError, "2047 bytes, not 2048"),
            (lambda data: data * 2, ValueError, "4096 bytes, not 2048"),
            (lambda data: [data[::-1]], cr.Error, "not what rank 0 passed"),
            (lambda data: first.append(data) or first[:1], cr.Error, "not what rank 0 passed"),
        ]:
            with pytest.raises(kind, match=text):
                cr.init(rank=0, size=1, all_gather=all_gather)
        for rank, size in [(1, 1), (-1, 1), (0, 0), (0, 2**30)]:
            with pytest.raises(ValueError, match=f"rank is {rank}|size is {size}"):
                cr.init(rank=rank, size=size, all_gather=pytest.fail)
        assert cr.init(rank=0, size=1, all_gather=lambda data: [data]).size == 1

        host = Host(2)
        with ThreadPoolExecutor(2) as threads:
            for init in [threads.submit(cr.init, **host.arguments(rank)) for rank in range(2)]:
                assert "is in the process of rank 0" in str(init.exception())

    run_ranks(1, body)
