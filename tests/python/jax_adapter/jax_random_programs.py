"""Random nestings of JAX's transformations round closeranks.jax, against one process.

It takes the first seed and the number of seeds. The oracle holds all ranks' values along a leading
axis, uses no collective, and unrolls every transformation but the derivatives.
"""

import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_allclose

import closeranks as cr
import closeranks.jax as crj
from ranks import run_joined

SIZE = 2
DEPTH = 4
CALLS = ("all_reduce", "broadcast", "gather_and_scatter", "all_to_all")
WRAPPERS = ("jit", "checkpoint", "checkpoint", "scan", "scan", "vmap", "cond", "grad", "grad")
RARE_WRAPPERS = ("jvp", "while", "mapped_cond")
# `x` and `w` may be differentiated and mapped. `data` never is, but it changes from turn to turn.
VARIABLES = ("x", "w", "data")


class Rank:
    jit, checkpoint = staticmethod(jax.jit), staticmethod(jax.checkpoint)

    def __init__(self, comm):
        self.comm = comm

    def on_rank(self, rank, there, elsewhere):
        return there if self.comm.rank == rank else elsewhere

    def all_reduce(self, x, _root):
        return crj.all_reduce(x, self.comm, "avg")

    def broadcast(self, x, root):
        return crj.broadcast(x, self.comm, root)

    def gather_and_scatter(self, x, _root):
        return crj.reduce_scatter(jnp.sin(crj.all_gather(x, self.comm))[::-1], self.comm)

    def all_to_all(self, x, _root):
        return crj.all_to_all(x, self.comm)

    def scan(self, turn, x, turns):
        return lax.scan(lambda x, each: (turn(x, each), None), x, turns)[0]

    def repeat(self, turn, x):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, turn(s[1])), (0, x))[1]

    def map(self, function, batch):
        return jax.vmap(function)(batch)

    def cond(self, flag, first, second):
        return lax.cond(flag, first, second)


class Oracle:
    jit = checkpoint = staticmethod(lambda function: function)

    def on_rank(self, rank, there, elsewhere):
        return jnp.where(np.arange(SIZE)[:, None] == rank, there, elsewhere)

    def all_reduce(self, x, _root):
        return jnp.broadcast_to(x.mean(0), x.shape)

    def broadcast(self, x, root):
        return jnp.broadcast_to(x[root], x.shape)

    def gather_and_scatter(self, x, _root):
        return SIZE * jnp.sin(x)[::-1, ::-1]

    def all_to_all(self, x, _root):
        return x.T

    def scan(self, turn, x, turns):
        return turn(turn(x, turns[0]), turns[1])

    def repeat(self, turn, x):
        return turn(turn(x))

    def map(self, function, batch):
        return jnp.stack([function(each) for each in batch])

    def cond(self, flag, first, second):
        return first() if flag else second()


def draw_program(seed):
    """A tree of tuples. A third of the programs treat all ranks alike, and must not be refused."""
    chance = random.Random(seed)
    uneven = seed % 3 != 0

    def draw(depth):
        rank, variable, roll = chance.randrange(SIZE), chance.choice(VARIABLES), chance.random()
        if uneven and roll < 0.2:
            # Ranks that differ only in `data` can get the right value under any derivative.
            return "constant", chance.choice((variable, "data")), rank, draw(depth)
        if uneven and roll < 0.3:
            return "unused", variable, rank, draw(depth)
        if depth == 0 or roll > 0.95:
            return "call", variable, rank, chance.choice(CALLS)
        if roll > 0.7:
            return "both", variable, rank, draw(depth - 1), draw(chance.randrange(depth))
        kind = chance.choice(RARE_WRAPPERS if chance.random() < 0.12 else WRAPPERS)
        return kind, chance.choice("xw"), rank, draw(depth - 1)

    return chance.choice(("grad", "grad", "jit")), chance.choice("xw"), 0, draw(DEPTH)


def run(api, program, values):
    kind, name, rank, *parts = program
    x, value = values["x"], values[name]

    def inner(**changed):
        return run(api, parts[0], values | changed)

    def of_value(value):
        return inner(**{name: value})

    match kind:
        case "call":
            return jnp.sin(getattr(api, parts[0])(value, rank) * (x + 0.5) + values["w"])
        case "constant":
            return of_value(api.on_rank(rank, np.full(value.shape, 0.3), value))
        case "unused":
            return api.on_rank(rank, value, inner())
        case "both":
            first = inner()
            changed = {} if name == "data" else {name: first}
            return first / 2 + run(api, parts[1], values | changed)
        case "jit" | "checkpoint":
            return getattr(api, kind)(of_value)(value)
        case "scan":
            data, turns = values["data"], np.array([0.7, -1.1])
            return api.scan(lambda v, turn: inner(**{name: v, "data": data * turn}), value, turns)
        case "while":
            fixed = lax.stop_gradient(values)
            return x * api.repeat(lambda v: inner(**fixed | {name: v}), fixed[name])
        case "vmap":
            mapped = api.map(of_value, jnp.stack([value, jnp.cos(value)]))
            return mapped[0] - mapped[1] / 2
        case "cond":
            return api.cond(jnp.asarray(rank == 0), inner, lambda: of_value(jnp.cos(value)))
        case "mapped_cond":
            flags = jnp.array([True, False])
            mapped = api.map(lambda flag: api.cond(flag, inner, lambda: jnp.cos(value)), flags)
            return mapped[0] - mapped[1] / 2
        case "jvp":
            result, tangent = jax.jvp(of_value, (value,), (values["data"],))
            return result + jnp.sin(tangent)
        case "grad":
            result, backward = jax.vjp(of_value, value)
            return result + jnp.sin(backward(jnp.cos(result))[0])


def inputs_of(seed):
    arrays = np.random.default_rng(seed).normal(size=(len(VARIABLES), SIZE, SIZE)) / 2
    return dict(zip(VARIABLES, arrays, strict=True))


def outcome_on(comm, seed):
    """This rank's result, or None for a refusal."""
    own = {name: array[comm.rank] for name, array in inputs_of(seed).items()}
    program = jax.jit(lambda values: run(Rank(comm), draw_program(seed), values))
    try:
        result = np.asarray(crj.checked(program)(own))
    except cr.Mismatch:
        result = None
    # This fails if a rank has ended its program while a peer still had calls to make.
    seeds = comm.all_gather(np.array([seed, result is None], np.int32))
    assert seeds.tolist() == [seed, result is None] * SIZE
    return result


def outcomes_on(comm, seeds):
    outcomes = []
    for seed in seeds:
        try:
            outcomes.append(outcome_on(comm, seed))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {draw_program(seed)}") from error
    return outcomes


def main(seeds):
    jax.config.update("jax_enable_x64", True)
    outcomes = run_joined(SIZE, lambda comm: outcomes_on(comm, seeds), timeout=30 + 6 * len(seeds))
    uneven, refused = 0, 0
    for seed, results in zip(seeds, zip(*outcomes, strict=True), strict=True):
        program = draw_program(seed)
        differs = "constant" in str(program) or "unused" in str(program)
        uneven += differs
        if results[0] is None:
            assert differs, f"seed {seed} was refused: {program}"
            refused += 1
            continue
        expected = run(Oracle(), program, inputs_of(seed))
        assert_allclose(results, expected, 1e-7, 1e-9, err_msg=f"seed {seed}: {program}")
    print(f"{len(seeds)} programs, of which {uneven} differ by rank and {refused} were refused")
    assert 0 < refused < uneven / 2


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:] or (0, 30))
    main(range(first, first + count))
