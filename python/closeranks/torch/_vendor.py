"""The other half of a group: a vendor's backend for the devices, under our failure detector.

The half connects in its first call, through our communicator, and again after each change of
members. torch's own mixed group could neither replace a backend nor do without torch's store.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from closeranks import _devices
from closeranks._devices.context import DeviceContext
from closeranks._devices.torch_backend import TorchBackend
from closeranks._errors import Error
from closeranks._native import Communicator, fault
from closeranks.torch import _ddp

if TYPE_CHECKING:
    from closeranks.torch._backend import Backend
    from closeranks.torch._group import Group

_POLL_SECONDS = 0.01
_COALESCING = ("nccl", "hccl", "xccl")
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """One epoch's vendor group, and a thread that aborts the group once a rank is lost.

    A call on a stream returns before it has run, so nobody else is waiting to notice the loss.
    """

    def __init__(self, comm: Communicator, context: DeviceContext, backend: TorchBackend) -> None:
        self.comm, self.context, self.backend = comm, context, backend
        self.blocks = backend.name == "gloo"
        self.coalescing = False
        _connections.add(self)
        if not self.blocks:
            threading.Thread(target=self._poll, name="closeranks-vendor", daemon=True).start()

    def _poll(self) -> None:
        # The program's next call raises the error. A closed communicator raises ValueError.
        with contextlib.suppress(Error, ValueError):
            while self.context.is_open():
                self.verify(f"a call of {self.backend.name}")
                time.sleep(_POLL_SECONDS)

    def wait_for_device(self) -> None:
        """HCCL is never aborted, so after a failure its device might never finish."""
        if self.backend.device.type not in ("cpu", "meta") and fault(self.comm) is None:
            torch.accelerator.synchronize(self.backend.device)

    def verify(self, during: str) -> None:
        """Raises if a rank is lost, or if the backend has given up a call without a word."""
        with self.context.watchdog(self.comm, during) as watchdog:
            watchdog.raise_if_broken()
            self.backend.verify()


def verify_all(during: str) -> None:
    """Once the devices' work has ended: raises unless its results can be trusted."""
    for connection in list(_connections):
        if connection.context.is_open():
            connection.verify(during)


def wait_for_all_devices() -> None:
    """Before a planned change of members, which aborts what the devices have yet to finish."""
    for connection in list(_connections):
        if connection.context.is_open():
            connection.wait_for_device()


class Unconnected:
    """Answers torch's questions about a vendor's backend that has yet to be made."""

    def __init__(self, name: str, ours: "Backend") -> None:
        # Without this, batch_isend_irecv would start its transfers one by one, and deadlock.
        self.supports_coalescing = name in _COALESCING
        self._ours = ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ours, name)


class VendorWork(dist.Work):
    def __init__(self, name: str, work: dist.Work, connection: Connection, group: "Group") -> None:
        super().__init__()
        self._name, self._work, self._connection, self._group = name, work, connection, group
        self._has_waited = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        connection, limit = self._connection, [timeout] if timeout else []
        if not self._has_waited:
            with connection.context.watchdog(connection.comm, self._name) as watchdog:
                connection.context.wait(
                    watchdog, lambda: self._work.wait(*limit), connection.blocks
                )
            self._has_waited = connection.blocks  # A stream that waits later must be ordered too.
        # Gloo orders its copy to a device before the stream of the thread that waits. Its transfers
        # are of host memory, and block in a second wait.
        if connection.blocks and not self._name.startswith(("send", "recv")):
            self._work.wait()
        return True

    def is_completed(self) -> bool:
        return self._has_waited or self._work.is_completed()

    def get_future(self) -> Any:
        _ddp.wait_before_ddp_does(self._group, self.wait)
        return self._work.get_future()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._work.result()

    def _source_rank(self) -> int:
        return self._work._source_rank()


class VendorHalf:
    def __init__(self, backends: dict[str, str]) -> None:
        """`backends` has the name of the backend for each type of device."""
        self.backends = backends
        self._connections: dict[str, Connection] = {}

    def device_among(self, arguments: Iterable[Any]) -> torch.device | None:
        """The device of the first tensor, if it is this half's."""
        for argument in arguments:
            while type(argument) is list and argument:
                argument = argument[0]
            if isinstance(argument, torch.Tensor):
                return argument.device if argument.device.type in self.backends else None
        return None

    def backend_for(self, device_type: str, ours: "Backend") -> Any:
        connection = self._connections.get(device_type)
        if connection is None or connection.comm is not ours.communicator:
            return Unconnected(self.backends[device_type], ours)
        return connection.backend.c10d_backend

    def connect(self, comm: Communicator, device: torch.device) -> Connection:
        connection = self._connections.get(device.type)
        if connection is None or connection.comm is not comm:
            context, backend = _devices.connect_vendor(comm, device, self.backends[device.type])
            connection = self._connections[device.type] = Connection(comm, context, backend)
        return connection

    def call(
        self, group: "Group", device: torch.device, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        connection = self.connect(group._backend.communicator, device)
        batches = connection.backend.name in _COALESCING
        if name in ("send", "recv") and batches and not connection.coalescing:
            # A lone transfer would make a communicator of two, through a store that has gone.
            self.call(group, device, "_start_coalescing", device)
            try:
                self.call(group, device, name, *args, **kwargs)
            finally:
                batch = self.call(group, device, "_end_coalescing", device)
            return batch
        if name.endswith("_coalescing"):
            connection.coalescing = name == "_start_coalescing"
        try:
            if connection.backend.group is None:
                raise RuntimeError(f"{connection.backend.name} has been aborted")
            work = getattr(connection.backend.group, name)(*args, **kwargs)
        except RuntimeError:
            connection.verify(name)
            raise
        return None if work is None else VendorWork(name, work, connection, group)

    def wait_for_devices(self) -> None:
        """As the vendors' barriers do."""
        for connection in self._connections.values():
            connection.wait_for_device()

    def drain(self, comm: Communicator) -> None:
        """Before leaving, which aborts the calls that any rank's device has yet to finish."""
        if any(each.comm is comm and not each.blocks for each in self._connections.values()):
            self.wait_for_devices()
            with contextlib.suppress(Error):
                comm.barrier()
