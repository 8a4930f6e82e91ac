"""Collectives whose floats travel in 8 bits."""

import contextlib
import hashlib
import signal

import ml_dtypes
import numpy as np
import pytest

import closeranks as cr
from clusters import layout
from ranks import run_joined

WIRES = ["e4m3", "e5m2", "hif8", "int8"]
LARGEST_ERROR = {"e4m3": 0.038, "e5m2": 0.075, "hif8": 0.038, "int8": 0.01}
DTYPES = [np.float32, ml_dtypes.bfloat16, np.float16]
LAYOUTS = ["a", "aaa", "ab", "aabb", "abaac"]


def placed(hosts):
    return layout(hosts) if len(set(hosts)) > 1 else contextlib.nullcontext()


def gaussian(rank, count, dtype=np.float32):
    return np.random.default_rng([rank, count]).standard_normal(count, np.float32).astype(dtype)


def relative_error(actual, exact):
    actual, exact = np.asarray(actual, np.float64), np.asarray(exact, np.float64)
    assert actual.shape == exact.shape
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact) if exact.size else 0


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


def through_e4m3(x):
    """Blocks of 128, each scaled so that its largest value becomes 448."""
    padded = np.zeros(-(-x.size // 128) * 128, np.float32)
    padded[: x.size] = x
    blocks = padded.reshape(-1, 128)
    scales = np.abs(blocks).max(1, keepdims=True) / np.float32(448)
    codes = (blocks / scales).astype(ml_dtypes.float8_e4m3fn)
    return (codes.astype(np.float32) * scales).ravel()[: x.size].astype(x.dtype)


def assert_is_e4m3_of(actual, source):
    # Dividing by a scale, or multiplying by its inverse, may round a near-tie the other way.
    expected = through_e4m3(source).astype(np.float32)
    close = np.isclose(actual.astype(np.float32), expected, rtol=2**-7, atol=1e-7)
    assert np.count_nonzero(~close) <= source.size // 100
    assert relative_error(actual, source) < 0.065


def strided(values):
    view = np.zeros(2 * values.size, values.dtype)[::2]
    view[:] = values
    return view


@pytest.mark.parametrize(
    ("ranks", "transport"), [(2, "auto"), (2, "tcp"), (16, "auto"), (16, "tcp")]
)
def test_the_error_of_a_sum_does_not_grow_with_the_ranks(ranks, transport):
    count = 200_000
    exact = sum(gaussian(rank, count).astype(np.float64) for rank in range(ranks))

    def body(comm):
        totals = [comm.all_reduce(gaussian(comm.rank, count), wire=wire) for wire in WIRES]
        return [(relative_error(total, exact), digest(total)) for total in totals]

    results = run_joined(ranks, body, env={"CLOSERANKS_TRANSPORT": transport})
    assert results == [results[0]] * ranks
    for wire, (error, _) in zip(WIRES, results[0], strict=True):
        assert LARGEST_ERROR[wire] / 2 < error <= LARGEST_ERROR[wire], wire


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_reductions_are_close_repeatable_and_equal_on_all_ranks(hosts):
    size = len(hosts)
    counts = [0, 1, 127, 129, 5000, 70_001, 1_300_003]

    def body(comm):
        digests = []
        for index, count in enumerate(counts):
            dtype, op = DTYPES[index % 3], ["sum", "avg", "premul_sum"][index // 2 % 3]
            weights = [{"sum": 1, "avg": 1 / size}.get(op, rank + 0.5) for rank in range(size)]
            options = {"wire": "int8", "factor": comm.rank + 0.5 if op == "premul_sum" else None}
            inputs = [gaussian(rank, count, dtype) for rank in range(size)]
            exact = sum(x.astype(np.float64) * w for x, w in zip(inputs, weights, strict=True))
            x = inputs[comm.rank]
            total = comm.all_reduce(x, op, **options)
            assert total.dtype == dtype and relative_error(total, exact) < 0.015
            in_place = strided(x)
            comm.all_reduce(in_place, op, out=in_place, async_op=True, **options).wait()
            assert digest(in_place) == digest(total)
            digests.append(digest(total))

            ends = [0] + [count * (rank + 1) ** 2 // size**2 for rank in range(size)]
            mine = exact[ends[comm.rank] : ends[comm.rank + 1]]
            piece = comm.reduce_scatter(x, op, splits=np.diff(ends), **options)
            assert relative_error(piece, mine) < 0.015
        return digests

    with placed(hosts):
        results = run_joined(size, body)
    assert results == [results[0]] * size


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_moved_values_are_quantised_once_for_every_rank(hosts):
    size = len(hosts)

    def body(comm):
        digests = []
        for index, count in enumerate([1, 300, 40_000, 1_200_000 // size]):
            dtype = DTYPES[index % 3]
            lengths = [count + 131 * rank if rank != 1 else 0 for rank in range(size)]
            own = gaussian(comm.rank, lengths[comm.rank], dtype)
            gathered = comm.all_gather(strided(own), splits=lengths, wire="e4m3")
            for rank, piece in enumerate(np.split(gathered, np.cumsum(lengths)[:-1])):
                assert_is_e4m3_of(piece, gaussian(rank, lengths[rank], dtype))

            root = index % size
            shared = strided(gaussian(comm.rank, count * size, dtype))
            comm.broadcast(shared, root, out=shared, wire="e4m3")
            assert_is_e4m3_of(shared, gaussian(root, count * size, dtype))
            digests += [digest(gathered), digest(shared)]

            def letter(source, target, count=count, dtype=dtype):
                return gaussian(source * size + target, count * ((source + target + 1) % 3), dtype)

            sent = [letter(comm.rank, rank) for rank in range(size)]
            splits = [len(piece) for piece in sent]
            x = np.concatenate(sent)
            comm.all_to_all(x, send_splits=splits, recv_splits=splits, out=x, wire="e4m3")
            for rank, piece in enumerate(np.split(x, np.cumsum(splits)[:-1])):
                assert_is_e4m3_of(piece, letter(rank, comm.rank))
        return digests

    with placed(hosts):
        results = run_joined(size, body)
    assert results == [results[0]] * size


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_overflow_shows_on_every_rank_and_zeros_stay_zeros(hosts):
    def body(comm):
        for wire in WIRES:
            for dtype in DTYPES:
                x = gaussian(comm.rank, 40_000, dtype)
                x[1024:2048] = 0
                if comm.rank == comm.size - 1:
                    x[[5, 20_000, 39_999]] = [np.inf, np.nan, -np.inf]
                x[30_000] = 0.75 * float(ml_dtypes.finfo(dtype).max)
                total = comm.all_reduce(x, wire=wire).astype(np.float32)
                assert not np.isfinite(total[[5, 20_000, 30_000, 39_999]]).any(), (wire, dtype)
                assert not total[1024:2048].any() and np.isfinite(total[200:19_000]).all()

    with placed(hosts):
        run_joined(len(hosts), body)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_formats_are_checked_like_any_other_argument(transport):
    def body(comm):
        x = gaussian(comm.rank, 8)
        with pytest.raises(cr.Mismatch, match="wire: rank 0 passed none; rank 1 passed hif8"):
            comm.all_reduce(x, wire=[None, "hif8"][comm.rank])
        for arguments, error, message in [
            ({"x": x, "wire": "fp8"}, ValueError, "choose from e4m3, e5m2, hif8, int8"),
            ({"x": x, "wire": 8}, TypeError, "wire must be a string"),
            ({"x": x, "wire": "e4m3", "op": "max"}, ValueError, "needs op sum, avg or premul_sum"),
            ({"x": np.arange(8), "wire": "int8"}, TypeError, "needs float32, .* not int64"),
        ]:
            with pytest.raises(error, match=message):
                comm.all_reduce(**arguments)
        assert np.array_equal(comm.all_reduce(x), gaussian(0, 8) + gaussian(1, 8))

    run_joined(2, body, env={"CLOSERANKS_TRANSPORT": transport})


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_elastic_failure_gives_back_the_unrounded_input(transport):
    def body(comm):
        original = gaussian(comm.rank, 3_000_000)
        if comm.rank == 2:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(cr.RankFailure):
            while True:
                x = original.copy()
                comm.broadcast(x, out=x, wire="e5m2")
        return np.array_equal(x, original)

    env = {"CLOSERANKS_TRANSPORT": transport, "CLOSERANKS_ELASTIC": "1"}
    assert run_joined(3, body, env=env, may_die=[2])[:2] == [True, True]
