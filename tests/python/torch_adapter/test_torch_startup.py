"""The ways in which a torch program comes to run on closeranks, or beside it."""

import gc
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import closeranks as cr
from closeranks.torch import communicator, recover, replace_gloo
from ranks import FORK, run_program, run_ranks
from torch_jobs import assert_equal, run_job, total, values

SCRIPT = """
import os, sys
import torch
import torch.distributed as dist

def main(rank):
    assert "closeranks" not in sys.modules
    dist.init_process_group("closeranks", rank=rank, world_size=2)
    x = torch.tensor([10**rank], dtype=torch.int16)
    dist.all_reduce(x)
    os.write(1, f"rank {rank} got {x.item()}\\n".encode())

if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(main, nprocs=2)
    else:
        main(int(os.environ["RANK"]))
"""


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_torchs_launchers_need_no_import(launcher, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *(torchrun if launcher == "torchrun" else []), script, launcher]

    def body(rank):
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    (output,) = run_ranks(1, body, timeout=120)
    assert sorted(output.splitlines()) == ["rank 0 got 11", "rank 1 got 11"]


def assert_sums(rank, size=2):
    x = values(rank, 5)
    dist.all_reduce(x)
    assert_equal(x, total(size, 5))


@pytest.mark.parametrize("size", [1, 3])
def test_file_init(size, tmp_path):
    def body(rank):
        method = (tmp_path / "store").as_uri()
        dist.init_process_group("closeranks", method, rank=rank, world_size=size)
        assert_sums(rank, size)

    run_ranks(size, body)


def test_init_after_destroy_with_other_members(tmp_path):
    """One store serves all. The processes are listed by rank, and meet unequally often."""
    jobs = [[0, 1], [2, 0, 1], [1], [1, 2], [2, 1, 0], [0, 2]]

    def body(process):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(process)  # Each agent counts its own.
        store = dist.FileStore(str(tmp_path / "store"), -1)
        for index, job in enumerate(jobs):
            os.environ["CLOSERANKS_ELASTIC"] = str(index % 2)
            if process in job:
                place = {"rank": job.index(process), "world_size": len(job)}
                dist.init_process_group("closeranks", store=store, **place)
                for group in (None, dist.new_group()):
                    dist.all_reduce(x := values(process, 5), group=group)
                    assert_equal(x, sum(values(member, 5) for member in job))
                dist.destroy_process_group()
            ended.wait()
        if process == 2:
            place = {"rank": 1, "world_size": 2, "timeout": timedelta(seconds=0.2)}
            with pytest.raises(cr.Timeout, match=r"after 0.2 s waiting for rank 0$"):
                dist.init_process_group("closeranks", store=store, **place)
        ended.wait()

    ended = FORK.Barrier(3)
    run_ranks(3, body)


@pytest.mark.parametrize("elastic", ["0", "1"])
def test_a_group_across_two_jobs(elastic, tmp_path):
    """Process 0 is a job of its own, as a trainer is beside the servers that get its weights."""

    def body(process):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        job = [1, 2] if process else [0]
        place = {"rank": job.index(process), "world_size": len(job)}
        dist.init_process_group("closeranks", store=dist.PrefixStore(str(job), store), **place)
        both, _ = dist.distributed_c10d._new_process_group_helper(
            3, process, [], "closeranks", store, "both", timeout=timedelta(seconds=30)
        )
        both.allreduce([x := values(process, 5)]).wait()
        assert_equal(x, total(3, 5))
        if process != 1:
            dist.shrink_group([1], both)
            both.allreduce([x := values(process, 5)]).wait()
            assert_equal(x, values(0, 5) + values(2, 5))
        shrunk.wait()
        recover()
        dist.all_reduce(x := values(process, 5))
        assert_equal(x, sum(values(member, 5) for member in job))

    shrunk = FORK.Barrier(3)
    run_ranks(3, body, env={"CLOSERANKS_ELASTIC": elastic})


