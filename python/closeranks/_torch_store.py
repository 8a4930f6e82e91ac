"""Joins ranks through a torch.distributed store, whatever the backend and torch's version."""

import secrets
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from closeranks import _native
from closeranks._errors import RankFailure, Timeout


class _Meeting:
    """A fresh corner of a store, with the interface that the native code polls.

    torch reuses a store and its group names after destroy_process_group and after a restart, with
    other ranks too. So rank 0 names the corner, for all that have arrived so far. The others take a
    name only if it was given out after their own arrival.
    """

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store = PrefixStore("closeranks", store)
        self._rank, self._size = rank, size
        self._arrivals = self._store.add("arrivals", 1)
        self._invited = 0
        self._unsent: dict[str, bytes] = {}
        self.corner = secrets.token_hex(8) if rank == 0 else ""
        self.lost = False

    def set(self, key: str, value: bytes) -> None:
        if self.corner:
            self._store.set(f"{self.corner}/{key}", value)  # type: ignore[arg-type]
        else:
            self._unsent[key] = value

    def get(self, key: str) -> bytes | None:
        try:
            if self.lost or not (self.corner or self._take_invitation()):
                return None
            value = self._read(f"{self.corner}/{key}")
            if value is None and self._rank == 0:
                self._invite()
            return value
        except dist.DistNetworkError:
            self.lost = True
            return None

    def _read(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def _invite(self) -> None:
        if (arrivals := int(self._store.get("arrivals"))) != self._invited:
            self._store.set("invitation", f"{arrivals} {self._size} {self.corner}")
            self._invited = arrivals

    def _take_invitation(self) -> bool:
        arrivals, size, corner = (self._read("invitation") or b"0 0 none").split()
        # A rank may come early for a larger group than the one that is forming.
        if int(arrivals) < self._arrivals or int(size) <= self._rank:
            return False
        self.corner = corner.decode()
        for key, value in self._unsent.items():
            self.set(key, value)
        return True


def join(
    store: Store,
    rank: int,
    members: list[int],
    timeout: float | timedelta,
    elastic: bool | None = None,
    parent: _native.Communicator | None = None,
) -> _native.Communicator:
    meeting = None
    try:
        meeting = _Meeting(store, rank, len(members))
        return _native.join_through(meeting, rank, members, timeout, elastic, parent)
    except dist.DistNetworkError as error:
        raise _store_lost() from error
    except Timeout as error:
        if meeting and not meeting.corner:  # This rank has seen nobody's card, not even its own.
            message = f"{str(error).partition(' waiting for ')[0]} waiting for rank 0"
            raise Timeout(message, members[:1]) from None
        raise
    except RankFailure:
        # The native code blames the group's rank 0, which in a subgroup does not host the store.
        if meeting and meeting.lost:
            raise _store_lost() from None
        raise


def _store_lost() -> RankFailure:
    return RankFailure("init failed: torch's store went away with rank 0 of the job", [0])


def join_default_group(timeout: float, elastic: bool | None) -> _native.Communicator:
    # Our own group has a way to meet that outlives the store.
    join_again = getattr(dist.group.WORLD, "_join_again", None)
    joined: _native.Communicator | None = join_again and join_again(timeout, elastic)
    if joined is not None:
        return joined
    store = PrefixStore("closeranks-init", dist.distributed_c10d._get_default_store())
    return join(store, dist.get_rank(), list(range(dist.get_world_size())), timeout, elastic)
