"""Deaths, absences and Ctrl-C across hosts. A host's lowest rank leads it."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import closeranks as cr
from clusters import layout, new_cluster
from failing import LARGE, ROUNDS, assert_broken, kill_in_mid_call
from ranks import FORK, run_joined, run_program, signal_self_soon


@pytest.mark.parametrize("victim", [2, 3, 4], ids=["leader", "follower", "alone"])
@pytest.mark.parametrize("name", ROUNDS)
def test_sigkill_in_mid_call(name, victim):
    with layout("aabbcd"):
        kill_in_mid_call(6, name, victim)


@pytest.mark.parametrize("transport", ["tcp", "shm+ucx"])
@pytest.mark.parametrize(("name", "victim"), [("small", 0), ("all_reduce", 3)])
def test_sigkill_on_other_transports(name, victim, transport):
    with layout("aabb", transport):
        kill_in_mid_call(4, name, victim)


@pytest.mark.parametrize("absent", [[0], [3], [1, 2, 4]], ids=["leader", "follower", "several"])
def test_timeout_names_the_absent_ranks_on_all(absent):
    def body(comm):
        if comm.rank not in absent:
            with pytest.raises(cr.Timeout) as caught:
                comm.all_reduce(np.ones(4))
            assert caught.value.members == absent
        timed_out.wait()
        assert_broken(comm, cr.Timeout, absent)

    timed_out = FORK.Barrier(6)
    with layout("aabbcd"):
        run_joined(6, body, patience=1, timeout=20)


@pytest.mark.parametrize("leaver", [2, 3], ids=["leader", "follower"])
@pytest.mark.parametrize("manner", ["closed", "died"])
def test_all_name_a_rank_that_left_between_calls(manner, leaver):
    def body(comm):
        if comm.rank == leaver and manner == "died":
            os._exit(0)
        if comm.rank == leaver:
            comm.close()
        else:
            with pytest.raises(cr.RankFailure, match=f"rank {leaver} {manner}") as caught:
                comm.barrier()
            assert caught.value.members == [leaver]
        all_done.wait()

    all_done = FORK.Barrier(6 - (manner == "died"))
    with layout("aabbcd"):
        run_joined(6, body, may_die=[leaver], timeout=20)


@pytest.mark.parametrize("manner", ["closed", "died", "died or exited, or closed its last"])
@pytest.mark.parametrize("name", ["send", "recv"])
def test_a_peer_that_left_before_any_link_to_it_is_named(name, manner):
    def body(comm):
        if manner == "closed":
            _still_open = comm.split(comm.rank)
        if comm.rank == 3 and manner == "died":
            os._exit(0)
        if comm.rank == 3:
            comm.close()
        if comm.rank == 1:
            time.sleep(0.1)
            with pytest.raises(cr.RankFailure, match=f"rank 3 {manner}") as caught:
                getattr(comm, name)(np.ones(LARGE), 3)
            assert caught.value.members == [3]
        all_done.wait()

    all_done = FORK.Barrier(4 - (manner == "died"))
    with layout("aabb"):
        run_joined(4, body, may_die=[3], timeout=10)


@pytest.mark.parametrize("victim", [2, 3], ids=["leader", "follower"])
def test_timeout_names_a_frozen_rank_on_all(victim):
    def body(comm):
        x = np.ones(LARGE)
        if comm.rank == victim:
            frozen.value = os.getpid()
            signal_self_soon(signal.SIGSTOP)
        with pytest.raises(cr.Timeout) as caught:
            while True:
                comm.all_reduce(x)
        if comm.rank != victim and timed_out.wait() == 0:
            os.kill(frozen.value, signal.SIGCONT)
        return caught.value.members

    frozen, timed_out = FORK.RawValue("i"), FORK.Barrier(4)
    with layout("aabbc"):
        named = run_joined(5, body, patience=1, timeout=20)
    del named[victim]
    assert named == [[victim]] * 4


def test_each_side_of_a_cut_cable_blames_the_other():
    def body(comm):
        if comm.rank == 3:
            threading.Timer(0.1, hosts[3].ip, ["link set eth0 down"]).start()
        with pytest.raises((cr.Timeout, cr.RankFailure)) as caught:
            while True:
                comm.all_reduce(np.ones(LARGE))
        all_done.wait()
        return {rank // 2 for rank in caught.value.members}

    all_done = FORK.Barrier(4)
    with layout("aabb") as hosts:
        assert run_joined(4, body, patience=1, timeout=20) == [{1}, {1}, {0}, {0}]


@pytest.mark.parametrize(
    ("letters", "transport", "turns"),
    [("aabb", "auto", 120), ("abca", "auto", 120), ("aabb", "shm+ucx", 24)],
)
def test_exiting_straight_after_the_last_call_fails_nobody(letters, transport, turns):
    new_cluster().close()
    # A fresh interpreter forks far faster than one that has loaded torch.
    program = f"""
        import numpy as np
        from clusters import layout
        from ranks import run_joined

        def last_call(comm):
            x = np.full((4, 4000, 400000)[turn % 3], comm.rank + 1, np.float32)
            match turn % 8:
                case 0: assert (comm.all_reduce(x) == 10).all()
                case 1: assert (comm.broadcast(x, root=2) == 3).all()
                case 2: assert comm.gather(x, root=1) is None or comm.rank == 1
                case 3: assert (comm.reduce_scatter(x, async_op=True).wait() == 10).all()
                case 4: comm.split(0)
                case 5 if comm.rank == 1: assert sum(comm.recv(x) for _ in range(3)) == 5
                case 5: comm.send(x, 1)
                case 6: assert comm.all_to_all(x).mean() == 2.5

        with layout({letters!r}, {transport!r}):
            for turn in range({turns}):
                print("turn", turn, end=" ", flush=True)
                run_joined(4, last_call, timeout=20)
    """
    run_program(1, program, timeout=200)
