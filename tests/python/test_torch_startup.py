"""The ways in which a torch program comes to run on closeranks, or beside it."""

import gc
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import closeranks as cr
from closeranks.torch import communicator, replace_gloo
from ranks import run_program, run_ranks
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


def test_an_older_torch_gets_a_clear_message():
    program = """
        import torch, torch.distributed as dist
        torch.__version__ = "2.13.0+cpu"
        try:
            dist.init_process_group("closeranks")
        except ImportError as error:
            print(error)
        import closeranks as cr
        assert cr.init().all_reduce(torch.ones(1)) == 1
    """
    (output,) = run_program(1, program)
    assert "needs torch 2.14 or newer, but this is torch 2.13.0+cpu" in output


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
