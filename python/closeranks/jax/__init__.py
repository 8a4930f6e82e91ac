"""Collectives on JAX's CPU arrays that work under jit, grad, vmap and scan, in program order.

Each takes an array or a pytree of arrays, then the communicator, then the arguments of the
Communicator's method. A gradient is that of the sum of all ranks' losses.
"""

from closeranks.jax._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    reduce_scatter,
)
from closeranks.jax._failures import checked

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "checked",
    "reduce_scatter",
]
