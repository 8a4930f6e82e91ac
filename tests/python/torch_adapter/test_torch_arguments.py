"""Lists of tensors, options, and the methods that programs call on Gloo's backend itself."""

import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import closeranks as cr
from ranks import FORK
from torch_jobs import assert_equal, run_job, total, values


def options(kind, **fields):
    made = getattr(c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def backend():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


def test_several_tensors_on_each_rank():
    def body(rank):
        def pair():
            return [values(2 * rank + each, 5) for each in range(2)]

        group = dist.group.WORLD
        assert_equal(group.allreduce(pair()).get_future().wait(), [total(4, 5)] * 2)
        group.allreduce(sparse := [each.to_sparse() for each in pair()]).wait()
        assert_equal([each.to_dense() for each in sparse], [total(4, 5)] * 2)
        work = group.broadcast(pair(), options("Broadcast", rootRank=1, rootTensor=rank))
        assert_equal(work.result(), [values(3, 5)] * 2)
        outputs = [[torch.empty(5) for _ in range(4)] for _ in range(2)]
        gathered = group.allgather(outputs, pair()).get_future().wait()
        assert_equal(gathered, [[values(each, 5) for each in range(4)]] * 2)

    run_job(2, body)


def test_unfit_lists_take_their_turn():
    def body(rank):
        group, x, y = dist.group.WORLD, values(rank, 4), values(rank, 4)
        root = {"rootRank": 1}
        for cause, method, *arguments in [
            ("non-empty", "allreduce", []),
            ("non-empty", "allreduce_coalesced", []),
            ("non-empty", "all_gather_single_coalesced", [], []),
            ("invalid tensor size", "allreduce", [x, y[:2]]),
            ("invalid tensor type", "broadcast", [x, y.double()]),
            ("invalid tensor layout", "allreduce", [x, y.to_sparse()]),
            ("dense", "allreduce_coalesced", [x, y.to_sparse()]),
            ("AVG", "allreduce", [x, y], options("Allreduce", reduceOp=dist.ReduceOp.AVG)),
            ("root tensor", "broadcast", [x], options("Broadcast", rootTensor=1)),
            ("root tensor", "reduce", [x], options("Reduce", rootTensor=1)),
            ("single-element", "reduce", [x, y]),
            ("single-element", "reduce_scatter", [x, y], [[x, y], [x, y]]),
            ("single-element", "gather", [[x, y]], [x, y], options("Gather", **root)),
            ("non-root", "gather", [[x, y]], [x]),
            ("non-root", "scatter", [x], [[x, y]]),
            ("list size 1", "scatter", [x], [[y]], options("Scatter", **root)),
            ("output tensor list", "allgather", [[x, y], [x, y]], [x, y]),
            ("world size", "allgather_coalesced", [[x], [], [y]], [x]),
        ]:
            with pytest.raises((ValueError, TypeError) if rank else cr.Mismatch, match=cause):
                getattr(group, method)(*arguments).wait() if rank else dist.all_reduce(x)
        with pytest.raises(RuntimeError, match="single-element"):
            group.send([x, y], 1 - rank, 0)

        for one, other in [
            (lambda: group.allreduce([x, y]), lambda: group.allreduce_coalesced([x, y])),
            (
                lambda: group.allreduce([x.to_sparse()]),
                lambda: group.all_gather_single(torch.arange(2), torch.arange(1)),
            ),
        ]:
            with pytest.raises(cr.Mismatch):
                (one if rank else other)().wait()
        if hasattr(c10d.AllreduceOptions, "config"):
            with pytest.raises(ValueError if rank else cr.Mismatch, match="no config"):
                dist.all_reduce(x, config={"channels": 2} if rank else None)
        assert_equal([x, y], [values(rank, 4)] * 2)
        dist.all_reduce(x)
        assert_equal(x, total(2, 4))

    run_job(2, body, timeout=30)


def test_each_call_keeps_to_the_timeout_in_its_options():
    def body(rank):
        x, y = torch.ones(2), torch.ones(4)
        calls = [
            ("allreduce", "Allreduce", [x]),
            ("allreduce", "Allreduce", [x.to_sparse()]),
            ("allreduce_coalesced", "AllreduceCoalesced", [x, y]),
            ("broadcast", "Broadcast", [x]),
            ("reduce", "Reduce", [x]),
            ("all_gather_single", "Allgather", y, x),
            ("gather", "Gather", [list(y.chunk(2))], [x]),
            ("scatter", "Scatter", [x], [list(y.chunk(2))]),
            ("reduce_scatter_single", "ReduceScatter", x, y),
            ("all_to_all_single", "AllToAll", x, x.clone(), [], []),
        ]
        groups = [dist.new_group() for _ in calls]
        for index, (method, kind, *arguments) in enumerate(calls if rank == 0 else []):
            limit = options(kind, timeout=timedelta(milliseconds=20), asyncOp=index % 2 == 1)
            with pytest.raises(cr.Timeout, match=r"0\.02 s waiting for rank 1"):
                getattr(groups[index], method)(*arguments, limit).wait()
        ended.wait()

    ended = FORK.Barrier(2)
    run_job(2, body, timeout=30)


def test_negated_views_escape_the_copy_that_the_dispatcher_makes():
    def body(rank):
        group = dist.group.WORLD
        group.allreduce(negated := torch._neg_view(values(rank, 4))).wait()
        assert_equal(negated, -total(2, 4))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
            dist.all_reduce(negated)
        assert_equal(negated, -2 * total(2, 4))

        # On rank 0 the broadcast cannot have ended when the gather is made.
        if rank == 1:
            queued.wait()
        dist.broadcast(x := values(rank, 4), 1, async_op=True)
        work = group.allgather_coalesced([[torch.empty(4)], [torch.empty(4)]], [torch._neg_view(x)])
        queued.set()
        assert_equal(work.get_future().wait(), [[-values(1, 4)]] * 2)

    queued = FORK.Event()
    run_job(2, body, timeout=30)


def test_the_backend_takes_the_short_forms():
    def body(rank):
        own = backend()
        own.allreduce(x := values(rank, 4)).wait()
        own.allreduce([x], dist.ReduceOp.MAX).wait()
        assert_equal(x, total(2, 4))
        own.broadcast(x := values(rank, 4), root=1).wait()
        assert_equal(x, values(1, 4))
        own._allgather_base(joined := torch.empty(8), values(rank, 4)).wait()
        assert_equal(joined, torch.cat([values(0, 4), values(1, 4)]))
        own.barrier().wait()
        own.monitored_barrier(timedelta(seconds=20), True)
        own._set_default_timeout(timedelta(seconds=23))
        assert own.options._timeout == timedelta(seconds=23)

    run_job(2, body, timeout=30)


def test_the_flight_recorder_holds_the_calls():
    def body(rank):
        pair = dist.new_group([1, 2])
        dist.all_reduce(torch.ones(3))
        if rank:
            dist.broadcast(torch.ones(5), 1, pair, async_op=True).wait()
        dump = pickle.loads(c10d._dump_fr_trace())
        sizes = [entry["input_sizes"] for entry in dump["entries"]]
        assert sizes == ([[[3]], [[5]]] if rank else [[[3]]])
        dist.destroy_process_group()

    run_job(3, body, env={"TORCH_FR_BUFFER_SIZE": "10"}, timeout=30)
