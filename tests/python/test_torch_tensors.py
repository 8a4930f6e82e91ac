"""torch tensors as arguments of a communicator."""

import pytest
import torch

import cases
import closeranks as cr
from layouts import Torch
from ranks import run_joined
from torch_jobs import assert_equal, total, values


@pytest.mark.parametrize("size", [1, 3])
def test_random_calls(size):
    listed = list(cases.random_cases(size, 400, kind=Torch, most_bytes=2**14))
    run_joined(size, lambda comm: cases.check(comm, listed))


def test_ranks_may_pass_different_kinds_of_array():
    def body(comm):
        x = values(comm.rank, 9)
        result = comm.all_reduce(x.numpy() if comm.rank else x)
        assert_equal(torch.as_tensor(result), total(2, 9))

    run_joined(2, body)


def test_parameters_and_lazy_views():
    def body(comm):
        weight = torch.nn.Parameter(values(comm.rank, 9))
        result = comm.all_reduce(weight)
        assert_equal(result, total(2, 9))
        assert not result.requires_grad
        assert_equal(comm.all_reduce(weight, out=weight).data, total(2, 9))

        x = values(comm.rank, 9) * 1j
        assert_equal(comm.all_reduce(x.conj()), total(2, 9) * -1j)
        assert_equal(comm.all_reduce(x.conj().imag), -total(2, 9))
        for dtype in (torch.complex32, torch.complex64, torch.complex128):
            received = comm.broadcast(x.to(dtype).conj(), root=1)
            assert_equal(received, (values(1, 9) * -1j).to(dtype))
        with pytest.raises(ValueError, match="conjugated"):
            comm.all_reduce(x, out=x.conj())

    run_joined(2, body)


def test_a_tensor_without_dense_memory_takes_its_turn():
    def body(comm):
        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        with torch._subclasses.FakeTensorMode():
            fake = torch.ones(4)
        for bad in (torch.ones(4).to_sparse(), torch.ones(4, device="meta"), freed, fake):
            with pytest.raises((TypeError, ValueError) if comm.rank else cr.Mismatch):
                comm.all_reduce(bad if comm.rank else torch.ones(4))
        comm.barrier()

    run_joined(2, body)


def test_a_pending_call_keeps_memory_that_its_tensor_lets_go():
    def body(comm):
        x = values(comm.rank, 2**23)
        if comm.rank == 1:
            comm.recv(torch.ones(1), 0)
        work = comm.all_reduce(x, async_op=True)
        x.data = torch.empty(0)
        if comm.rank == 0:
            comm.send(torch.ones(1), 1)
        assert_equal(work.wait(), total(2, 2**23))

    run_joined(2, body)


def test_flushing_denormals_does_not_change_the_bits():
    def body(comm):
        x = torch.arange(1, 101, dtype=torch.int32)
        torch.set_flush_denormal(comm.rank == 0)
        for async_op in (False, True):
            result = comm.all_reduce(x.view(torch.float32), async_op=async_op)
            assert_equal((result.wait() if async_op else result).view(torch.int32), 2 * x)

    run_joined(2, body)
