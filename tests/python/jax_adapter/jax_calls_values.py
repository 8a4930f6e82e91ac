"""Values, derivatives and order of closeranks.jax. A program, so that JAX is imported only once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import closeranks as cr
import closeranks.jax as crj
from ranks import run_joined

SIZE = 3
SPLITS = [1, 0, 5]
# Rank r sends DEALT[r][s] rows to rank s.
DEALT = np.array([[1, 2, 3], [0, 6, 0], [4, 1, 1]])


def everyones(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(SIZE, *shape)).astype(np.float32)


def piece(array, splits, rank):
    start = sum(splits[:rank])
    return array[start : start + splits[rank]]


def check_values(comm):
    rank = comm.rank
    xs = np.arange(SIZE * 36).reshape(SIZE, 6, 2, 3) % 41 - 7

    def calls(x):
        return (
            crj.all_reduce(x, comm),
            crj.all_reduce(x, comm, "max"),
            crj.broadcast(x, comm, 2),
            crj.all_gather(x, comm, -2),
            crj.all_gather(x[: SPLITS[rank]], comm, splits=iter(SPLITS)),
            crj.all_gather(x[0, 0, 0], comm),
            crj.reduce_scatter(x, comm, dim=2),
            crj.reduce_scatter(x, comm, splits=np.array(SPLITS)),
            crj.all_to_all(x.T, comm),
            crj.all_to_all(x, comm, send_splits=DEALT[rank], recv_splits=DEALT[:, rank]),
        )

    expected = (
        xs.sum(0),
        xs.max(0),
        xs[2],
        np.concatenate(xs, -2),
        np.concatenate([x[:split] for x, split in zip(xs, SPLITS, strict=True)]),
        xs[:, 0, 0, 0],
        xs.sum(0)[..., rank : rank + 1],
        piece(xs.sum(0), SPLITS, rank),
        np.stack([x.T[rank] for x in xs]),
        np.concatenate([piece(xs[r], DEALT[r], rank) for r in range(SIZE)]),
    )
    inputs = [xs[rank].astype(dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.int32)]
    outputs = jax.jit(lambda inputs: [calls(x) for x in inputs])(inputs)
    for x, results in zip(inputs, outputs, strict=True):
        for result, wanted in zip(results, expected, strict=True):
            assert_array_equal(result, wanted.astype(x.dtype), strict=True)

    tree = {"flag": rank == 1, "codes": [np.full(2, rank + 1, jnp.float8_e3m4)]}
    moved = crj.broadcast(tree, comm, root=1)
    assert moved["flag"] and moved["codes"][0].tolist() == [2, 2]

    # Arguments that JAX or NumPy has computed are arrays, which cannot be hashed.
    one, own = jnp.asarray(np.int32(1)), np.float32([rank + 2])
    assert crj.broadcast(own, comm, one).tolist() == [3]
    assert crj.all_gather(own, comm, splits=[one] * SIZE).tolist() == [2, 3, 4]
    assert crj.all_reduce(own, comm, "premul_sum", factor=np.array(0.5)).tolist() == [4.5]


def check_bits(comm):
    """XLA's threads flush subnormals to zero, which must not reach the sums."""
    xs = everyones(6, 128)
    tiny = xs * np.float32(1e-40)

    def calls(api, x, *group):
        names = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
        return [getattr(api, name)(x, *group, wire="e4m3") for name in names]

    run = crj.checked(jax.jit(lambda x, t: (calls(crj, x, comm), crj.all_reduce(t, comm))))
    packed, total = run(xs[comm.rank], tiny[comm.rank])
    assert np.asarray(total).tobytes() == (tiny[0] + tiny[1] + tiny[2]).tobytes()
    for result, direct in zip(packed, calls(comm, xs[comm.rank]), strict=True):
        assert_array_equal(result, direct)
    assert 1e-3 < np.abs(np.asarray(packed[0]) - xs.sum(0)).max() < 0.7


