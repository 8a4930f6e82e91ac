"""barrier(through=x), for an x that a framework is tracing or that a device is still computing."""

import sys
from typing import Any

from closeranks._native import Communicator

barrier_now = Communicator.barrier


def barrier(comm: Communicator, *arguments: Any, **options: Any) -> Any:
    through = options.get("through")
    if through is None:
        return barrier_now(comm, *arguments, **options)
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(through, torch.Tensor):
        from closeranks._devices import torch_barrier

        return torch_barrier.barrier(barrier_now, comm, *arguments, **options)
    leaves = [] if jax is None else jax.tree.leaves(through)
    if jax is not None and any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        if options.pop("async_op", False):
            raise ValueError("barrier: a traced call cannot have async_op=True")
        from closeranks.jax import barrier as traced_barrier

        return traced_barrier(comm, *arguments, **options)
    if jax is not None:
        jax.block_until_ready(leaves)
    return barrier_now(comm, *arguments, **options)


barrier.__doc__ = barrier_now.__doc__
Communicator.barrier = barrier  # type: ignore[method-assign,assignment]
