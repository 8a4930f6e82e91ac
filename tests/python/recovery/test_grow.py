"""grow(), with newcomers that find the job through init()."""

import contextlib
import os
import signal
import time

import numpy as np
import pytest

import closeranks as cr
from clusters import layout
from growing import LIMIT, run_growing
from launching import has_died, wait_until
from ranks import FORK, run_ranks, signal_self_soon

STATE = np.arange(70_000) * 3 + 1


def work_together(comm, state=None):
    """Checks the communicator against plain arithmetic, and returns its members."""
    received = comm.broadcast(np.zeros_like(STATE) if state is None else state.copy(), root=0)
    assert np.array_equal(received, STATE)
    member = comm.members[comm.rank]
    assert comm.all_gather(np.array([member])).tolist() == comm.members
    assert np.array_equal(comm.all_reduce(received * member), STATE * sum(comm.members))
    assert comm.elastic
    assert comm.epoch > 0
    return comm.members


def join_and_work(_index):
    return work_together(cr.init(timeout=LIMIT))


def lose(comm, victim):
    comm.barrier()
    if comm.members[comm.rank] == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(cr.RankFailure):
        comm.barrier()
    return comm.shrink()


@pytest.mark.parametrize(("founders", "newcomers"), [(1, 1), (2, 1), (3, 5)])
def test_appends_extra_ranks(founders, newcomers):
    def founder(comm):
        grown = comm.grow(newcomers)
        assert grown.rank == comm.rank
        with pytest.raises(cr.Error, match="closed"):
            comm.barrier()
        return work_together(grown, STATE)

    everyone = list(range(founders + newcomers))
    assert run_growing(founders, newcomers, founder, join_and_work) == [everyone] * len(everyone)


@pytest.mark.parametrize("victim", [0, 2])
def test_replaces_a_dead_rank_under_a_new_id(victim):
    def founder(comm):
        return work_together(lose(comm, victim).grow(1), STATE)

    results = run_growing(3, 1, founder, join_and_work, may_die=[victim])
    del results[victim]
    assert results == [[member for member in range(4) if member != victim]] * 3


def test_newcomers_admit_others_once_every_founder_has_died():
    turns = [FORK.Semaphore(0) for _ in range(3)]
    turns[0].release()

    def founder(comm):
        lose(comm.grow(1), 0)

    def newcomer(index):
        assert turns[index].acquire(timeout=LIMIT)
        comm = cr.init(timeout=LIMIT)
        if index == 0:
            comm = lose(comm, 0)
            turns[1].release()
            comm = comm.grow(1)
        if index <= 1:
            comm = lose(comm, 2)
            turns[2].release()
            return work_together(comm.grow(1), STATE)
        return work_together(comm)

    results = run_growing(1, 3, founder, newcomer, may_die=[0, 2])
    assert results[1] == results[3] == [1, 3]


def test_grows_past_a_frozen_rank_that_holds_the_door():
    def founder(comm):
        assert comm.grow() is comm
        pid = comm.broadcast(np.array([os.getpid()]), root=0)[0]
        if comm.rank == 0:
            os.kill(pid, signal.SIGSTOP)
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        frozen.release()
        grown = comm.shrink().grow(1)
        members = work_together(grown, STATE)
        if grown.rank == 0:
            os.kill(pid, signal.SIGKILL)
        return members

    def newcomer(index):
        assert frozen.acquire(timeout=LIMIT)
        return join_and_work(index)

    frozen = FORK.Semaphore(0)
    results = run_growing(3, 1, founder, newcomer, may_die=[0], env={"CLOSERANKS_HEARTBEAT": "0.6"})
    assert results[1:] == [[1, 2, 3]] * 3


def test_too_few_newcomers_time_out_and_harm_nobody():
    def founder(comm):
        with pytest.raises(cr.Timeout):
            comm.grow(2, timeout=0.3)
        assert comm.all_reduce(np.array([comm.rank + 5]))[0] == 11
        return work_together(comm.grow(1), STATE)

    assert run_growing(2, 1, founder, join_and_work) == [[0, 1, 2]] * 3


def test_a_wrong_secret_is_not_admitted():
    gave_up = FORK.Event()

    def founder(comm):
        while not comm.agree(gave_up.is_set()):
            assert comm.grow() is comm
            time.sleep(0.01)
        return comm.members

    def newcomer(_index):
        os.environ["CLOSERANKS_JOB"] += "x"
        with pytest.raises(cr.Timeout, match="CLOSERANKS_JOB"):
            cr.init(timeout=0.3)
        gave_up.set()

    assert run_growing(2, 1, founder, newcomer)[:2] == [[0, 1]] * 2


