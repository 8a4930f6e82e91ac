"""Collectives on Python objects. They are pickled, as in torch's own such collectives."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from closeranks import Communicator, Error

_Result = TypeVar("_Result")


def exchange(comm: Communicator, messages: Sequence[object]) -> list[Any]:
    """Sends messages[i] to rank i. Returns the messages for this rank, by sender."""
    encoded = [b"" if each is None else pickle.dumps(each) for each in messages]
    sizes = [len(each) for each in encoded]
    incoming = comm.all_to_all(np.array(sizes))
    outgoing = np.frombuffer(b"".join(encoded), np.uint8)
    data = comm.all_to_all(outgoing, send_splits=sizes, recv_splits=incoming.tolist())
    return _decode(data, incoming)


def all_gather(comm: Communicator, message: object) -> list[Any]:
    outgoing = np.frombuffer(pickle.dumps(message), np.uint8)
    sizes = comm.all_gather(np.array([outgoing.size]))
    return _decode(comm.all_gather(outgoing, splits=sizes.tolist()), sizes)


def _decode(data: Any, sizes: Any) -> list[Any]:
    pieces = np.split(data, sizes.cumsum()[:-1])
    return [pickle.loads(piece.data) if piece.size else None for piece in pieces]


def run_together(comm: Communicator, call: str, action: Callable[[], _Result]) -> _Result:
    """Runs this rank's `action`. If one raises, the other ranks raise Error with its cause."""
    try:
        result = action()
    except Exception as error:
        comm.agree(False)
        all_gather(comm, f"{type(error).__name__}: {error}")
        raise
    if comm.agree(True):
        return result
    failed = [(rank, cause) for rank, cause in enumerate(all_gather(comm, None)) if cause]
    raise Error(
        f"{call} failed on rank {failed[0][0]} ({failed[0][1]}). The communicator still works",
        [comm.members[rank] for rank, _ in failed],
    )
