"""What torch promises of a Work, its future, and the future's callbacks."""

import gc
import itertools
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import closeranks as cr
from closeranks.torch import communicator
from ranks import FORK
from torch_jobs import assert_equal, run_job, total, values


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "cr-futures"]


def start_before_the_peer(rank, count):
    """On rank 0 these Works end only after release_the_peer(). Call i sums values times i."""
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    return [dist.all_reduce(index * values(rank, 4), async_op=True) for index in range(count)]


def release_the_peer(rank):
    if rank == 0:
        dist.send(torch.empty(1), 1)


def test_a_work_ends_only_after_its_callbacks():
    def body(rank):
        def poll(work):
            while not work.is_completed():
                time.sleep(0)

        def halve_slowly(future):
            time.sleep(0.002)
            future.value()[0].div_(2)

        for end in (lambda work: work.wait(), lambda work: work.result(), poll) * 10:
            work = dist.all_reduce(x := values(rank, 4), async_op=True)
            work.get_future().add_done_callback(halve_slowly)
            end(work)
            assert_equal(x, total(2, 4) / 2)
            end(work := dist.all_reduce(x, async_op=True))
            assert work.get_future().done()

        errors = []
        work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        work.get_future().add_done_callback(errors.append)
        with pytest.raises(cr.Mismatch):
            work.wait()
        with pytest.raises(RuntimeError, match="disagree"):
            errors[0].value()

        (work,) = start_before_the_peer(rank, 1)
        if rank == 0:
            go_on = threading.Event()
            work.get_future().add_done_callback(lambda _: (work.wait(), go_on.wait()))
            release_the_peer(rank)
            dist.barrier()
            with pytest.raises(cr.Timeout, match="callbacks"):
                work.wait(timedelta(milliseconds=10))
            go_on.set()
        else:
            dist.barrier()
        work.wait()

    run_job(2, body, timeout=30)


def test_a_callback_may_wait_for_a_later_call():
    def body(rank):
        def poll(_work, future):
            while not future.done():
                time.sleep(0.001)
            return future.value()

        for count, wait in [
            (5, lambda work, _future: work.result()),
            (5, lambda _work, future: future.wait()),
            (5, lambda _work, future: torch.futures.wait_all([future])[0]),
            (5, poll),
            (5, lambda _work, future: future.then(lambda done: done.value()).wait()),
            (5, lambda work, future: poll(work, future.then(lambda done: done.value()))),
            (400, lambda _work, future: future.wait()),
        ]:
            works = start_before_the_peer(rank, count)
            chain = [work.get_future() for work in works]

            def add_the_next(done, index, wait=wait, works=works, chain=chain):
                return [done.value()[0] + wait(works[index + 1], chain[index + 1])[0]]

            sums = [
                future.then(lambda done, index=index, add=add_the_next: add(done, index))
                for index, future in enumerate(chain[:-1])
            ]
            release_the_peer(rank)
            for index, future in enumerate(sums):
                assert_equal(future.wait(), [(2 * index + 1) * total(2, 4)])

    run_job(2, body, timeout=30)


def test_callbacks_keep_their_order_while_they_are_slow_on_one_rank():
    def body(rank):
        def twice(done):
            x = done.value()[0]
            for _ in range(2):
                time.sleep(0.04 * rank)
                dist.all_reduce(x, group=pair)
            return x

        def look_at_others_first(done):
            chain[2].wait()
            if rank == 1:
                assert not futures[2].done()
                threading.Timer(0.05, foreign.set_result, [None]).start()
                foreign.wait()
            return twice(done)

        pair, gate, foreign = dist.new_group([0, 1]), dist.new_group(), torch.futures.Future()
        if rank == 2:  # It holds the calls back until the others have added their callbacks.
            dist.barrier(gate)
        works = [dist.all_reduce(index * values(rank, 4), async_op=True) for index in (1, 2, 3)]
        if rank != 2:
            chain = [work.get_future() for work in works]
            futures = [chain[0].then(look_at_others_first), *(f.then(twice) for f in chain[1:])]
            dist.barrier(gate)
            sums = torch.futures.wait_all(futures)
            assert_equal(sums, [4 * index * total(3, 4) for index in (1, 2, 3)])
        dist.barrier()

    run_job(3, body, timeout=30)


