"""The store in which actors meet. It has no name, so only those who are handed it can find it."""

import time
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import GetTimeoutError, RayActorError

from closeranks._errors import Error

_SECONDS_TO_ANSWER = 60
_SECONDS_BETWEEN_READS = 0.005


class _Log:
    def __init__(self) -> None:
        self._entries: list[tuple[str, bytes]] = []
        self._writers: set[int] = set()
        self._sealed = False

    def append(self, rank: int, key: str, value: bytes) -> None:
        if not self._sealed:
            self._writers.add(rank)
            self._entries.append((key, value))

    def read(self, start: int) -> tuple[list[tuple[str, bytes]], bool]:
        return self._entries[start:], self._sealed

    def seal(self) -> set[int]:
        """Ends the meeting with the same entries for all. Returns the ranks that came."""
        self._sealed = True
        return self._writers


def ask(store: ActorHandle[Any], method: str, *arguments: object) -> Any:
    try:
        return ray.get(getattr(store, method).remote(*arguments), timeout=_SECONDS_TO_ANSWER)
    except (RayActorError, GetTimeoutError) as error:
        raise Error(f"init failed: Ray lost the actor in which the ranks meet: {error}") from error


def start_store() -> ActorHandle[Any]:
    # The store must fit on a full cluster, and stay out of the caller's placement group.
    actor_class: Any = ray.remote(_Log)
    store: ActorHandle[Any] = actor_class.options(
        num_cpus=0, scheduling_strategy="DEFAULT"
    ).remote()
    ask(store, "read", 0)
    return store


class Meeting:
    """A rank's view of the store, with the interface that the native code calls."""

    def __init__(self, store: ActorHandle[Any], rank: int) -> None:
        self._store = store
        self._rank = rank
        self._values: dict[str, bytes] = {}
        self._entries_read = 0
        self._next_read = 0.0
        self.lost = False

    def set(self, key: str, value: bytes) -> None:
        ask(self._store, "append", self._rank, key, value)

    def get(self, key: str) -> bytes | None:
        # Joining asks for every absent rank in turn, and one read answers for them all.
        if key not in self._values and time.monotonic() >= self._next_read:
            entries, self.lost = ask(self._store, "read", self._entries_read)
            self._values.update(entries)
            self._entries_read += len(entries)
            self._next_read = time.monotonic() + _SECONDS_BETWEEN_READS
        return self._values.get(key)
