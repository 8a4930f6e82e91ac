"""Any backend of torch.distributed, in a group that torch's own tables never see."""

import secrets
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from closeranks import _native
from closeranks._devices.backend import (
    DeviceBackend,
    DeviceInfo,
    fallback_reason_for_reduction,
    identify_device,
)
from closeranks._native import Communicator, DeviceCall

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_COMMON_DTYPES = {"float32", "bfloat16", "float16", "int32"}
_NCCL_DTYPES = _COMMON_DTYPES | {"float64", "int8", "uint8", "int64"}
_REDUCED_DTYPES = {
    "gloo": _NCCL_DTYPES,
    "nccl": _NCCL_DTYPES,
    "xccl": _NCCL_DTYPES,
    "hccl": _COMMON_DTYPES | {"int8"},
}
_WITH_PRODUCT = ("gloo", "nccl", "xccl")
# Our deadline must come first, since a backend's watchdog may end the process.
_SECONDS_AFTER_OURS = 60
_MOST_SECONDS = 7 * 86400
# Unless it is made under these, a backend has a watchdog that ends the process when a peer dies.
_SURVIVING_ERRORS = {
    "nccl": {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"},
    "hccl": {"TORCH_HCCL_ASYNC_ERROR_HANDLING": "0", "HCCL_ASYNC_ERROR_HANDLING": "0"},
}


def as_bytes(x: torch.Tensor) -> torch.Tensor:
    # A contiguous tensor may have any stride along an extent of 1, which view() would refuse.
    return x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)


def device_identity(comm: Communicator, device: torch.device) -> str:
    """Equal for two ranks if they use the same device."""
    if device.type in ("cpu", "xla"):  # Each process has its own.
        return secrets.token_hex(16)
    module = getattr(torch, device.type, None)
    properties = getattr(module, "get_device_properties", lambda _: None)(device)
    if uuid := str(getattr(properties, "uuid", "")).strip("0-"):
        return f"{comm.node} {uuid}"
    listed_in = "ASCEND_RT_VISIBLE_DEVICES" if device.type == "npu" else ""
    return identify_device(comm, device.index, listed_in)


