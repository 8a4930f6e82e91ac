"""The calls with which a program repairs and regrows its default group."""

import contextlib
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from closeranks._errors import RankFailure
from closeranks.torch import _membership, _vendor
from closeranks.torch._group import Group


def _default_group(caller: str) -> Group:
    group = dist.distributed_c10d._get_default_group()
    if not isinstance(group, Group):
        raise ValueError(
            f"{caller}: the default group must run on closeranks, and be elastic if it has other "
            f"backends too; it runs on {dist.get_backend(group)!r}"
        )
    return group


def recover(exclude: Iterable[int] = ()) -> None:
    """Repair the default group in place after a failure. Every survivor must call it.

    The survivors are numbered from 0 in their old order, without the members in `exclude`.
    DDP models on the default group go on: zero the gradients and run the step again. All other
    groups are destroyed, and ranks that wait in them get an error. Device meshes, DTensors and
    FSDP modules raise, and must be built again. If the group is not elastic, survivors may differ
    by a step. DDP then raises until they have copied their state from one of them.
    """
    group = _default_group("recover")
    while True:
        _membership.shrink(group, exclude)
        exclude = ()
        with contextlib.suppress(RankFailure):  # Another rank has died meanwhile.
            group._backend.communicator.barrier()
            return


def grow(count: int = 0, timeout: float | timedelta | None = None) -> int:
    """Admit the newcomers that wait in init_process_group, and return their number. A collective.

    It waits until there are at least `count`, who get the highest ranks. If any came, all other
    groups are destroyed, and all ranks must do what the newcomers do next: wrap the module in a
    new DDP, which copies rank 0's weights, and share the rest of their state.
    """
    group = _default_group("grow")
    old = group._backend.communicator
    known = set(old.members)
    _vendor.wait_for_all_devices()
    if (new := old.grow(count, timeout)) is not old:
        _membership.adopt(group, new, keeps_store=False)
    return len(set(new.members) - known)
