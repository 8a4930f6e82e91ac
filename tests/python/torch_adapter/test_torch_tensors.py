"""torch tensors as arguments of a communicator."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import cases
import closeranks as cr
from layouts import Dlpack, Torch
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

    run_joined(2, body)


def lazily(how, plain):
    """A view with the values of `plain`, whose memory has other signs."""
    if how == "conjugated":
        return plain.conj_physical().conj()
    if how == "imaginary":
        return torch.complex(torch.zeros_like(plain), -plain).conj().imag
    if how == "both":
        return torch._neg_view((-plain).conj_physical().conj())
    return torch._neg_view(-plain)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_lazy_views_are_as_their_values_in_every_role(transport):
    def calls(comm, view, x):
        """Each yields its output. The view is made anew each time, since calls overwrite it."""
        half, other = len(x) // 2, 1 - comm.rank
        for call in (comm.all_reduce, comm.broadcast, comm.all_to_all):
            yield call(view(x))
            yield call(x, out=view(x), async_op=True).wait()
            yield call(y := view(x), out=y)
        yield comm.all_gather((y := view(x))[comm.rank * half :][:half], out=y)
        yield comm.reduce_scatter(y := view(x), out=y[:half])
        yield comm.all_gather(view(x).view(2, -1), dim=1, out=view(x.repeat(2)).view(2, -1))
        sent = comm.send(view(x), other, async_op=True)
        comm.recv(y := view(x), other)
        sent.wait()
        yield y
        if x.dtype == torch.float32:
            yield comm.all_reduce(y := view(x), out=y, wire="e4m3")
            yield cr.quantize(view(x), "e4m3").codes
        # dist's own functions refuse a conjugated tensor before they reach any backend.
        dist.group.WORLD.allreduce([y := view(x)], dist.AllreduceOptions()).wait()
        yield y
        dist.group.WORLD.allgather([parts := [view(x), view(x)]], [view(x)]).wait()
        yield torch.cat(parts)

    def body(_comm):
        dist.init_process_group("closeranks")
        comm = cr.torch.communicator()
        for count in (6, 150_002):
            real = values(comm.rank, count)
            both = torch.complex(real, real.flip(0) + 0.5)
            for how, x in [
                ("conjugated", both),
                ("both", both.to(torch.complex128)),
                ("imaginary", real),
                ("negated", real.bfloat16()),
            ]:
                lazy = calls(comm, functools.partial(lazily, how), x)
                for result, expected in zip(lazy, calls(comm, torch.clone, x), strict=True):
                    assert torch.equal(result, expected), (how, count)
        expected = comm.all_reduce(both)
        assert torch.equal(comm.all_reduce(both, out=both.conj()), expected)
        assert not comm.all_reduce(torch._efficientzerotensor(2, 3)).any()

    run_joined(2, body, env={"CLOSERANKS_TRANSPORT": transport, "CLOSERANKS_ELASTIC": "1"})


def test_lazy_views_pass_the_dispatcher_and_gloo_still_gets_their_values():
    def body(comm):
        dist.init_process_group("cpu:closeranks,cuda:gloo")
        mixed, alone = dist.group.WORLD, dist.new_group(backend="closeranks")
        both = [torch.complex(values(rank, 6), values(rank + 2, 6)) for rank in range(2)]
        x, other = both[comm.rank], 1 - comm.rank
        for group, how in itertools.product((mixed, alone), ("conjugated", "negated", "both")):
            with FlopCounterMode(display=False):  # With a mode, no call skips the dispatcher.
                group.allreduce([summed := lazily(how, x)]).wait()
                group.broadcast(copied := lazily(how, x), 1).wait()
                group.allgather([parts := [lazily(how, x), lazily(how, x)]], [x]).wait()
                sent = group.send([lazily(how, x)], other, 0)
                group.recv([received := lazily(how, x)], other, 0).wait()
                sent.wait()
            assert_equal([summed, copied, received], [sum(both), both[1], both[other]])
            assert_equal(parts, both)
        gloo = dist.new_group(backend="gloo")
        dist.all_gather(parts := list(torch.empty(2, 6)), lazily("negated", x.real), gloo)
        assert_equal(parts, [each.real for each in both])
        comm.barrier()

    run_joined(2, body)


def test_a_lazy_view_is_read_in_its_turn():
    def body(comm):
        x = torch.zeros(5, dtype=torch.complex64)
        if comm.rank == 1:
            comm.recv(torch.ones(1), 0)
        comm.all_reduce(values(comm.rank, 5) * 1j, out=x, async_op=True)
        works = [comm.all_reduce(view, async_op=True) for view in (x.conj(), x.conj().imag)]
        if comm.rank == 0:
            comm.send(torch.ones(1), 1)
        assert_equal(works[0].wait(), total(2, 5) * -2j)
        assert_equal(works[1].wait(), total(2, 5) * -2)

    run_joined(2, body)


def resized(view, bytes_left):
    view.untyped_storage().resize_(bytes_left)
    return view


def test_a_tensor_whose_values_are_not_in_its_memory_takes_its_turn():
    class Forwarding(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments, **keywords):
            return super().__torch_dispatch__(*arguments, **keywords)

    def body(_comm):
        dist.init_process_group("closeranks")
        comm, good = cr.torch.communicator(), torch.ones(4)

        def refused(bad, error=TypeError, message=None):
            for call in (comm.all_reduce, lambda out: comm.all_reduce(good, out=out)):
                with pytest.raises(error if comm.rank else cr.Mismatch, match=message):
                    call(bad if comm.rank else good)
            with pytest.raises(error, match=message):
                cr.formats.encode(bad, "e4m3")
            return bad

        for short in [
            resized(torch.ones(4), 0),
            resized(torch.ones(1000)[996:], 0),
            resized(torch.ones(4), 15),
            resized(torch.ones(8)[4:], 16),
            resized(torch.ones(8)[::2], 24),
        ]:
            refused(short, ValueError, "its storage has")
            with pytest.raises(ValueError if comm.rank else cr.Mismatch, match="its storage has"):
                dist.all_reduce(short if comm.rank else good.clone())
            with pytest.raises(ValueError, match="its storage has"):
                cr.sharding.split_flat(short, comm, copy=True)
        with pytest.raises(ValueError, match="its storage has"):
            comm.all_gather(good, splits=resized(torch.tensor([0, 4, 4])[1:], 0))
        assert comm.all_reduce(resized(torch.ones(8)[::2], 28)).tolist() == [2] * 4

        with torch._subclasses.FakeTensorMode():
            fake = torch.ones(4)
        for bad in [
            good.to_sparse(),
            good.to("meta"),
            good.to_mkldnn(),
            torch.quantize_per_tensor(good, 0.5, 0, torch.qint8),
            torch.nested.nested_tensor([good, good]),
            torch.masked.masked_tensor(good, good > 0),
            torch._to_functional_tensor(torch.ones(8))[4:],
            good.as_subclass(Forwarding),
            fake,
        ]:
            refused(bad)
        torch.vmap(refused)(torch.ones(2, 4))
        with pytest.raises(TypeError, match="must be a dense CPU tensor"):
            torch.func.grad(lambda x: comm.all_reduce(x).sum())(good)

        # In torch's own calls the subclass is asked first, and may pass the call on.
        dist.all_reduce((x := torch.ones(4)).as_subclass(Forwarding))
        assert x.tolist() == [2] * 4

    run_joined(2, body)


def test_a_result_that_numpy_could_not_import_is_refused_before_the_call():
    def body(comm):
        x = values(comm.rank, 4).bfloat16()
        with pytest.raises(TypeError if comm.rank else cr.Mismatch, match="bfloat16; pass out"):
            comm.all_reduce(Dlpack(x) if comm.rank else x)
        with pytest.raises(TypeError, match="bfloat16"):
            cr.Experts(comm, 2).dispatch(Dlpack(x[None]), torch.tensor([[0]]))
        assert_equal(comm.all_reduce(Dlpack(x), out=torch.empty_like(x)), comm.all_reduce(x))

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
