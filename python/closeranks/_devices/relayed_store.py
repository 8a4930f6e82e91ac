"""A store for each rank, which is told what the others have set. No rank has to serve the rest."""

import queue
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import HashStore, Store


class RelayedStore(Store):
    def __init__(self, timeout: timedelta) -> None:
        super().__init__()
        self._entries: Any = HashStore()
        self._entries.set_timeout(timeout)
        self._news: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()

    def take_news(self) -> dict[str, str]:
        """What this rank has set since the last call, in hexadecimal."""
        return dict(self._news.get() for _ in range(self._news.qsize()))

    def add_news(self, news: dict[str, str]) -> None:
        for key, value in news.items():
            self._entries.set(key, bytes.fromhex(value))

    def set(self, key: str, value: Any) -> None:
        self._entries.set(key, value)
        self._news.put((key, self._entries.get(key).hex()))

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def add(self, key: str, value: int) -> Any:
        return self._entries.add(key, value)

    def check(self, keys: list[str]) -> Any:
        return self._entries.check(keys)

    def wait(self, keys: list[str], *timeout: timedelta) -> None:
        self._entries.wait(keys, *timeout)

    def delete_key(self, key: str) -> Any:
        return self._entries.delete_key(key)

    def clone(self) -> Store:
        return self
