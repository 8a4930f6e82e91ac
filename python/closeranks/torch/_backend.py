"""The lifecycle of the c10d Backend: joining, changing members and shutdown."""

import weakref
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

from closeranks import _native
from closeranks._errors import Evicted, RankFailure, Timeout
from closeranks.torch import _callback_thread, _ddp, _membership, _world
from closeranks.torch._calls import Calls
from closeranks.torch._rendezvous import join_within
from closeranks.torch._work import Work

# Also when it stands in for Gloo: DDP casts any backend that is named "gloo" to Gloo's C++ class.
NAME = "closeranks"


class Backend(Calls):
    # torch crashes if it reads one of these and it is not defined here.
    supports_splitting = property(lambda _: True)
    supports_coalescing = property(lambda _: False)
    supports_window = supports_abort_hooks = property(lambda _: False)
    supports_shrinking = supports_reconfigure = property(lambda self: self.group() is not None)
    supports_time_estimate = _supports_time_estimate = property(lambda _: False)

    def __init__(self, rank: int, size: int, timeout: timedelta) -> None:
        """The backend can make no call before adopt()."""
        super().__init__(rank, size, timeout)
        self.member = rank
        self._services: _native.Services | None = None
        self._options = c10d.Backend.Options(NAME, timeout)

    @property
    def joined(self) -> bool:
        return "communicator" in vars(self)

    def adopt(self, communicator: _native.Communicator) -> None:
        if self.joined:
            # A callback of an old call could otherwise make a call on the new communicator.
            _callback_thread.finish(self.communicator, patient=True)
        self.communicator = communicator
        self._rank, self._size = communicator.rank, communicator.size
        self.member = communicator.members[self._rank]
        self.calls_made = 0

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        if self.joined:
            _native.set_timeout(self.communicator, timeout)
        self.timeout = self._options._timeout = timeout

    _set_default_timeout = set_timeout

    @staticmethod
    def create_device(*args: Any, **kwargs: Any) -> Any:
        """Gloo's static method, which has no effect on an existing group there either."""
        return c10d.ProcessGroupGloo.create_device(*args, **kwargs)

    def _enable_collectives_timing(self) -> None:
        """As on Gloo: only calls on a device need this in order to be timed."""

    def _get_sequence_number_for_group(self) -> int:
        return self.calls_made

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero already."""

    def abort(self) -> None:
        if self.joined:
            _native.abort(self.communicator)

    def shutdown(self) -> None:
        self._services = None
        self.close_communicator()

    def close_communicator(self) -> None:
        if not self.joined:
            return
        group = self.group()
        if group is not None:
            _ddp.release_hooks(group)
        if _ddp_still_needs(group) and _native.fault(self.communicator) is None:
            # Gloo's groups work for as long as they are held, and programs evaluate afterwards.
            _native.wait_for_collectives(self.communicator)
            weakref.finalize(group, self.communicator.close)
        else:
            self.communicator.close()
        _callback_thread.finish(self.communicator)

    def shrink(self, ranks: list[int], _flags: int = 0, options: Any = None) -> "Backend":
        members = self.communicator.members
        _membership.shrink(self.group(), [members[rank] for rank in ranks])
        if options is not None:
            self.set_timeout(options._timeout)
        _world.let_shrink_group_work_in_place()
        return self

    def split(self, _store: c10d.Store, ranks: list[int], options: Any) -> "Backend | None":
        return self.part(ranks, options._timeout)

    def part(self, ranks: list[int], timeout: timedelta) -> "Backend | None":
        """A backend of these ranks, in this order. The others take no part, and get None."""
        if not all(0 <= rank < self._size for rank in ranks):
            raise ValueError(f"split_group: the ranks are 0 to {self._size - 1}, and not {ranks}")
        if self._rank not in ranks:
            return None
        joined = join_within(self.communicator, list(ranks), timeout, self.communicator.elastic)
        backend = Backend(joined.rank, joined.size, timeout)
        backend.adopt(joined)
        return backend

    def get_reconfigure_handle(self) -> str:
        self._services = _native.Services()  # Others may connect for as long as the group lives.
        return f"{self.member}:{_native.own_peer_info().hex()}"

    def reconfigure(self, opts: Any) -> Work:
        _membership.reconfigure(self.group(), opts)
        return Work(None, [])

    def get_error(self) -> c10d.ErrorType:
        fault = _native.fault(self.communicator) if self.joined else None
        if fault is None:
            return c10d.ErrorType.SUCCESS
        if isinstance(fault, Timeout):
            return c10d.ErrorType.TIMEOUT
        if isinstance(fault, Evicted):
            return c10d.ErrorType.COMM_ERROR
        remote = isinstance(fault, RankFailure) or self.member not in fault.members
        return c10d.ErrorType.REMOTE_ERROR if remote else c10d.ErrorType.COMM_ERROR


def _ddp_still_needs(group: object) -> bool:
    """Whether a model would broadcast its buffers in its next forward pass."""
    return group is not None and any(m.will_sync_module_buffers() for m in _ddp.models_on(group))
