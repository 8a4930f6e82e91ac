"""Runs a function as the ranks of a torch.distributed job."""

import torch
import torch.distributed as dist

from ranks import run_ranks


def run_job(size, body, *, backend="closeranks", **options):
    def join_and_run(rank):
        dist.init_process_group(backend)
        return body(rank)

    return run_ranks(size, join_and_run, **options)


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that any order of summing gives the same result."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 40, shape, generator=generator).to(dtype)


def total(size, *shape, dtype=torch.float32):
    return sum(values(rank, *shape) for rank in range(size)).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
