"""Waits for a device backend, and polls our failure detector and the timeout meanwhile."""

import contextlib
import json
import time
from collections.abc import Callable
from concurrent.futures import Future
from types import TracebackType
from typing import Any, NoReturn

import numpy as np

from closeranks import _native
from closeranks._devices.backend import Result
from closeranks._devices.deadline import Deadline, has_ended
from closeranks._errors import Error
from closeranks._native import Communicator

_POLL_SECONDS = 0.005
# A backend may notice a death before we do, and its error names nobody.
_SECONDS_TO_FIND_CULPRIT = 2.0


class Watchdog:
    """Encloses the rest of a call that has passed its check.

    The other ranks now count on this one, so any exception breaks both communicators.
    """

    def __init__(
        self, comm: Communicator, inner: Communicator, during: str, abort: Callable[[], None]
    ) -> None:
        self._comm, self._inner, self._during, self._abort = comm, inner, during, abort
        timeout = _native.timeout_of(comm)
        _native.set_timeout(inner, timeout)
        self._deadline = Deadline(timeout)

    def __enter__(self) -> "Watchdog":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            return
        self._abort()
        if not self._broken():
            ordinary = isinstance(error, Exception)
            what = f"failed in {self._during}: {error}" if ordinary else "was interrupted"
            _native.report_own_fault(self._inner, what)
            self._broken()
        if isinstance(error, Exception) and not isinstance(error, Error):
            raise _native.fault(self._inner) or error from error

    def poll(self, future: "Future[Any]") -> bool:
        """Waits a moment, and says whether it has succeeded. Raises if it will not."""
        if not has_ended(future, _POLL_SECONDS):
            if not self._deadline.left():
                _native.report_backend_timeout(self._inner, self._during)
            self.raise_if_broken()
            return False
        if (error := future.exception()) is None:
            return True
        give_up = Deadline(_SECONDS_TO_FIND_CULPRIT)
        while give_up.left():
            self.raise_if_broken()
            time.sleep(_POLL_SECONDS)
        raise error

    def result(self, future: "Future[Result]") -> Result:
        while not self.poll(future):
            pass
        return future.result()

    def wait_inner(self, work: "_native.Work[Result]") -> Result:
        """Waits for a call on the inner communicator, which fails by itself if it must."""
        while True:
            with contextlib.suppress(Error):
                return work.wait(_POLL_SECONDS)
            if work.done():
                return work.wait()
            self._broken()

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, which JSON must be able to hold."""
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = self.wait_inner(self._inner.all_gather(np.array([text.size]), async_op=True))
        texts = self.wait_inner(
            self._inner.all_gather(text, splits=lengths.tolist(), async_op=True)
        )
        return [json.loads(part.tobytes()) for part in np.split(texts, lengths.cumsum()[:-1])]

    def _broken(self, needed_by: str = "") -> bool:
        return _native.share_faults(self._comm, self._inner, needed_by)

    def raise_if_broken(self) -> None:
        # No rank can have finished the call without this one, so a rank that has gone is a failure.
        if self._broken(self._during):
            self._raise_fault()

    def _raise_fault(self) -> NoReturn:
        self._abort()
        # It fails, and on an elastic communicator with the losses that the survivors agree on.
        self._inner.barrier()
        raise AssertionError("a call succeeded on a broken communicator")
