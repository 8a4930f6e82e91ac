"""Tells torch about the backend, and builds the groups that torch asks for."""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist

from closeranks import _native, _torch_store
from closeranks.torch._backend import Backend
from closeranks.torch._group import Group


def _shares_group_with_other_backends() -> bool:
    """Whether the group under construction is one like "cpu:closeranks,cuda:nccl".

    torch takes a group that we return for the whole, and would drop the other backends. It does
    not pass the list, so this reads it from torch's frame.
    """
    config = sys._getframe(2).f_locals.get("backend_config")
    return config is not None and len(set(config.get_device_backend_map().values())) > 1


def _create(name: str, options: Any, _backend_options: object) -> Group | Backend:
    members = list(options.global_ranks_in_group or range(options.group_size))
    joined = _torch_store.join(options.store, options.group_rank, members, options.timeout)
    backend = Backend(name, joined, options.timeout)
    return backend if _shares_group_with_other_backends() else Group(options.store, backend)


def _register_as(name: str) -> None:
    creator = functools.partial(_create, name)
    dist.Backend.register_backend(name, creator, extended_api=True, devices=["cpu"])


def register() -> None:
    """Make "closeranks" a backend name."""
    _register_as("closeranks")


def replace_gloo() -> None:
    """Run on closeranks every group that is created as "gloo" from now on."""
    _register_as("gloo")


def communicator(group: dist.ProcessGroup | None = None) -> _native.Communicator:
    """Return the communicator behind a torch group, by default the whole job's.

    Its calls and torch's calls on the group share one order.
    """
    if group is None:
        group = dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("this rank is not a member of the group")
    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    if not isinstance(backend, Backend):
        raise ValueError(
            f"the group runs on {dist.get_backend(group)!r}, not on closeranks; "
            "closeranks.init() gives a communicator beside it"
        )
    return backend.communicator
