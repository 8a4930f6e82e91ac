"""Names for devices, equal for two ranks only if they use the same device."""

import ctypes
import os
import secrets
from pathlib import Path

from closeranks._native import Communicator

_DRIVERS = {"libcuda.so.1": "cuDeviceGetUuid_v2", "libamdhip64.so": "hipDeviceGetUuid"}


def by_uuid(comm: Communicator, uuid: str) -> str:
    # NCCL lets ranks share a GPU if this variable puts them on different hosts.
    return f"{comm.node} {os.environ.get('NCCL_HOSTID', '')} {uuid}"


def by_gpu_index(comm: Communicator, index: int) -> str:
    """For a framework that has started the driver. Inside a cgroup the numbers start at 0 again."""
    for library, function in _DRIVERS.items():
        try:
            get_uuid = getattr(ctypes.CDLL(library), function)
        except (OSError, AttributeError):
            continue
        if get_uuid(uuid := ctypes.create_string_buffer(16), index) == 0:
            return by_uuid(comm, uuid.raw.hex())
    return secrets.token_hex(16)  # The backend itself refuses two ranks on one device.


def by_number(comm: Communicator, index: int, listed_in: str) -> str:
    """For a device without a UUID. The variable `listed_in`, or a cgroup, may renumber devices."""
    listed = os.environ.get(listed_in)
    number = listed.split(",")[index].strip() if listed else index
    return f"{comm.node} {Path('/proc/self/cgroup').read_text()} {number}"
