"""Threads that run functions in order, and may be left behind if one never returns."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from closeranks._devices.backend import DeviceBackend, Result
from closeranks._devices.deadline import Deadline


class Worker(threading.Thread):
    """Unlike a ThreadPoolExecutor's thread, this one does not keep the process from exiting."""

    def __init__(self, name: str) -> None:
        super().__init__(name=f"closeranks-{name}", daemon=True)
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._tasks = queue.SimpleQueue()
        self.start()

    def submit(self, function: Callable[[], Result]) -> "Future[Result]":
        future: Future[Result] = Future()
        self._tasks.put((future, function))
        return future

    def shut_down(self) -> None:
        """The thread ends after what has been submitted."""
        self._tasks.put(None)

    def ends_within(self, seconds: float) -> bool:
        self.join(seconds)
        return not self.is_alive()

    def run(self) -> None:
        while task := self._tasks.get():
            self._settle(*task)
            del task  # It holds a call's arrays.

    @staticmethod
    def _settle(future: "Future[Result]", function: Callable[[], Result]) -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class Workers:
    """The threads of one communicator, and the backends that they must release."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self.backends: list[DeviceBackend] = []
        try:
            self.async_calls = self._start("async")  # Runs asynchronous calls, in order.
            self.compute = self._start("compute")  # Calls the framework, and may get stuck there.
            self._abort = self._start("abort")  # Aborts backends, which may get stuck too.
        except BaseException:
            self.shut_down()
            raise

    def _start(self, name: str) -> Worker:
        self._workers.append(Worker(name))
        return self._workers[-1]

    def abort_backends(self) -> None:
        backends, self.backends = self.backends, []
        for backend in backends:
            self._abort.submit(backend.abort)

    def shut_down(self) -> None:
        self.abort_backends()
        for worker in self._workers:
            worker.shut_down()

    def join(self, seconds: float) -> None:
        _join(self._workers, seconds)


def join_all(seconds: float) -> None:
    _join([thread for thread in threading.enumerate() if isinstance(thread, Worker)], seconds)


def _join(workers: Iterable[Worker], seconds: float) -> None:
    deadline = Deadline(seconds)
    for worker in workers:
        deadline.wait(worker.ends_within)
