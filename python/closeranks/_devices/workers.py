"""Threads that run functions in order, and may be left behind if one never returns."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from typing import Any

from closeranks._devices.engine import Engine, Result


def has_ended(future: "Future[Any]", within: float | None) -> bool:
    try:
        future.exception(None if within is None else min(within, threading.TIMEOUT_MAX))
    except FutureTimeout:
        return False
    return True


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

    def dismiss(self) -> None:
        """It ends after what has been submitted."""
        self._tasks.put(None)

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


class Crew:
    """The threads of one communicator, and the engines that they must release."""

    def __init__(self) -> None:
        self.conductor = Worker("conductor")  # Sees asynchronous calls through.
        self.mover = Worker("mover")  # Calls the framework, and may get stuck there.
        self._rescuer = Worker("rescuer")  # Aborts engines, which may get stuck too.
        self._workers = (self._rescuer, self.mover, self.conductor)
        self.engines: list[Engine] = []

    def abort_engines(self) -> None:
        engines, self.engines = self.engines, []
        for engine in engines:
            self._rescuer.submit(engine.abort)

    def dismiss(self) -> None:
        self.abort_engines()
        for worker in self._workers:
            worker.dismiss()

    def join(self, seconds: float) -> None:
        _join(self._workers, seconds)


def join_all(seconds: float) -> None:
    _join([thread for thread in threading.enumerate() if isinstance(thread, Worker)], seconds)


def _join(workers: Iterable[Worker], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
