"""Ranks that disagree all learn why, and lose nothing."""

import pickle

import numpy as np
import pytest

import closeranks as cr
from ranks import run_joined

pytestmark = pytest.mark.across_hosts("aab", "aba")

SIZE = 3
ODD_RANK = 1


def call(collective, shape=(6, 6), dtype="float32", out=None, **arguments):
    """Describes a call. Without a shape for `out`, the library allocates it."""
    return collective, shape, dtype, out, arguments


def summing(shape, dtype="float32", **arguments):
    return call("all_reduce", shape, dtype, out=shape, **arguments)


LARGE = 300_000
# What the odd rank calls, what the others call, and what the message must say.
DISAGREEMENTS = {
    "collective": (
        call("all_gather"),
        summing((6, 6)),
        "collective: ranks 0, 2 called all_reduce; rank 1 called all_gather",
    ),
    "barrier": (call("barrier"), summing(LARGE), "collective.*rank 1 called barrier"),
    "dtype": (summing(4, "int32"), summing(4), "dtype: ranks 0, 2 passed float32; rank 1.*int32"),
    "empty dtype": (summing(0, "int32"), summing(0), "dtype.*rank 1 passed int32"),
    "item size": (call("all_gather", dtype="S3"), call("all_gather", dtype="S5"), "dtype.*rank 1"),
    "opaque dtype": (
        call("all_gather", dtype="M8[s]"),
        call("all_gather", dtype="m8[ns]"),
        "dtype.*rank 1",
    ),
    "count": (summing(5), summing(4), "count: ranks 0, 2 passed 4; rank 1 passed 5"),
    "small on large": (summing(1), summing(LARGE), "count.*300000; rank 1 passed 1"),
    "large on empty": (summing(LARGE), summing(0), "count.*rank 1 passed 300000"),
    "large counts": (summing(LARGE + 1), summing(LARGE), "count.*rank 1 passed 300001"),
    "broadcast count": (call("broadcast", 5, out=5), call("broadcast", 4, out=4), "count.*1.*5"),
    "op": (summing(LARGE, op="max"), summing(LARGE), "op: .*sum; rank 1 passed max"),
    **{
        f"{name} root": (call(name, root=2), call(name), "root: .*0; rank 1 passed 2")
        for name in ("reduce", "broadcast", "gather", "scatter")
    },
    **{
        f"{name} dim": (call(name, dim=1), call(name), "dim: .*0; rank 1 passed 1")
        for name in ("all_gather", "reduce_scatter", "all_to_all")
    },
    **{
        f"{name} shape": (call(name, (12, 3)), call(name), r"shape.*\((12|4), 3\)")
        for name in ("all_gather", "gather", "scatter", "reduce_scatter", "all_to_all")
    },
    "scatter dim": (
        call("scatter", dim=1),
        call("scatter"),
        r"sends shape \(2, 6\) to rank 1, which expects shape \(6, 2\)",
    ),
    "reduce_scatter splits": (
        call("reduce_scatter", splits=[3, 2, 1], out=(2, 6)),
        call("reduce_scatter", splits=[1, 2, 3]),
        r"splits: ranks 0, 2 passed \[1, 2, 3\]; rank 1 passed \[3, 2, 1\]",
    ),
    "all_gather splits": (
        call("all_gather", splits=[5, 6, 7], out=(18, 6)),
        call("all_gather", out=(18, 6)),
        r"splits.*rank 1 passed \[5, 6, 7\]",
    ),
    "all_to_all splits": (
        call("all_to_all", send_splits=[1, 2, 3], out=(6, 6)),
        call("all_to_all", out=(6, 6)),
        r"splits: rank 1 sends shape \(1, 6\) to rank 0, which expects shape \(2, 6\)",
    ),
}


def assert_still_works(comm):
    assert comm.all_reduce(np.array([10**comm.rank])) == 111


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_disagreement(name):
    odd, usual, message = DISAGREEMENTS[name]

    def disagree(comm, async_op):
        collective, shape, dtype, out_shape, arguments = odd if comm.rank == ODD_RANK else usual
        rng = np.random.default_rng(comm.rank)
        buffers = {"x": rng.integers(1, 99, shape).astype(dtype)}
        if out_shape is not None:
            buffers["out"] = rng.integers(1, 99, out_shape).astype(dtype)
        if collective == "barrier":
            buffers = {}
        before = [buffer.tobytes() for buffer in buffers.values()]
        with pytest.raises(cr.Mismatch, match=message) as caught:
            work = getattr(comm, collective)(**buffers, **arguments, async_op=async_op)
            if async_op:
                work.wait()
        assert [buffer.tobytes() for buffer in buffers.values()] == before
        assert_still_works(comm)
        return str(caught.value)

    messages = run_joined(SIZE, lambda comm: (disagree(comm, False), disagree(comm, True)))
    assert len(set(messages)) == 1


