"""torch's groups and rank tables, as ranks leave and come."""

import contextlib
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

import closeranks as cr
from closeranks.torch import communicator, grow, recover
from launching import wait_until
from ranks import FORK, run_ranks
from torch_jobs import assert_equal, assert_job_is, die, run_elastic, run_job, values

EITHER_KIND = pytest.mark.parametrize("run", [run_elastic, run_job], ids=["elastic", "plain"])


def our_threads():
    names = []
    for path in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has just ended.
            names.append((path / "comm").read_text())
    return [name for name in names if name.startswith("cr-")]


def error_state():
    return dist.group.WORLD._get_backend(torch.device("cpu")).get_error()


def lose(victims, rank):
    dist.barrier()
    if rank in victims:
        die()
    with pytest.raises(cr.RankFailure):
        dist.barrier()


def assert_sums(rank, members, group=None):
    x = values(rank, 5)
    dist.all_reduce(x, group=group)
    assert_equal(x, sum(values(member, 5) for member in members))


def assert_ddp_averages(rank, members, group=None):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, bias=False), process_group=group)
    model(values(rank, 4)).sum().backward()
    expected = sum(values(member, 4) for member in members) / len(members)
    torch.testing.assert_close(model.module.weight.grad[0], expected)


@EITHER_KIND
def test_groups_and_init_work_after_the_store_has_died(run):
    def body(rank):
        world, old = dist.group.WORLD, dist.new_group([1, 2])
        lose([0], rank)
        assert error_state() == ErrorType.REMOTE_ERROR
        recover()
        assert dist.group.WORLD is world and error_state() == ErrorType.SUCCESS
        assert_job_is([1, 2, 3])
        if rank != 3:
            with pytest.raises(ValueError, match="not initialized"):
                dist.all_reduce(torch.ones(1), group=old)

        pair = dist.new_group([0, 2])
        if rank != 2:
            assert communicator(pair).members == [1, 3]
            assert dist.get_process_group_ranks(pair) == [0, 2]
            assert_sums(rank, [1, 3], pair)
        beside = cr.init()
        assert beside.all_gather(torch.tensor([rank])).tolist() == beside.members == [1, 2, 3]
        parts = DTensor.from_local(values(rank, 3), init_device_mesh("cpu", (3,)), [Partial()])
        assert_equal(parts.full_tensor(), values(1, 3) + values(2, 3) + values(3, 3))
        with pytest.raises(RuntimeError, match="share no store"):
            dist.new_group(backend="gloo")
        dist.destroy_process_group()

    run(4, body, may_die=[0])


def test_other_backends_keep_the_store_while_its_host_lives():
    def body(rank):
        dist.new_group(backend="gloo")
        lose([1], rank)
        recover()
        assert_sums(rank, [0, 2], dist.new_group(backend="gloo"))
        dist.barrier()  # On Gloo, a rank that exits can fail a call that it has completed.

    run_elastic(3, body, may_die=[1])


@EITHER_KIND
@pytest.mark.parametrize("wait", ["for the one who recovers", "for each other"])
def test_recover_fetches_ranks_out_of_subgroups(run, wait):
    def body(rank):
        first, chain, apart = (dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [2, 3]))
        dist.barrier()
        if rank == 0:
            die()
        with pytest.raises(cr.RankFailure):
            if rank == 1:
                dist.barrier(first)
            elif rank == 2 and wait == "for the one who recovers":
                dist.barrier(chain)
            else:
                dist.recv(torch.ones(1), 5 - rank, apart)
        recover()
        assert_job_is([1, 2, 3])

    run(4, body, may_die=[0], timeout=20)


def test_new_group_does_not_wait_for_the_dead():
    def body(rank):
        dist.barrier()
        if rank == 2:
            die()
        with pytest.raises(cr.RankFailure):
            dist.new_group([0, 1, 2])
        recover()
        assert_sums(rank, [0, 1], dist.new_group([0, 1]))

    run_elastic(3, body, may_die=[2])


def test_new_group_keeps_to_its_own_timeout():
    def body(rank):
        if rank == 0:
            with pytest.raises(cr.Timeout, match="waiting for rank 1"):
                dist.new_group(timeout=timedelta(seconds=0.2))
        gave_up.wait()
        recover()
        assert_sums(rank, [0, 1], dist.new_group())

    gave_up = FORK.Barrier(2)
    run_elastic(2, body)


def test_recover_excludes_a_late_rank():
    def body(rank):
        if rank == 1:
            repaired.wait()
            with pytest.raises(cr.Evicted):
                recover()
        else:
            # Rank 2 is in the barrier before the clock starts, so only rank 1 can be late.
            work = dist.barrier(async_op=True) if rank == 2 else None
            entered.wait()
            with pytest.raises(cr.Timeout) as caught:
                work.wait() if work else dist.barrier(timeout=timedelta(seconds=0.3))
            recover(exclude=caught.value.members)
            assert_job_is([0, 2])
            repaired.wait()
        finished.wait()

    entered, repaired, finished = FORK.Barrier(2), FORK.Barrier(3), FORK.Barrier(3)
    run_elastic(3, body)