def test_a_callback_waits_for_a_later_future_while_the_program_is_in_a_collective():
    def body(rank):
        works = start_before_the_peer(rank, 2)
        if rank == 0:
            first, second = (work.get_future() for work in works)
            result = second.then(lambda done: done.value()[0])
            first.then(lambda _: dist.send(result.wait(), 1))
            release_the_peer(rank)
        else:
            dist.recv(x := torch.empty(4), 0)
            assert_equal(x, total(2, 4))
        dist.barrier()

    run_job(2, body, timeout=30)


def test_a_callback_that_holds_up_later_ones_for_the_timeout_breaks_the_group():
    def body(rank):
        works = start_before_the_peer(rank, 2)
        if rank == 0:
            go_on = threading.Event()
            blocked = works[0].get_future().then(lambda _: go_on.wait())
            works[1].get_future().then(lambda _: go_on.set())
            release_the_peer(rank)
            dist.barrier()
            dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
            blocked.wait()
        else:
            dist.barrier()
        with pytest.raises(cr.Error, match="rank 0 has a future's callback that has held up"):
            dist.barrier()

    run_job(2, body, timeout=30)


def test_a_ctrl_c_at_any_point_of_get_future_leaves_the_work_usable():
    def interrupted_at(step, function):
        steps = itertools.count()

        def interrupt(frame, event, _argument):
            # Python runs a signal's handler on entering a function, or after a call.
            ours = "closeranks" in frame.f_code.co_filename or frame.f_code.co_name == "start"
            if ours and event != "c_call" and next(steps) == step:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            function()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    def body(rank):
        for step in itertools.count():
            group = dist.new_group()  # Its first future starts the worker.
            if rank == 1:
                dist.recv(interrupted := torch.empty(1), 0)
            works = [dist.all_reduce(values(rank, 4), group=group, async_op=True) for _ in "ab"]
            if rank == 0:
                interrupted = torch.tensor([float(interrupted_at(step, works[0].get_future))])
                interrupted_at(step, works[1].get_future)
                retried = works[1].get_future()
                assert not retried.done()
                dist.send(interrupted, 1)
                assert_equal(retried.wait(), [total(2, 4)])
            works[0].wait()
            assert_equal(works[0].get_future().value(), [total(2, 4)])
            dist.destroy_process_group(group)
            if not interrupted:
                break
        assert step > 10

    run_job(2, body, timeout=60)


def test_a_forked_child_does_not_wait_for_its_parents_callbacks():
    def body(rank):
        works = start_before_the_peer(rank, 2)
        if rank == 0:
            running, go_on = threading.Event(), threading.Event()
            works[0].get_future().then(lambda _: (running.set(), go_on.wait()))
            later = works[1].get_future().then(lambda done: done.value())
            release_the_peer(rank)
            running.wait()
        dist.barrier()
        if rank == 0:

            def child():
                signal.alarm(20)
                assert works[0].wait() and works[1].wait() and works[1].is_completed()
                assert_equal(later.value(), [total(2, 4)])

            (process := FORK.Process(target=child)).start()
            process.join()
            go_on.set()
            assert process.exitcode == 0

    run_job(2, body, timeout=30)


def test_a_callback_runs_on_the_worker_until_the_program_has_seen_the_end():
    def body(rank):
        def ended_work():
            work = dist.all_reduce(values(rank, 4), async_op=True)
            dist.barrier()  # So the call has ended, but nothing has told the program so.
            return work

        def thread_name(future):
            return future.value(), threading.current_thread().name

        expected = [values(0, 4) + values(1, 4)]
        total, name = ended_work().get_future().then(thread_name).wait()
        assert_equal(total, expected)
        assert name == "cr-futures"
        gathered = torch.futures.collect_all([ended_work().get_future()])
        assert_equal(gathered.wait()[0].value(), expected)

        work, names = ended_work(), []
        work.get_future().add_done_callback(lambda future: names.append(thread_name(future)[1]))
        work.wait()
        assert names == ["cr-futures"]

        future = ended_work().get_future()
        assert_equal(future.wait(), expected)
        assert future.then(thread_name).value()[1] == threading.current_thread().name

    run_job(2, body, timeout=30)


