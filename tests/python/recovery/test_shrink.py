"""Going on without some ranks: shrink, exclusion, eviction and interruption."""

import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import threading
import time

import numpy as np
import pytest

import closeranks as cr
from clusters import layout
from launching import wait_until
from ranks import (
    FOREVER,
    FORK,
    Died,
    interrupt_once_asleep,
    run_joined,
    run_ranks,
    signal_self_soon,
)

ELASTIC = {"CLOSERANKS_ELASTIC": "1"}
QUICK_HEARTBEAT = {"CLOSERANKS_HEARTBEAT": "0.5"}
PLACES = ["shm", "tcp", "aabbb"]


def placed(place):
    return (
        contextlib.nullcontext()
        if place == "shm"
        else (layout("a", "tcp") if place == "tcp" else layout(place))
    )


def own_id(comm):
    return comm.members[comm.rank]


def values(member, count=5):
    return np.arange(count) * 7.0 + 100 * 2**member


def check_sum(comm, count=5):
    total = comm.all_reduce(values(own_id(comm), count))
    assert np.array_equal(total, sum(values(member, count) for member in comm.members))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def survivors(results):
    return [result for result in results if not isinstance(result, Died)]


def recover(comm):
    while True:
        comm = comm.shrink()
        with contextlib.suppress(cr.RankFailure):
            check_sum(comm)
            return comm


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("elastic", ["0", "1"])
@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_go_on_in_their_old_order(place, elastic, victim):
    def body(comm):
        assert comm.elastic == (elastic == "1")
        check_sum(comm)
        if comm.rank == victim:
            die()
        with pytest.raises(cr.RankFailure) as caught:
            check_sum(comm)
        new = comm.shrink()
        check_sum(new, 100_000)
        with pytest.raises(cr.Error, match="closed"):
            comm.barrier()
        return caught.value.members, new.members, new.epoch, own_id(new) == comm.rank

    with placed(place):
        results = run_joined(5, body, env={"CLOSERANKS_ELASTIC": elastic}, may_die=[victim])
    left = [rank for rank in range(5) if rank != victim]
    assert survivors(results) == [([victim], left, 1, True)] * 4


@pytest.mark.parametrize("place", [*PLACES, "ucx"])
def test_the_last_rank_outlives_all_the_others(place):
    def body(comm):
        comm.barrier()
        if comm.rank != 4:
            die()
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        return recover(comm).members

    with layout("a", "ucx") if place == "ucx" else placed(place):
        assert run_joined(5, body, env=ELASTIC, may_die=range(4))[4] == [4]


@pytest.mark.parametrize("place", PLACES)
def test_ranks_die_while_the_others_shrink(place):
    def body(comm):
        comm.barrier()
        if comm.rank == 3:
            die()
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        if comm.rank == 0:
            time.sleep(0.1)
            die()
        new = comm.shrink()
        if comm.rank == 1:
            die()
        with pytest.raises(cr.RankFailure):
            new.barrier()
        return recover(new).members

    with placed(place):
        assert survivors(run_joined(5, body, env=ELASTIC, may_die=[0, 1, 3])) == [[2, 4]] * 2


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("elastic", ["0", "1"])
def test_a_late_rank_is_named_and_may_be_excluded(place, elastic):
    def body(comm):
        if comm.rank == 0:
            # A call to C that keeps the GIL, for twice the heartbeat limit.
            ctypes.PyDLL(None).usleep(1_000_000)
            assert gone_on.wait(20)
            wait_until(lambda: isinstance(cr._native.fault(comm), cr.Evicted))
            with pytest.raises(cr.Evicted):
                comm.barrier()
            with pytest.raises(cr.Evicted, match="the others go on without it"):
                comm.shrink()
            return evicted.set()
        with pytest.raises(cr.Timeout) as caught:
            comm.barrier(timeout=0.8)
        new = comm.shrink(exclude=caught.value.members)
        check_sum(new)
        gone_on.set()
        assert evicted.wait(40)
        return new.members

    gone_on, evicted = FORK.Event(), FORK.Event()
    with placed(place):
        results = run_joined(5, body, env={"CLOSERANKS_ELASTIC": elastic, **QUICK_HEARTBEAT})
    assert results[1:] == [[1, 2, 3, 4]] * 4


