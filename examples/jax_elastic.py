"""Data-parallel training in JAX that loses a rank and goes on, with no restart.

    closeranks run -n 3 --elastic examples/jax_elastic.py

Rank 0 kills itself. The others run that step again and train on. Each step learns from the same
batch however many ranks share it, so the losses are those of a run in which nothing fails.
"""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np

import closeranks as cr
import closeranks.jax as crj

STEPS = 30
FATAL_STEP = 10
BATCH = 96

Weights = dict[str, jax.Array]


def first_weights() -> Weights:
    random = np.random.default_rng(0)
    shapes = {"hidden": (8, 32), "output": (32,)}
    return {name: jnp.asarray(random.normal(0, 0.3, shape)) for name, shape in shapes.items()}


def batch_of(step: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(step).normal(size=(BATCH, 8)))


def share_of_loss(weights: Weights, x: jax.Array) -> jax.Array:
    errors = jnp.tanh(x @ weights["hidden"]) @ weights["output"] - jnp.sin(x[:, 0]) - x[:, 1] / 2
    return jnp.sum(errors**2) / BATCH


@crj.checked
@jax.jit
def train(comm: cr.Communicator, weights: Weights, batch: jax.Array) -> tuple[jax.Array, Weights]:
    mine = jax.value_and_grad(share_of_loss)(weights, batch[comm.rank :: comm.size])
    loss, gradients = crj.all_reduce(mine, comm)
    return loss, jax.tree.map(lambda w, gradient: w - 0.05 * gradient, weights, gradients)


def main() -> Weights:
    comm = cr.init(elastic=True)
    weights, step = first_weights(), 0
    while step < STEPS:
        if step == FATAL_STEP and comm.size > 1 and comm.members[comm.rank] == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            loss, weights = train(comm, weights, batch_of(step))
        except cr.RankFailure as failure:
            comm = comm.shrink()
            if comm.rank == 0:
                print(f"lost {failure.members}; {comm.size} ranks go on", flush=True)
            continue
        step += 1
        if comm.rank == 0 and step % 5 == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)
    return weights


if __name__ == "__main__":
    main()
