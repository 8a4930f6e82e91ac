"""Keeps torch's own records true when the members of a group change."""

import functools
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d as records

from closeranks.torch._meeting import NO_STORE

_world = records._world


def subgroups() -> list[dist.ProcessGroup]:
    return [group for group in _world.pg_map if group is not _world.default_pg]


def renumber_job(job: dist.ProcessGroup, keeps_store: bool) -> None:
    """Leave torch as if init_process_group had just made `job`. Subgroups had the old numbers."""
    for group in subgroups():
        dist.destroy_process_group(group)
    _world.pg_group_ranks.clear()
    _world.pg_group_ranks[job] = {rank: rank for rank in range(job.size())}
    records._update_default_pg(job)
    # Groups are named by this count, in which ranks may differ after a failure. As the names come
    # round again, they need a fresh corner of the store.
    _world.group_count = 1
    name, store = _world.pg_map[job]
    _world.pg_map[job] = (name, PrefixStore("again", store) if keeps_store else NO_STORE)


def renumber_subgroup(group: dist.ProcessGroup, global_ranks: list[int]) -> None:
    _world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(global_ranks)}


@functools.cache
def let_shrink_group_work_in_place() -> None:
    """Have shrink_group return the group as it is, if its backend has shrunk in place.

    torch would reconnect to a store that may be dead, list the wrong ranks, and wrap the backend
    in a plain group that DDP takes for Gloo's. It offers no way to step in but this.
    """
    rebuild = records._finalize_shrunk_group

    def finalize(info: Any, excluded: set[int], backend: Any, *rest: Any) -> Any:
        group = info["process_group"]
        if getattr(group, "_backend", None) is backend:
            return group
        return rebuild(info, excluded, backend, *rest)

    records._finalize_shrunk_group = finalize  # type: ignore[assignment]
