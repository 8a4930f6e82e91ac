"""Joins ranks through a torch.distributed store, whatever the backend and torch's version."""

import os
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from closeranks import _native
from closeranks._errors import RankFailure


class _Meeting:
    """A fresh corner of a store, with the interface that the native code calls."""

    def __init__(self, store: Store, rank: int) -> None:
        # torch reuses a store and its group names after destroy_process_group and after a restart.
        attempt = f"closeranks/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        visit = store.add(f"{attempt}/visits/{rank}", 1)
        self._store = PrefixStore(f"{attempt}/{visit}", store)
        self.lost = False

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        try:
            return self._store.get(key) if not self.lost and self._store.check([key]) else None
        except dist.DistNetworkError:
            self.lost = True
            return None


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
        meeting = _Meeting(store, rank)
        return _native.join_through(meeting, rank, members, timeout, elastic, parent)
    except dist.DistNetworkError as error:
        raise _store_lost() from error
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
