"""Joins ranks through a torch.distributed store, whatever the backend and torch's version."""

import os
from datetime import timedelta

import torch.distributed as dist

from closeranks import _native


class _Meeting:
    """A fresh corner of a store, with the interface that the native code calls."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        # torch reuses a store and its group names after destroy_process_group and after a restart.
        attempt = f"closeranks/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        visit = store.add(f"{attempt}/visits/{rank}", 1)
        self._store = dist.PrefixStore(f"{attempt}/{visit}", store)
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
    store: dist.Store, rank: int, members: list[int], timeout: float | timedelta
) -> _native.Communicator:
    return _native.join_through(_Meeting(store, rank), rank, members, timeout)


def join_default_group(timeout: float) -> _native.Communicator:
    store = dist.PrefixStore("closeranks-init", dist.distributed_c10d._get_default_store())
    return join(store, dist.get_rank(), list(range(dist.get_world_size())), timeout)