@pytest.mark.parametrize("way", ["socket", "network", "directory"])
@pytest.mark.parametrize("ending", ["dies", "gives up"])
def test_a_newcomer_that_has_left_is_not_admitted(ending, way, tmp_path):
    door_is_open, has_left, done = FORK.Event(), FORK.Event(), FORK.Event()
    pid = FORK.RawValue("i", 0)

    def founder(comm):
        assert comm.grow() is comm
        comm.barrier()
        door_is_open.set()
        assert has_left.wait(LIMIT)
        members = work_together(comm.grow(1), STATE)
        done.set()
        return members

    def newcomer(index):
        assert door_is_open.wait(LIMIT)
        if index == 1:
            wait_until(lambda: has_died(pid.value) if ending == "dies" else pid.value)
            has_left.set()
            return join_and_work(index)
        if ending == "dies":
            pid.value = os.getpid()
            signal_self_soon(signal.SIGKILL, 0.2)
        with pytest.raises(cr.Timeout):
            cr.init(timeout=LIMIT if ending == "dies" else 0.2)
        pid.value = os.getpid()
        return done.wait(LIMIT)

    env = {"CLOSERANKS_STORE": f"file://{tmp_path}"} if way == "directory" else {}
    with layout("aabb") if way == "network" else contextlib.nullcontext() as hosts:
        results = run_growing(2, 2, founder, newcomer, hosts=hosts, may_die=[2], env=env)
    assert results[0] == results[1] == results[3]
    assert results[0][:2] == [0, 1]
    assert len(results[0]) == 3
    assert not list(tmp_path.glob("*knock*"))


def test_a_newcomer_that_dies_while_grow_waits_for_more_does_not_count():
    def founder(comm):
        return work_together(comm.grow(2), STATE)

    def newcomer(index):
        if index == 0:
            pid.value = os.getpid()
            signal_self_soon(signal.SIGKILL, 0.2)
        else:
            wait_until(lambda: has_died(pid.value))
            time.sleep(0.15 * (index - 1))
        return join_and_work(index)

    pid = FORK.RawValue("i", 0)
    results = run_growing(2, 3, founder, newcomer, may_die=[2])
    assert results[:2] == results[3:] == [[0, 1, 2, 3]] * 2


def test_a_split_communicator_cannot_grow():
    def founder(comm):
        part = comm.split(0, comm.rank)
        with pytest.raises(ValueError, match="whole job"):
            part.grow()
        return int(part.all_reduce(np.array([comm.rank + 5]))[0])

    assert run_growing(2, 0, founder, None) == [11, 11]


@pytest.mark.parametrize(
    ("letters", "founders", "victim", "way"),
    [
        pytest.param("abc", 2, None, "master", id="fresh host"),
        pytest.param("aabb", 2, None, "master", id="one host gains another"),
        pytest.param("ab", 1, None, "master", id="one rank gains a host"),
        pytest.param("abab", 2, None, "master", id="hosts that have members"),
        pytest.param("abcaa", 3, 0, "master", id="master's host has no member"),
        pytest.param("abcd", 3, 0, "another host", id="names another host"),
        pytest.param("abcd", 3, 0, "directory", id="file store"),
    ],
)
def test_across_hosts(letters, founders, victim, way, tmp_path):
    newcomers = len(letters) - founders

    def founder(comm):
        comm = comm if victim is None else lose(comm, victim)
        return work_together(comm.grow(newcomers), STATE)

    def newcomer(index):
        if way == "another host":
            os.environ["MASTER_ADDR"] = hosts[2].ipv6
        return join_and_work(index)

    env = {"CLOSERANKS_STORE": f"file://{tmp_path}"} if way == "directory" else {}
    with layout(letters) as hosts:
        results = run_growing(
            founders, newcomers, founder, newcomer, hosts=hosts, may_die=[victim], env=env
        )
    members = [member for member in range(len(letters)) if member != victim]
    assert [results[process] for process in members] == [members] * len(members)


def test_a_replacement_takes_the_lost_ranks_place_in_the_elastic_table():
    def meet(comm):
        comm.barrier(elastic_info=comm.elastic_info(6))
        return comm.elastic_info(6).tolist(), comm.elastic_info(6, exclude=[3]).tolist()

    results = run_growing(
        3, 1, lambda comm: meet(lose(comm, 1).grow(1)), lambda _: meet(cr.init(LIMIT)), may_die=[1]
    )
    del results[1]
    assert results == [([0, 3, 0, 6, 0, 1, 2, 0, 1, 2], [1, 2, 0, 4, 0, -1, 1, 0, 2, -1])] * 3


def test_a_newcomer_that_gives_up_as_it_is_invited_can_be_left_behind():
    """It answers both members at once, but its invitation waits for a second one, who is mute."""

    def founder(comm):
        ready.wait()
        for card_is_in in knocked:
            assert card_is_in.wait(LIMIT)
        cr._native.set_join_mailbox(comm, lambda: list(cards))
        grown = comm.grow(1)
        assert grown.members == [0, 1, 2]
        members = grown.shrink().members
        gone_on.set()
        return members

    def newcomer(index):
        def knock(card):
            if not knocked[index].is_set():
                cards.append(card)
                knocked[index].set()
            if index == 1:
                gone_on.wait(LIMIT)

        _held = cr._native.Services()  # Keeps it reachable after its timeout, for the join grant.
        ready.wait()
        with pytest.raises(cr.Timeout):
            cr._native.join_as_newcomer(knock, 1.5)
        assert gone_on.wait(LIMIT)

    ready, knocked, gone_on = FORK.Barrier(4), [FORK.Event(), FORK.Event()], FORK.Event()
    with FORK.Manager() as manager:
        cards = manager.list()
        assert run_growing(2, 2, founder, newcomer)[:2] == [[0, 1]] * 2


def test_only_an_elastic_communicator_grows():
    def body(rank):
        comm = cr.init()
        with pytest.raises(ValueError, match="only an elastic communicator can grow"):
            comm.grow()
        comm.barrier()

    run_ranks(2, body)
