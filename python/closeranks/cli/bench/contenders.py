"""The contenders that the benchmark times: closeranks' own API, or torch.distributed's backends."""

import functools
import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from closeranks._native import Communicator
from closeranks.cli.bench.data import Trial

Call = Callable[[], object]


class Contender(NamedTuple):
    name: str
    bind: Callable[[Trial, int], Call]  # takes the root too
    cpus: Collection[int]  # where the calling thread runs


def native_contender(comm: Communicator) -> Contender:
    return Contender("closeranks", functools.partial(_bind_native, comm), os.sched_getaffinity(0))


def torch_contenders(all_cpus: Collection[int]) -> list[Contender]:
    """closeranks, and then Gloo twice.

    Gloo's threads compete with a caller that is pinned to one core, but unpinned they migrate.
    Which is worse depends on the host and the size, so it gets both chances.
    """
    import torch.distributed as dist

    own_cpus = os.sched_getaffinity(0)
    dist.init_process_group("closeranks")
    contenders = [
        Contender("closeranks", functools.partial(bind_torch, dist.group.WORLD), own_cpus)
    ]
    for name, cpus in (("unpinned", all_cpus), ("pinned", own_cpus)):
        os.sched_setaffinity(0, cpus)  # the group's threads inherit it
        group = dist.new_group(backend="gloo")
        contenders.append(Contender(f"Gloo ({name})", functools.partial(bind_torch, group), cpus))
    return contenders


def _bind_native(comm: Communicator, trial: Trial, root: int) -> Call:
    x, y = trial.input, trial.output
    root_x, root_y = (x, y) if comm.rank == root else (None, None)
    calls: dict[str, Call] = {
        "all_reduce": lambda: comm.all_reduce(x, out=y),
        "all_gather": lambda: comm.all_gather(x, out=y),
        "reduce_scatter": lambda: comm.reduce_scatter(x, out=y),
        "all_to_all": lambda: comm.all_to_all(x, out=y),
        "broadcast": lambda: comm.broadcast(x, root, out=y),
        "reduce": lambda: comm.reduce(x, root, out=root_y),
        "gather": lambda: comm.gather(x, root, out=root_y),
        "scatter": lambda: comm.scatter(root_x, root, out=y),
    }
    return calls[trial.case.collective]


def bind_torch(group: Any, trial: Trial, root: int) -> Call:
    import torch.distributed as dist

    x, y = trial.input, trial.output
    whole = y if trial.case.collective == "gather" else x
    pieces = list(whole.chunk(group.size())) if group.rank() == root else None
    calls: dict[str, Call] = {
        "all_reduce": lambda: dist.all_reduce(x, group=group),
        "all_gather": lambda: dist.all_gather_single(y, x, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter_single(y, x, group=group),
        "all_to_all": lambda: dist.all_to_all_single(y, x, group=group),
        "broadcast": lambda: dist.broadcast(x, root, group=group),
        "reduce": lambda: dist.reduce(x, root, group=group),
        "gather": lambda: dist.gather(x, pieces, root, group=group),
        "scatter": lambda: dist.scatter(y, pieces, root, group=group),
    }
    return calls[trial.case.collective]
