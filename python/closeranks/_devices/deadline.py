"""Time limits that do not count the time in which this process was stopped."""

import concurrent.futures
import math
import time
from collections.abc import Callable
from typing import Any

_NAP_SECONDS = 0.05
# A longer time between two looks at the clock is taken for a stop, such as Ctrl-Z.
_MOST_SECONDS_COUNTED = 0.25


class Deadline:
    """Whoever waits must ask it at short intervals."""

    def __init__(self, seconds: float | None) -> None:
        self._left = math.inf if seconds is None else seconds
        self._looked_at = time.monotonic()

    def left(self) -> float:
        now = time.monotonic()
        self._left -= min(now - self._looked_at, _MOST_SECONDS_COUNTED)
        self._looked_at = now
        return max(self._left, 0)

    def wait(self, happens_within: Callable[[float], object]) -> bool:
        while not happens_within(min(left := self.left(), _NAP_SECONDS)):
            if not left:
                return False
        return True


def has_ended(future: "concurrent.futures.Future[Any]", within: float | None) -> bool:
    # The future's own wait ends in a TimeoutError, which a signal's handler may raise too.
    return future.done() or Deadline(within).wait(
        lambda seconds: concurrent.futures.wait([future], seconds).done
    )
