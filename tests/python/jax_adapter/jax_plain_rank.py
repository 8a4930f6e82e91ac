"""A plain JAX program on four processes, which compares its collectives with NumPy."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import closeranks as cr
import closeranks.jax as crj

jax.config.update("jax_enable_x64", True)
before = cr.init(timeout=60)
jax.distributed.initialize()
rank = jax.process_index()
assert (rank, jax.process_count()) == (int(os.environ["RANK"]), 4)
after = cr.init(timeout=60)

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
EACH = P(("x", "y"))
GROUPS = {
    ("x", "y"): [0, 1, 2, 3],
    ("y", "x"): [0, 2, 1, 3],
    "x": [rank % 2, rank % 2 + 2],
    "y": [rank & 2, rank | 1],
}
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
random = np.random.default_rng(0)


def draw(dtype, count=24):
    """A row for each rank. Integers fill their range; floats are exact in any order of summing."""
    if dtype in INTEGERS:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (4, count), dtype)
    whole = random.permutation(4 * count).reshape(4, count) - 2 * count
    if dtype == "bool":
        return whole > count
    return (whole * (1 - 2j) if "complex" in dtype else whole).astype(jnp.dtype(dtype))


def shard(whole, spec=EACH):
    return jax.make_array_from_callback(whole.shape, NamedSharding(mesh, spec), whole.__getitem__)


def on_each(function):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=EACH, out_specs=EACH))


def call(name, x, axis):
    if name == "ppermute":
        size = lax.axis_size(axis)
        return lax.ppermute(x, axis, [(i, (i + 1) % size) for i in range(size)])
    if name == "all_to_all":
        return lax.all_to_all(x, axis, 0, 0, tiled=True)
    options = {"tiled": True} if name in ("all_gather", "psum_scatter") else {}
    return getattr(lax, name)(x, axis, **options)


def oracle(name, rows, place):
    wide = rows.astype("f4") if rows.dtype == jnp.bfloat16 else rows
    total = wide.sum(axis=0, dtype=wide.dtype).astype(rows.dtype)
    return {
        "psum": total,
        "pmax": rows.max(axis=0),
        "pmin": rows.min(axis=0),
        "all_gather": rows.ravel(),
        "psum_scatter": np.split(total, len(rows))[place],
        "all_to_all": np.split(rows, len(rows), axis=1)[place].ravel(),
        "ppermute": rows[place - 1],
    }[name]


def check(cases):
    """One computation for all, since compiling takes the time."""
    run = on_each(lambda xs: [call(c[0], x, c[1]) for c, x in zip(cases, xs, strict=True)])
    results = run([shard(rows.ravel()) for _, _, rows in cases])
    for (name, axis, rows), result in zip(cases, results, strict=True):
        group, found = GROUPS[axis], np.asarray(result.addressable_data(0))
        expected = oracle(name, rows[group], group.index(rank))
        assert found.dtype == expected.dtype and (found == expected).all(), (name, axis, rows.dtype)


SUMS, EXTREMES = ["psum", "psum_scatter"], ["pmax", "pmin"]
MOVES = ["all_gather", "all_to_all", "ppermute"]
ALL = SUMS + EXTREMES + MOVES
SUPPORTED = {
    **{dtype: ["psum", "pmax"] for dtype in [*INTEGERS, "float64"]},
    "bfloat16": ALL,
    "bool": EXTREMES + MOVES,
    "complex64": SUMS + MOVES,
    "complex128": ["psum"],
    "float16": ["all_to_all", "ppermute"],
    "float8_e4m3fn": ["all_to_all", "ppermute"],
}
check(
    [(name, axis, draw("float32")) for name in ALL for axis in ["x", "y", ("x", "y")]]
    + [(name, ("y", "x"), draw("float32")) for name in ["all_gather", "psum_scatter"]]
    + [(name, ("x", "y"), draw("float32", 300_000)) for name in ALL]
    + [(name, ("x", "y"), draw(dtype)) for dtype, names in SUPPORTED.items() for name in names]
)

for name, dtype in [("psum", "float16"), ("all_gather", "float8_e4m3fn")]:
    with pytest.raises(Exception, match="Unsupported primitive type for reduction"):
        check([(name, "x", draw(dtype))])

# Here XLA chooses the collectives.
left, right = draw("float32", 8), draw("float32", 8).T
product = jax.jit(jnp.matmul, out_shardings=NamedSharding(mesh, P()))
assert (product(shard(left, P("x", "y")), shard(right, P("x", "y"))) == left @ right).all()

# Floats are summed in closeranks's order, whoever asks.
noise = random.standard_normal((4, 1000), np.float32)
tree = (noise[0] + noise[1]) + (noise[2] + noise[3])
psum = on_each(lambda x: lax.psum(x, ("x", "y")))
total = psum(shard(noise.ravel()))
for communicator in (before, after):
    assert (communicator.all_reduce(noise[rank]) == tree).all()
assert (np.asarray(total.addressable_data(0)) == tree).all()

# Our own calls and XLA's share a program, with no wait between them.
add = jax.jit(crj.all_reduce)
pending = [(psum(shard(noise.ravel())), add(noise[rank], after)) for _ in range(20)]
pending += [(total, add(total.addressable_data(0) / 4, after))]
for theirs, ours in pending:
    assert (np.asarray(theirs.addressable_data(0)) == tree).all() and (ours == tree).all()

# Ranks 2 and 3 go straight on to a collective of all, and must not be taken for part of this one.
if rank < 2:
    pair = NamedSharding(Mesh(np.array(jax.devices()[:2]), "x"), P("x"))
    halves = jax.make_array_from_callback((2,), pair, np.arange(2.0).__getitem__)
    assert (halves * 3).addressable_data(0) == 3 * rank
    with pytest.raises(cr.Error, match="must hold all 4 processes, not 2"):
        halves.sum()

# Only compiled. XLA would cut these sizes to 32 bits.
for collective, dtype, fewest_refused in (
    (lambda x: lax.psum(x, "x"), np.int8, 1 << 32),
    (lambda x: lax.psum_scatter(x, "x", tiled=True), np.float32, 1 << 33),
    (lambda x: lax.all_gather(x, "x", tiled=True), np.float32, 1 << 32),
    (lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True), np.float32, 1 << 31),
    (lambda x: lax.ppermute(x, "x", [(0, 1), (1, 0)]), np.int16, 1 << 31),
):
    rows = fewest_refused >> 16
    on_each(collective).lower(jax.ShapeDtypeStruct((4 * (rows - 2), 1 << 16), dtype)).compile()
    with pytest.raises(cr.Error, match=r"fewer than 4294967296 \w+, not 4294967296"):
        on_each(collective).lower(jax.ShapeDtypeStruct((4 * rows, 1 << 16), dtype)).compile()

# The others end with these still queued, and rank 0 needs their part.
total = shard(np.ones(400_000))
for _ in range(20):
    total = psum(total)
if rank == 0:
    assert (np.asarray(total.addressable_data(0)) == 4.0**20).all()
os.write(1, b"passed\n")
