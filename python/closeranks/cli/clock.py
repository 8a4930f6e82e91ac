"""The clock of the launcher's deadlines, which stands still while it or its job is stopped."""

import time

# Whoever waits for a deadline must read the clock this often.
SECONDS_BETWEEN_READINGS = 0.1
# A longer time between two readings was spent stopped, or with no deadline to wait for.
_LONGEST_STEP = 0.3


class _Clock:
    def __init__(self) -> None:
        self._elapsed = 0.0
        self._read_at = time.monotonic()
        self._paused = False

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        if not self._paused:
            self._elapsed += min(self._read_at - before, _LONGEST_STEP)
        return self._elapsed

    def set_paused(self, paused: bool) -> None:
        self.now()
        self._paused = paused


_clock = _Clock()
now = _clock.now
set_paused = _clock.set_paused
