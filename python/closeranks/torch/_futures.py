"""Completes the futures of a communicator's calls, and so runs their callbacks.

Callbacks need the GIL and may block, so they must not run on the native progress thread. Nor may
they run on the program's thread, where torch would turn a Ctrl-C into the future's error.
"""

import atexit
import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from closeranks import _native

_IDLE_SECONDS = 5
_CALLBACK_SECONDS_AT_END = 5
# Longer than the interval at which a thread that waits for the GIL wakes up.
_ASLEEP_SECONDS = 0.01
# A callback that polls for a later future never looks asleep.
_AWAKE_SECONDS = 1
_GRACE_SECONDS = 0.5
_WAKE_UP = -1


class Promise:
    """A call's future. It is settled once the future is done and its callbacks have run."""

    def __init__(self, call: _native.Work[Any] | None, outputs: list[Any]) -> None:
        def outcome(_ended: object) -> list[Any]:
            if call is not None:
                call.wait()
            return outputs

        self.call = call
        self.settled = threading.Event()
        self._grace = _GRACE_SECONDS
        self._claim = threading.Lock()
        self._ended: torch.futures.Future[None] = torch.futures.Future()
        # An error that is set on a future crashes DDP; one that a callback raises does not.
        self.future = self._ended.then(outcome)

    def settle(self) -> None:
        """The call must have ended. Only the first thread to come runs the callbacks."""
        if self._claim.acquire(blocking=False):
            self._ended.set_result(None)
            self.settled.set()

    def is_settled(self) -> bool:
        """The call must have ended."""
        # Whoever has seen the future done can be here before its thread has had the GIL again.
        grace = 0.0
        if self.future.done():
            grace, self._grace = self._grace, 0.0
        return self.wait(grace)

    def wait(self, seconds: float | None) -> bool:
        """The call must have ended. False if its callbacks outlast the time."""
        if not must_settle_here():
            return self.settled.wait(seconds)
        self.settle()
        # The callbacks may be the caller, or be waiting for the caller.
        with contextlib.suppress(RuntimeError):
            self.future.wait()
        return True


class _Worker(threading.Thread):
    """A thread that runs callbacks."""

    def activity(self) -> list[str]:
        """Its state and its counts of context switches. Empty if they cannot be read."""
        try:
            lines = Path(f"/proc/self/task/{self.native_id}/status").read_text().splitlines()
        except OSError:
            return []
        return [line for line in lines if line.startswith("State:") or "ctxt_switches" in line]


def must_settle_here() -> bool:
    """Whether the caller is a callback, or the workers have stopped for the end of the process."""
    return type(threading.current_thread()) is _Worker or _Completer.halted