class TorchBackend(DeviceBackend):
    library = torch
    takes_splits = True

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        super().__init__(comm)
        self._device = device
        self._members = comm.members
        self._group_name = f"{_native.group_name(comm)}-{device.type}"
        seconds = min(_native.timeout_of(comm), _MOST_SECONDS) + _SECONDS_AFTER_OURS
        self._timeout = timedelta(seconds=seconds)
        self._group: Any = None
        self._c10d_backend: Any = None
        self._aborted = False
        self.name = self._find_backend()
        self.device_info = {
            "device": device_identity(comm, device),
            "fallback_reason": "",
            "backend": self.name,
        }
        if not self.name:
            self.device_info["fallback_reason"] = (
                f"torch.distributed has no backend for {device.type}"
            )
            return
        # Each rank has a store of its own, which is told what the others have set.
        self._store = torch._C._distributed_c10d.HashStore()
        self._store.set_timeout(self._timeout)
        self._known_keys: set[str] = set()

    def _find_backend(self) -> str:
        if not dist.is_available():
            return ""
        name = dist.Backend.default_device_backend_map.get(self._device.type, "")
        serves = self._device.type in dist.Backend.backend_capability.get(name, ())
        return name if serves and name != "fake" and dist.is_backend_available(name) else ""

    def fallback_reason_among(self, device_infos: list[DeviceInfo]) -> str:
        names = sorted({device_info["backend"] for device_info in device_infos})
        return f"the ranks have different backends: {', '.join(names)}" if len(names) > 1 else ""

    def fallback_reason_for(self, call: DeviceCall) -> str:
        if call.name not in ("all_reduce", "reduce_scatter"):
            return ""
        ops = set(_OPS) if self.name in _WITH_PRODUCT else set(_OPS) - {"prod"}
        dtypes = _REDUCED_DTYPES.get(self.name, _COMMON_DTYPES)
        return fallback_reason_for_reduction(call, self.name, ops, dtypes)

    def variables_to_connect(self) -> dict[str, str]:
        return _SURVIVING_ERRORS.get(self.name, {})

    def connect(self, device_infos: list[DeviceInfo]) -> None:
        self._make_group()
        if self._aborted:
            return self.abort()
        # Most backends connect in their first call, and only now is the store looked after.
        self.all_reduce(torch.zeros(1, dtype=torch.float32, device=self._device), "sum")
        return None

    def _make_group(self) -> None:
        c10d: Any = torch._C._distributed_c10d
        registry: Any = dist.Backend
        if self.name.upper() not in registry._plugins:
            registry._ensure_backend_registered(self.name)
        create, extended = registry._plugins[self.name.upper()]
        store = c10d.PrefixStore(self._group_name, self._store)
        group = c10d.ProcessGroup(store, self.rank, self.size)
        if self._device.index is not None:
            group.bound_device_id = self._device
        if extended:
            options = c10d._DistributedBackendOptions()
            options.store, options.timeout = store, self._timeout
            options.group_rank, options.group_size = self.rank, self.size
            options.group_id, options.global_ranks_in_group = self._group_name, self._members
            options.process_group = group
            backend = create(options, None)
        else:
            backend = create(store, self.rank, self.size, self._timeout)
        if isinstance(backend, c10d.ProcessGroup):
            group = backend
        else:
            kind = registry.backend_type_map.get(self.name, c10d.ProcessGroup.BackendType.CUSTOM)
            group._set_default_backend(kind)
            group._register_backend(torch.device(self._device.type), kind, backend)
        group._set_group_name(self._group_name)
        self._c10d_backend, self._group = backend, group

    def take_store_keys(self) -> dict[str, str]:
        keys = set(self._store.list_keys()) - self._known_keys
        self._known_keys |= keys
        return {key: self._store.get(key).hex() for key in keys}

    def add_store_keys(self, keys: dict[str, str]) -> None:
        for key in keys.keys() - self._known_keys:
            self._known_keys.add(key)
            self._store.set(key, bytes.fromhex(keys[key]))  # type: ignore[arg-type]

    def abort(self) -> None:
        # Gloo has no abort. It hangs up when its last reference goes.
        self._aborted = True
        backend, self._c10d_backend, self._group = self._c10d_backend, None, None
        if hasattr(backend, "abort_hccl_comm"):
            backend.abort_hccl_comm("closeranks released the group")
        elif backend is not None:
            backend.abort()

    def hccl_comm_name(self) -> str:
        # torch_npu takes the device's index from this argument.
        return str(self._c10d_backend.get_hccl_comm_name(self._device.index or 0))

    def _run(self, method: str, options: str, *tensors: Any, **settings: Any) -> None:
        given = getattr(torch._C._distributed_c10d, options)()
        for name, value in settings.items():
            setattr(given, name, value)
        failure = ""
        try:
            work = getattr(self._group, method)(*tensors, given)
            if work is not None:
                work.wait()
        except RuntimeError as error:
            failure = f"{self.name}: {error}"
        if failure:
            # Without the traceback, which would keep the group and its connections alive.
            work = None
            raise RuntimeError(failure)

    def verify(self) -> None:
        # After NCCL's watchdog has aborted it, a call ends as if it had succeeded.
        if self.name == "nccl" and (error := self._c10d_backend.get_error()).name != "SUCCESS":
            raise RuntimeError(f"nccl reports {error.name}")

    def all_reduce(self, x: Any, op: str) -> Any:
        total = x.clone(memory_format=torch.contiguous_format)
        reduction = getattr(dist.ReduceOp, _OPS[op])
        self._run("allreduce", "AllreduceOptions", [total], reduceOp=reduction)
        return total

    def reduce_scatter(self, x: Any, op: str) -> Any:
        piece = x.new_empty(x.numel() // self.size)
        reduction = getattr(dist.ReduceOp, _OPS[op])
        self._run(
            "reduce_scatter_single",
            "ReduceScatterOptions",
            piece,
            x.contiguous(),
            reduceOp=reduction,
        )
        return piece

    def _carrier(self, x: Any) -> Any:
        """Bytes suit every backend, whatever the dtype."""
        return as_bytes(x)

    def all_gather(self, x: Any) -> Any:
        whole = x.new_empty(x.numel() * self.size)
        self._run("all_gather_single", "AllgatherOptions", self._carrier(whole), self._carrier(x))
        return whole

    def broadcast(self, x: Any, root: int) -> Any:
        copy = x.clone(memory_format=torch.contiguous_format)
        self._run("broadcast", "BroadcastOptions", [as_bytes(copy)], rootRank=root, rootTensor=0)
        return copy

    def all_to_all(self, x: Any, sent: list[int], received: list[int]) -> Any:
        arrived = x.new_empty(sum(received) if received else x.numel())
        splits = ([count * x.element_size() for count in counts] for counts in (received, sent))
        carriers = self._carrier(arrived), self._carrier(x)
        self._run("all_to_all_single", "AllToAllOptions", *carriers, *splits)
        return arrived

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype))

    def padded(self, x: Any, length: int) -> Any:
        return x if len(x) == length else torch.cat([x, x.new_zeros(length - len(x))])

    def constant(self, values: Any) -> Any:
        return torch.from_numpy(values).to(self._device)
