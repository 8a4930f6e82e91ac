"""Tells torch about the backend, and builds the groups that torch asks for."""

import functools
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist

from closeranks import _native, _torch_store
from closeranks.torch import _lazy_views, _membership, _stale, _variables, _world
from closeranks.torch._backend import NAME, Backend
from closeranks.torch._group import Group
from closeranks.torch._rendezvous import (
    bypass_for_newcomer,
    is_newcomer,
    join_as_newcomer,
    join_within,
)

_GLOOS_DEVICES = set(dist.Backend.backend_capability["gloo"]) - {"cpu"}
# Of a group that it made itself, torch holds only the C++ half of a backend, and may wrap that.
_mixed_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Backend] = weakref.WeakKeyDictionary()


def _backends_of_new_group() -> dict[str, str]:
    """By type of device, as in "cpu:closeranks,cuda:nccl".

    torch takes a group that we return for the whole, and would drop the other backends. It does
    not pass the list, so this reads it from torch's frame.
    """
    config = sys._getframe(2).f_locals.get("backend_config")
    return (
        {device: str(name) for device, name in config.get_device_backend_map().items()}
        if config
        else {}
    )


def _join(options: Any) -> _native.Communicator:
    job = dist.group.WORLD
    if job is None and is_newcomer():
        return join_as_newcomer(options.timeout)
    ranks = list(options.global_ranks_in_group or range(options.group_size))
    parent = None
    if options.global_ranks_in_group and isinstance(job, Group) and job._backend.joined:
        parent = job._backend.communicator
        if job._joins_without_store:
            return join_within(parent, ranks, options.timeout)
    rank = options.group_rank
    return _torch_store.join(options.store, rank, ranks, options.timeout, parent=parent)


def _is_ours(group: dist.ProcessGroup) -> bool:
    return _backend_of(group) is not None


def _backend_of(group: dist.ProcessGroup) -> Backend | None:
    if isinstance(group, Group):
        return group._backend
    if group in _mixed_groups or torch.device("cpu") not in group._device_types:
        return _mixed_groups.get(group)
    found = group._get_backend(torch.device("cpu"))  # As after split_group.
    return found if isinstance(found, Backend) else None


def _create(name: str, options: Any, backend_options: object) -> Group | Backend:
    _lazy_views.register(_is_ours)
    backends = _backends_of_new_group()
    others = {device: each for device, each in backends.items() if each != name}
    if options.enable_reconfigure:
        joined = None
        backend = Backend(options.group_rank, options.group_size, options.timeout)
    else:
        joined = _join(options)
        backend = Backend(joined.rank, joined.size, options.timeout)
        backend.adopt(joined)
    is_job = dist.group.WORLD is None
    if is_job and joined is not None and joined.epoch > 0:
        _stale.invalidate(None, alone=False)
        _world.name_newcomers_job(_native.group_name(joined))
        _variables.rewrite(joined)
    elif is_job:
        _stale.begin_job(backend.rank(), backend.size())
    if others and not (joined is not None and joined.elastic):
        _mixed_groups[options.process_group] = backend
        return backend
    if others and next(iter(backends.values())) != name:
        raise ValueError(
            f'an elastic group must name closeranks first, as in "cpu:{name},cuda:nccl", or torch '
            "connects the other backend through a store that newcomers do not have"
        )
    if others and backend_options is not None:
        raise ValueError(
            "an elastic group that mixes backends takes no pg_options; configure the other "
            "backend through its environment variables"
        )
    if name == "gloo":
        others = dict.fromkeys(_GLOOS_DEVICES, "gloo") | others
    group = Group(options.store, backend, others)
    # The store would not tell those who wait in it that a rank has died.
    group._joins_without_store = joined is not None and (joined.elastic or joined.epoch > 0)
    if not (is_job or options.global_ranks_in_group):
        _membership.across_jobs.add(group)
    return group


def _register_as(name: str) -> None:
    # A group keeps one backend of each type, and HCCL and others take the type CUSTOM.
    kind = dist.ProcessGroup.BackendType.MPI
    create = functools.partial(_create, name)
    dist.Backend.register_backend(
        name, create, extended_api=True, devices=["cpu"], _backend_type=kind
    )


def register() -> None:
    """Make "closeranks" a backend name."""
    _register_as(NAME)
    bypass_for_newcomer()


def replace_gloo() -> None:
    """Run on closeranks every group that is created as "gloo" from now on."""
    _register_as("gloo")
    _native.note_gloo_replaced()


def communicator(group: dist.ProcessGroup | None = None) -> _native.Communicator:
    """Return the communicator behind a torch group, by default the whole job's.

    Its calls and torch's calls on the group share one order.
    """
    if group is None:
        group = dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("this rank is not a member of the group")
    if (backend := _backend_of(group)) is None:
        raise ValueError(
            f"the group runs on {dist.get_backend(group)!r}, not on closeranks; "
            "closeranks.init() gives a communicator beside it"
        )
    return backend.communicator
