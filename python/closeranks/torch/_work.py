"""torch's Work and Future, over the native calls."""

import atexit
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from closeranks import _native
from closeranks.torch import _ddp

Future = torch.futures.Future[list[torch.Tensor]]


class Work(dist.Work):
    """One torch call, which may be several native ones, or none if it has already finished."""

    def __init__(
        self,
        calls: Sequence[_native.Work[Any]],
        outputs: list[torch.Tensor],
        completer: "Completer | None",
        group: Callable[[], object],
    ) -> None:
        """A call that need not finish in its turn, as a send or a recv, has no `completer`."""
        super().__init__()
        self._calls = calls
        self._outputs = outputs
        self._completer = completer
        self._group = group
        self._future: Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        for call in self._calls:
            call.wait(timeout or None)  # torch passes zero for no limit.
        return True

    def is_completed(self) -> bool:
        return all(call.done() for call in self._calls)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            for call in self._calls:
                if call.done():
                    call.wait()
        except Exception as error:
            return error
        return None

    def synchronize(self) -> None:
        """There is no stream to order."""

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        source = self._calls[0].wait() if self._calls else None
        if not isinstance(source, int):
            raise RuntimeError("only the work of a recv has a source rank")
        return source

    _source_rank = source_rank

    def get_future(self) -> Future:
        if self._future is None:
            if self._completer:
                _ddp.wait_before_ddp_does(self._group(), self.wait)
            promise = Future()
            # An error that is set on a future crashes DDP; one that a callback raises does not.
            self._future = promise.then(lambda finished: finished.wait())
            (self._completer or Completer()).settle_in_turn(self, promise)
        return self._future


def _settle(work: Work, promise: Future) -> None:
    try:
        outputs = work.result()
    except Exception as error:
        promise.set_exception(error)  # type: ignore[arg-type]
    else:
        promise.set_result(outputs)


class Completer:
    """Completes futures in the order of their calls, on a thread of its own.

    Their callbacks need the GIL and may block, so they must not run on the native progress thread.
    """

    _IDLE_SECONDS = 5
    _CALLBACK_SECONDS_AT_EXIT = 5

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: queue.SimpleQueue[tuple[Work, Future]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._inside_torch = threading.Lock()
        self._halted = False
        _completers.add(self)

    def halt(self) -> None:
        """Keep the thread out of torch, where the end of the interpreter would abort it."""
        self._halted = True
        self._inside_torch.acquire(timeout=self._CALLBACK_SECONDS_AT_EXIT)

    def drain(self) -> None:
        """Wait for all futures so far, and for their callbacks."""
        if self._thread is not None:
            Work([], [], self, lambda: None).get_future().wait()

    def settle_in_turn(self, work: Work, promise: Future) -> None:
        # A callback that starts a collective and waits for its future, as PowerSGD's does, would
        # otherwise wait for its own thread.
        if threading.current_thread() is self._thread or self._halted:
            _settle(work, promise)
            return
        with self._lock:
            self._waiting.put((work, promise))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="cr-futures", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while True:
            try:
                work, promise = self._waiting.get(timeout=self._IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._thread = None
                        return
                continue
            with contextlib.suppress(Exception):
                work.wait()
            with self._inside_torch:
                _settle(work, promise)
                del work, promise  # Freeing a tensor enters torch too.


_completers: weakref.WeakSet[Completer] = weakref.WeakSet()
os.register_at_fork(after_in_child=_completers.clear)


@atexit.register
def _halt_completers() -> None:
    for completer in list(_completers):
        completer.halt()
