"""The rest of what torch asks of a backend: works, futures, groups, failures and observers."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType
from torch.distributed.distributed_c10d import _abort_process_group
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import closeranks as cr
from closeranks.torch import communicator
from ranks import FORK, run_ranks, signal_self_soon
from torch_jobs import assert_equal, run_job, total, values

LARGE = 2**18


def backend():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def test_work_and_future():
    def body(rank):
        x, piece = values(rank, 6), torch.empty(3)
        if rank == 1:
            looked.wait()
        works = [
            dist.reduce_scatter_single(piece, x.clone(), async_op=True),
            dist.all_reduce(x, async_op=True),
        ]
        doubled = works[1].get_future().then(lambda future: 2 * future.value()[0])
        if rank == 0:
            assert not (works[1].is_completed() or doubled.done())
            with pytest.raises(cr.Timeout, match="rank 1"):
                works[1].wait(timedelta(milliseconds=20))
            looked.set()
        poll(works[1])
        assert_equal(works[1].result(), [total(2, 6)])
        assert_equal(doubled.wait(), 2 * total(2, 6))
        assert_equal(works[0].get_future().wait(), [total(2, 6).chunk(2)[rank]])
        assert backend().get_error() == ErrorType.SUCCESS

    looked = FORK.Event()
    run_job(2, body)


def test_a_callback_may_wait_for_another_collective():
    def body(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        future = dist.all_reduce(values(rank, 6), async_op=True).get_future().then(again)
        assert_equal(future.wait(), 2 * total(2, 6))

    run_job(2, body, timeout=20)


@pytest.mark.parametrize("count", [3, LARGE])
def test_send_and_recv(count):
    def body(rank):
        before, after = (rank - 1) % 3, (rank + 1) % 3
        x, expected = values(rank, count), values(before, count)

        works = [dist.irecv(inbox := torch.empty(count), tag=4), dist.isend(x, after, tag=4)]
        for work in works:
            poll(work)
        assert works[0]._source_rank() == before
        assert_equal(inbox, expected)

        sending = dist.isend(x, after)
        assert dist.recv(inbox.zero_()) == before
        sending.get_future().wait()
        assert_equal(inbox, expected)

        batch = [dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, inbox.zero_(), before)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert_equal(inbox, expected)

    run_job(3, body)


def test_new_group():
    def body(rank):
        assert communicator() is communicator(dist.group.WORLD) is cr.torch.communicator()
        group = dist.new_group([1, 3])
        dist.barrier()
        if rank not in (1, 3):
            with pytest.raises(ValueError, match="not a member"):
                communicator(group)
            return
        comm = communicator(group)
        assert (comm.rank, comm.members) == (dist.get_rank(group), [1, 3])
        assert dist.get_backend(group) == "closeranks"
        x = values(rank, 4)
        work = dist.broadcast(x, 3, group, async_op=True)
        assert_equal(comm.all_reduce(x), 2 * values(3, 4))
        assert work.is_completed()
        if rank == 3:
            dist.send(x, 1, group)
        else:
            assert dist.recv(x, group=group) == 3

    run_job(4, body)


@pytest.mark.parametrize("delay", [0, 0.5])
def test_new_group_names_the_rank_that_took_the_store_with_it(delay):
    def body(rank):
        dist.barrier()
        if rank == 0:
            time.sleep(0.2)
        if rank == 2:
            time.sleep(delay)
            with pytest.raises(cr.RankFailure, match="store") as caught:
                dist.new_group([1, 2])
            assert caught.value.members == [0]

    run_job(3, body, timeout=20)


def test_destroy_and_init_again(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        for _ in range(3):
            dist.init_process_group("closeranks", store=store, rank=rank, world_size=2)
            comm, x = communicator(), values(rank, LARGE)
            dist.all_reduce(x, group=dist.new_group([0, 1]), async_op=True)
            dist.destroy_process_group()
            assert_equal(x, total(2, LARGE))
            with pytest.raises(cr.Error, match="closed"):
                comm.barrier()

    run_ranks(2, body)


def test_sequence_numbers_count_collectives():
    def body(rank):
        group = dist.group.WORLD
        before = group._get_sequence_number_for_group()
        dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(1), 0, async_op=True).wait()
        assert group._get_sequence_number_for_group() == before + 2

    run_job(2, body)


def test_a_death_reaches_calls_works_and_futures():
    def body(rank):
        if rank == 1:
            signal_self_soon(signal.SIGKILL)
            signal.pause()
        work = dist.all_reduce(torch.ones(4), async_op=True)
        with pytest.raises(RuntimeError, match="rank 1 died"):
            work.get_future().wait()
        assert work.is_completed()
        for call in (work.wait, dist.barrier, lambda: dist.all_reduce(torch.ones(4))):
            with pytest.raises(cr.RankFailure) as caught:
                call()
            assert caught.value.members == [1]
        assert backend().get_error() == ErrorType.REMOTE_ERROR
        dist.destroy_process_group()

    run_job(3, body, may_die=[1], timeout=20)


def test_ddp_backward_raises_when_it_loses_a_peer():
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        for _ in range(2):
            model(torch.ones(4)).sum().backward()
        loss = model(torch.ones(4)).sum()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(cr.RankFailure, match="rank 1 died"):
            loss.backward()

    run_job(2, body, may_die=[1], timeout=30)


def test_abort_ends_pending_work_and_tells_the_peers():
    def body(rank):
        own = backend()
        work = dist.irecv(torch.ones(1), 1 - rank)
        posted.wait()
        if rank == 0:
            _abort_process_group()
        with pytest.raises(cr.Error, match="rank 0 aborted"):
            work.wait()
        assert own.get_error() == (ErrorType.COMM_ERROR, ErrorType.REMOTE_ERROR)[rank]

    posted = FORK.Barrier(2)
    run_job(2, body, timeout=20)


@pytest.mark.parametrize("how", ["set_timeout", "new_group", "monitored_barrier"])
def test_timeouts_name_the_absent_rank(how):
    limit = timedelta(seconds=1)

    def body(rank):
        group = dist.new_group(timeout=limit) if how == "new_group" else dist.group.WORLD
        if how == "set_timeout":
            group.set_timeout(limit)
        if rank != 1:
            with pytest.raises(cr.Timeout, match="rank 1") as caught:
                if how == "monitored_barrier":
                    dist.monitored_barrier(timeout=limit)
                else:
                    dist.all_reduce(torch.ones(1), group=group)
            assert caught.value.members == [1]
        timed_out.wait()
        assert group._get_backend(torch.device("cpu")).get_error() == ErrorType.TIMEOUT

    timed_out = FORK.Barrier(3)
    run_job(3, body, timeout=20)


@pytest.mark.parametrize(
    "wait",
    [
        lambda: dist.all_reduce(torch.ones(1)),
        lambda: dist.broadcast(torch.ones(1), 0),
        lambda: dist.recv(torch.ones(1)),
        lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
        lambda: dist.new_group([0, 1]),
    ],
    ids=["all_reduce", "broadcast", "recv", "work", "new_group"],
)
def test_ctrl_c_ends_a_wait(wait):
    def body(rank):
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                signal_self_soon(signal.SIGINT)
                wait()
        interrupted.wait()

    interrupted = FORK.Barrier(2)
    run_job(2, body, timeout=20)


def test_data_loader_workers_do_no_harm():
    def body(rank):
        loader = torch.utils.data.DataLoader(values(rank, 4, 5), batch_size=2, num_workers=1)
        for _ in range(2):
            for batch, expected in zip(loader, total(2, 4, 5).chunk(2), strict=True):
                dist.all_reduce(batch, async_op=True).get_future().wait()
                assert_equal(batch, expected)

    run_job(2, body)


def test_debug_level_detail():
    def body(rank):
        dist.set_debug_level_from_env()
        dist.init_process_group("closeranks")
        assert dist.get_debug_level() == dist.DebugLevel.DETAIL
        x = values(rank, 4)
        dist.all_reduce(x, group=dist.new_group([0, 1]), async_op=True).wait()
        assert_equal(x, total(2, 4))
        model = DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
        model(values(rank, 4)).sum().backward()
        assert_equal(model.module.weight.grad[0], total(2, 4) / 2)
        assert communicator().size == 2

    run_ranks(2, body, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})


def make_the_commonest_calls():
    dist.all_reduce(torch.ones(2))
    dist.all_gather_single(torch.ones(4), torch.ones(2))
    dist.reduce_scatter_single(torch.ones(1), torch.ones(2))
    dist.broadcast(torch.ones(2), 0)


def test_the_profiler_sees_calls():
    def body(rank):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            make_the_commonest_calls()
        names = [event.name for event in profile.events()]
        for call in ("all_reduce", "all_gather", "reduce_scatter", "broadcast"):
            assert names.count(f"closeranks:{call}") == 1, names

    run_job(2, body)


def test_comm_debug_mode_sees_calls():
    def body(rank):
        with CommDebugMode() as mode:
            make_the_commonest_calls()
        assert list(mode.get_comm_counts().values()) == [1] * 4

    run_job(2, body)
