"""Any backend of torch.distributed, in a group that torch's own tables never see."""

import os
import secrets
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from closeranks import _native
from closeranks._devices import identities
from closeranks._devices.backend import (
    DeviceBackend,
    DeviceInfo,
    fallback_reason_for_reduction,
)
from closeranks._devices.relayed_store import RelayedStore
from closeranks._devices.torch_groups import Place, default_backend, make_group, method_of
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
        return identities.by_uuid(comm, uuid)
    listed_in = "ASCEND_RT_VISIBLE_DEVICES" if device.type == "npu" else ""
    return identities.by_number(comm, device.index, listed_in)


def variables_for(backend: str, comm: Communicator) -> dict[str, str]:
    """torch_npu reads its variable once, for the program's own groups too."""
    wanted = _SURVIVING_ERRORS.get(backend, {})
    if backend != "hccl":
        return wanted
    groups = dist.distributed_c10d._world.pg_map.values()
    too_late = any("hccl" in name for name, _ in groups) and "0" not in map(os.environ.get, wanted)
    if comm.elastic and too_late:
        warnings.warn(
            "closeranks: an HCCL group exists already, so HCCL's watchdog may end the survivors of "
            "a failure; set TORCH_HCCL_ASYNC_ERROR_HANDLING=0 before making it",
            RuntimeWarning,
            stacklevel=2,
        )
    return wanted if comm.elastic else {}


class TorchBackend(DeviceBackend):
    library = torch
    takes_splits = True

    def __init__(self, comm: Communicator, device: torch.device, name: str = "") -> None:
        """`name` is by default that of the device's usual backend."""
        super().__init__(comm)
        self.device = device
        self.name = name or default_backend(device.type)
        seconds = min(_native.timeout_of(comm), _MOST_SECONDS) + _SECONDS_AFTER_OURS
        group_name = f"{_native.group_name(comm)}-{device.type}-{name}"
        self._place = Place(group_name, comm.rank, comm.members, timedelta(seconds=seconds))
        self._variables = variables_for(self.name, comm)
        self._store = RelayedStore(self._place.timeout)
        self.group: Any = None
        self.c10d_backend: Any = None
        self._aborted = False
        missing = f"torch.distributed has no backend for {device.type}"
        self.device_info = {
            # Gloo copies through the host, so its ranks may share a device.
            "device": str(comm.rank) if name == "gloo" else device_identity(comm, device),
            "fallback_reason": "" if self.name else missing,
            "backend": self.name,
        }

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
        return self._variables

    def connect(self, device_infos: list[DeviceInfo]) -> None:
        self._make_group()
        if self._aborted:
            return self.abort()
        # Most backends connect in their first call, and only now is the store looked after.
        self.all_reduce(torch.zeros(1, dtype=torch.float32, device=self.device), "sum")
        return None

    def _make_group(self) -> None:
        self.group, self.c10d_backend = make_group(self.name, self.device, self._store, self._place)

    def take_store_keys(self) -> dict[str, str]:
        return self._store.take_news()

    def add_store_keys(self, keys: dict[str, str]) -> None:
        self._store.add_news(keys)

    def abort(self) -> None:
        # Gloo hangs up when its last reference goes. So does HCCL, whose abort would hold the GIL.
        self._aborted = True
        backend, self.c10d_backend, self.group = self.c10d_backend, None, None
        if backend is not None and self.name not in ("hccl", "xla"):
            backend.abort()

    def _run(self, method: str, options: str, *tensors: Any, **settings: Any) -> None:
        given = getattr(torch._C._distributed_c10d, options)()
        for name, value in settings.items():
            setattr(given, name, value)
        failure = ""
        try:
            work = method_of(self.group, method)(*tensors, given)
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
        backend = self.c10d_backend if self.name.startswith("nccl") else None
        if backend is not None and (error := backend.get_error()).name != "SUCCESS":
            raise RuntimeError(f"{self.name} reports {error.name}")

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
        return torch.from_numpy(values).to(self.device)
