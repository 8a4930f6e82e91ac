"""Calls at the edges of the short ways from Python into the library."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import closeranks as cr
from closeranks.torch import communicator, moe
from torch_jobs import assert_equal, run_job, total, values


def test_unfit_calls_take_their_turn():
    def body(rank):
        comm = communicator()
        experts = cr.Experts(comm, 2)
        x, ids, weights = values(rank, 2, 4), torch.tensor([[0], [1]]), torch.ones(2, 1)
        plain, batch = experts.dispatch(x, ids), moe.dispatch(experts, x, ids)

        def refused(error, cause, call, *args, **bad):
            with pytest.raises(error if rank else cr.Mismatch, match=cause):
                call(*args, **(bad if rank else {}))

        unclear = np.ones(2)
        for call, *args in [
            (comm.all_reduce, x),
            (comm.all_gather, x),
            (comm.barrier,),
            (experts.dispatch, x, ids),
            (experts.combine, plain.rows, plain, weights),
        ]:
            refused(ValueError, "truth value", call, *args, async_op=unclear)
        refused(ValueError, "truth value", comm.all_reduce, x, async_op=unclear, colour=1)
        refused(TypeError, "colour", moe.dispatch, experts, x, ids, colour=1)
        refused(TypeError, "colour", moe.combine, experts, batch.rows, batch, weights, colour=1)
        refused(TypeError, "multiple values", moe.dispatch, experts, x, ids, x=x)
        # This one fits the signature, and must take no second turn.
        refused(TypeError, "wire", moe.dispatch, experts, x, ids, wire=8)
        assert_equal(moe.combine(experts, batch.rows, batch, weights).detach(), x)

    run_job(2, body, timeout=20)


def test_blocking_calls_of_the_group():
    def body(rank):
        group, x = dist.group.WORLD, values(rank, 4)
        options = dist.BroadcastOptions()
        options.rootRank, options.asyncOp = 1, False
        assert_equal(group.broadcast([x], options).get_future().wait(), [values(1, 4)])

        negated = (values(rank, 4) * 1j).conj().imag
        dist.all_gather_single(joined := torch.empty(8), negated)
        assert_equal(joined, -torch.cat([values(0, 4), values(1, 4)]))
        dist.all_reduce(mixed := negated if rank else values(rank, 4))
        assert_equal(mixed, values(0, 4) - values(1, 4))

        dist.all_reduce(torch.ones(4, device="meta"))
        dist.all_reduce(weight := torch.nn.Parameter(values(rank, 4)))
        assert_equal(weight.data, total(2, 4))

    run_job(2, body, timeout=20)
