"""Updates distributed_c10d._world, torch's record of all groups, when their members change."""

import functools
import hashlib
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from torch.distributed import distributed_c10d as records

from closeranks.torch._rendezvous import NO_STORE

_world = records._world


def subgroups() -> list[dist.ProcessGroup]:
    return [group for group in _world.pg_map if group is not _world.default_pg]


def renumber_job(job: dist.ProcessGroup, name: str, keeps_store: bool) -> None:
    """Leave torch as if init_process_group had just made `job`. Subgroups had the old numbers."""
    for group in subgroups():
        _world.pg_group_ranks.setdefault(group, {})  # A group across jobs may have no entry.
        dist.destroy_process_group(group)
    _world.pg_group_ranks.clear()
    _world.pg_group_ranks[job] = {rank: rank for rank in range(job.size())}
    records._update_default_pg(job)
    _rename(job, name)
    # Subgroups are named by this count. All ranks must agree on it, and no value may repeat.
    _world.group_count = int(hashlib.sha256(name.encode()).hexdigest()[:15], 16)
    if not keeps_store:
        _world.pg_map[job] = (_world.pg_map[job][0], NO_STORE)


def name_newcomers_job(name: str) -> None:
    """Have the default group that torch is making take the names that the other ranks use."""
    make_default = records._update_default_pg

    def make_default_and_rename(job: dist.ProcessGroup) -> None:
        records._update_default_pg = make_default
        make_default(job)
        renumber_job(job, name, keeps_store=False)

    records._update_default_pg = make_default_and_rename  # type: ignore[assignment]


def renumber_subgroup(group: dist.ProcessGroup, name: str, global_ranks: list[int]) -> None:
    _world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(global_ranks)}
    _rename(group, name)


def _rename(group: dist.ProcessGroup, name: str) -> None:
    """Traced graphs and pickled meshes know a group by its name, and must not find the new one."""
    new = records.GroupName(name)
    _unregister_process_group(group.group_name)
    group._set_group_name(new)
    _register_process_group(new, group)
    _world.pg_names[group] = new


@functools.cache
def let_shrink_group_work_in_place() -> None:
    """Have shrink_group return the group as it is, if its backend has shrunk in place.

    torch would reconnect to a store that may be dead, list the wrong ranks, and wrap the backend
    in a plain group that DDP takes for Gloo's. torch has no hook for this.
    """
    rebuild = records._finalize_shrunk_group

    def finalize(info: Any, excluded: set[int], backend: Any, *rest: Any) -> Any:
        group = info["process_group"]
        if getattr(group, "_backend", None) is backend:
            return group
        return rebuild(info, excluded, backend, *rest)

    records._finalize_shrunk_group = finalize  # type: ignore[assignment]
