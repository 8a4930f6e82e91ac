"""Deaths, absences and Ctrl-C: every wait ends, and the error names the ranks at fault."""

import os
import signal
import time

import numpy as np
import pytest

import closeranks as cr
from failing import LARGE, ROUNDS, assert_broken, kill_in_mid_call
from launching import has_died, wait_until
from ranks import (
    FOREVER,
    FORK,
    interrupt_once_asleep,
    run_joined,
    run_program,
    run_ranks,
    signal_self_soon,
)

pytestmark = pytest.mark.across_hosts("abba")

SIZE = 3


@pytest.mark.across_hosts()  # test_hosts_failures.py has its own.
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("name", ROUNDS)
def test_sigkill_in_mid_call(name, victim):
    kill_in_mid_call(SIZE, name, victim)


def test_a_death_is_named_by_its_id_and_spares_other_groups():
    def body(comm):
        pair = comm.split(comm.rank // 2)
        comm.barrier()
        if comm.rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(cr.RankFailure) as caught:
            (pair if comm.rank == 2 else comm).barrier()
        assert caught.value.members == [3]
        if comm.rank < 2:
            assert pair.all_reduce(np.ones(1)) == 2
        survivors_done.wait()

    survivors_done = FORK.Barrier(3)
    run_joined(4, body, may_die=[3])


def test_a_death_ends_a_call_that_nobody_waits_for():
    def body(comm):
        if comm.rank == 1:
            signal_self_soon(signal.SIGKILL)
            time.sleep(FOREVER)
        work = comm.all_reduce(np.ones(4), async_op=True)
        while not work.done():
            time.sleep(0.01)
        with pytest.raises(cr.RankFailure, match="rank 1"):
            work.wait()

    run_joined(2, body, may_die=[1], timeout=20)


def test_no_buffer_is_written_after_a_call_has_failed():
    def body(comm):
        x = np.ones(LARGE)
        if comm.rank == 0:
            with pytest.raises(cr.Timeout):
                comm.all_reduce(x, out=x)
            x[:] = 7
            in_step.wait()
        else:
            in_step.wait()
            with pytest.raises(cr.Timeout):
                comm.all_reduce(x, out=x)
        in_step.wait()
        assert (x == (7, 1)[comm.rank]).all()

    in_step = FORK.Barrier(2)
    run_joined(2, body, patience=0.2)


def test_close_on_a_peer_is_a_rank_failure():
    def body(comm):
        if comm.rank == 1:
            comm.close()
            comm.close()
            with pytest.raises(cr.Error, match="closed"):
                comm.barrier()
        else:
            with pytest.raises(cr.RankFailure, match="rank 1 closed") as caught:
                comm.barrier()
            assert caught.value.members == [1]
        all_done.wait()

    all_done = FORK.Barrier(SIZE)
    run_joined(SIZE, body)


@pytest.mark.across_hosts()  # test_hosts_failures.py has its own.
@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "async", "split", "own timeout"])
def test_timeout_names_the_absent_ranks(name):
    def body(comm):
        if comm.rank in (0, 2):
            with pytest.raises(cr.Timeout, match="ranks 1, 3") as caught:
                if name == "own timeout":
                    comm.barrier(timeout=1)
                else:
                    ROUNDS[name](comm, np.ones(4))
            assert caught.value.members == [1, 3]
        timed_out.wait()
        assert_broken(comm, cr.Timeout, [1, 3])

    timed_out = FORK.Barrier(4)
    run_joined(4, body, patience=FOREVER if name == "own timeout" else 1)


@pytest.mark.parametrize("name", ["send", "recv"])
def test_timeout_names_the_absent_peer(name):
    def body(comm):
        if comm.rank == 0:
            with pytest.raises(cr.Timeout, match="rank 1"):
                getattr(comm, name)(np.ones(LARGE), 1)
        timed_out.wait()
        assert_broken(comm, cr.Timeout, [1])

    timed_out = FORK.Barrier(2)
    run_joined(2, body, patience=0.2)


def test_timeout_names_a_rank_that_froze_in_mid_call():
    def body(comm):
        x = np.ones(LARGE)
        if comm.rank == 1:
            victim.value = os.getpid()
            signal_self_soon(signal.SIGSTOP)
        with pytest.raises(cr.Timeout) as caught:
            while True:
                comm.all_reduce(x)
        assert caught.value.members == [1]
        if comm.rank != 1 and timed_out.wait() == 0:
            os.kill(victim.value, signal.SIGCONT)

    victim, timed_out = FORK.RawValue("i"), FORK.Barrier(SIZE - 1)
    run_joined(SIZE, body, patience=1)


def test_a_barrier_may_wait_longer_than_the_communicator():
    def body(comm):
        time.sleep(0.4 * comm.rank)
        comm.barrier(timeout=FOREVER)

    run_joined(2, body, patience=0.1)


def test_the_timeout_of_init_is_that_of_later_calls():
    def body(rank):
        comm = cr.init(timeout=0.1)
        with pytest.raises(cr.Timeout, match=r"after 0\.1 s"):
            comm.recv(np.ones(1), 0)

    run_ranks(1, body)