X = np.ones(6, np.float32)
SELF_OVERLAPPING = np.lib.stride_tricks.as_strided(np.ones(1, np.float32), (6,), (0,))
BAD_ARGUMENTS = [
    ("all_reduce", {"x": [1.0]}, TypeError, "must be a NumPy array"),
    ("all_reduce", {"x": None}, TypeError, "NoneType"),
    ("all_reduce", {"x": X.astype(object)}, TypeError, "Python objects"),
    ("all_reduce", {"x": X.astype(X.dtype.newbyteorder())}, TypeError, "byte order"),
    ("all_reduce", {"x": X.astype("S3")}, TypeError, "not defined"),
    ("all_reduce", {"op": "xor"}, TypeError, "'xor' is not defined on float32"),
    ("all_reduce", {"op": "median"}, ValueError, "median"),
    ("all_reduce", {"op": 3}, TypeError, "op must be"),
    ("all_reduce", {"op": "premul_sum"}, ValueError, "factor"),
    ("all_reduce", {"factor": 2}, ValueError, "factor"),
    ("all_reduce", {"out": np.ones(5, np.float32)}, ValueError, "shape"),
    ("all_reduce", {"out": np.ones(6)}, TypeError, "one dtype"),
    ("all_reduce", {"out": np.frombuffer(bytes(24), np.float32)}, ValueError, "read-only"),
    ("all_reduce", {"out": SELF_OVERLAPPING}, ValueError, "share memory"),
    ("reduce", {"root": 3}, ValueError, "root is 3"),
    ("broadcast", {"root": -1}, ValueError, "root is -1"),
    ("broadcast", {"root": 2**70}, ValueError, "root"),
    ("gather", {"root": "0"}, TypeError, "root must be an integer"),
    ("gather", {"dim": 5}, ValueError, "dim is 5"),
    ("gather", {"splits": [6, 1, 6]}, ValueError, "piece"),
    ("all_gather", {"dim": 1}, ValueError, "dim is 1"),
    ("all_gather", {"splits": [6, 6]}, ValueError, "2 splits for 3 ranks"),
    ("all_gather", {"splits": [6, 6, -1]}, ValueError, "negative"),
    ("all_gather", {"splits": 6}, TypeError, "splits"),
    ("all_gather", {"out": np.ones(15, np.float32)}, ValueError, "piece"),
    ("scatter", {"x": None}, ValueError, "must pass out"),
    ("scatter", {"x": None, "out": X[:2], "splits": [2, 3, 1]}, ValueError, "piece"),
    ("reduce_scatter", {"x": X[:5]}, ValueError, "does not divide"),
    ("reduce_scatter", {"splits": [1, 2, 4]}, ValueError, "add up to 7"),
    ("all_to_all", {"recv_splits": [2, 1, 3]}, ValueError, "piece"),
    ("barrier", {"timeout": -1}, ValueError, "timeout"),
    ("barrier", {"timeout": float("nan")}, ValueError, "timeout"),
]


@pytest.mark.parametrize("async_op", [False, True])
def test_a_bad_argument_takes_its_turn(async_op):
    def body(comm):
        for collective, bad, error, message in BAD_ARGUMENTS:
            x = X.copy()
            good = {} if collective == "barrier" else {"x": x}
            method = getattr(comm, collective)
            if comm.rank == ODD_RANK:
                with pytest.raises(error, match=message):
                    method(**good | bad, async_op=async_op)
            else:
                with pytest.raises(cr.Mismatch, match=f"rank 1 .*{message}") as caught:
                    work = method(**good, async_op=async_op)
                    if async_op:
                        work.wait()
                assert caught.value.members == [ODD_RANK]
            assert (x == X).all()
            assert_still_works(comm)

    run_joined(SIZE, body)


def test_a_bad_argument_on_every_rank():
    def body(comm):
        with pytest.raises(ValueError, match="median"):
            comm.all_reduce(X, "median")
        assert_still_works(comm)

    run_joined(SIZE, body)


def test_a_bad_argument_to_split():
    def body(comm):
        with pytest.raises(TypeError if comm.rank == ODD_RANK else cr.Mismatch, match="color"):
            comm.split("red" if comm.rank == ODD_RANK else 0)
        assert comm.split(0).size == SIZE

    run_joined(SIZE, body)


def test_a_mismatch_in_the_queue_spares_its_neighbours():
    def body(comm):
        counts = [LARGE, 4 + comm.rank, LARGE]
        first, wrong, last = (comm.all_reduce(np.ones(n), async_op=True) for n in counts)
        assert (last.wait() == SIZE).all() and (first.wait() == SIZE).all()
        for _ in range(2):
            with pytest.raises(cr.Mismatch):
                wrong.wait()

    run_joined(SIZE, body)


@pytest.mark.across_hosts()
@pytest.mark.parametrize("kind", [cr.Error, cr.RankFailure, cr.Timeout, cr.Mismatch])
def test_errors_survive_pickling(kind):
    error = pickle.loads(pickle.dumps(kind("why", [2, 5])))
    assert (type(error), str(error), error.members) == (kind, "why", [2, 5])
    assert isinstance(error, cr.Error) and isinstance(error, RuntimeError)


def test_a_call_that_fits_no_signature_takes_its_turn():
    def body(comm):
        x = np.ones(2)
        for args, keywords in (((x, "sum", None), {}), ((x,), {"oops": 1}), ((), {})):
            if comm.rank == 1:
                with pytest.raises(TypeError, match="cannot be called"):
                    comm.all_reduce(*args, **keywords)
            else:
                with pytest.raises(cr.Mismatch, match="rank 1 passed a bad argument"):
                    comm.all_reduce(x)
        assert comm.all_reduce(x).tolist() == [2, 2]

    run_joined(2, body)
