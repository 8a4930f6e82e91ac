"""Failures under closeranks.jax. A program, so that JAX is imported only once."""

import os
import signal
import sys
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import closeranks as cr
import closeranks.jax as crj
from ranks import FORK, interrupt_once_asleep, run_joined, run_ranks

sys.path.append(str(Path(__file__).parents[3] / "examples"))
import jax_elastic

# XLA runs a cheap program on the caller's thread, and any other in the background.
CHEAP, COSTLY = np.ones((1, 1), np.float32), np.ones((64, 64), np.float32)


@jax.jit
def total(comm, x):
    return crj.all_reduce(x @ x / len(x), comm)[0, 0]


def train_alone():
    """The example's training with the whole batch, and gradients derived on paper."""
    weights = jax.tree.map(np.float64, jax_elastic.first_weights())
    for step in range(jax_elastic.STEPS):
        x = np.float64(jax_elastic.batch_of(step))
        hidden = np.tanh(x @ weights["hidden"])
        slopes = 2 * (hidden @ weights["output"] - np.sin(x[:, 0]) - x[:, 1] / 2) / len(x)
        weights["hidden"] -= 0.05 * x.T @ (np.outer(slopes, weights["output"]) * (1 - hidden**2))
        weights["output"] -= 0.05 * hidden.T @ slopes
    return weights


def check_training_survives_sigkill():
    def body(rank):
        trained = jax_elastic.main()
        for name, expected in train_alone().items():
            assert_allclose(trained[name], expected, atol=1e-5)
        return np.asarray(trained["hidden"]).tobytes()

    results = run_ranks(3, body, may_die=[0])
    assert results[0].exit_code == -signal.SIGKILL and results[1] == results[2]


def check_errors_and_stale_programs():
    def body(comm):
        checked = crj.checked(total)
        for x in (CHEAP, COSTLY):
            with pytest.raises(cr.Mismatch, match="float16"):
                checked(comm, x.astype((np.float32, np.float16)[comm.rank == 2]))
            assert checked(comm, x) == 3
        with pytest.raises(TypeError, match="not defined on float32"):
            crj.all_reduce(CHEAP, comm, "xor")

        pair = comm.split(comm.rank // 2)
        weak_pair = weakref.ref(pair)
        orphan = jax.jit(lambda x: crj.all_reduce(x, weak_pair()))
        assert crj.checked(orphan)(CHEAP) == pair.size
        comm.barrier()
        del pair
        with pytest.raises(cr.Error, match="closed or dropped"):
            crj.checked(orphan)(CHEAP)

        stale = crj.checked(jax.jit(lambda x: total(comm, x)))
        assert stale(COSTLY) == 3
        table = comm.elastic_info(exclude=[1])
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        for call in (lambda: [total(comm, COSTLY) for _ in range(3)], lambda: total(comm, CHEAP)):
            with pytest.raises(cr.RankFailure, match=r"^all_reduce failed: rank 1 died") as caught:
                crj.checked(call)()
            assert caught.value.members == [1]
        crj.barrier(comm, elastic_info=table)

        with pytest.raises(jax.errors.JaxRuntimeError, match="rank 1 died"):
            total(comm, COSTLY).block_until_ready()
        shrunk = comm.shrink()
        assert total(shrunk, COSTLY) == 2
        with pytest.raises(cr.Error, match="pass the communicator as an argument"):
            stale(COSTLY)
        assert checked(shrunk, COSTLY) == 2

        if shrunk.rank == 0:
            with pytest.raises(cr.Timeout) as caught:
                crj.barrier(shrunk, timeout=0.05)
            assert caught.value.members == [2]
        timed_out.wait()

    timed_out = FORK.Barrier(2)
    run_joined(3, body, may_die=[1])


def check_ctrl_c():
    def body(comm):
        for x in (CHEAP, COSTLY):
            assert crj.checked(total)(comm, x) == 2
            if comm.rank == 0:
                with pytest.raises(KeyboardInterrupt):
                    interrupt_once_asleep()
                    crj.checked(total)(comm, x)
            else:
                with pytest.raises(cr.Error, match="rank 0 was interrupted"):
                    comm.recv(np.ones(1), 0)
            comm = comm.shrink()
        assert crj.checked(total)(comm, x) == 2

    run_joined(2, body)


if __name__ == "__main__":
    check_training_survives_sigkill()
    check_errors_and_stale_programs()
    check_ctrl_c()
