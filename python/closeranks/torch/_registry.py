"""Tells torch about the backend, and builds the groups that torch asks for."""

import sys
import weakref
from typing import Any

import torch.distributed as dist

from closeranks import _native, _torch_store
from closeranks.torch._backend import NAME, Backend
from closeranks.torch._group import Group

# Of a group that it made itself, torch holds only the C++ half of a backend, and may wrap that.
_guests: weakref.WeakKeyDictionary[dist.ProcessGroup, Backend] = weakref.WeakKeyDictionary()


def _shares_group_with_other_backends() -> bool:
    """Whether the group under construction is one like "cpu:closeranks,cuda:nccl".

    torch takes a group that we return for the whole, and would drop the other backends. It does
    not pass the list, so this reads it from torch's frame.
    """
    config = sys._getframe(2).f_locals.get("backend_config")
    return config is not None and len(set(config.get_device_backend_map().values())) > 1


def _create(options: Any, _backend_options: object) -> Group | Backend:
    members = list(options.global_ranks_in_group or range(options.group_size))
    joined = _torch_store.join(options.store, options.group_rank, members, options.timeout)
    backend = Backend(joined, options.timeout)
    if not _shares_group_with_other_backends():
        return Group(options.store, backend)
    _guests[options.process_group] = backend
    return backend


def _register_as(name: str) -> None:
    dist.Backend.register_backend(name, _create, extended_api=True, devices=["cpu"])


def register() -> None:
    """Make "closeranks" a backend name."""
    _register_as(NAME)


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
    backend = group._backend if isinstance(group, Group) else _guests.get(group)
    if backend is None:
        raise ValueError(
            f"the group runs on {dist.get_backend(group)!r}, not on closeranks; "
            "closeranks.init() gives a communicator beside it"
        )
    return backend.communicator