class _Completer:
    """One worker settles the promises in the order in which their calls end.

    So callbacks that make collectives make them in the same order on all ranks. But a callback may
    be waiting for a later future. A second thread watches for that, and replaces the worker.
    """

    halted = False

    def __init__(self, communicator: _native.Communicator) -> None:
        self._communicator = weakref.ref(communicator)
        self._ended = _native.CompletionQueue()
        self._tickets = itertools.count()
        self._changed = threading.Condition(threading.Lock())
        self._promises: dict[int, Promise] = {}
        self._worker: _Worker | None = None
        self._watcher: threading.Thread | None = None
        self._ticket_in_hand: int | None = None
        self._workers_in_torch = 0

    def add(self, promise: Promise) -> None:
        assert promise.call is not None
        with self._changed:
            if self._worker is None:
                self._replace_worker()
            if self._promises and self._watcher is None:
                self._watcher = _start(threading.Thread, self._watch)
            ticket = next(self._tickets)
            self._ended.watch(promise.call, ticket)
            self._promises[ticket] = promise
            if self._ticket_in_hand is not None:
                self._changed.notify_all()

    def finish(self, seconds: float | None) -> None:
        """Wait for the callbacks of the calls that have ended, and let idle threads end."""
        give_up = None if seconds is None else time.monotonic() + seconds
        with self._changed:
            promises = list(self._promises.values())
        for promise in promises:
            left = None if give_up is None else give_up - time.monotonic()
            if promise.call is not None and promise.call.done() and not promise.wait(left):
                return
        with self._changed:
            if self._worker is None or not self._all_settled():
                return
            threads = [self._worker, self._watcher]
            self._ended.put(_WAKE_UP)
        for thread in filter(None, [] if must_settle_here() else threads):
            thread.join(_CALLBACK_SECONDS_AT_END)

    def await_halt(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._workers_in_torch, _CALLBACK_SECONDS_AT_END)

    def _all_settled(self) -> bool:
        return all(promise.settled.is_set() for promise in self._promises.values())

    def _replace_worker(self) -> None:
        self._worker = _start(_Worker, self._work)
        self._ticket_in_hand = None

    def _work(self) -> None:
        while self._settle_next():
            pass

    def _settle_next(self) -> bool:
        """False if this thread is to end."""
        ticket = self._ended.get(_IDLE_SECONDS)
        with self._changed:
            if self.halted or (ticket in (None, _WAKE_UP) and self._all_settled()):
                self._worker = None
                self._changed.notify_all()
                return False
            if ticket is None or ticket == _WAKE_UP:
                return True
            self._ticket_in_hand = ticket
            self._workers_in_torch += 1
            if len(self._promises) > 1:
                self._changed.notify_all()
        self._promises[ticket].settle()
        with self._changed:
            promise = self._promises.pop(ticket)
        del promise  # Freeing a tensor enters torch too, and may run any code.
        with self._changed:
            self._workers_in_torch -= 1
            if self.halted:
                self._changed.notify_all()
            if self._worker is not threading.current_thread():
                return False
            self._ticket_in_hand = None
            return True

    def _watch(self) -> None:
        while True:
            with self._changed:
                while self._worker and (self._ticket_in_hand is None or len(self._promises) < 2):
                    self._changed.wait()
                worker, ticket = self._worker, self._ticket_in_hand
                if worker is None:
                    self._watcher = None
                    return
            if self._is_stuck(worker, ticket):
                # If no thread can be started, the next round tries again.
                with self._changed, contextlib.suppress(RuntimeError):
                    if self._ticket_in_hand == ticket:
                        self._replace_worker()

    def _is_stuck(self, worker: _Worker, ticket: int | None) -> bool:
        """Watch the worker until it is done with the ticket, or seems to wait for a later one."""
        activity: list[str] = []
        give_up = time.monotonic() + _AWAKE_SECONDS
        while True:
            time.sleep(_ASLEEP_SECONDS)
            if self._ticket_in_hand != ticket:
                return False
            before, activity = activity, worker.activity()
            asleep = bool(activity) and activity == before and "sleeping" in activity[0]
            if self._awaits_collective():
                give_up = time.monotonic() + _AWAKE_SECONDS
            elif not self._ended.empty() and (asleep or time.monotonic() > give_up):
                return True

    def _awaits_collective(self) -> bool:
        """If so, the callback may just be waiting for a slow rank, and keeps its place."""
        communicator = self._communicator()
        return communicator is not None and _native.awaits_collective(communicator)


def _start(kind: type[Any], target: Callable[[], None]) -> Any:
    thread = kind(target=target, name="cr-futures", daemon=True)
    thread.start()
    return thread


_completers: weakref.WeakKeyDictionary[_native.Communicator, _Completer] = (
    weakref.WeakKeyDictionary()
)
os.register_at_fork(after_in_child=_completers.clear)


def settle_later(promise: Promise, communicator: _native.Communicator) -> None:
    completer = _completers.get(communicator)
    (completer or _completers.setdefault(communicator, _Completer(communicator))).add(promise)


def finish(communicator: _native.Communicator, patient: bool = False) -> None:
    """Wait for the callbacks of the calls that have ended: a few seconds, unless `patient`."""
    if completer := _completers.get(communicator):
        completer.finish(None if patient else _CALLBACK_SECONDS_AT_END)


@atexit.register
def _halt() -> None:
    """Keep the workers out of torch, where the end of the interpreter would abort them."""
    _Completer.halted = True
    for completer in list(_completers.values()):
        completer.await_halt()
