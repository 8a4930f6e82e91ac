"""Changes the members of a group in place, so that whatever holds the group goes on working."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from closeranks import _mesh, _native
from closeranks._native import Communicator
from closeranks.torch import _ddp, _sampler, _stale, _variables, _world

if TYPE_CHECKING:
    from closeranks.torch._group import Group

# Groups beside the default one whose ranks are not the job's, but come from a store of their own.
across_jobs: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def job_members() -> list[int]:
    """The id of each global rank."""
    job = dist.distributed_c10d._get_default_group()
    backend = getattr(job, "_backend", None)
    return backend.communicator.members if backend else list(range(job.size()))


def adopt(group: "Group", communicator: Communicator, keeps_store: bool) -> None:
    may_differ = group._backend.joined and not group._backend.communicator.elastic
    before = group._backend.communicator.members if group._backend.joined else None
    group._backend.adopt(communicator)
    is_job, name = group is dist.group.WORLD, _native.group_name(communicator)
    _stale.invalidate(None if is_job else group.group_name, alone=dist.get_world_size() == 1)
    if is_job:
        group._joins_without_store = True
        for subgroup in _world.subgroups():
            _ddp.restart(subgroup)  # Or its models' hooks might fire in a later backward.
        _world.renumber_job(group, name, keeps_store)
        _variables.rewrite(communicator)
        if before not in (None, communicator.members):
            _sampler.note_change()
    elif group in across_jobs:
        _world.renumber_subgroup(group, name, list(range(communicator.size)))
    else:
        members = job_members()
        ranks = [members.index(each) for each in communicator.members]
        _world.renumber_subgroup(group, name, ranks)
    _ddp.restart(group)
    if may_differ:
        _ddp.compare_replicas_before_next_step(group)


def _abort_subgroups(group: "Group") -> None:
    """Ranks that wait in a subgroup would never come to the default group's shrink."""
    if group is dist.group.WORLD:
        for subgroup in _world.subgroups():
            subgroup.abort()


def shrink(group: "Group", exclude: Iterable[int]) -> None:
    old = group._backend.communicator
    if group is dist.group.WORLD:
        old.interrupt()
    _abort_subgroups(group)
    new = old.shrink(exclude)
    adopt(group, new, keeps_store=0 in new.members)


def reconfigure(group: "Group", options: Any) -> None:
    backend = group._backend
    handles = options.handles
    peers = [_read_handle(handle) for handle in handles]
    if isinstance(handles, set):
        peers.sort()
    members, infos = [member for member, _ in peers], [info for _, info in peers]
    distinct = len(set(members)) == len(members)
    is_subgroup = group is not dist.group.WORLD and group not in across_jobs
    if is_subgroup and not (distinct and set(members) <= set(job_members())):
        raise ValueError("reconfigure: a subgroup can hold only ranks of the default group")
    if not distinct:  # They come from different jobs.
        members = list(range(len(members)))

    timeout = options.timeout or backend.timeout
    new = _native.join_by_peer_infos(infos, members, options.uuid % 2**64, timeout)
    _native.set_timeout(new, backend.timeout)
    _abort_subgroups(group)
    if backend.joined:
        _mesh.invalidate(backend.communicator)
    backend.abort()
    backend.close_communicator()
    adopt(group, new, keeps_store=False)


def _read_handle(handle: str) -> tuple[int, bytes]:
    try:
        member, info = handle.split(":")
        return int(member), bytes.fromhex(info)
    except ValueError:
        raise ValueError(f"reconfigure: {handle!r} is not a handle of closeranks") from None
