"""The future of a call that ended before the program asked, which needs no worker to wait for."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from closeranks import _native
from closeranks.torch import _callback_thread
from closeranks.torch._futures import Promise, completed, plain_value

_Future: Any = torch._C.Future


class EndedFuture(_Future):  # type: ignore[misc]
    """Stands for a Promise that the worker gets only if a callback or a later future needs that.

    On other ranks the call may be pending, and callbacks' collectives must come in one order. So
    callbacks go to the worker until the program has seen the end, and no future overtakes another.
    """

    latest: ClassVar[Callable[[], "EndedFuture | None"]] = staticmethod(lambda: None)
    promise: Promise | None = None
    seen = False

    def __init__(
        self, call: _native.Work[Any], outputs: list[Any], communicator: _native.Communicator
    ) -> None:
        _Future.__init__(self, [])
        self.set_result(outputs)
        self._source = (call, outputs, communicator)
        EndedFuture.latest = weakref.ref(self)

    @staticmethod
    def enqueue_latest() -> None:
        """Must precede the making of any other future."""
        if (latest := EndedFuture.latest()) is not None and not latest.seen:
            latest.for_callbacks()

    def for_callbacks(self, attach: Callable[[Any], Any] = lambda future: future) -> Any:
        """Call attach() with a future that the worker completes only afterwards."""
        call, outputs, communicator = self._source
        if self.promise is None and (self.seen or _native.is_closed(communicator)):
            return attach(completed(outputs, None))
        self.promise = self.promise or Promise(call, outputs)
        attached = attach(self.promise.future)
        if not self.promise.watched:
            _callback_thread.settle_later(self.promise, communicator)
        return attached

    def then(self, callback: Any) -> Any:
        return self.for_callbacks(lambda future: future.then(callback))

    def add_done_callback(self, callback: Any) -> None:
        self.for_callbacks(lambda future: future.add_done_callback(callback))

    def wait(self) -> Any:
        self.seen = True
        return self.for_callbacks().wait() if self.promise else plain_value(self)

    def done(self) -> Any:
        self.seen = True
        return self.for_callbacks().done() if self.promise else True