def test_a_frozen_rank_wakes_to_find_itself_evicted():
    def body(rank):
        pids = [None] * 3
        dist.all_gather_object(pids, os.getpid())
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(cr.Evicted):
                dist.barrier()
            assert error_state() == ErrorType.COMM_ERROR
            with pytest.raises(cr.Evicted):
                recover()
        else:
            with pytest.raises(cr.RankFailure):
                dist.barrier()
            recover()
            assert_job_is([0, 2])
            os.kill(pids[1], signal.SIGCONT)
        finished.wait()

    finished = FORK.Barrier(3)
    run_elastic(3, body, env={"CLOSERANKS_HEARTBEAT": "1"})


@pytest.mark.parametrize("backend", ["gloo", "cpu:closeranks,cuda:gloo"])
def test_only_our_own_default_group_can_be_repaired(backend):
    def body(rank):
        for call in (recover, grow):
            with pytest.raises(ValueError, match="be elastic if it has other"):
                call()

    run_job(1, body, backend=backend)


@EITHER_KIND
@pytest.mark.parametrize("flags", [c10d.SHRINK_DEFAULT, c10d.SHRINK_ABORT])
def test_shrink_group_twice(run, flags):
    def body(rank):
        lose([0], rank)
        group = dist.shrink_group([0], shrink_flags=flags)
        assert group is dist.group.WORLD and group.name() == "closeranks"
        assert_job_is([1, 2, 3])
        if rank == 2:  # It lives, but the others shrink without it. Its group rank is now 1.
            finished.wait()
            return
        dist.shrink_group([1], shrink_flags=flags)
        assert_job_is([1, 3])
        assert_ddp_averages(rank, [1, 3])
        finished.wait()

    finished = FORK.Barrier(3)
    run(4, body, may_die=[0])


def test_shrink_a_subgroup():
    def body(rank):
        group = dist.new_group([1, 2, 3])
        dist.barrier()
        if rank == 2:
            die()
        if rank != 0:
            group = dist.shrink_group([1], group)
            assert dist.get_process_group_ranks(group) == [1, 3]
            assert (dist.get_rank(group), dist.get_world_size(group)) == (rank // 2, 2)
            assert (dist.get_rank(), dist.get_global_rank(group, 1)) == (rank, 3)
            assert_ddp_averages(rank, [1, 3], group)
        finished.wait()

    finished = FORK.Barrier(3)
    run_elastic(4, body, may_die=[2])


def exchange_handles(folder, uuid, rank, ranks):
    (folder / f"{rank}.new").write_text(c10d._get_reconfigure_handle())
    (folder / f"{rank}.new").rename(folder / f"{uuid}.{rank}")
    paths = [folder / f"{uuid}.{other}" for other in ranks]
    while not all(path.exists() for path in paths):
        time.sleep(0.005)
    return [path.read_text() for path in paths]


def test_reconfigure_drops_reorders_and_adds_ranks(tmp_path):
    def body(rank):
        # A store of its own for each rank shows that none is needed.
        options = {"store": dist.HashStore(), "rank": rank, "world_size": 4}
        dist.init_process_group("closeranks", enable_reconfigure=True, **options)
        assert c10d._supports_reconfigure()
        with pytest.raises(RuntimeError, match="needs _reconfigure"):
            dist.all_reduce(torch.ones(1))
        with pytest.raises(ValueError, match="not a handle"):
            c10d._reconfigure(1, ["nonsense"])

        if rank != 3:
            c10d._reconfigure(1, set(exchange_handles(tmp_path, 1, rank, [0, 1, 2]))).wait()
            assert_job_is([0, 1, 2])
            lose([0], rank)
        c10d._reconfigure(-2, exchange_handles(tmp_path, 2, rank, [2, 3, 1])).wait()
        assert_job_is([2, 3, 1])
        assert_ddp_averages(rank, [1, 2, 3])
        assert_sums(rank, [1, 2, 3], dist.new_group())
        mesh = cr.Mesh(communicator())
        c10d._reconfigure(3, exchange_handles(tmp_path, 3, rank, [1, 2, 3])).wait()
        with pytest.raises(cr.Error, match="replaced the communicator of this Mesh"):
            mesh["dp"].barrier()
        mesh.close()
        dist.destroy_process_group()
        wait_until(lambda: not our_threads())

    run_ranks(4, body, may_die=[0], timeout=30)


def test_destroy_stops_all_threads_after_groups_were_formed_without_the_store():
    def body(rank):
        recover()
        assert_sums(rank, [0, 1], dist.new_group([0, 1]))
        assert our_threads()
        dist.destroy_process_group()
        wait_until(lambda: not our_threads())

    run_job(2, body, timeout=30)


def test_reconfigure_joins_processes_that_each_began_alone(tmp_path):
    def body(rank):
        dist.init_process_group("closeranks", store=dist.HashStore(), rank=0, world_size=1)
        c10d._reconfigure(7, exchange_handles(tmp_path, 7, rank, [0, 1])).wait()
        assert_job_is([0, 1])
        assert dist.get_rank() == rank

    run_ranks(2, body, timeout=30)


def test_grow_with_nobody_waiting_changes_nothing():
    def body(rank):
        group = dist.new_group()
        assert grow() == 0
        with pytest.raises(cr.Timeout):
            grow(count=1, timeout=0.1)
        assert_job_is([0, 1])
        assert_sums(rank, [0, 1], group)

    run_elastic(2, body)
