"""How ranks find each other when torch's store cannot be relied on."""

import importlib
import secrets
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from closeranks import _native
from closeranks._native import Communicator

# torch's tags have 32 bits, so a program's messages cannot be mistaken for these.
_TAG = 0x6372_6D65_6574


def _send(communicator: Communicator, message: bytes, destination: int) -> None:
    communicator.send(np.array([len(message)]), destination, _TAG)
    communicator.send(np.frombuffer(bytearray(message), np.uint8), destination, _TAG)


def _receive(communicator: Communicator, source: int) -> bytes:
    communicator.recv(length := np.empty(1, int), source, _TAG)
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
    card = _native.own_card().hex().encode()
    if parent.rank == leader:
        cards = [card, *(_receive(parent, rank) for rank in others)]
        roll = b" ".join([str(secrets.randbits(63)).encode(), *cards])
        for rank in others:
            _send(parent, roll, rank)
    else:
        _send(parent, card, leader)
        roll = _receive(parent, leader)
    name, *texts = roll.decode().split()
    members = [parent.members[rank] for rank in ranks]
    cards = [bytes.fromhex(text) for text in texts]
    family = parent if as_child else None
    return _native.join_by_cards(cards, members, int(name), timeout, elastic, family)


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
# From a newcomer's rendezvous, which must tell torch its rank, to the making of its group.
_admitted: list[Communicator] = []


def _knock(_url: str, timeout: timedelta | None = None) -> Iterator[tuple[Store, int, int]]:
    _admitted.append(joined := _native.join_job(timeout))
    yield NO_STORE, joined.rank, joined.size


def join_as_newcomer(timeout: timedelta) -> Communicator:
    """A program that brings its own store has had no rendezvous."""
    return _admitted.pop() if _admitted else _native.join_job(timeout)


def spare_newcomers_the_rendezvous() -> None:
    """A running job's rendezvous is over, and its host may be dead."""
    if _native.join_requested():
        handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
        handlers.update(dict.fromkeys(("env", "tcp", "file"), _knock))
