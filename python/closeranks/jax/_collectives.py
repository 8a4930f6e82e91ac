"""The public collectives."""

import dataclasses
import zlib
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from closeranks._native import Collective, Communicator
from closeranks.jax._call import Call
from closeranks.jax._marking import derivation_so_far
from closeranks.jax._order import number_of
from closeranks.jax._primitive import barrier_p, collective_p

# Lets a jitted function take a communicator as a plain argument, and be traced anew for another.
jax.tree_util.register_static(Communicator)

_MOST_LETTERS_OF_KEYS = 80


def all_reduce(
    x: Any,
    comm: Communicator,
    op: str = "sum",
    *,
    factor: float | None = None,
    wire: str | None = None,
) -> Any:
    """Combine `x` over all ranks. Its gradient is an all_reduce too."""
    return _apply(x, _call(comm, Collective.all_reduce, op=op, factor=factor, wire=wire))


def broadcast(x: Any, comm: Communicator, root: int = 0, *, wire: str | None = None) -> Any:
    """Return the root's `x`. The root gets the sum of the gradients, and the others zeros."""
    # Other libraries take None from all ranks but the root. Here it would be an empty pytree.
    if x is None:
        raise TypeError("x is None; every rank must pass arrays of the root's shapes and dtypes")
    return _apply(x, _call(comm, Collective.broadcast, root=root, wire=wire))


def all_gather(
    x: Any,
    comm: Communicator,
    dim: int = 0,
    *,
    splits: Iterable[int] | None = None,
    wire: str | None = None,
) -> Any:
    """Join every rank's `x` along `dim`. Its gradient is a reduce_scatter."""
    call = _call(comm, Collective.all_gather, dim=dim, output_splits=splits, wire=wire)
    return _apply(x, call, along_dim=True)


def reduce_scatter(
    x: Any,
    comm: Communicator,
    op: str = "sum",
    dim: int = 0,
    *,
    splits: Iterable[int] | None = None,
    factor: float | None = None,
    wire: str | None = None,
) -> Any:
    """Combine `x` over all ranks and return this rank's piece. Its gradient is an all_gather."""
    cutting = {"dim": dim, "input_splits": splits}
    call = _call(comm, Collective.reduce_scatter, op=op, factor=factor, wire=wire, **cutting)
    return _apply(x, call, along_dim=True)


def all_to_all(
    x: Any,
    comm: Communicator,
    dim: int = 0,
    *,
    send_splits: Iterable[int] | None = None,
    recv_splits: Iterable[int] | None = None,
    wire: str | None = None,
) -> Any:
    """Cut `x` along `dim`, send piece r to rank r, and join what arrives along `dim`."""
    splits = {"input_splits": send_splits, "output_splits": recv_splits}
    call = _call(comm, Collective.all_to_all, dim=dim, wire=wire, **splits)
    return _apply(x, call, along_dim=True)


def barrier(
    comm: Communicator,
    timeout: float | timedelta | None = None,
    *,
    elastic_info: Iterable[int] | None = None,
    through: Any = None,
) -> Any:
    """Wait for all ranks, or for those in the table `elastic_info`. Return `through`.

    The barrier runs once `through` has been computed, and before whatever uses the result.
    """
    if isinstance(timeout, np.ndarray | jax.Array) and timeout.dtype.kind in "iu":
        raise TypeError("timeout is a number of seconds, and not Ascend's tensor of microseconds")
    call = _call(comm, Collective.barrier, timeout=timeout, elastic_info=elastic_info)
    call.plan()
    leaves, structure = jax.tree.flatten(through)
    return jax.tree.unflatten(structure, barrier_p.bind(*leaves, call=call))


def _call(comm: Communicator, collective: Collective, **arguments: Any) -> Call:
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm must be a closeranks.Communicator, not {type(comm).__name__}")
    frozen = {name: _frozen(value) for name, value in arguments.items()}
    place = number_of(comm), comm.rank, comm.size
    return Call(*place, collective, **frozen, derivation=derivation_so_far())


def _frozen(value: Any) -> Any:
    """With numbers and tuples for arrays and lists, since JAX hashes a call."""
    if isinstance(value, str | jax.core.Tracer):
        return value
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, Iterable) else value


def _apply(tree: Any, call: Call, along_dim: bool = False) -> Any:
    arrays = jax.tree.map(jnp.atleast_1d if along_dim else jnp.asarray, tree)
    keys = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(arrays)]
    if keys != [""]:
        call = dataclasses.replace(call, pytree=_describe(keys))
    if not keys:
        # An empty pytree still takes a turn, which a peer with leaves is waiting for.
        place = call.communicator, call.rank, call.size
        barrier_p.bind(call=Call(*place, Collective.barrier, pytree=call.pytree))
    # Checked here, while `dim` still counts the dims that the caller sees under vmap.
    for array in jax.tree.leaves(arrays):
        call.plan(array)
    return jax.tree.map(lambda array: collective_p.bind(array, call=call), arrays)


def _describe(keys: list[str]) -> str:
    """The same for all leaves, so that the ranks find any difference in the first call."""
    listed = " ".join(keys).encode("ascii", "backslashreplace").decode()
    if len(listed) > _MOST_LETTERS_OF_KEYS:
        checksum = zlib.crc32(listed.encode())
        listed = f"{listed[:_MOST_LETTERS_OF_KEYS]}... ({len(keys)} with checksum {checksum:08x})"
    return f"on a pytree with the leaves {listed}" if keys else "on an empty pytree"
