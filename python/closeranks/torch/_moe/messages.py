"""Collectives on small Python objects, which may hold tensors."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from closeranks import Communicator, Error


def exchange(comm: Communicator, messages: Sequence[object]) -> list[Any]:
    """Sends messages[i] to rank i. Returns the messages for this rank, by sender."""
    encoded = [_encode(each) for each in messages]
    sizes = [len(each) for each in encoded]
    incoming = comm.all_to_all(np.array(sizes))
    outgoing = np.frombuffer(bytearray().join(encoded), np.uint8)
    data = comm.all_to_all(outgoing, send_splits=sizes, recv_splits=incoming.tolist())
    return [
        torch.load(io.BytesIO(piece.tobytes()), weights_only=True) if piece.size else None
        for piece in np.split(data, incoming.cumsum()[:-1])
    ]


def _encode(message: object) -> bytes:
    stream = io.BytesIO()
    if message is not None:
        torch.save(message, stream)
    return stream.getvalue()


def run_together(comm: Communicator, call: str, action: Callable[[], object] | None) -> None:
    """Runs this rank's `action`. If one raises, the other ranks raise Error with its cause."""
    try:
        if action is not None:
            action()
    except Exception as error:
        comm.agree(False)
        exchange(comm, [f"{type(error).__name__}: {error}"] * comm.size)
        raise
    if not comm.agree(True):
        causes = enumerate(exchange(comm, [None] * comm.size))
        failed = [(rank, cause) for rank, cause in causes if cause]
        raise Error(
            f"{call} failed on rank {failed[0][0]} ({failed[0][1]}). The communicator still works",
            [comm.members[rank] for rank, _ in failed],
        )
