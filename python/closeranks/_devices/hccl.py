"""The HCCL communicator that Ascend's fused operators take by name.

No other operator may use it. Its ranks are the elastic table's original ones, and it outlives a
shrink, because those operators go round lost ranks by the table.
"""

import os
import socket
import weakref
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch._C._distributed_c10d import Store, TCPStore

from closeranks import _native
from closeranks._devices.torch_backend import device_identity, variables_for
from closeranks._devices.torch_groups import Place, default_backend, make_group
from closeranks._devices.variables import variables_set
from closeranks._devices.workers import Worker
from closeranks._errors import Error
from closeranks._native import Communicator


class _Named:
    def __init__(self, name: str, held: list[Any]) -> None:
        self.name = name
        weakref.finalize(self, _release, held).atexit = False


def _release(held: list[Any]) -> None:
    """HCCL's destructor may block on a lost rank, but unlike its abort lets go of the GIL."""
    worker = Worker("abort")
    worker.submit(held.clear)
    worker.shut_down()


def name_for(comm: Communicator, device: torch.device) -> str:
    """A collective."""
    named: _Named | None = _native.hccl_of(comm)
    if not comm.agree(named):
        named = _connect(comm, device)
        _native.set_hccl(comm, named)
    assert named is not None
    return named.name


def _gather_texts(comm: Communicator, text: str) -> list[str]:
    own = np.array([text.encode()], "S1024")
    return [each.decode() for each in comm.all_gather(own).tolist()]


def _connect(comm: Communicator, device: torch.device) -> _Named:
    width = len(comm.elastic_info()) // 2 - 2
    backends = set(_gather_texts(comm, default_backend(device.type)))
    reason = None
    if backends != {"hccl"}:
        reason = f"the backend is {', '.join(sorted(backends - {'hccl'})) or 'missing'}"
    elif len(set(_gather_texts(comm, device_identity(comm, device)))) < comm.size:
        reason = "some of them share a device"
    elif width != comm.size:
        reason = (
            f"the elastic table is for {width} ranks and {comm.size} are left. Ask for the name "
            "before a rank is lost, or once all have been replaced"
        )
    if reason:
        raise Error(f"these ranks have no HCCL communicator, because {reason}")
    timeout = timedelta(seconds=min(_native.timeout_of(comm), 86400))
    store = _share_store(comm, timeout)
    # Without this rank, the table has a gap at its original rank.
    without = comm.elastic_info(exclude=[comm.members[comm.rank]]).tolist() if width > 1 else []
    rank = without.index(-1, 4) - 4 if without else 0
    place = Place(f"{_native.group_name(comm)}-fused", rank, list(range(width)), timeout)
    # torch_npu connects the current device, whatever the argument says.
    with variables_set(variables_for("hccl", comm)), torch.accelerator.device_index(device.index):
        group, backend = make_group("hccl", device, store, place)
        name = str(backend.get_hccl_comm_name(rank))
    comm.barrier()
    return _Named(name, [group, backend])


def _share_store(comm: Communicator, timeout: timedelta) -> Store:
    """torch_npu holds the GIL while it connects, so no Python code could relay a store."""
    host = "localhost" if comm.nodes == 1 else socket.gethostname()
    if comm.nodes > 1 and comm.members[0] == 0:
        host = os.environ.get("MASTER_ADDR") or host
    if comm.rank == 0:
        store = TCPStore("localhost", 0, None, True, timeout, wait_for_workers=False)
    host, port = _gather_texts(comm, f"{host} {store.port if comm.rank == 0 else 0}")[0].split()
    return store if comm.rank == 0 else TCPStore(host, int(port), None, False, timeout)
