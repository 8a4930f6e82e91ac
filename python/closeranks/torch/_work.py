"""torch's Work, over a native call."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from closeranks import _native
from closeranks._errors import Error, Timeout
from closeranks.torch import _callback_thread, _ddp, _futures
from closeranks.torch._ended_future import EndedFuture
from closeranks.torch._version import HAS_PYTHON_BACKENDS


class Work(dist.Work):
    """A collective. Once it shows that it has ended, its future's callbacks have run."""

    _promise: _futures.Promise | None = None
    _future: Any = None
    _seen_to_end = False

    def __init__(
        self,
        call: _native.Work[Any] | None,
        outputs: list[Any],
        communicator: _native.Communicator | None = None,
        group: Callable[[], object] | None = None,
    ) -> None:
        """A blocking call gives None for `call`, and then needs no communicator."""
        super().__init__()
        self._call = call
        self._outputs = outputs
        self._communicator = communicator
        self._group = group

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._call is None:
            return True
        try:
            self._call.wait(timeout or None)  # torch passes zero for no limit.
        except Error:
            if self._call.done():
                self._wait_for_callbacks(timeout)
            raise
        self._seen_to_end = True
        if self._future is not None or self._promise:
            self._wait_for_callbacks(timeout)
        return True

    def _note_end(self) -> None:
        self._seen_to_end = True
        if type(self._future) is EndedFuture:
            self._future.seen, self._promise = True, self._future.promise

    def _wait_for_callbacks(self, timeout: timedelta | None) -> None:
        self._note_end()
        seconds = timeout.total_seconds() if timeout else None
        if self._promise and self._promise.watched and not self._promise.wait(seconds):
            raise Timeout(f"the callbacks of the call's future are still running after {timeout}")

    def is_completed(self) -> bool:
        if self._call is not None and not self._call.done():
            return False
        self._note_end()
        return not (self._promise and self._promise.watched) or self._promise.poll()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self._call is not None and self._call.done():
                self._call.wait()
        except Error as error:
            return error
        return None

    def synchronize(self) -> None:
        """There is no stream to order."""

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return [each for item in self._outputs for each in (item if type(item) is list else [item])]

    def source_rank(self) -> int:
        source = None if self._call is None else self._call.wait()
        if not isinstance(source, int):
            raise RuntimeError("only the work of a recv has a source rank")
        return source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[Any]]:
        if self._future is None:
            if self._call is None or self._seen_to_end or self._wait_before_future(self._call):
                self._future = _futures.completed(self._outputs, self.exception())
            else:
                self._future = self._future_in_turn(self._call)
        future: torch.futures.Future[list[Any]] = self._future
        return future

    def _future_in_turn(self, call: _native.Work[Any]) -> Any:
        assert self._communicator is not None
        EndedFuture.enqueue_latest()
        succeeded = self._promise is None and call.done() and self.exception() is None
        if succeeded and _callback_thread.is_idle(self._communicator):
            return EndedFuture(call, self._outputs, self._communicator)
        # A call has one listener, so a retry after a Ctrl-C must find the same promise.
        self._promise = self._promise or _futures.Promise(call, self._outputs)
        _callback_thread.settle_later(self._promise, self._communicator)
        return self._promise.future

    def _wait_before_future(self, call: _native.Work[Any]) -> bool:
        """True if it has waited for the call."""
        if self._group is not None:
            _ddp.wait_before_ddp_does(self._group(), call.wait)
        if _callback_thread.is_available():
            return False
        # A callback may chain a collective to its own future, as PowerSGD's does, and the whole
        # chain must run before the next callback.
        with contextlib.suppress(Error):
            call.wait()
        return True

    def boxed(self) -> torch.ScriptObject:
        return _with_python_half(self).boxed()


class Transfer(Work):
    """A send or a recv, which may need a later call of this rank in order to end."""

    def _wait_before_future(self, call: _native.Work[Any]) -> bool:
        return False


_Returner: Any = c10d.Backend if HAS_PYTHON_BACKENDS else c10d.ProcessGroup


class _WorkReturner(_Returner):  # type: ignore[misc]
    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, _options: object) -> Work:
        return self._work


def _with_python_half(work: Work) -> dist.Work:
    """A Work for torch's C++ code to keep.

    torch keeps the Python half only of a Work that a backend has returned, and without that half
    wait() never ends.
    """
    held: dist.Work = _Returner.barrier(_WorkReturner(work), c10d.BarrierOptions())
    return held


_give_to_reducer = c10d.Reducer._set_forward_pass_work_handle


def _give_whole_to_reducer(reducer: Any, work: dist.Work, static_size: bool) -> None:
    whole = _with_python_half(work) if isinstance(work, Work) else work
    _give_to_reducer(reducer, whole, static_size)


# Beside boxed(), this is the one way by which torch takes a Work and drops its Python half.
c10d.Reducer._set_forward_pass_work_handle = _give_whole_to_reducer  # type: ignore[method-assign,assignment]
