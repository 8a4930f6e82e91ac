"""Makes torch's objects raise once a change of members has left them with the old ranks.

A group is repaired in place and does not know its users, so this tracks each new DeviceMesh.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.distributed import _composable_state
from torch.distributed import distributed_c10d as records
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

_REASON = "was made before the members of its group changed; build it again"
# torch quotes the name of a group that it cannot find.
_NO_GROUP = f"<stale: this DeviceMesh {_REASON}>"

# By id, since meshes of one layout are equal.
_meshes: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()
_fsdp1_modules: weakref.WeakSet[Any] = weakref.WeakSet()
_generations = itertools.count(-1, -1)
_NO_JOB = (-1, 0)
# This process's rank and size when its default group began. None once any group has changed.
_first_position: tuple[int, int] | None = _NO_JOB


def _refuse(what: str, *_arguments: Any, **_options: Any) -> NoReturn:
    raise RuntimeError(f"this {what} {_REASON}")


def _names(mesh: DeviceMesh) -> list[str]:
    return getattr(mesh, "_dim_group_names", [])


def _is_stale(mesh: DeviceMesh) -> bool:
    return (mesh._thread_id or 0) < 0


def _wrap(name: str) -> Callable[[Callable[..., Any]], None]:
    """Pass the mesh and the result of DeviceMesh's method through the decorated function."""
    method = getattr(DeviceMesh, name)

    def install(then: Callable[..., Any]) -> None:
        @functools.wraps(method)
        def wrapper(mesh: DeviceMesh, *arguments: Any, **options: Any) -> Any:
            return then(mesh, method(mesh, *arguments, **options))

        setattr(DeviceMesh, name, wrapper)

    return install


@_wrap("__init__")
def _note_new(mesh: DeviceMesh, _: None) -> None:
    if _is_stale(mesh._get_root_mesh()):
        _refuse("DeviceMesh")
    _meshes[id(mesh)] = mesh


@_wrap("__setstate__")
def _note_copy(mesh: DeviceMesh, _: None) -> None:
    _meshes[id(mesh)] = mesh
    if _first_position is None and not set(_names(mesh)) <= set(records._world.pg_names.values()):
        _invalidate_mesh(mesh, mesh._thread_id or next(_generations))


@_wrap("_stable_hash")
def _key_compiled_graphs_by_group(mesh: DeviceMesh, layout: str) -> str:
    """torch's cache on disk would hand a new mesh the graph that has an old one's groups in it."""
    return f"{layout} {_names(mesh)} {getattr(mesh, '_coordinate_on_dim', None)}"


def _invalidate_mesh(mesh: Any, generation: int) -> None:
    """The mesh keeps its coordinate, so that a checkpoint can take the surviving shards."""
    mesh._dim_group_names = [_NO_GROUP] * mesh.ndim
    mesh._pg_registry = {}
    # Equality and torch.compile's guards compare this. DTensor mixes up meshes that are equal.
    mesh._thread_id = generation


class _NoCoordinate(tuple[int, ...]):
    def _raise(self, *_arguments: Any) -> NoReturn:
        _refuse("DeviceMesh")

    __getitem__ = __iter__ = __len__ = _raise


def begin_job(rank: int, size: int) -> None:
    """After destroy_process_group, torch gives the new groups the names of the old ones."""
    global _first_position
    if _first_position not in (_NO_JOB, (rank, size)):
        invalidate(None, alone=size == 1)
    _first_position = rank, size


def invalidate(group_name: str | None, alone: bool) -> None:
    """Invalidate what was built on the group, or with None on any. `alone`: the job has 1 rank."""
    global _first_position
    _first_position = None
    generation = next(_generations)
    for mesh in list(_meshes.values()):
        if not _is_stale(mesh) and (group_name is None or group_name in _names(mesh)):
            _invalidate_mesh(mesh, generation)
        if alone and _is_stale(mesh) and mesh.size() > 1:
            # A single rank's checkpoint is not checked for missing shards.
            mesh._coordinate_on_dim = _NoCoordinate()
    _invalidate_fsdp(group_name)
    _watch_sharded_optimizers()
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()  # type: ignore[no-untyped-call]
    if "torch._dynamo" in sys.modules:
        # Compiled code has ranks, sizes and the names of groups as constants, and no guard on them.
        torch._dynamo.reset_code_caches()


def _note_fsdp1(parent: torch.nn.Module, name: str, _child: torch.nn.Module) -> None:
    if name == "_fsdp_wrapped_module":
        _fsdp1_modules.add(parent)


register_module_module_registration_hook(_note_fsdp1)


def _invalidate_fsdp(group_name: str | None) -> None:
    """FSDP holds the group itself, and does not ask its mesh again."""
    refuse = functools.partial(_refuse, "FSDP module")
    for module in _fsdp1_modules:
        handle = getattr(module, "_handle", None)
        if handle and group_name in (None, handle.process_group.group_name):
            handle.unshard = refuse
    for state in list(_composable_state._module_state_mapping.values()):
        for shards in getattr(state(), "_fsdp_param_groups", ()):
            if _is_stale(shards.mesh_info.mesh):
                shards.unshard = shards.wait_for_unshard = shards.post_backward = refuse


def _require_own_partition(optimizer: Any, *_arguments: Any) -> None:
    zero: Any = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    if isinstance(optimizer, zero):
        group = optimizer.process_group
        if (optimizer.rank, optimizer.world_size) != (group.rank(), group.size()):
            _refuse("ZeroRedundancyOptimizer")


@functools.cache
def _watch_sharded_optimizers() -> None:
    register_optimizer_step_pre_hook(_require_own_partition)
