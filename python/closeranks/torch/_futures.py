"""The future of a call, and how a callback waits for the future of a later call.

One worker thread runs all callbacks of a group, so that their collectives come in the same order on
all ranks. A callback that waits for a later future would thus wait for its own thread. torch does
not tell a future who waits for it, so this module wraps the methods of torch's Future.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch

from closeranks import _native
from closeranks._errors import Error

_GRACE_SECONDS = 0.5


class _ThreadState(threading.local):
    promises: Container["Promise"] | None = None  # On a worker, those of its group.
    polled: set["Promise"]  # By the callbacks that the worker is running.


this_thread = _ThreadState()


def _outcome(call: _native.Work[Any], outputs: list[Any], _future: object) -> list[Any]:
    call.wait()
    return outputs


def chained(outcome: Callable[[Any], Any]) -> tuple[Callable[[], None], torch.futures.Future[Any]]:
    """A function, and a future that it completes with what `outcome` returns or raises.

    An error that is set on a future crashes DDP; one that a callback raises does not.
    """
    trigger: torch.futures.Future[None] = torch.futures.Future()
    return functools.partial(trigger.set_result, None), _then(trigger, outcome)


def completed(outputs: list[Any], error: Exception | None) -> torch.futures.Future[list[Any]]:
    """The future of a call that has ended."""

    def fail(_future: object) -> None:
        raise error  # type: ignore[misc]

    if error is None:  # A callback here could turn a Ctrl-C into the future's error.
        future: torch.futures.Future[list[Any]] = torch.futures.Future()
        future.set_result(outputs)
    else:
        complete, future = chained(fail)
        complete()
    return future


class Promise:
    """A pending call's future. It is settled once the future is done and its callbacks have run."""

    watched = settled = False
    orphaned = False  # No worker will settle it: the process is exiting, or is a forked child.

    def __init__(self, call: _native.Work[Any], outputs: list[Any]) -> None:
        self.call = call
        self.outcome = functools.partial(_outcome, call, outputs)
        self._complete, self.future = chained(self.outcome)
        self._grace = _GRACE_SECONDS
        # Plain locks, since a Ctrl-C can leave an Event or a Condition locked.
        self._claim, self._unsettled = threading.Lock(), threading.Lock()
        self._unsettled.acquire()
        _derive(self.future, [self])

    def is_due(self) -> bool:
        return self.call.done() and not self._claim.locked()

    def settles_here(self) -> bool:
        return self.orphaned or self in (this_thread.promises or ())

    def settle(self) -> None:
        """Wait for the call. Then run the callbacks, unless some thread has begun to."""
        with contextlib.suppress(Error):
            self.call.wait()
        if self._claim.acquire(blocking=False):
            self._complete()
            self.settled = True
            self._unsettled.release()

    def wait(self, seconds: float | None) -> bool:
        """The call must have ended. False if its callbacks outlast the time."""
        if self.settles_here():
            self.settle()
            return True
        if not self.settled and self._unsettled.acquire(timeout=-1 if seconds is None else seconds):
            self._unsettled.release()
        return self.settled

    def poll(self) -> bool:
        """Whether the callbacks have run. A callback that asks again is waiting for them."""
        if not self.settles_here():
            # A thread that has seen the future done can be here before the worker has the GIL back.
            grace = 0.0
            if _done(self.future):
                grace, self._grace = self._grace, 0.0
            return self.wait(grace)
        if not (self.orphaned or self in this_thread.polled):
            this_thread.polled.add(self)
        elif self.is_due():
            self.settle()
        return self._claim.locked()


_Future: Any = torch._C.Future
_wait, _done, plain_value, _then = _Future.wait, _Future.done, _Future.value, _Future.then
_collect_all = torch._C._collect_all
# The promises that each future depends on.
_sources: dict[weakref.ref[Any], list[weakref.ref[Promise]]] = {}


def _derive(future: Any, promises: list[Promise]) -> Any:
    if promises:
        # A WeakKeyDictionary's callback is Python code, in which a Ctrl-C would be lost.
        _sources[weakref.ref(future, _sources.pop)] = list(map(weakref.ref, promises))
    return future


def _pending_sources(future: Any) -> list[Promise]:
    if type(future) is not _Future or _done(future):
        return []
    return [promise for ref in _sources.get(weakref.ref(future), ()) if (promise := ref())]


def _bypassed_promise(future: Any) -> Promise | None:
    """A callback reads a call's own future from the call, so later callbacks keep their order."""
    for promise in _pending_sources(future):
        if promise.future is future and (promise.orphaned or this_thread.promises is not None):
            return promise
    return None


def _wraps(method: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda wrapper: setattr(_Future, method.__name__, functools.wraps(method)(wrapper))


@_wraps(_wait)
def _wait_in_callback(future: Any) -> Any:
    if own := _bypassed_promise(future):
        return own.outcome(future)
    for promise in _pending_sources(future):
        if promise.settles_here() and not _done(future):
            promise.settle()
    return _wait(future)


@_wraps(_done)
def _done_in_callback(future: Any) -> Any:
    if own := _bypassed_promise(future):
        return own.call.done()
    for promise in _pending_sources(future):
        if promise.settles_here():
            promise.poll()
    return _done(future)


@_wraps(plain_value)
def _value_in_callback(future: Any) -> Any:
    own = _bypassed_promise(future)
    return own.outcome(future) if own and own.call.done() else plain_value(future)


@_wraps(_then)
def _then_with_sources(future: Any, callback: Any) -> Any:
    return _derive(_then(future, callback), _pending_sources(future))


def _collect_all_with_sources(futures: list[Any]) -> Any:
    futures = [each.for_callbacks() if hasattr(each, "for_callbacks") else each for each in futures]
    sources = [promise for future in futures for promise in _pending_sources(future)]
    return _derive(_collect_all(futures), sources)


torch._C._collect_all = _collect_all_with_sources
