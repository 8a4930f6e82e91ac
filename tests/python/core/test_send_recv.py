"""Messages between two ranks."""

import os
import random
import signal
import time

import numpy as np
import pytest

import closeranks as cr
from cases import random_values
from layouts import Numpy, guarded_memory, random_layout
from oracle import assert_same_bits
from ranks import FORK, run_joined

pytestmark = pytest.mark.across_hosts("abab")

LARGE = 2**17


def message(number, count):
    return np.arange(count) + 1_000_000 * number


@pytest.mark.parametrize("size", [1, 2, 3])
def test_sizes_dtypes_and_strides(size):
    def body(comm):
        shared, own = random.Random(size), random.Random(f"rank {comm.rank}")
        for count in [2**power + step for power in range(21) for step in (-1, 0, 1)]:
            dtype = shared.choice([each for each in Numpy.dtypes if count * each.itemsize < 2**22])
            shape = shared.choice([(count,), (count,), (3, count // 3), (count // 4, 2, 2)])
            values = [random_values(shared, shape, dtype) for _ in range(size)]
            source, target = (random_layout(own, shape, dtype, Numpy) for _ in range(2))
            outbox, inbox = guarded_memory(source), guarded_memory(target)
            source.fill(outbox, values[comm.rank])
            sent, expected = outbox.tobytes(), inbox.copy()
            before, after = (comm.rank - 1) % size, (comm.rank + 1) % size
            target.fill(expected, values[before])
            if own.random() < 0.5:
                work = comm.send(source.view(outbox), after, async_op=True)
                assert comm.recv(target.view(inbox), before) == before
                assert work.wait() is None
            else:
                work = comm.recv(target.view(inbox), before, async_op=True)
                comm.send(source.view(outbox), after)
                assert work.wait() == before
            assert_same_bits(inbox, expected)
            assert outbox.tobytes() == sent

    run_joined(size, body)


def test_each_tag_keeps_its_order_whatever_the_order_of_the_receives():
    rng = random.Random(0)
    tags = [0, 1, -1, 2**40]
    plan = [(rng.choice(tags), rng.choice([0, 1, 500, 2048, 2049, 40_000])) for _ in range(300)]

    def body(comm):
        works = [
            comm.send(message(number, count), (comm.rank + 1) % comm.size, tag, async_op=True)
            for number, (tag, count) in enumerate(plan)
        ]
        for number, (tag, count) in sorted(enumerate(plan), key=lambda entry: -entry[1][0]):
            inbox = np.empty(count, int)
            comm.recv(inbox, (comm.rank - 1) % comm.size, tag)
            assert_same_bits(inbox, message(number, count))
        for work in works:
            work.wait()

    run_joined(3, body)


@pytest.mark.parametrize("count", [4, LARGE])
def test_any_source(count):
    def body(comm):
        if comm.rank != 0:
            for turn in range(5):
                comm.send(message(10 * comm.rank + turn, count), 0)
            return
        inbox, seen = np.empty(count, int), dict.fromkeys([1, 2, 3], 0)
        for _ in range(15):
            source = comm.recv(inbox)
            assert_same_bits(inbox, message(10 * source + seen[source], count))
            seen[source] += 1
        with pytest.raises(cr.RankFailure) as caught:
            comm.recv(inbox)
        assert caught.value.members == [1, 2, 3]

    run_joined(4, body)


def test_any_source_outlives_the_death_of_one_rank():
    def body(comm):
        if comm.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if comm.rank == 1:
            time.sleep(0.3)
            comm.send(np.ones(1), 0)
        else:
            assert comm.recv(np.zeros(1)) == 1

    run_joined(3, body, may_die=[2])


def test_many_small_sends_in_both_directions_need_no_receive():
    def body(comm):
        for number in range(300):
            comm.send(message(number, 512), 1 - comm.rank)
        inbox = np.empty(512, int)
        for number in range(300):
            comm.recv(inbox, 1 - comm.rank)
            assert_same_bits(inbox, message(number, 512))

    run_joined(2, body, timeout=20)


@pytest.mark.parametrize("count", [4, LARGE])
def test_messages_are_independent_of_the_order_of_collectives(count):
    def body(comm):
        x = message(comm.rank, count)
        if comm.rank == 0:
            reducing = comm.all_reduce(np.ones(LARGE), async_op=True)
            comm.send(x, 1)
            assert (reducing.wait() == 2).all()
        else:
            comm.recv(x, 0)
            assert (comm.all_reduce(np.ones(LARGE)) == 2).all()
        assert_same_bits(x, message(0, count))

    run_joined(2, body, timeout=20)


@pytest.mark.parametrize("count", [4, LARGE])
@pytest.mark.parametrize("field", ["count", "dtype"])
def test_a_receive_that_does_not_fit_consumes_the_message(count, field):
    def body(comm):
        if comm.rank == 0:
            if count == LARGE:
                with pytest.raises(cr.Mismatch, match=field):
                    comm.send(message(1, count), 1)
            else:
                comm.send(message(1, count), 1)
            comm.send(message(2, count), 1)
        else:
            wrong = np.zeros(count + 1, int) if field == "count" else np.zeros(count, float)
            with pytest.raises(cr.Mismatch, match=field):
                comm.recv(wrong, 0)
            assert not wrong.any()
            inbox = np.empty(count, int)
            comm.recv(inbox, 0)
            assert_same_bits(inbox, message(2, count))
        comm.barrier()

    run_joined(2, body)


def test_bad_arguments_stay_local():
    def body(comm):
        x = np.ones(1)
        for call, error in [
            (lambda: comm.send(x, 2), ValueError),
            (lambda: comm.send(x, -1), ValueError),
            (lambda: comm.send(x, None), TypeError),
            (lambda: comm.send([1], 0), TypeError),
            (lambda: comm.send(x, 0, tag=0.5), TypeError),
            (lambda: comm.recv(x, -1), ValueError),
            (lambda: comm.recv(np.frombuffer(bytes(8)), 1), ValueError),
        ]:
            if comm.rank == 0:
                with pytest.raises(error):
                    call()
        comm.barrier()

    run_joined(2, body)


def test_a_posted_receive_does_not_time_out_while_nobody_waits():
    def body(comm):
        x = np.ones(1)
        work = comm.recv(x, 1 - comm.rank, async_op=True)
        time.sleep(1.5)
        in_step.wait()
        comm.send(np.full(1, 5.0), 1 - comm.rank)
        work.wait()
        assert x == 5

    in_step = FORK.Barrier(2)
    run_joined(2, body, patience=1)


def test_close_finishes_sends_and_cancels_receives():
    def body(comm):
        inbox = np.empty(LARGE, int)
        if comm.rank == 0:
            receiving = comm.recv(inbox, 1, async_op=True)
            sending = comm.send(message(1, LARGE), 1, async_op=True)
            comm.close()
            assert sending.done() and receiving.done()
            with pytest.raises(cr.Error, match="closed"):
                receiving.wait()
        else:
            time.sleep(0.1)
            comm.recv(inbox, 0)
            assert_same_bits(inbox, message(1, LARGE))
        finished.wait()

    finished = FORK.Barrier(2)
    run_joined(2, body)


def test_an_exception_in_a_with_block_does_not_wait_for_a_pending_send():
    def body(comm):
        if comm.rank == 1:
            with pytest.raises(cr.Error, match="rank 0 left with an exception"):
                comm.barrier()
            return
        with pytest.raises(KeyError), comm:
            comm.send(np.ones(1 << 20), 1, async_op=True)
            raise KeyError

    run_joined(2, body)


def test_a_send_behind_others_that_move_does_not_time_out():
    def body(comm):
        x = np.ones(1 << 14)
        if comm.rank == 0:
            works = [comm.send(x, 1, async_op=True) for _ in range(30)]
            return works[-1].wait()
        for _ in range(30):
            time.sleep(0.1)
            comm.recv(x, 0)
        return None

    run_joined(2, body, patience=2)
