"""Calls that a fault is to land in, and what a broken communicator must do afterwards."""

import signal

import numpy as np
import pytest

import closeranks as cr
from cases import MOVEMENTS, REDUCTIONS
from ranks import run_joined, signal_self_soon

LARGE = 3 * 2**18


def pass_round_the_ring(comm, x):
    sending = comm.send(x, (comm.rank + 1) % comm.size, async_op=True)
    comm.recv(np.empty_like(x), (comm.rank - 1) % comm.size)
    sending.wait()


def queue_several(comm, x):
    for work in [comm.all_reduce(x, async_op=True) for _ in range(4)]:
        work.wait()


ROUNDS = {
    **{name: getattr(cr.Communicator, name) for name in REDUCTIONS + MOVEMENTS},
    "small": lambda comm, x: comm.all_reduce(x[:1]),
    "barrier": lambda comm, x: comm.barrier(),
    "split": lambda comm, x: comm.split(0),
    "send and recv": pass_round_the_ring,
    "async": queue_several,
}


def assert_broken(comm, kind, members):
    x, peer = np.ones(3), (comm.rank + 1) % comm.size
    for later_call in (
        comm.barrier,
        lambda: comm.all_reduce(x, async_op=True).wait(),
        lambda: comm.send(x, peer),
        lambda: comm.recv(x, peer),
        lambda: comm.split(0),
    ):
        with pytest.raises(kind) as caught:
            later_call()
        assert (type(caught.value), caught.value.members) == (kind, members)


def kill_in_mid_call(size, name, victim):
    def body(comm):
        x = np.ones(LARGE, np.float32)
        if comm.rank == victim:
            signal_self_soon(signal.SIGKILL, 0.05)
        with pytest.raises(cr.RankFailure, match=f"rank {victim} died") as caught:
            while True:
                ROUNDS[name](comm, x)
        assert caught.value.members == [victim]
        assert_broken(comm, cr.RankFailure, [victim])
        comm.close()

    results = run_joined(size, body, may_die=[victim], timeout=20)
    assert results[victim].exit_code == -signal.SIGKILL
