"""The order and the lifetime of one communicator's calls on devices.

A call is checked on the user's communicator, which gives it its turn. A backend then computes the
result aside, the ranks confirm that all have it, and only then is the output written. The
confirmation comes at a moment that differs from rank to rank, so it needs a communicator of its
own, the inner one.
"""

import atexit
import math
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from closeranks import _native
from closeranks._devices import algorithms
from closeranks._devices.backend import BackendChoice, DeviceBackend, DeviceInfo, Operands
from closeranks._devices.deadline import has_ended
from closeranks._devices.variables import variables_set
from closeranks._devices.watchdog import Watchdog
from closeranks._devices.workers import Workers, join_all
from closeranks._errors import Error, Timeout
from closeranks._native import Communicator, DeviceCall

if TYPE_CHECKING:
    _Work = _native.Work[Any]
else:
    _Work = _native.Work

# How long close() and the interpreter's exit wait for a backend to let go.
_SECONDS_TO_RELEASE = 2.0
# Recovery must not wait for a backend that is stuck.
_SECONDS_TO_RELEASE_IF_BROKEN = 0.05
_contexts: "weakref.WeakSet[DeviceContext]" = weakref.WeakSet()


class DeviceWork(_Work):
    """A closeranks.Work whose call is on a device."""

    def __init__(self, comm: Communicator, operands: Operands, ending: "Future[None]") -> None:
        self._comm, self._operands, self._ending = comm, operands, ending

    @classmethod
    def failed(cls, comm: Communicator, operands: Operands, error: Error) -> "DeviceWork":
        ending: Future[None] = Future()
        ending.set_exception(error)
        return cls(comm, operands, ending)

    def wait(self, timeout: float | timedelta | None = None) -> Any:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"timeout is {seconds}; it must be 0 s or more")
        if not _await(self._comm, self._ending, seconds):
            raise Timeout(f"the call is still going after {seconds} s")
        self._ending.result()
        return self._operands.output

    def done(self) -> bool:
        return self._ending.done()

    @property
    def output(self) -> Any:
        # An immutable array cannot exist before its values do.
        return self.wait() if self._operands.output is None else self._operands.output


def _await(comm: Communicator, ending: "Future[None]", seconds: float | None = None) -> bool:
    """Ctrl-C breaks the communicator, and leaves time for a write that is under way to end."""
    try:
        return has_ended(ending, seconds)
    except BaseException:
        _native.report_own_fault(comm, "was interrupted")
        has_ended(ending, _SECONDS_TO_RELEASE)
        raise