def test_shrink_names_who_has_not_called_it_and_can_be_called_again():
    def body(comm):
        if comm.rank == 1:
            assert gone_on.wait(20)
            return None
        with pytest.raises(cr.Timeout, match=r"shrink timed out .* waiting for rank 1") as caught:
            comm.shrink()
        cr._native.set_timeout(comm, FOREVER)
        both_timed_out.wait()
        new = comm.shrink(caught.value.members)
        gone_on.set()
        return new.members

    gone_on, both_timed_out = FORK.Event(), FORK.Barrier(2)
    assert run_joined(3, body, env=ELASTIC, patience=1) == [[0, 2], None, [0, 2]]


@pytest.mark.parametrize("elastic", ["0", "1"])
def test_shrink_after_ctrl_c_removes_nobody(elastic):
    def body(comm):
        x = values(comm.rank, 300_000)
        if comm.rank == 0:
            interrupt_once_asleep()
            with pytest.raises(KeyboardInterrupt):
                comm.all_reduce(x, out=x)
            interrupted.set()
        else:
            assert interrupted.wait(20)
            with pytest.raises(cr.Error, match="rank 0 was interrupted"):
                comm.all_reduce(x, out=x)
        assert np.array_equal(x, values(comm.rank, 300_000))
        new = comm.shrink()
        check_sum(new)
        return new.members, new.epoch

    interrupted = FORK.Event()
    assert run_joined(3, body, env={"CLOSERANKS_ELASTIC": elastic}) == [([0, 1, 2], 1)] * 3


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("elastic", ["0", "1"])
def test_a_healthy_shrink_spares_the_call_before_it(place, elastic):
    def body(comm):
        for _ in range(30):
            check_sum(comm)
            comm = comm.shrink()
        return comm.epoch, comm.size

    with placed(place):
        assert run_joined(5, body, env={"CLOSERANKS_ELASTIC": elastic}) == [(30, 5)] * 5


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("interrupts", [False, True])
def test_a_shrink_straight_after_init_loses_no_rank_that_was_still_in_init(place, interrupts):
    def body(_):
        for _ in range(20):
            with cr.init(timeout=20) as comm:
                if interrupts:
                    comm.interrupt()
                with comm.shrink() as shrunk:
                    assert shrunk.size == 5

    with placed(place):
        run_ranks(5, body)


def test_ranks_that_exclude_each_other_never_both_go_on():
    def body(comm):
        with contextlib.suppress(cr.Evicted):
            return comm.shrink(exclude=[1 - comm.rank]).members

    for _ in range(5):
        assert run_joined(2, body, env=ELASTIC) in ([None, None], [[0], None], [None, [1]])


def test_a_rank_that_closes_is_left_behind():
    def body(comm):
        if comm.rank != 2:
            comm.close()
            assert gone_on.wait(20)
            return None
        with pytest.raises(cr.RankFailure, match="closed"):
            comm.barrier()
        members = recover(comm).members
        gone_on.set()
        return members

    gone_on = FORK.Event()
    assert run_joined(3, body, env=ELASTIC)[2] == [2]


@pytest.mark.parametrize("place", PLACES)
def test_a_frozen_rank_is_evicted_and_changes_nothing_when_it_wakes(place):
    def body(comm):
        x = values(comm.rank, 200_000)
        comm.barrier()
        if comm.rank == 0:
            frozen.value = os.getpid()
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(cr.Evicted) as caught:
                comm.all_reduce(x, out=x)
            woke.set()
            return caught.value.members, np.array_equal(x, values(0, 200_000))
        with pytest.raises(cr.RankFailure, match="rank 0 gave no sign of life"):
            comm.all_reduce(x, out=x)
        new = comm.shrink()
        if new.rank == 0:
            os.kill(frozen.value, signal.SIGCONT)
        while not new.agree(woke.is_set()):
            check_sum(new, 200_000)
        return new.members, np.array_equal(x, values(comm.rank, 200_000))

    frozen, woke = FORK.RawValue("i"), FORK.Event()
    with placed(place):
        results = run_joined(5, body, env=ELASTIC | QUICK_HEARTBEAT)
    assert results == [([0], True)] + [([1, 2, 3, 4], True)] * 4