def test_the_future_of_an_ended_call_does_not_overtake_earlier_callbacks():
    def body(rank):
        def reduce_slowly(_future):
            time.sleep(0.2)
            dist.all_reduce(in_callback)

        in_callback, in_program = values(rank, 4), 100 * values(rank, 4)
        first, second = start_before_the_peer(rank, 2)
        while rank == 1 and not second._call.done():
            time.sleep(0.001)
        first.get_future().then(reduce_slowly)
        later = second.get_future()
        release_the_peer(rank)
        later.wait()
        dist.all_reduce(in_program)
        assert_equal([in_callback, in_program], [total(2, 4), 100 * total(2, 4)])

    run_job(2, body, timeout=30)


def test_transfers_end_in_any_order_on_threads_that_end_with_the_group():
    count = 300

    def body(rank):
        inbox = torch.zeros(count, 4)
        futures = [dist.irecv(inbox[tag], 1 - rank, tag=tag).get_future() for tag in range(count)]
        for tag in reversed(range(count)):
            dist.isend(tag + values(rank, 4), 1 - rank, tag=tag).get_future().wait()
            assert_equal(futures[tag].wait(), [tag + values(1 - rank, 4)])
        assert 1 <= len(threads()) <= 2

        group, before = dist.new_group(), set(threads())
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        future = dist.barrier(group, async_op=True).get_future()
        destroyed = future.then(lambda _: dist.destroy_process_group(group))
        release_the_peer(rank)
        destroyed.wait()
        for thread in set(threads()) - before:
            thread.join(3)  # Less than the time after which an idle worker ends anyway.
            assert not thread.is_alive()

        never = dist.irecv(torch.empty(1), 1 - rank).get_future()
        dist.barrier()
        dist.destroy_process_group()
        assert never.done() and not threads()

    run_job(2, body, timeout=30)


def test_the_future_of_a_recv_times_out():
    def body(rank):
        if rank == 0:
            dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
            with pytest.raises(RuntimeError, match="timed out"):
                dist.irecv(torch.empty(1), 1).get_future().wait()
        ended.wait()

    ended = FORK.Barrier(2)
    run_job(2, body, timeout=30)


def test_a_work_lives_as_long_as_torch_holds_it():
    def body(rank):
        work = dist.all_reduce(x := values(rank, 4), async_op=True)
        boxed, alive = work.boxed(), weakref.ref(work)
        del work
        gc.collect()
        dist.Work.unbox(boxed).wait()
        assert_equal(x, total(2, 4))
        del boxed
        gc.collect()
        assert alive() is None

        model = DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
        with model.join(divide_by_initial_world_size=False):
            for expected in [total(2, 4) / 2, values(1, 4)][: 1 + rank]:
                model.zero_grad()
                model(values(rank, 4)).sum().backward()
                assert_equal(model.module.weight.grad[0], expected)

    run_job(2, body, timeout=30)


def test_a_model_that_shares_buffers_keeps_its_group_open():
    def body(rank):
        comm = communicator()
        model = DistributedDataParallel(torch.nn.BatchNorm1d(4))
        model(values(rank, 2, 4)).sum().backward()
        dist.all_reduce(x := values(rank, 2**20), async_op=True)
        dist.destroy_process_group()
        assert_equal(x, total(2, 2**20))
        with torch.no_grad():
            model.eval()(torch.ones(2, 4))
        torch.testing.assert_close(model.module.running_mean, values(0, 2, 4).mean(0) / 10)
        del model
        gc.collect()
        with pytest.raises(cr.Error, match="closed"):
            comm.barrier()

    run_job(2, body, timeout=30)
