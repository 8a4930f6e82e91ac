"""Trains an MLP that is sharded over processes. It is plain JAX, and never imports closeranks.

closeranks run -n 2 --jax examples/jax_mlp.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BATCH, FEATURES, LEARNING_RATE = 256, 16, 0.2
HIDDEN_PER_PROCESS = 32

Weights = tuple[jax.Array, jax.Array]


def loss_of(weights: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
    up, down = weights
    return jnp.mean((jnp.tanh(x @ up) @ down - y) ** 2)


@jax.jit
def step(weights: Weights, x: jax.Array, y: jax.Array) -> tuple[Weights, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    jax.distributed.initialize()
    count = jax.device_count()
    mesh = Mesh(np.array(jax.devices()), "processes")

    def shard(whole: np.ndarray, *axes: str | None) -> jax.Array:
        sharding = NamedSharding(mesh, PartitionSpec(*axes))  # type: ignore[no-untyped-call]
        return jax.make_array_from_callback(whole.shape, sharding, whole.astype("f4").__getitem__)

    # Each process has a slice of the batch and of the hidden layer, and XLA adds the collectives.
    random = np.random.default_rng(0)
    hidden = HIDDEN_PER_PROCESS * count
    inputs = random.normal(size=(BATCH // count * count, FEATURES))
    targets = np.sin(inputs @ random.normal(size=(FEATURES, FEATURES)) / FEATURES**0.5)
    x, y = shard(inputs, "processes"), shard(targets, "processes")
    weights = (
        shard(random.normal(size=(FEATURES, hidden)) / FEATURES**0.5, None, "processes"),
        shard(random.normal(size=(hidden, FEATURES)) / hidden**0.5, "processes", None),
    )
    for index in range(steps):
        weights, loss = step(weights, x, y)
        if jax.process_index() == 0 and (index % 50 == 0 or index == steps - 1):
            print(f"step {index}: loss {float(loss):.7f}")


if __name__ == "__main__":
    main()
