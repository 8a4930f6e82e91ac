"""Jitted calls beside methods and other threads. A program, so that JAX is imported only once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import closeranks as cr
import closeranks.jax as crj
from ranks import interrupt_once_asleep, run_joined

CORES = sorted(os.sched_getaffinity(0))
ONES = np.ones((128, 128), np.float32)


def slowly(x):
    """A 1, after long enough for Python to run ahead. XLA computes it in the background."""
    return lax.fori_loop(0, 200, lambda _, y: y @ x / len(x), x)[0, 0]


def slow_total(comm):
    """Its function holds the communicator no longer than the caller does."""
    handles = [comm]
    compiled = jax.jit(lambda x: crj.all_reduce(slowly(x), handles.pop())).lower(ONES).compile()
    return lambda: compiled(ONES)


def check_methods_follow_jitted_calls(world):
    """Rank 0 reads the jitted result first, so only rank 1 could make the calls out of turn."""
    comm = world.split(0)
    total, experts = slow_total(comm), cr.Experts(comm, 2)
    hundred, ids = np.float32([[100]]), np.array([[0]])

    def exchange():
        if comm.rank == 1:
            return comm.send(hundred, 0)
        return comm.recv(np.empty_like(hundred), 1)

    def after_total(method):
        result = total()
        if comm.rank == 0:
            result.block_until_ready()
        outcome = method()
        assert result.is_ready() and result == 2
        return outcome

    assert after_total(lambda: comm.all_reduce(hundred)) == 200
    assert after_total(lambda: comm.all_reduce(hundred, async_op=True)).wait() == 200
    with ThreadPoolExecutor(1) as pool:
        assert after_total(lambda: pool.submit(comm.all_reduce, hundred).result()) == 200
        assert after_total(lambda: pool.submit(crj.all_reduce, hundred, comm).result()) == 200
        assert after_total(lambda: pool.submit(total).result()) == 2
    batch = after_total(lambda: experts.dispatch(hundred, ids))
    assert after_total(lambda: experts.combine(batch.rows, batch, hundred)) == 10000
    table = comm.elastic_info()
    for method in (
        exchange,
        experts.rebalance,
        lambda: comm.split(0),
        lambda: comm.agree(True),
        lambda: comm.barrier(elastic_info=table),
        lambda: cr.Mesh(comm, tp=2),
        comm.shrink,
    ):
        after_total(method)


def check_programs_outlast_their_communicator(world):
    for end in (cr.Communicator.close, lambda comm: comm.__exit__(None, None, None), id):
        comm = world.split(0)
        result = slow_total(comm)()
        end(comm)
        del comm
        assert result == 2


def check_a_dropped_communicator_closes_after_its_program(world):
    comm = world.split(0)
    result = slow_total(comm)()
    if world.rank == 0:
        del comm
    else:
        with pytest.raises(cr.RankFailure):
            comm.barrier()
    assert result == 2


def check_a_callback_may_call_a_method(comm):
    def program(x):
        total = crj.all_reduce(slowly(x), comm)
        return io_callback(lambda value: comm.all_reduce(np.asarray(value)), total, total)

    assert jax.jit(program)(ONES) == 4


def check_a_method_reports_what_went_wrong_before_it(comm):
    jax.jit(lambda x: crj.all_reduce(slowly(x), comm, ("sum", "max")[comm.rank]))(ONES)
    with pytest.raises(cr.Mismatch, match="max"):
        comm.barrier()
    total = slow_total(comm)
    assert total() == 2
    if comm.rank == 0:
        total()
        with pytest.raises(KeyboardInterrupt):
            interrupt_once_asleep()
            comm.barrier()
    else:
        with pytest.raises(cr.Error, match="rank 0 was interrupted"):
            comm.recv(np.ones(1), 0)


def check_more_threads_than_cores(world):
    """The ranks' threads start in opposite orders. XLA shares the products among its threads."""
    comms = [world.split(0) for _ in range(4)]
    ones = np.ones((500, 500), np.float32)
    step = jax.jit(lambda comm, x: crj.all_reduce(abs(x @ x).max(0) + (x.T @ x).min(1), comm)[0])
    for comm in comms:
        assert step(comm, ones) == 2000

    def work(index):
        return [float(step(comms[index], (index + 1) * ones)) for _ in range(2)]

    with ThreadPoolExecutor(len(comms)) as pool:
        futures = {}
        for index in range(len(comms))[:: 1 if world.rank == 0 else -1]:
            futures[index] = pool.submit(work, index)
            # Too short a time could only hide a deadlock.
            time.sleep(0.1)
        for index, future in futures.items():
            assert future.result() == [2000 * (index + 1) ** 2] * 2


def check_a_barrier_runs_between_a_value_and_its_users(comm):
    def step(x):
        first = io_callback(note, ONES[0, 0], slowly(x))
        return io_callback(note, ONES[0, 0], comm.barrier(through={"x": first})["x"])

    def note(value):
        barriers.append(comm.stats()["calls"] - before)
        return value

    barriers, before, jitted = [], comm.stats()["calls"], jax.jit(step)
    for _ in range(3):
        assert jitted(ONES) == 1
    assert barriers == [0, 1, 1, 2, 2, 3], barriers
    scaled = jax.jit(jax.vmap(jax.grad(lambda x: comm.barrier(through=x * x) * 3)))
    assert scaled(np.arange(3.0)).tolist() == [0, 6, 12]
    with pytest.raises(TypeError, match="microseconds"):
        crj.barrier(comm, np.array([100_000], np.int32))


def check_on_one_core(comm):
    os.sched_setaffinity(0, [CORES[comm.rank % len(CORES)]])
    check_methods_follow_jitted_calls(comm)
    check_a_barrier_runs_between_a_value_and_its_users(comm)
    check_programs_outlast_their_communicator(comm)
    check_a_dropped_communicator_closes_after_its_program(comm)
    check_a_callback_may_call_a_method(comm)
    check_more_threads_than_cores(comm)
    check_a_method_reports_what_went_wrong_before_it(comm)


def check_on_two_cores(comm):
    os.sched_setaffinity(0, CORES[:2])
    check_more_threads_than_cores(comm)


if __name__ == "__main__":
    run_joined(2, check_on_one_core, timeout=90)
    run_joined(2, check_on_two_cores)
