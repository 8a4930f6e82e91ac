"""The order and the lifetime of one communicator's calls on devices.

A call is checked on the user's communicator, which gives it its turn. An engine then computes the
result aside, the ranks confirm that all have it, and only then is the output written. The
confirmation comes at a moment that differs from rank to rank, so it needs a communicator of its
own, the inner one.
"""

import atexit
import math
import os
import weakref
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from closeranks import _native
from closeranks._devices import algorithms
from closeranks._devices.deadline import has_ended
from closeranks._devices.engine import Card, Engine, Operands, Route
from closeranks._devices.variables import variables_set
from closeranks._devices.watch import Watch
from closeranks._devices.workers import Crew, join_all
from closeranks._errors import Error, Timeout
from closeranks._native import Communicator, DeviceCall

if TYPE_CHECKING:
    _Work = _native.Work[Any]
else:
    _Work = _native.Work

# How long close() and the interpreter's exit wait for an engine to let go.
_SECONDS_TO_RELEASE = 2.0
# Recovery must not wait for an engine that is stuck.
_SECONDS_TO_RELEASE_IF_BROKEN = 0.05
_lanes: "weakref.WeakSet[Lane]" = weakref.WeakSet()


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


class Lane:
    """Only pending calls refer to the user's communicator."""

    _inner: Communicator

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.routes: dict[str, Route] = {}
        self._crew = Crew()
        self._latest: Future[None] | None = None
        weakref.finalize(self, self._crew.dismiss).atexit = False

    def open(self, comm: Communicator) -> None:
        """A collective."""
        self._inner = comm.split(0)
        _lanes.add(self)
        _native.set_device_lane(comm, self)

    def find_route(self, comm: Communicator, operands: Operands) -> Route:
        """A collective, for the first call with arrays of a kind."""
        self._await_latest(comm)
        with self._watch(comm, "connecting the devices") as watch:
            engine = operands.make_engine(comm)
            cards = watch.share(engine.card)
            obstacle = _obstacle_in(cards) or engine.obstacle_among(cards)
            if not obstacle:
                self._crew.engines.append(engine)
                with variables_set(engine.variables_to_connect()):
                    self._connect(watch, operands, engine, cards)
        self.routes[operands.kind] = Route(engine, operands.device, obstacle)
        return self.routes[operands.kind]

    def _connect(self, watch: Watch, operands: Operands, engine: Engine, cards: list[Card]) -> None:
        connecting = self._crew.mover.submit(
            lambda: operands.compute(lambda _: engine.connect(cards))
        )
        while True:
            connected = watch.poll(connecting)
            reports = watch.share([connected, engine.take_news()])
            for _, news in reports:
                engine.give_news(news)
            if all(connected for connected, _ in reports):
                return

    def start(
        self,
        comm: Communicator,
        call: DeviceCall,
        operands: Operands,
        engine: Engine | None,
        check: "_native.Work[None] | None",
    ) -> DeviceWork:
        """Runs the call on the engine, or else through host memory.

        If its check is still pending, that happens in the background.
        """

        def conduct() -> None:
            if check is not None:
                check.wait()
            with self._watch(comm, call.name) as watch:
                watch.raise_if_broken()
                if engine is None:
                    result = self._stage(watch, call, operands)
                else:
                    result = watch.result(self._move(engine, call, operands))
                    watch.finish(call.check(self._inner, True))
                delivery = self._crew.mover.submit(lambda: operands.deliver(result))
                _await(comm, delivery)
                delivery.result()

        if check is not None:
            ending = self._latest = self._crew.conductor.submit(conduct)
        else:
            self._await_latest(comm)
            conduct()
            ending = Future()
            ending.set_result(None)
        return DeviceWork(comm, operands, ending)

    def _move(self, engine: Engine, call: DeviceCall, operands: Operands) -> "Future[Any]":
        def move() -> Any:
            result = operands.compute(lambda x: algorithms.run(engine, call, x))
            engine.verify()
            return result

        return self._crew.mover.submit(move)

    def _stage(self, watch: Watch, call: DeviceCall, operands: Operands) -> Any:
        given = watch.result(self._crew.mover.submit(operands.host_bytes))
        result = np.empty(math.prod(call.output_shape) * call.item_size, np.uint8)
        watch.finish(call.start_staged(self._inner, given, result))
        return operands.from_host_bytes(result, call.output_shape)

    def _watch(self, comm: Communicator, during: str) -> Watch:
        return Watch(comm, self._inner, during, self._crew.abort_engines)

    def _await_latest(self, comm: Communicator) -> None:
        if self._latest is not None:
            _await(comm, self._latest)
            self._latest = None

    def abandon(self) -> None:
        """Has pending calls fail, and the threads end. It does not wait."""
        if self._latest is not None and not self._latest.done():
            _native.report_own_fault(self._inner, "left with calls pending")
        self._crew.conductor.submit(self._crew.dismiss)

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
            # The traceback of a failed call refers to this lane, and a program may keep it.
            self.routes.clear()
            self._latest = None
        self._crew.join(_SECONDS_TO_RELEASE_IF_BROKEN if broken else _SECONDS_TO_RELEASE)


def _obstacle_in(cards: list[Card]) -> str:
    owners: dict[str, int] = {}
    for rank, card in enumerate(cards):
        if card["obstacle"]:
            return f"on rank {rank} {card['obstacle']}"
        if owners.setdefault(card["device"], rank) != rank:
            return f"ranks {owners[card['device']]} and {rank} share a device"
    return ""


@atexit.register
def _stop_threads() -> None:
    """A thread that comes back from a framework while Python shuts down can abort the process."""
    for lane in list(_lanes):
        lane.abandon()
    join_all(_SECONDS_TO_RELEASE)


os.register_at_fork(after_in_child=_lanes.clear)
