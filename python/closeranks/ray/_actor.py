"""What happens inside an actor. Each has a process to itself, and so this module."""

import functools
from typing import Any

import ray
from ray.actor import ActorHandle

from closeranks import _bootstrap, _native
from closeranks._errors import Error
from closeranks.ray._join_mailbox import JoinCall, JoinClient, take_join_requests
from closeranks.ray._store import Meeting

_communicators: dict[str, _native.Communicator] = {}


def communicator(name: str = "default") -> _native.Communicator:
    """Return the communicator that `join` or `spawn` gave this actor under `name`.

    After a `shrink` or a `grow` it is the one that took its place.
    """
    if name not in _communicators:
        raise Error(
            f"this process has no communicator named {name!r}: "
            "only an actor has one, once closeranks.ray.join or spawn has returned; "
            "one that has restarted must call closeranks.ray.rejoin"
        )
    _communicators[name] = _native.latest(_communicators[name])
    return _communicators[name]


def rejoin(
    founder: Any = None, *, name: str = "default", timeout: float = 600
) -> _native.Communicator:
    """Wait until a running communicator admits this actor in `grow`, and return it.

    An actor that was passed to `join` or made by `spawn`, and has restarted or been evicted,
    needs no argument. Any other passes the handle of such a `founder`, alive or dead.
    """
    if founder is None:
        founder_id = ray.get_runtime_context().get_actor_id() if ray.is_initialized() else None
        if founder_id is None:
            raise Error("only an actor can rejoin")
    elif isinstance(founder, ActorHandle):
        founder_id = id_of(founder)
    else:
        raise TypeError("founder must be a Ray actor handle, as returned by Class.remote()")
    _prefer_rays_network()
    client = JoinClient(name, founder_id)
    comm = _native.join_as_newcomer(client.send_request, timeout)
    _prepare_accelerators(comm)
    _native.set_join_mailbox(comm, client.take_join_requests)
    _communicators[name] = comm
    return comm


def _prefer_rays_network() -> None:
    _native.set_rendezvous_host(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def _prepare_accelerators(comm: _native.Communicator) -> None:
    # An actor that asked Ray for no accelerator has no claim to those of its host.
    if any(ray.get_runtime_context().get_accelerator_ids().values()):
        _bootstrap.prepare(_native.Origin.scheduler, comm.local_rank, comm.local_size, comm.nodes)


def id_of(actor: ActorHandle[Any]) -> str:
    """The id stays the same when the actor restarts."""
    return str(actor._actor_id.hex())


def join_here(
    _instance: object,
    store: ActorHandle[Any],
    rank: int,
    join_call: JoinCall,
    timeout: float,
    elastic: bool | None,
) -> Error | None:
    """Returns the library's errors, since Ray would wrap a raised one in a type of its own."""
    _prefer_rays_network()
    try:
        members = list(range(len(join_call.actor_ids)))
        comm = _native.join_through(Meeting(store, rank), rank, members, timeout, elastic)
    except Error as error:
        return error
    _prepare_accelerators(comm)
    _native.set_join_mailbox(comm, functools.partial(take_join_requests, join_call))
    _communicators[join_call.name] = comm
    return None