@pytest.mark.parametrize("absent", [0, 2])
def test_init_names_the_absent_rank(absent):
    def body(rank):
        if rank != absent:
            with pytest.raises(cr.Timeout, match=f"rank {absent}") as caught:
                cr.init(timeout=1)
            assert caught.value.members == [absent]

    run_ranks(SIZE, body)


@pytest.mark.parametrize("victim", [0, 1])
def test_init_names_a_rank_that_died_while_it_waited(victim):
    def body(rank):
        if rank == victim:
            pid.value = os.getpid()
            signal_self_soon(signal.SIGKILL, 0.5)
        if rank == 2:
            if victim == 0:
                return
            wait_until(lambda: has_died(pid.value))
        with pytest.raises(cr.RankFailure) as caught:
            cr.init(timeout=FOREVER)
        assert caught.value.members == [victim]

    pid = FORK.RawValue("i", 0)
    run_ranks(SIZE, body, may_die=[victim], timeout=20)


def test_an_expired_wait_breaks_nothing():
    def body(comm):
        x = np.ones(4)
        if comm.rank == 1:
            expired.wait()
            comm.send(x, 0)
            comm.all_reduce(x)
        else:
            works = comm.all_reduce(x, async_op=True), comm.recv(x.copy(), 1, async_op=True)
            for work in works:
                for limit in (0, 0.05):
                    with pytest.raises(cr.Timeout, match="rank 1") as caught:
                        work.wait(limit)
                    assert caught.value.members == [1] and not work.done()
            expired.set()
            assert (works[0].wait(FOREVER) == 2).all() and works[1].wait() == 1
        comm.barrier()

    expired = FORK.Event()
    run_joined(2, body)


def close_with_pending_work(comm, x):
    comm.all_reduce(x, async_op=True)
    comm.close()


WAITS = {
    **{name: ROUNDS[name] for name in ("all_reduce", "small", "barrier", "split", "async")},
    "send": lambda comm, x: comm.send(x, 1),
    "recv": lambda comm, x: comm.recv(x, 1),
    "recv from any": lambda comm, x: comm.recv(x),
    "limited wait": lambda comm, x: comm.barrier(async_op=True).wait(FOREVER),
    "close": close_with_pending_work,
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_ends_the_wait_and_tells_the_peers(name):
    def body(comm):
        if comm.rank == 0:
            with pytest.raises(KeyboardInterrupt):
                interrupt_once_asleep()
                WAITS[name](comm, np.ones(LARGE))
        elif comm.rank == 2:
            with pytest.raises(cr.Error, match="rank 0 was interrupted"):
                comm.recv(np.ones(1), 1)
        interrupted.wait()
        if comm.rank != 0:
            assert_broken(comm, cr.Error, [0])

    interrupted = FORK.Barrier(SIZE)
    run_joined(SIZE, body, timeout=20)


@pytest.mark.parametrize("waiting", [0, 1])
def test_ctrl_c_ends_init(waiting):
    def body(rank):
        if rank == waiting:
            with pytest.raises(KeyboardInterrupt):
                interrupt_once_asleep()
                cr.init(timeout=FOREVER)

    run_ranks(2, body, timeout=20)


def test_a_signal_handler_that_returns_breaks_nothing():
    def body(comm):
        if comm.rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: handled.set())
            signal_self_soon(signal.SIGUSR1)
        else:
            handled.wait()
        assert comm.all_reduce(np.ones(1)) == 2

    handled = FORK.Event()
    run_joined(2, body, timeout=20)


@pytest.mark.across_hosts()  # test_hosts_failures.py has its own.
def test_exiting_straight_after_the_last_call_fails_nobody_1000_times():
    # A fresh interpreter forks far faster than one that has loaded torch.
    program = """
        import os, traceback
        import numpy as np
        import closeranks as cr

        def last_call(comm, turn):
            x = np.full((3, 3000, 90000)[turn % 3], comm.rank + 1, np.float32)
            match turn % 7:
                case 0: assert (comm.all_reduce(x) == 6).all()
                case 1: assert (comm.broadcast(x, root=2) == 3).all()
                case 2: assert comm.gather(x, root=1) is None or comm.rank == 1
                case 3: assert (comm.reduce_scatter(x, async_op=True).wait() == 6).all()
                case 4: comm.split(0)
                case 5 if comm.rank == 1: assert comm.recv(x) + comm.recv(x) == 2
                case 5: comm.send(x, 1)

        def start(rank, turn):
            if pid := os.fork():
                return pid
            try:
                os.environ.update(RANK=str(rank), WORLD_SIZE="3", LOCAL_WORLD_SIZE="3")
                comm = cr.init()
                last_call(comm, turn)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)

        for turn in range(1000):
            pids = [start(rank, turn) for rank in range(3)]
            assert [os.waitpid(pid, 0)[1] for pid in pids] == [0, 0, 0], turn
    """
    run_program(1, program, timeout=200)