def through_ours(x, comm):
    x = jnp.sin(crj.all_gather(x, comm, dim=1))
    x = jnp.sin(crj.reduce_scatter(x, comm, "avg", dim=-1)) + crj.all_reduce(x[:, :2], comm)
    x = jnp.sin(crj.all_to_all(x, comm)) * crj.broadcast(x, comm, root=1)
    return x * crj.all_reduce(x, comm, "avg") + crj.all_reduce(
        x, comm, "premul_sum", factor=comm.rank / 4
    )


def through_lax(x):
    x = jnp.sin(lax.all_gather(x, "r", axis=1, tiled=True))
    cut = lax.psum_scatter(x, "r", scatter_dimension=1, tiled=True)
    x = jnp.sin(cut / SIZE) + lax.psum(x[:, :2], "r")
    x = jnp.sin(lax.all_to_all(x, "r", 0, 0, tiled=True)) * lax.all_gather(x, "r")[1]
    return x * lax.pmean(x, "r") + lax.psum(x * lax.axis_index("r") / 4, "r")


def check_transformations(comm):
    """The oracle is one process, in which jax.lax's collectives run over a mapped axis."""
    xs, directions = everyones(3, 4, 2) / 4, everyones(3, 4, 2, seed=1)

    def loss(layer, x):
        batched = jax.vmap(jax.checkpoint(layer), in_axes=1, out_axes=1)
        end, _ = lax.scan(lambda x, _: (jnp.tanh(batched(x) / 2), None), x, length=2)
        return jnp.sum(end**2)

    def ours(x):
        return loss(lambda x: through_ours(x, comm), x)

    def oracle(xs):
        return jax.vmap(lambda x: loss(through_lax, x), axis_name="r")(xs).sum()

    # The derivative of the gradient takes forward mode through the transposed calls.
    def derivatives(function):
        return jax.jit(lambda x, direction: jax.jvp(jax.grad(function), (x,), (direction,)))

    results = derivatives(ours)(xs[comm.rank], directions[comm.rank])
    if comm.rank == 0:
        expected = derivatives(oracle)(xs, directions)
    for index, result in enumerate(results):
        gathered = crj.all_gather(result[None], comm)
        if comm.rank == 0:
            assert np.median(np.abs(expected[index])) > 1e-2
            assert_allclose(gathered, expected[index], rtol=1e-3, atol=2e-5)


def check_uneven_gradients(comm):
    rank, weights = comm.rank, everyones(13)

    def gradient(call, length, used=True):
        def loss(x):
            y = call(x)
            return y @ weights[rank, : len(y)] if used else 0.0

        return jax.grad(loss)(jnp.ones(length))

    dealing = {"send_splits": DEALT[rank], "recv_splits": DEALT[:, rank]}
    gathered, cut, dealt, lopsided, packed = jax.jit(
        lambda: (
            gradient(lambda x: crj.all_gather(x, comm, splits=SPLITS), SPLITS[rank]),
            gradient(lambda x: crj.reduce_scatter(x, comm, splits=SPLITS), 6),
            gradient(lambda x: crj.all_to_all(x, comm, **dealing), 6),
            gradient(lambda x: crj.all_reduce(x, comm), 6, used=rank == 2),
            gradient(lambda x: crj.all_reduce(x, comm, wire="int8"), 13),
        )
    )()
    assert_allclose(gathered, piece(weights.sum(0), SPLITS, rank), rtol=1e-6)
    assert_array_equal(cut, np.concatenate([weights[r, : SPLITS[r]] for r in range(SIZE)]))
    back = [piece(weights[r], DEALT[:, r], rank) for r in range(SIZE)]
    assert_array_equal(dealt, np.concatenate(back))
    assert_array_equal(lopsided, weights[2, :6])
    assert_array_equal(packed, comm.all_reduce(weights[rank], wire="int8"))


