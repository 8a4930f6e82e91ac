"""The worker thread that completes a communicator's futures, and so runs their callbacks.

Callbacks need the GIL and may block, so they must not run on the native progress thread. Nor may
they run on the program's thread, where torch would turn a Ctrl-C into the future's error.
"""

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable

from closeranks import _native
from closeranks.torch._futures import Promise, this_thread

_IDLE_SECONDS = 5
_CALLBACK_SECONDS_AT_END = 5
_WATCHDOG_SECONDS = 0.25
_halted = False


class _CallbackThread:
    """Settles promises in the order in which their calls end. The thread ends when it is idle."""

    def __init__(self, communicator: _native.Communicator) -> None:
        self._communicator = weakref.ref(communicator)
        self._ended = _native.CompletionQueue()
        self._lock = threading.Lock()
        self._worker_left_torch = threading.Condition(self._lock)
        self._workers_in_torch = 0
        self._worker: threading.Thread | None = None
        self._taken = 0
        # An ordered set. The queue holds the promises.
        self._promises: weakref.WeakKeyDictionary[Promise, None] = weakref.WeakKeyDictionary()

    def add(self, promise: Promise) -> None:
        """A Ctrl-C may end this at any point, and the caller may then try again."""
        with self._lock:
            if self._worker is None:  # A thread ends at once unless it is recorded here.
                self._worker = _start(self._work)
            self._promises[promise] = None
            self._ended.watch(promise.call, promise)

    def has_promises(self) -> bool:
        return bool(self._promises)

    def finish(self, seconds: float | None) -> None:
        give_up = None if seconds is None else time.monotonic() + seconds
        with self._lock:
            promises = self._unsettled()
        for promise in promises:
            left = None if give_up is None else max(give_up - time.monotonic(), 0)
            if promise.call.done() and not promise.wait(left):
                return
        with self._lock:
            if (worker := self._worker) is None:
                return
            self._ended.wake()
            idle = not self._unsettled()
        if idle and is_available():
            worker.join(_CALLBACK_SECONDS_AT_END)

    def orphan_promises(self) -> None:
        for promise in self._unsettled():
            promise.orphaned = True

    def halt(self) -> None:
        with self._lock:
            self.orphan_promises()
            self._worker_left_torch.wait_for(
                lambda: not self._workers_in_torch, _CALLBACK_SECONDS_AT_END
            )

    def _unsettled(self) -> list[Promise]:
        return [promise for promise in self._promises if promise.watched and not promise.settled]

    def _work(self) -> None:
        this_thread.promises, this_thread.polled = self._promises, set()
        ended = threading.Event()
        watchdog = None
        with contextlib.suppress(RuntimeError):  # Callbacks must run even if threads are short.
            watchdog = _start(lambda: self._watch(ended))
        while self._settle_next():
            pass
        ended.set()
        if watchdog:
            watchdog.join()

    def _settle_next(self) -> bool:
        """False if this thread is to end."""
        with self._lock:
            if self._worker is not threading.current_thread():
                return False
        promise = self._ended.get(_IDLE_SECONDS)
        with self._lock:
            if _halted or (promise is None and not self._unsettled()):
                self._worker = None
                return False
            if promise is None:
                return True
            self._taken += 1
            self._workers_in_torch += 1
        promise.settle()
        with self._lock:
            del self._promises[promise]
        del promise  # Freeing a tensor enters torch too, and may run any code.
        this_thread.polled.clear()
        with self._lock:
            self._workers_in_torch -= 1
            self._worker_left_torch.notify_all()
        return True

    def _watch(self, ended: threading.Event) -> None:
        """Bound the time for which one callback may hold up later ones.

        If they just overtook it, their collectives would pair with its own on other ranks.
        """
        taken, waited = -1, 0.0
        while not ended.wait(_WATCHDOG_SECONDS):
            communicator = self._communicator()
            limit = _native.timeout_of(communicator) if communicator else _CALLBACK_SECONDS_AT_END
            with self._lock:
                same = self._workers_in_torch and taken == self._taken
                held_up = same and any(map(Promise.is_due, self._unsettled()))
                taken, waited = self._taken, waited + _WATCHDOG_SECONDS if held_up else 0
            if waited > limit and not _halted:
                if communicator:
                    what = f"has a future's callback that has held up later ones for {limit:g} s"
                    _native.report_own_fault(communicator, what)
                # If no thread can be started, the next round tries again.
                with self._lock, contextlib.suppress(RuntimeError):
                    self._worker = _start(self._work)
                    return
            del communicator


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="cr-futures", daemon=True)
    thread.start()
    return thread


_threads: weakref.WeakKeyDictionary[_native.Communicator, _CallbackThread] = (
    weakref.WeakKeyDictionary()
)


def settle_later(promise: Promise, communicator: _native.Communicator) -> None:
    promise.orphaned = _halted
    thread = _threads.get(communicator)
    (thread or _threads.setdefault(communicator, _CallbackThread(communicator))).add(promise)


def is_idle(communicator: _native.Communicator) -> bool:
    """Whether all the futures that the worker has got are done, with their callbacks."""
    thread = _threads.get(communicator)
    return thread is None or not thread.has_promises()


def finish(communicator: _native.Communicator, patient: bool = False) -> None:
    """Wait for the callbacks of the calls that have ended: a few seconds, unless `patient`."""
    if thread := _threads.get(communicator):
        thread.finish(None if patient else _CALLBACK_SECONDS_AT_END)


def is_available() -> bool:
    """False in a callback, and once the workers have stopped for the end of the process."""
    return this_thread.promises is None and not _halted


@atexit.register
def _halt() -> None:
    """Keep the workers out of torch, where the end of the interpreter would abort them."""
    global _halted
    _halted = True
    for thread in list(_threads.values()):
        thread.halt()


def _forget_parents_threads() -> None:
    for thread in _threads.values():
        thread.orphan_promises()
    _threads.clear()


os.register_at_fork(after_in_child=_forget_parents_threads)
