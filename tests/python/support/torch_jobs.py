"""Runs a function as the ranks of a torch.distributed job."""

import os
import signal

import torch
import torch._dynamo  # DDP needs it, and each forked rank would take seconds to import it.
import torch.distributed as dist

from closeranks.torch import communicator
from ranks import FORK, run_ranks

# closeranks only watches the ranks, and Gloo moves every tensor, as NCCL does in a job on GPUs.
BESIDE_GLOO = "meta:closeranks,cpu:gloo"


def run_job(size, body, *, backend="closeranks", **options):
    def join_and_run(rank):
        dist.init_process_group(backend)
        result = body(rank)
        if "gloo" in backend and backend != BESIDE_GLOO:
            finished.wait()  # On Gloo, a rank that exits can fail a call that it has completed.
        return result

    finished = FORK.Barrier(size)
    return run_ranks(size, join_and_run, **options)


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that any order of summing gives the same result."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 40, shape, generator=generator).to(dtype)


def total(size, *shape, dtype=torch.float32):
    return sum(values(rank, *shape) for rank in range(size)).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def run_elastic(size, body, *, env=None, timeout=30, **options):
    env = {"CLOSERANKS_ELASTIC": "1", **(env or {})}
    return run_job(size, body, env=env, timeout=timeout, **options)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_job_is(members):
    """torch's tables and the calls themselves agree that these are the job's ranks."""
    comm, ranks = communicator(), list(range(len(members)))
    assert comm.members == members
    assert (dist.get_rank(), dist.get_world_size()) == (comm.rank, len(members))
    assert dist.get_process_group_ranks(dist.group.WORLD) == ranks
    assert [dist.get_global_rank(dist.group.WORLD, rank) for rank in ranks] == ranks
    gathered = [None] * len(members)
    dist.all_gather_object(gathered, members[comm.rank])
    assert gathered == members