class DeviceContext:
    """One epoch's backends and threads. Only pending calls refer to the user's communicator."""

    _inner: Communicator

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.choices: dict[str, BackendChoice] = {}
        self._workers = Workers()
        self._latest: Future[None] | None = None
        weakref.finalize(self, self._workers.shut_down).atexit = False

    def open(self, comm: Communicator) -> None:
        """A collective."""
        self._inner = comm.split(0)
        _contexts.add(self)
        _native.set_device_context(comm, self)

    def choose_backend(self, comm: Communicator, operands: Operands) -> BackendChoice:
        """A collective, for the first call with arrays of a kind."""
        self._await_latest(comm)
        with self.watchdog(comm, "connecting the devices") as watchdog:
            backend = operands.make_backend(comm)
            device_infos = watchdog.all_gather_json(backend.device_info)
            fallback_reason = _fallback_reason_in(device_infos) or backend.fallback_reason_among(
                device_infos
            )
            if not fallback_reason:
                self._workers.backends.append(backend)
                with variables_set(backend.variables_to_connect()):
                    self._connect(watchdog, operands, backend, device_infos)
        self.choices[operands.kind] = BackendChoice(backend, operands.device, fallback_reason)
        return self.choices[operands.kind]

    def _connect(
        self,
        watchdog: Watchdog,
        operands: Operands,
        backend: DeviceBackend,
        device_infos: list[DeviceInfo],
    ) -> None:
        connecting = self._workers.compute.submit(
            lambda: operands.compute(lambda _: backend.connect(device_infos))
        )
        while True:
            connected = watchdog.poll(connecting)
            reports = watchdog.all_gather_json([connected, backend.take_store_keys()])
            for _, keys in reports:
                backend.add_store_keys(keys)
            if all(connected for connected, _ in reports):
                return

    def start(
        self,
        comm: Communicator,
        call: DeviceCall,
        operands: Operands,
        backend: DeviceBackend | None,
        check: "_native.Work[None] | None",
    ) -> DeviceWork:
        """Runs the call on the backend, or else through host memory.

        If its check is still pending, that happens in the background.
        """

        def run() -> None:
            if check is not None:
                check.wait()
            with self.watchdog(comm, call.name) as watchdog:
                watchdog.raise_if_broken()
                if backend is None:
                    result = self._stage(watchdog, call, operands)
                else:
                    result = watchdog.result(self._submit(backend, call, operands))
                    watchdog.wait_inner(call.check(self._inner, True))
                delivery = self._workers.compute.submit(lambda: operands.deliver(result))
                _await(comm, delivery)
                delivery.result()

        if check is not None:
            ending = self._latest = self._workers.async_calls.submit(run)
        else:
            self._await_latest(comm)
            run()
            ending = Future()
            ending.set_result(None)
        return DeviceWork(comm, operands, ending)

    def _submit(
        self, backend: DeviceBackend, call: DeviceCall, operands: Operands
    ) -> "Future[Any]":
        def compute() -> Any:
            result = operands.compute(lambda x: algorithms.run(backend, call, x))
            backend.verify()
            return result

        return self._workers.compute.submit(compute)

    def _stage(self, watchdog: Watchdog, call: DeviceCall, operands: Operands) -> Any:
        given = watchdog.result(self._workers.compute.submit(operands.host_bytes))
        result = np.empty(math.prod(call.output_shape) * call.item_size, np.uint8)
        watchdog.wait_inner(call.start_staged(self._inner, given, result))
        return operands.from_host_bytes(result, call.output_shape)

    def wait(self, watchdog: Watchdog, wait: Callable[[], object], blocks: bool) -> None:
        """For a call that a torch group has started. A wait that `blocks` may never return."""
        if blocks:
            watchdog.result(self._workers.compute.submit(wait))
            return
        try:
            wait()
        except RuntimeError as error:
            (failed := Future[None]()).set_exception(error)
            watchdog.result(failed)

    def is_open(self) -> bool:
        return bool(self.choices)

    def watchdog(self, comm: Communicator, during: str) -> Watchdog:
        return Watchdog(comm, self._inner, during, self._workers.abort_backends)

    def _await_latest(self, comm: Communicator) -> None:
        if self._latest is not None:
            _await(comm, self._latest)
            self._latest = None

    def abandon(self) -> None:
        """Has pending calls fail, and the threads end. It does not wait."""
        if self._latest is not None and not self._latest.done():
            _native.report_own_fault(self._inner, "left with calls pending")
        self._workers.async_calls.submit(self._workers.shut_down)

    def close(self, failing: bool) -> None:
        try:
            if self._latest is not None and not failing:
                has_ended(self._latest, None)
        finally:
            self.abandon()
            self._release()

    def _release(self) -> None:
        try:
            if self._latest is not None:
                has_ended(self._latest, None)
            broken = _native.fault(self._inner) is not None
        finally:
            self._inner.close()
            # The traceback of a failed call refers to this context, and a program may keep it.
            self.choices.clear()
            self._latest = None
        self._workers.join(_SECONDS_TO_RELEASE_IF_BROKEN if broken else _SECONDS_TO_RELEASE)


def _fallback_reason_in(device_infos: list[DeviceInfo]) -> str:
    owners: dict[str, int] = {}
    for rank, device_info in enumerate(device_infos):
        if device_info["fallback_reason"]:
            return f"on rank {rank} {device_info['fallback_reason']}"
        if owners.setdefault(device_info["device"], rank) != rank:
            return f"ranks {owners[device_info['device']]} and {rank} share a device"
    return ""


@atexit.register
def _stop_threads() -> None:
    """A thread that comes back from a framework while Python shuts down can abort the process."""
    for context in list(_contexts):
        context.abandon()
    join_all(_SECONDS_TO_RELEASE)


os.register_at_fork(after_in_child=_contexts.clear)
