"""Makes a vendor's process group that torch's own tables never see, on torch 2.9 and newer."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_c10d: Any = getattr(torch._C, "_distributed_c10d", None)


class Place(NamedTuple):
    group_name: str
    rank: int
    members: Sequence[int]
    timeout: timedelta


def default_backend(device_type: str) -> str:
    """Its name, or "" if this torch has none for the device."""
    if not dist.is_available():
        return ""
    name = dist.Backend.default_device_backend_map.get(device_type, "")
    serves = device_type in dist.Backend.backend_capability.get(name, ())
    return name if serves and name != "fake" and dist.is_backend_available(name) else ""


def make_group(name: str, device: torch.device, store: Any, place: Place) -> tuple[Any, Any]:
    """Returns the group and the backend in it. The backend connects now, or in its first call."""
    group = _c10d.ProcessGroup(store, place.rank, len(place.members))
    if device.index is not None:
        group.bound_device_id = device
    backend = _make_backend(name, _c10d.PrefixStore(place.group_name, store), place, group)
    if isinstance(backend, _c10d.ProcessGroup):
        group = backend
    else:
        kind = dist.Backend.backend_type_map.get(name, _c10d.ProcessGroup.BackendType.CUSTOM)
        group._set_default_backend(kind)
        group._register_backend(torch.device(device.type), kind, backend)
    group._set_group_name(place.group_name)
    return group, backend


def _make_backend(name: str, store: Any, place: Place, group: Any) -> Any:
    registry: Any = dist.Backend
    position = store, place.rank, len(place.members)
    if name == "gloo":  # The name may stand for closeranks by now.
        return _c10d.ProcessGroupGloo(*position, timeout=place.timeout)
    if name.upper() not in registry._plugins and hasattr(registry, "_ensure_backend_registered"):
        registry._ensure_backend_registered(name)
    if name.upper() not in registry._plugins:  # Before 2.14, torch builds its own in place.
        kind = getattr(_c10d, f"ProcessGroup{name.upper()}")
        own_options = kind.Options()
        own_options._timeout, own_options.group_name = place.timeout, place.group_name
        return kind(*position, own_options)
    create, extended = registry._plugins[name.upper()]
    if not extended:
        return create(*position, place.timeout)
    options = _c10d._DistributedBackendOptions()
    options.store, options.group_rank, options.group_size = position
    options.timeout, options.group_id = place.timeout, place.group_name
    options.global_ranks_in_group = place.members
    if hasattr(options, "process_group"):
        options.process_group = group
    return create(options, None)


def method_of(group: Any, name: str) -> Any:
    """Older torch and torch_xla have three of a group's methods only under their older names."""
    older = {
        "reduce_scatter_single": "_reduce_scatter_base",
        "all_gather_single": "_allgather_base",
        "all_to_all_single": "alltoall_base",
    }.get(name, name)
    return getattr(group, older if older in vars(type(group)) else name)
