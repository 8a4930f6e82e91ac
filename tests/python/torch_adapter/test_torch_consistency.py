"""What a process knows of its rank, in variables and samplers, after a change of members."""

import os

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import closeranks as cr
from closeranks.torch import recover
from clusters import layout
from torch_jobs import die, run_elastic

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def lose(victim):
    dist.barrier()
    if dist.get_rank() == victim:
        die()
    with pytest.raises(cr.RankFailure):
        dist.barrier()
    recover()


def test_the_variables_are_true_again():
    def body(rank):
        lose(0)
        assert "ROLE_RANK" not in os.environ
        return [int(os.environ[name]) for name in NAMES]

    with layout("aabb"):
        assert run_elastic(4, body, may_die=[0])[1:] == [[0, 3, 0, 1], [1, 3, 0, 2], [2, 3, 1, 2]]


def test_a_replacement_has_its_new_rank_in_its_variables(launcher):
    source = """
        import torch.distributed as dist, closeranks as cr
        dist.init_process_group("closeranks")
        if cr.torch.communicator().epoch == 0:
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                dist.barrier()
            except cr.RankFailure:
                cr.torch.recover()
                cr.torch.grow(count=1)
        cr.init().barrier()
        say("was", rank, "is", *map(os.environ.get, ("RANK", "ROLE_RANK", "LOCAL_RANK")))
        """
    job = launcher.run(2, source, ["--respawn"])
    assert job.finish(120) == 0, job.output
    assert {"was 1 is 0 0 0", "was 0 is 1 1 1"} <= set(job.lines)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_raises_and_does_not_skip_a_lost_share(workers):
    def body(rank):
        data = list(range(12))
        sampler, whole = DistributedSampler(data), DistributedSampler(data, 1, 0, shuffle=False)
        loader = DataLoader(data, 2, sampler=sampler, num_workers=workers)
        batches, indices = iter(loader), iter(sampler)
        recover()  # Nobody is lost, so the shares stay.
        assert len(next(batches)) == 2
        lose(1)
        for stale in (batches, indices, sampler, loader):
            with pytest.raises(RuntimeError, match="DistributedSampler was made before"):
                list(stale)
        assert list(whole) == data
        return list(DistributedSampler(data))

    first, _, last = run_elastic(3, body, may_die=[1])
    assert sorted(first + last) == list(range(12))
