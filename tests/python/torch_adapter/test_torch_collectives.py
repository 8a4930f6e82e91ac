"""torch.distributed's collectives, with all that Gloo gets wrong or refuses."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import closeranks as cr
import oracle
from layouts import Torch
from torch_jobs import assert_equal, run_job, total, values

SIZE = 3
RANKS = range(SIZE)


def blocking(collective, *args, **kwargs):
    assert collective(*args, **kwargs) is None


def waited(collective, *args, **kwargs):
    work = collective(*args, **kwargs, async_op=True)
    assert work.wait() and work.is_completed()


def through_future(collective, *args, **kwargs):
    collective(*args, **kwargs, async_op=True).get_future().wait()


def run_in_every_manner(body):
    def each(rank):
        for call in (blocking, waited, through_future):
            body(rank, call)

    run_job(SIZE, each)


def test_strided_views_leave_their_neighbours_alone():
    def body(rank, call):
        columns = [values(each, 6, 4)[:, 1] for each in RANKS]
        pieces = [column.chunk(SIZE)[rank] for column in columns]
        wide = columns[rank].repeat(SIZE)

        def pass_on(view):
            work = dist.isend(columns[rank], (rank + 1) % SIZE)
            dist.recv(view, (rank - 1) % SIZE)
            work.wait()

        for fill, expected in [
            (lambda view: call(dist.all_reduce, view), sum(columns)),
            (lambda view: call(dist.broadcast, view, 2), columns[2]),
            (lambda view: call(dist.reduce, view, 1), sum(columns) if rank == 1 else columns[rank]),
            (lambda view: call(dist.all_to_all_single, view, columns[rank]), torch.cat(pieces)),
            (lambda view: call(dist.reduce_scatter_single, view, wide), sum(columns)),
            (
                lambda view: call(dist.all_gather_single, view, columns[rank][:2]),
                torch.cat([column[:2] for column in columns]),
            ),
            (pass_on, columns[rank - 1]),
        ]:
            table, whole = values(rank, 6, 4), values(rank, 6, 4)
            whole[:, 1] = expected
            fill(table[:, 1])
            assert_equal(table, whole)

    run_in_every_manner(body)


def test_memory_formats_may_differ_between_ranks():
    def body(rank, call):
        x = values(rank, 2, 3, 4, 5)
        x = x.contiguous(memory_format=torch.channels_last) if rank == 1 else x
        call(dist.all_reduce, x)
        assert_equal(x, total(SIZE, 2, 3, 4, 5))

    run_in_every_manner(body)


def test_every_dtype_and_op():
    names = {"prod": "PRODUCT", "and": "BAND", "or": "BOR", "xor": "BXOR"}

    def body(rank):
        for dtype, ops in oracle.OPS.items():
            inputs = [(values(each, 51) % 23).numpy().astype(dtype) for each in RANKS]
            for op in ops:
                # torch passes complex tensors as pairs of reals, and so refuses their product.
                if op == "prod" and dtype in oracle.COMPLEX:
                    continue
                x = Torch.wrap(inputs[rank].copy())
                if op == "premul_sum":
                    dist.all_reduce(x, dist._make_nccl_premul_sum(0.3))
                else:
                    dist.all_reduce(x, getattr(ReduceOp, names.get(op, op.upper())))
                expected = oracle.reduce(inputs, op, [0.3] * SIZE)
                oracle.assert_same_bits(Torch.unwrap(x, dtype), expected, any_nan=True)

            x = Torch.wrap(inputs[rank].copy())
            gathered, swapped = [torch.empty_like(x) for _ in RANKS], torch.empty_like(x)
            dist.all_gather(gathered, x)
            dist.all_to_all_single(swapped, x)
            dist.broadcast(x, 1)
            oracle.assert_same_bits(Torch.unwrap(x, dtype), inputs[1])
            for each in RANKS:
                oracle.assert_same_bits(Torch.unwrap(gathered[each], dtype), inputs[each])
                piece = Torch.unwrap(swapped, dtype).reshape(SIZE, -1)[each]
                oracle.assert_same_bits(piece, inputs[each].reshape(SIZE, -1)[rank])

    run_job(SIZE, body)


def test_min_and_max_keep_nan_wherever_it_is():
    def body(rank):
        for op in (ReduceOp.MIN, ReduceOp.MAX):
            x = values(rank, 99)
            x[rank::SIZE] = torch.nan
            dist.all_reduce(x, op)
            assert x.isnan().all()

    run_job(SIZE, body)


def test_premul_sum_takes_a_tensor_that_differs_by_rank():
    def body(rank, call):
        out, op = torch.empty(2), dist._make_nccl_premul_sum(torch.tensor([rank + 1.0]))
        call(dist.reduce_scatter_single, out, values(rank, 6), op)
        assert_equal(out, sum((each + 1) * values(each, 6) for each in RANKS).chunk(SIZE)[rank])

    run_in_every_manner(body)


def test_uneven_lists():
    def body(rank, call):
        pieces = [values(each, 2 * each, 3) for each in RANKS]
        out = [torch.empty_like(piece) for piece in pieces]
        call(dist.all_gather, out, pieces[rank])
        assert_equal(out, pieces)

        out = [torch.empty_like(piece) for piece in pieces]
        call(dist.gather, pieces[rank], out if rank == 1 else None, 1)
        if rank == 1:
            assert_equal(out, pieces)

        own = torch.empty_like(pieces[rank])
        call(dist.scatter, own, pieces if rank == 2 else None, 2)
        assert_equal(own, pieces[rank])

        call(dist.reduce_scatter, own, [piece * (rank + 1) for piece in pieces])
        assert_equal(own, 6 * pieces[rank])

        sent = [values(10 * rank + each, rank + 2 * each, 3) for each in RANKS]
        expected = [values(10 * each + rank, each + 2 * rank, 3) for each in RANKS]
        out = [torch.empty_like(piece) for piece in expected]
        call(dist.all_to_all, out, sent)
        assert_equal(out, expected)

        joined = torch.empty_like(torch.cat(expected))
        splits = [list(map(len, side)) for side in (expected, sent)]
        call(dist.all_to_all_single, joined, torch.cat(sent), *splits)
        assert_equal(joined, torch.cat(expected))

    run_in_every_manner(body)


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_single_forms(join):
    def body(rank, call):
        whole = join([values(each, 2, 5) for each in RANKS])
        out = torch.empty_like(whole)
        call(dist.all_gather_single, out, values(rank, 2, 5))
        assert_equal(out, whole)

        in_place = torch.zeros_like(whole)
        own = in_place.view(SIZE, 2, 5)[rank].copy_(values(rank, 2, 5))
        call(dist.all_gather_single, in_place, own)
        assert_equal(in_place, whole)
        call(dist.reduce_scatter_single, own, in_place)
        assert_equal(own, SIZE * values(rank, 2, 5))

        out = torch.empty_like(whole) if rank == 1 else None
        call(dist.gather_single, values(rank, 2, 5), out, 1)
        if rank == 1:
            assert_equal(out, whole)

    run_in_every_manner(body)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_forms():
    counts = [1, 0, 40_000]

    def body(rank, call):
        def coalesce(collective, *sides):
            with dist._coalescing_manager(async_ops=call is not blocking) as manager:
                for arguments in zip(*sides, strict=True):
                    collective(*arguments)
            manager.wait()

        def inputs(scale=1):
            return [values(rank, scale * count) for count in counts]

        sums = [total(SIZE, count) for count in counts]
        coalesce(dist.all_reduce, tensors := inputs())
        assert_equal(tensors, sums)
        dist.all_reduce_coalesced(tensors := inputs(), async_op=True).wait()
        assert_equal(tensors, sums)

        by_rank = [[values(each, count) for count in counts] for each in RANKS]
        coalesce(dist.all_gather_single, out := inputs(SIZE), inputs())
        assert_equal(out, [torch.cat(column) for column in zip(*by_rank, strict=True)])
        dist.all_gather_coalesced(out := [inputs() for _ in RANKS], inputs())
        assert_equal(out, by_rank)

        coalesce(dist.reduce_scatter_single, out := inputs(), inputs(SIZE))
        assert_equal(out, [total(SIZE, SIZE * count).view(SIZE, count)[rank] for count in counts])

    run_in_every_manner(body)


def test_objects_and_sparse_tensors():
    def body(rank):
        gathered = [None] * SIZE
        dist.all_gather_object(gathered, "x" * 1000 * rank)
        assert gathered == ["x" * 1000 * each for each in RANKS]

        dense = [values(each, 7, 4) * (values(each, 7, 1) < 12 * each) for each in RANKS]
        for sparse_dims in (1, 2):
            x = dense[rank].to_sparse(sparse_dims)
            dist.all_reduce(x)
            assert_equal(x.to_dense(), sum(dense))

    run_job(SIZE, body)


def test_mismatches_raise_on_every_rank_and_the_group_goes_on():
    def body(rank, call):
        odd = rank == 1
        # A future hands on only the text of an error.
        mismatch = RuntimeError if call is through_future else cr.Mismatch
        for field, x, op in [
            ("dtype", values(rank, 4, dtype=torch.int32 if odd else torch.float32), ReduceOp.SUM),
            ("count", values(rank, 4 + odd), ReduceOp.SUM),
            ("op", values(rank, 4), ReduceOp.MAX if odd else ReduceOp.SUM),
        ]:
            before = x.clone()
            with pytest.raises(mismatch, match=f"{field}: .*rank 1 passed"):
                call(dist.all_reduce, x, op)
            assert_equal(x, before)
        with pytest.raises(mismatch, match=r"root: .*rank 1 passed"):
            call(dist.broadcast, x, int(odd))
        with pytest.raises(ValueError if odd else mismatch, match="3 ranks"):
            call(dist.all_gather, [torch.empty(4) for _ in range(SIZE - odd)], x)
        with pytest.raises(ValueError if odd else mismatch, match="divide"):
            call(dist.all_gather_single, torch.empty(12 + odd), x)
        call(dist.all_reduce, x)
        assert_equal(x, total(SIZE, 4))

    run_in_every_manner(body)


def test_coalesced_calls_of_different_lengths_are_a_mismatch():
    def body(rank):
        tensors = [values(rank, 4) for _ in range(2 + rank)]
        with pytest.raises(cr.Mismatch):
            dist.group.WORLD.allreduce_coalesced(tensors, dist.AllreduceCoalescedOptions()).wait()
        assert_equal(tensors, [values(rank, 4)] * len(tensors))
        dist.all_reduce(tensors[0])
        assert_equal(tensors[0], total(2, 4))

    run_job(2, body, timeout=10)