def assert_ddp_averages(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    model(values(rank, 4)).sum().backward()
    assert_equal(model.module.weight.grad[0], total(2, 4) / 2)


MIXED = "cpu:closeranks,cuda:gloo"


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
@pytest.mark.parametrize("backend", ["cpu:closeranks", MIXED])
def test_a_backend_for_each_device(backend, debug):
    def body(rank):
        dist.set_debug_level(getattr(dist.DebugLevel, debug))
        dist.init_process_group(backend)
        gc.collect()
        assert_sums(rank)
        # DDP's logger crashes on the wrapper that DETAIL puts round Gloo, whatever is beside it.
        if (backend, debug) != (MIXED, "DETAIL"):
            assert_ddp_averages(rank)
        assert communicator().size == 2
        if "cuda" in backend:
            other = dist.group.WORLD._get_backend(torch.device("cuda"))
            assert other.name() == "gloo"
        dist.destroy_process_group()

    run_ranks(2, body, timeout=20)


@pytest.mark.xfail(
    torch.__version__ < "2.16",
    reason="torch's own group wraps a Work, and forwards only wait and get_future",
    strict=True,
)
def test_works_of_a_group_that_is_shared_with_another_backend():
    def body(rank):
        work = dist.isend(values(rank, 3), 1 - rank)
        assert dist.recv(torch.empty(3)) == 1 - rank
        while not work.is_completed():
            pass
        dist.barrier()

    run_job(2, body, backend=MIXED, timeout=20)


@pytest.mark.parametrize("backend", ["gloo", "closeranks"])
def test_init_beside_a_torch_job(backend):
    def body(rank):
        for comm in (cr.init(), cr.init()):
            assert (comm.rank, comm.size) == (rank, 2)
            assert_equal(comm.all_reduce(values(rank, 5)), total(2, 5))
            comm.close()
        if backend == "gloo":
            with pytest.raises(ValueError, match="runs on 'gloo'"):
                communicator()
        assert_sums(rank)

    run_job(2, body, backend=backend)


def test_a_closeranks_group_inside_a_gloo_job():
    def body(rank):
        group = dist.new_group([0, 2], backend="closeranks")
        if rank != 1:
            assert communicator(group).members == [0, 2]
            dist.barrier(group)
        assert_sums(rank, 3)

    run_job(3, body, backend="gloo")


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", None])
def test_replace_gloo(backend):
    def body(rank):
        replace_gloo()
        dist.init_process_group(backend)
        assert communicator().size == communicator(dist.new_group(backend="gloo")).size == 2
        assert_sums(rank)
        assert_ddp_averages(rank)

    run_ranks(2, body)


def test_replace_gloo_by_setting():
    program = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        from closeranks.torch import communicator
        print(communicator().size)
    """
    assert run_program(1, program, env={"CLOSERANKS_REPLACE_GLOO": "1"})[0].endswith("1\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ('torch.__version__ = type(torch.__version__)("2.8.0")', "needs torch 2.9 or newer, but"),
        ("del torch._C._collect_all", "which lacks torch._C._collect_all"),
    ],
)
def test_a_torch_that_cannot_work_gets_a_clear_message(change, message):
    program = f"""
        import torch, torch.distributed as dist
        {change}
        try:
            dist.init_process_group("closeranks")
        except ImportError as error:
            print(error)
        import closeranks as cr
        assert cr.init().all_reduce(torch.ones(1)) == 1
    """
    assert message in run_program(1, program)[0]


def test_a_bad_setting_fails_in_init_and_not_in_the_import_of_torch():
    program = """
        import torch, torch.distributed as dist
        try:
            dist.init_process_group("gloo")
        except ValueError as error:
            print(error)
    """
    assert "is 'maybe'" in run_program(1, program, env={"CLOSERANKS_REPLACE_GLOO": "maybe"})[0]


def test_the_interpreter_exits_cleanly_with_futures_pending():
    program = """
        import torch, torch.distributed as dist
        dist.init_process_group("closeranks")
        x, square = torch.ones(100_000), torch.ones(200, 200)
        dist.irecv(x.clone(), 1 - dist.get_rank()).get_future()
        for _ in range(300):
            dist.all_reduce(x, async_op=True).get_future().then(lambda _: square @ square)
    """
    run_program(2, program)