def test_two_frozen_ranks_of_five_do_not_wake_as_a_majority():
    def body(comm):
        pids[comm.rank] = os.getpid()
        comm.barrier()
        if comm.rank < 2:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(cr.Evicted):
                comm.shrink()
            return "evicted"
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        comm = recover(comm)
        if comm.rank != 0:
            die()
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        for pid in pids[:2]:
            os.kill(pid, signal.SIGCONT)
        return recover(comm).members

    pids = FORK.RawArray("i", 5)
    results = run_joined(5, body, env=ELASTIC | QUICK_HEARTBEAT, may_die=[3, 4])
    assert results[:3] == ["evicted", "evicted", [2]]


def test_a_job_that_is_stopped_as_a_whole_loses_nobody():
    def body(rank):
        comm = cr.init(elastic=True)
        pids[rank] = os.getpid()
        comm.barrier()
        if rank == 0 and os.fork() == 0:
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for pid in pids:
                    os.kill(pid, number)
                time.sleep(1.2 if number == signal.SIGSTOP else 0.2)
            resumed.set()
            os._exit(0)
        while not comm.agree(resumed.is_set()):
            check_sum(comm)
        return comm.epoch

    pids, resumed = FORK.RawArray("i", 3), FORK.Event()
    assert run_ranks(3, body, env=QUICK_HEARTBEAT) == [0] * 3


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("elastic", ["0", "1"])
def test_interrupt_frees_ranks_that_wait_in_another_group(place, elastic):
    def body(world):
        pair = world.split(world.rank // 2)
        column = world.split(world.rank % 2)
        for round in range(2):
            world.barrier()
            victim = world.members[-1]
            if own_id(world) == victim:
                time.sleep(0.1)
                die()
            with pytest.raises(cr.RankFailure) as caught:
                # Only the victim's column can notice. The others wait for a message from it.
                column.barrier() if victim in column.members else pair.recv(np.zeros(1))
            world.interrupt()
            assert caught.value.members == [victim]
            world = world.shrink()
            assert world.agree(True) and not world.agree(world.rank != round)
            if round == 0:
                pair, column = world.split(world.rank // 2), world.split(world.rank % 2)
        return world.members

    with placed(place):
        results = run_joined(5, body, env={"CLOSERANKS_ELASTIC": elastic}, may_die=[3, 4])
    assert results[:3] == [[0, 1, 2]] * 3


def test_a_subgroup_shrinks_by_itself_and_others_go_on_untouched():
    def body(world):
        half = world.split(world.rank // 3, key=-world.rank)
        world.barrier()
        if world.rank == 1:
            die()
        if world.rank < 3:
            with pytest.raises(cr.RankFailure):
                half.barrier()
            half = half.shrink()
        check_sum(half)
        return half.members

    results = run_joined(6, body, env=ELASTIC, may_die=[1])
    assert survivors(results) == [[2, 0]] * 2 + [[5, 4, 3]] * 3


def test_ranks_that_differ_on_elastic_are_told():
    def body(rank):
        with pytest.raises(cr.Error, match="elastic, but this rank is"):
            cr.init(elastic=rank == 0)

    run_ranks(2, body)


@pytest.mark.parametrize("limit", ["0.1", "soon", "nan", "1e9", "1x"])
def test_a_bad_heartbeat_limit_is_refused(limit):
    def body(rank):
        with pytest.raises(ValueError, match=r"CLOSERANKS_HEARTBEAT .* from 0.2"):
            cr.init()

    run_ranks(1, body, env={"CLOSERANKS_HEARTBEAT": limit})


def test_bad_arguments_break_nothing():
    def body(comm):
        for exclude, error in ([[7], ValueError], [[-1], ValueError], [1, TypeError]):
            with pytest.raises(error, match="exclude"):
                comm.shrink(exclude)
        with pytest.raises(TypeError if comm.rank else cr.Mismatch, match="flag must be"):
            comm.agree("no" if comm.rank else True)
        check_sum(comm)

    run_joined(2, body, env=ELASTIC)


def test_a_frozen_partner_is_a_failure_and_not_this_ranks_eviction():
    def body(world):
        pair, table = world.split(world.rank // 2), world.elastic_info(exclude=[2, 3])
        if world.rank < 2:
            world.barrier(elastic_info=table)
        world.barrier()
        if world.rank == 0:
            time.sleep(0.05)
            signal_self_soon(signal.SIGSTOP, 0)
            time.sleep(60)
        if world.rank == 1:
            for call in (pair.barrier, lambda: world.barrier(elastic_info=table)):
                with pytest.raises(cr.RankFailure) as caught:
                    call()
                assert caught.value.members == [0]
            with pytest.raises(cr.Evicted):
                pair.shrink()
        members = world.shrink().members
        if world.rank == 1:
            os.kill(frozen.value, signal.SIGKILL)
        return members

    def join(rank):
        if rank == 0:
            frozen.value = os.getpid()
        return body(cr.init(elastic=True))

    frozen = FORK.RawValue("i")
    assert run_ranks(4, join, env=QUICK_HEARTBEAT, may_die=[0])[1:] == [[1, 2, 3]] * 3


def test_interrupt_works_again_and_spares_what_was_repaired():
    def body(world):
        stale, first, second = (world.split(0) for _ in range(3))
        for _ in range(2):
            first.barrier()
            if world.rank == 0:
                first.interrupt()
            with pytest.raises(cr.Error, match="called interrupt"):
                second.barrier()
            first, second = first.shrink(), second.shrink()
        world = world.shrink()
        stale.interrupt()
        for _ in range(100):
            check_sum(world)

    run_joined(2, body, env=ELASTIC)


def test_close_ends_a_shrink_that_waits():
    def body(comm):
        if comm.rank == 1:
            return ended.wait(20)
        threading.Timer(0.1, comm.close).start()
        with pytest.raises(cr.Error, match="closed"):
            comm.shrink()
        return ended.set()

    ended = FORK.Event()
    assert run_joined(2, body, env=ELASTIC) == [None, True]


def test_ranks_cannot_meet_twice_under_one_name():
    def body(comm):
        own = np.frombuffer(cr._native.own_peer_info(), np.uint8)
        cards = [row.tobytes() for row in comm.all_gather(own[None])]
        check_sum(cr._native.join_by_peer_infos(cards, [0, 1], 7, 20))
        with pytest.raises(ValueError, match="use a fresh one"):
            cr._native.join_by_peer_infos(cards, [0, 1], 7, 20)

    run_joined(2, body)


# On any CPU, the copy of 1 MiB is written to the cache, and that of 65 MiB past it.
@pytest.mark.parametrize("mebibytes", [1, 65])
@pytest.mark.parametrize(
    ("size", "dtype", "op", "threads"),
    [(2, "f4", "sum", "1"), (3, "f2", "avg", "1"), (3, "i2", "max", "1"), (2, "f8", "sum", "2")],
)
def test_a_large_call_that_fails_halfway_gives_its_input_back(size, dtype, op, threads, mebibytes):
    count = mebibytes * 2**20 // np.dtype(dtype).itemsize + 3

    def body(comm):
        original = np.random.default_rng(comm.rank).integers(-999, 999, count, "i2").astype(dtype)
        x = original.copy()
        comm.barrier()
        if comm.rank == size - 1:
            protect = ctypes.CDLL(None).mprotect
            page = ctypes.c_void_p(x[count // 2 :].ctypes.data & -4096)
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            assert protect(page, 4096, 0) == 0  # The rank crashes once the call gets here.
        with pytest.raises(cr.RankFailure):
            comm.all_reduce(x, op, out=x)
        assert np.array_equal(x, original)

    settings = ELASTIC | {"CLOSERANKS_THREADS": threads}
    results = run_joined(size, body, env=settings, may_die=[size - 1])
    assert results[-1].exit_code == -signal.SIGSEGV
