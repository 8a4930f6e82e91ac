"""How ranks find each other when torch's store cannot be relied on."""

import contextlib
import importlib
import os
import secrets
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from closeranks import _native
from closeranks._errors import Timeout
from closeranks._native import Communicator

# torch's tags have 32 bits, so a program's messages cannot be mistaken for these.
_TAG = 0x6372_6D65_6574


def _send(communicator: Communicator, message: bytes, destination: int) -> None:
    communicator.send(np.array([len(message)]), destination, _TAG)
    communicator.send(np.frombuffer(bytearray(message), np.uint8), destination, _TAG)


def _receive(communicator: Communicator, source: int, timeout: float | timedelta) -> bytes:
    arrival = communicator.recv(length := np.empty(1, int), source, _TAG, async_op=True)
    try:
        arrival.wait(timeout)
    except Timeout:
        if arrival.done():
            raise
        # Or the pending receive would take the message for a later group.
        _native.report_own_fault(communicator, f"gave up forming a group with rank {source}")
        cause = f"forming a group timed out waiting for rank {source}"
        raise Timeout(cause, [communicator.members[source]]) from None
    communicator.recv(message := np.empty(length[0], np.uint8), source, _TAG)
    return message.tobytes()


def join_within(
    parent: Communicator,
    ranks: list[int],
    timeout: float | timedelta,
    elastic: bool | None = None,
    as_child: bool = True,
) -> Communicator:
    """Form a communicator of some of `parent`'s ranks. Unlike split, the others take no part.

    A child breaks when its parent is interrupted.
    """
    leader, *others = ranks
    info = _native.own_peer_info().hex().encode()
    if parent.rank == leader:
        infos = [info, *(_receive(parent, rank, timeout) for rank in others)]
        reply = b" ".join([str(secrets.randbits(63)).encode(), *infos])
        for rank in others:
            _send(parent, reply, rank)
    else:
        _send(parent, info, leader)
        reply = _receive(parent, leader, timeout)
    name, *texts = reply.decode().split()
    members = [parent.members[rank] for rank in ranks]
    infos = [bytes.fromhex(text) for text in texts]
    tree = parent if as_child else None
    return _native.join_by_peer_infos(infos, members, int(name), timeout, elastic, tree)


def rendezvous_by_launcher(timeout: timedelta) -> Iterator[tuple[Store, int, int]]:
    """The ranks meet as in closeranks.init(), and rank 0 tells them where torch's store is.

    Across hosts that store takes the port that ours has just left, which firewalls let through.
    """
    port = _native.describe_store()[1]
    with contextlib.closing(_native.join_job(timeout, False)) as job:
        rank, size = job.rank, job.size
        # After a meeting at a TCP store, each rank knows how it reaches rank 0.
        host = _native.rendezvous_host() if port else "localhost"
        if not port and job.nodes > 1:
            host = os.environ.get("MASTER_ADDR") or socket.gethostname()
        address = np.zeros(256, np.uint8)
        if rank == 0:
            store = TCPStore(host, port, size, True, timeout, False, multi_tenant=True)
            text = f"{host} {store.port}".encode()
            address[: len(text)] = list(text)
        named, number = job.broadcast(address, root=0).tobytes().rstrip(b"\0").decode().split()
        if rank != 0:
            store = TCPStore(host if port else named, int(number), size, False, timeout, False)
    yield store, rank, size


class _NoStore(Store):
    """Stands in for a store that has died, or that some ranks never had."""

    def clone(self) -> Store:
        return self

    def _refuse(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise dist.DistStoreError(
            "the job has lost its first rank 0 or gained ranks, so its ranks share no store. "
            'Only the "closeranks" backend can form groups without one'
        )

    set = get = add = compare_set = check = wait = delete_key = num_keys = _refuse


NO_STORE = _NoStore()
# A newcomer joins in the rendezvous, which must return its rank. Its group takes this later.
_admitted: list[Communicator] = []
_is_member = False
_SCHEMES = ("env", "tcp", "file")
_handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
_own_handlers = {scheme: _handlers[scheme] for scheme in _SCHEMES}


def is_newcomer() -> bool:
    """Whether this process has yet to be admitted to a running job."""
    return _native.join_requested() and not _is_member


def _newcomer_rendezvous(
    _url: str, timeout: timedelta | None = None
) -> Iterator[tuple[Store, int, int]]:
    _admitted.append(joined := _native.join_job(timeout))
    yield NO_STORE, joined.rank, joined.size


def join_as_newcomer(timeout: timedelta) -> Communicator:
    """Join now if torch skipped the rendezvous, as it does when the program passes a store."""
    global _is_member
    joined = _admitted.pop() if _admitted else _native.join_job(timeout)
    _is_member = True
    _handlers.update(_own_handlers)
    return joined


def bypass_for_newcomer() -> None:
    """Replace torch's rendezvous: a running job's is over, and its host may be dead."""
    if is_newcomer():
        _handlers.update(dict.fromkeys(_SCHEMES, _newcomer_rendezvous))