def check_order(comm):
    """Rank 0 makes the calls directly, so it sees any that XLA drops, merges or reorders."""
    other = comm.split(0)
    xs = [np.full((96, 96), 1 + index, np.float32) for index in range(6)]

    def slowly(x, turns):
        return lax.fori_loop(0, turns, lambda _, x: x @ jnp.eye(96), x)

    def scaled_twice(x):
        def turn(x, _):
            crj.barrier(comm)
            return x * crj.all_reduce(xs[0], comm), None

        return lax.scan(turn, x, length=2)[0].sum()

    @jax.jit
    def program(xs):
        # The inputs become ready last to first, and no result is used.
        for index, x in enumerate(xs):
            crj.all_reduce(slowly(x, 60 - 10 * index), (comm, other)[index % 2])
        jax.grad(scaled_twice)(xs[0])
        lax.cond(xs[0][0, 0] > 0, lambda: crj.barrier(other, 600), lambda: None)
        for _ in range(2):
            crj.all_reduce(xs[1], comm)

    if comm.rank != 0:
        crj.checked(lambda: [program(xs) for _ in range(3)])()
        return
    zeros = np.zeros_like(xs[0])
    for _ in range(3):
        for index, x in enumerate(xs):
            assert_array_equal((comm, other)[index % 2].all_reduce(zeros), 2 * x)
        for _ in range(2):
            comm.barrier()
            assert_array_equal(comm.all_reduce(zeros), 2 * xs[0])
        other.barrier()
        for _ in range(2):
            assert_array_equal(comm.all_reduce(zeros), 2 * xs[1])


def check_calls_stay_on_ranks_with_constants(comm):
    """JAX would move, drop or repeat these calls on all ranks but the first."""

    def own(value):
        return value if comm.rank == 0 else np.float32(1)

    def scanned(w):
        def turn(x, factor):
            return x * crj.broadcast(own(factor), comm), None

        return lax.scan(turn, w, np.float32([2, 5]))[0]

    def looped(w):
        def turn(state):
            return state[0] + 1, crj.all_reduce(state[1], comm)

        return w * lax.while_loop(lambda state: state[0] < 2, turn, (0, 1.0))[1]

    def unused(w):
        jax.checkpoint(lambda: crj.broadcast(own(lax.stop_gradient(w)), comm))()
        return w * crj.all_reduce(np.float32(7), comm)

    def loss(w):
        return jax.checkpoint(looped)(own(w)) + jax.checkpoint(lambda w: scanned(w) + unused(w))(w)

    value, slope = jax.jit(jax.value_and_grad(loss))(np.float32(3))
    assert (value, slope) == ((120, 40) if comm.rank == 0 else (102, 31))

    def used_by_the_first(w):
        total = lax.cond(w > 0, lambda: crj.all_reduce(w, comm), lambda: w)
        return own(5 * total) + w

    assert jax.jit(jax.grad(jax.checkpoint(used_by_the_first)))(np.float32(3)) == 6


