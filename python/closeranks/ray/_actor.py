"""What happens inside an actor. Each has a process to itself, and so this module."""

from typing import Any

from ray.actor import ActorHandle

from closeranks import _native
from closeranks._errors import Error
from closeranks.ray._store import Meeting

_communicators: dict[str, _native.Communicator] = {}


def communicator(name: str = "default") -> _native.Communicator:
    """Return the communicator that `join` or `spawn` gave this actor under `name`."""
    if name not in _communicators:
        raise Error(
            f"this process has no communicator named {name!r}: "
            "only an actor has one, once closeranks.ray.join or spawn has returned"
        )
    return _communicators[name]


def join_here(
    _instance: object, store: ActorHandle[Any], rank: int, size: int, name: str, timeout: float
) -> Error | None:
    """Returns the library's errors, since Ray would wrap a raised one in a type of its own."""
    try:
        meeting = Meeting(store, rank)
        _communicators[name] = _native.join_through(meeting, rank, list(range(size)), timeout)
    except Error as error:
        return error
    return None
