"""Coalesced calls, whose small tensors travel together."""

import faulthandler
import os
import resource
import signal

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import closeranks as cr
from closeranks.torch import recover
from ranks import FORK
from torch_jobs import assert_equal, run_elastic, run_job

SIZE = 3
DTYPES = [torch.float32, torch.bfloat16, torch.float64]
# Enough small ones for several packs, with an empty one and a large one among them.
COUNTS = [1, 0, 7, 20_000, 33, *range(1_200, 1_290)]
TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "tcp"])


def noise(rank, scale=1, counts=COUNTS):
    """Every fourth tensor is strided on rank 1."""
    generator = torch.Generator().manual_seed(rank)
    tensors = []
    for index, count in enumerate(counts):
        dtype = DTYPES[index % len(DTYPES)]
        column = torch.randn(scale * count, 2, generator=generator).to(dtype)[:, 0]
        tensors.append(column if rank == 1 and index % 4 == 0 else column.clone())
    return tensors


def together(collective, *sides, async_ops=False):
    with dist._coalescing_manager(async_ops=async_ops) as manager:
        for arguments in zip(*sides, strict=True):
            collective(*arguments)
    manager.wait()


def summed(by_rank):
    """Three ranks' tensors, as (a + b) + c with one rounding."""
    return [
        sum(each.to(torch.promote_types(each.dtype, torch.float32)) for each in column).to(
            column[0].dtype
        )
        for column in zip(*by_rank, strict=True)
    ]


@TRANSPORTS
def test_results_mismatches_and_order(transport):
    def check_results(rank, async_ops):
        by_rank = [noise(each) for each in range(SIZE)]
        together(dist.all_reduce, tensors := noise(rank), async_ops=async_ops)
        assert_equal(tensors, summed(by_rank))

        together(dist.all_gather_single, out := noise(rank, SIZE), noise(rank), async_ops=async_ops)
        assert_equal(out, [torch.cat(column) for column in zip(*by_rank, strict=True)])

        wide = summed([noise(each, SIZE) for each in range(SIZE)])
        out = noise(rank)
        together(dist.reduce_scatter_single, out, noise(rank, SIZE), async_ops=async_ops)
        assert_equal(out, [each.view(SIZE, len(each) // SIZE)[rank] for each in wide])

    def check_mismatches(rank):
        for odd in (
            [torch.ones(3), torch.ones(5)],  # The pack would be as long.
            [torch.ones(4), torch.ones(4, dtype=torch.int32)],
            [torch.ones(4), torch.ones(4), torch.ones(0)],
            [torch.ones(4), torch.ones(40_000)],
            [torch.ones(8)],
        ):
            tensors = odd if rank == 1 else [torch.ones(4), torch.ones(4)]
            with pytest.raises(cr.Mismatch, match="ranks 0, 2 passed 4 of float32, 4 of float32;"):
                together(dist.all_reduce, tensors)
            assert all((each == 1).all() for each in tensors)

    def check_aliases(rank):
        """Each call reads what was there before them all, and the later output wins."""
        for count in (4, 40_000):
            ramp = torch.arange(float(count))
            x, y = ramp + rank, ramp - rank
            together(dist.all_reduce, [x, y, x[:2], x])
            assert_equal([x, y], [3 * ramp + 3, 3 * ramp - 3])

            x, y = ramp + rank, ramp - rank
            together(dist.all_reduce, [x, x if rank == 1 else y])
            assert_equal([x, y][rank != 1], 3 * ramp - 1)
            assert_equal([x, y][rank == 1], ramp - 1 if rank == 1 else 3 * ramp + 3)

            # The column and the row start apart, and cross in one element.
            table = torch.arange(3.0 * count).view(count, 3) + rank
            expected = table.clone()
            for part in ((slice(None), 1), 2):
                expected[part] = 3 * (table[part] - rank) + 3
            together(dist.all_reduce, [table[:, 1], table[2]])
            assert_equal(table, expected)

            dist.all_gather([x] * SIZE, ramp + rank)
            assert_equal(x, ramp + SIZE - 1)

    def check_order(rank):
        # Rank 0 queues the coalesced call before the broadcast can have written its input.
        x, y = torch.arange(4.0) + rank, torch.arange(4.0) - rank
        if rank != 0:
            queued.wait()
        dist.broadcast(x, 2, async_op=True)
        options = c10d.AllreduceCoalescedOptions()
        options.reduceOp = dist._make_nccl_premul_sum(rank + 1.0)
        work = dist.group.WORLD.allreduce_coalesced([x, y], options)
        queued.set()
        work.wait()
        assert_equal([x, y], [6 * torch.arange(2.0, 6), 6 * torch.arange(4.0) - 8])

    def body(rank):
        check_mismatches(rank)
        check_aliases(rank)
        check_order(rank)
        for async_ops in (False, True):
            check_results(rank, async_ops)

    queued = FORK.Event()
    run_job(SIZE, body, env={"CLOSERANKS_TRANSPORT": transport})


def test_staging_does_not_grow_with_the_list():
    def body(rank):
        torch.set_num_threads(1)
        whole = torch.arange(2.0**23).add_(rank)
        rows = list(whole.view(-1, 2**12))
        together(dist.all_reduce, rows[:64])
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        together(dist.all_reduce, rows[64:])
        together(lambda each: dist.all_reduce(each, dist.ReduceOp.MAX), whole.view(-1, 8).unbind(1))
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        assert 1024 * grown < whole.nbytes / 4
        assert torch.equal(whole, torch.arange(2.0**23).mul_(2).add_(1))

    run_job(2, body)


@TRANSPORTS
def test_a_death_between_packs_leaves_every_input_as_it_was(transport, tmp_path):
    def body(rank):
        tensors = noise(rank, counts=counts)
        if rank == 2:
            # The last tensor is too long for a pack, so this rank dies on reading it.
            tensors[-1] = unreadable(tensors[-1])
        with pytest.raises(cr.RankFailure):
            together(dist.all_reduce, tensors)
        assert_equal(tensors, noise(rank, counts=counts))
        recover()
        together(dist.all_reduce, tensors)
        assert_equal(tensors, summed([noise(each, counts=counts) for each in range(2)]))

    def unreadable(model):
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        path = tmp_path / "emptied"
        model.numpy().tofile(path)
        tensor = torch.from_file(str(path), shared=True, size=len(model), dtype=model.dtype)
        os.truncate(path, 0)
        return tensor

    counts = [5, 6, 7, 20_000]
    results = run_elastic(SIZE, body, env={"CLOSERANKS_TRANSPORT": transport}, may_die=[2])
    assert results[2].exit_code == -signal.SIGBUS
