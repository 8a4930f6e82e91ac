"""Sets environment variables for a while, for backends that take a setting in no other way."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator

_lock = threading.Lock()
_users: collections.Counter[str] = collections.Counter()
_originals: dict[str, str | None] = {}


@contextlib.contextmanager
def variables_set(wanted: dict[str, str]) -> Iterator[None]:
    """For the program's own thread: a worker would race with it, and may never come back.

    Threads that overlap must want the same values. The last to leave restores the program's.
    """
    with _lock:
        for name in wanted:
            if not _users[name]:
                _originals[name] = os.environ.get(name)
                os.environ[name] = wanted[name]
            _users[name] += 1
    try:
        yield
    finally:
        with _lock:
            for name in wanted:
                _users[name] -= 1
                if _users[name]:
                    continue
                if (original := _originals.pop(name)) is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = original