def check_calls_for_other_purposes_never_pair(comm):
    first, x = comm.rank == 0, np.float32([[1, 2], [3, 4]])

    def total(x):
        return crj.all_reduce(x, comm)

    def tree(on_first, elsewhere):
        return lambda x: total(on_first if first else elsewhere)

    def either_map(x):
        return jax.vmap(lambda a: jax.vmap(lambda b: total(a if first else b))(x[0]))(x[1])

    def either_derivative(x):
        inner = jax.grad(lambda b, a: jax.jit(total)(b if first else a).sum())
        return jax.grad(lambda a: inner(x, a).sum())(x)

    def either_branch(x):
        def branch(flag):
            return lax.cond(flag if first else True, total, total, x)

        return jax.vmap(branch)(x[0] > 1)

    copy = jax.custom_vjp(lambda x: x)
    copy.defvjp(lambda x: (x, None), lambda _, slope: (jax.jit(total)(slope),))

    def backward_of(function):
        return lambda x: jax.jit(total)(jax.grad(lambda x: function(x if first else 1.0).sum())(x))

    def skipped_backward(x):
        _, backward = jax.vjp(total, x)
        return backward(x) if first else total(x)

    many = dict.fromkeys(range(40), x)
    for program, message in (
        (tree({"a": x, "b": x}, {"b": x, "c": x}), r"rank 0 made .* leaves \['a'\] \['b'\]; ranks"),
        (tree([x, x], [x]), r"leaves \[0\];"),
        (tree({}, x), "rank 0 made a call on an empty pytree; ranks 1, 2 made a plain call"),
        (tree(many | {50: x}, many | {51: x}), "41 with checksum"),
        (jax.vmap(total) if first else total, "rank 0 made a call mapped by vmap over 2"),
        (either_map, "ranks 1, 2 made a call mapped by vmap over 2;"),
        (either_branch, "whose predicate is mapped"),
        (either_derivative, "ranks 1, 2 made a call held constant, whose input is differentiated"),
        (backward_of(total), "rank 0 made a call whose input is differentiated"),
        (backward_of(lambda x: copy(jnp.asarray(x))), "in the backward pass of a custom_vjp"),
        (skipped_backward, "in the backward pass of all_reduce; ranks 1, 2 made a plain call"),
    ):
        with pytest.raises(cr.Mismatch, match=message):
            crj.checked(jax.jit(program))(x)
    assert_array_equal(total({"a": x, "b": (2 * x,)})["b"][0], 2 * SIZE * x)
    assert total([]) == []


def check_refusals(comm):
    immutable = jnp.arange(4.0)
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(immutable, out=immutable)
    assert_array_equal(immutable, np.arange(4.0))
    assert_array_equal(comm.all_reduce(immutable), SIZE * np.arange(4.0))
    x = jax.ShapeDtypeStruct((4, 2), jnp.float32)
    for kind, message, call in (
        (TypeError, "must be a closeranks.Communicator", lambda x: crj.all_reduce(x, "data")),
        (ValueError, "total", lambda x: crj.all_reduce(x, comm, "total")),
        (TypeError, "x is None", lambda x: crj.broadcast(None, comm)),
        (TypeError, "traced.* use closeranks.jax", lambda x: comm.all_reduce(x)),
        (ValueError, "root is 3", lambda x: crj.broadcast(x, comm, 3)),
        (TypeError, "root must be an integer", lambda x: crj.broadcast(x, comm, x.argmax())),
        (ValueError, "does not divide among 3", lambda x: crj.reduce_scatter(x, comm)),
        (ValueError, "2 splits for 3", lambda x: crj.all_gather(x, comm, splits=[4, 4])),
        (ValueError, "dim is -2", jax.vmap(lambda x: crj.all_gather(x, comm, -2))),
        (TypeError, "not int32", lambda x: crj.all_reduce(x.astype(int), comm, wire="int8")),
        (TypeError, "not whole bytes", lambda x: crj.broadcast(x.astype(jnp.int4), comm)),
        (TypeError, "key_data", lambda x: crj.broadcast(jax.random.key(0), comm)),
        (TypeError, "stop_gradient", jax.grad(lambda x: crj.all_reduce(x, comm, "max").sum())),
        (ValueError, "timeout is -1", lambda x: crj.barrier(comm, -1)),
    ):
        with pytest.raises(kind, match=message):
            jax.eval_shape(call, x)
    with pytest.raises(cr.Error, match="all_reduce runs on the CPU, but this program is for cuda"):
        jax.jit(lambda x: crj.all_reduce(x, comm)).trace(x).lower(lowering_platforms=("cuda",))


def check_all(comm):
    for check in (
        check_values,
        check_bits,
        check_transformations,
        check_uneven_gradients,
        check_order,
        check_calls_stay_on_ranks_with_constants,
        check_calls_for_other_purposes_never_pair,
        check_refusals,
    ):
        crj.checked(check)(comm)
    comm.barrier()


if __name__ == "__main__":
    run_joined(SIZE, check_all, timeout=180)
