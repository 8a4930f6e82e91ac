"""Puts a group's calls into the record that torch dumps by default, as Gloo's are."""

import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from closeranks.torch import _membership
from closeranks.torch._version import TORCH_VERSION

if TYPE_CHECKING:
    from closeranks.torch._group import Group

_SETTINGS = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def wanted() -> bool:
    return any(os.environ.get(name, "0") != "0" for name in _SETTINGS)


def attach(group: "Group") -> Any:
    """The hook holds the group until it is removed. The group must have its name."""
    attach_hook: Any = c10d.FlightRecorderHook.attach
    if TORCH_VERSION < (2, 16):
        return attach_hook(group)
    backend, ranks = group._backend, list(range(group.size()))
    if dist.is_initialized() and backend.joined and group not in _membership.across_jobs:
        job = _membership.job_members()
        ranks = [job.index(member) for member in backend.communicator.members]
    # torch has a record for each backend's name, and the default is Gloo's.
    backend.getBackendName = lambda: "gloo"  # type: ignore[method-assign]
    try:
        return attach_hook(group, ranks)
    finally:
        del backend.getBackendName
