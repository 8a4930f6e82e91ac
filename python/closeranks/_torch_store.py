"""Joins ranks through a torch.distributed store, whatever the backend and torch's version."""

import secrets
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from closeranks import _native
from closeranks._errors import RankFailure, Timeout


class _FreshStore:
    """Unused keys of torch's store, with the interface that the native code polls.

    torch reuses a store and its group names after destroy_process_group and after a restart, with
    other ranks too. So rank 0 draws a key prefix, and announces it with the number of arrivals so
    far. The others take a prefix only if it was announced after their own arrival.
    """

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store = PrefixStore("closeranks", store)
        self._rank, self._size = rank, size
        self._arrivals = self._store.add("arrivals", 1)
        self._announced = 0
        self._unsent: dict[str, bytes] = {}
        self.prefix = secrets.token_hex(8) if rank == 0 else ""
        self.lost = False

    def set(self, key: str, value: bytes) -> None:
        if self.prefix:
            self._store.set(f"{self.prefix}/{key}", value)  # type: ignore[arg-type]
        else:
            self._unsent[key] = value

    def get(self, key: str) -> bytes | None:
        try:
            if self.lost or not (self.prefix or self._take_prefix()):
                return None
            value = self._read(f"{self.prefix}/{key}")
            if value is None and self._rank == 0:
                self._announce()
            return value
        except dist.DistNetworkError:
            self.lost = True
            return None

    def _read(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def _announce(self) -> None:
        if (arrivals := int(self._store.get("arrivals"))) != self._announced:
            self._store.set("announcement", f"{arrivals} {self._size} {self.prefix}")
            self._announced = arrivals

    def _take_prefix(self) -> bool:
        arrivals, size, prefix = (self._read("announcement") or b"0 0 none").split()
        # A rank may come early for a larger group than the one that is forming.
        if int(arrivals) < self._arrivals or int(size) <= self._rank:
            return False
        self.prefix = prefix.decode()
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
    innermost = store._underlying_non_prefix_store if isinstance(store, PrefixStore) else store  # type: ignore[attr-defined]
    if isinstance(innermost, TCPStore):
        _native.set_rendezvous_host(innermost.host)
    fresh = None
    try:
        fresh = _FreshStore(store, rank, len(members))
        return _native.join_through(fresh, rank, members, timeout, elastic, parent)
    except dist.DistNetworkError as error:
        raise _store_lost() from error
    except Timeout as error:
        if fresh and not fresh.prefix:  # This rank has read no key, not even its own.
            message = f"{str(error).partition(' waiting for ')[0]} waiting for rank 0"
            raise Timeout(message, members[:1]) from None
        raise
    except RankFailure:
        # The native code blames the group's rank 0, which in a subgroup does not host the store.
        if fresh and fresh.lost:
            raise _store_lost() from None
        raise


def _store_lost() -> RankFailure:
    return RankFailure("init failed: torch's store went away with rank 0 of the job", [0])


def join_default_group(timeout: float, elastic: bool | None) -> _native.Communicator:
    # Our own group can form a communicator without the store, which may be gone.
    join_again = getattr(dist.group.WORLD, "_join_again", None)
    joined: _native.Communicator | None = join_again and join_again(timeout, elastic)
    if joined is not None:
        return joined
    store = PrefixStore("closeranks-init", dist.distributed_c10d._get_default_store())
    return join(store, dist.get_rank(), list(range(dist.get_world_size())), timeout, elastic)
