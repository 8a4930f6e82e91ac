"""torch_xla's backend, which always spans the whole runtime and cannot reinterpret bytes."""

import importlib
from typing import Any

import torch

from closeranks._devices.backend import DeviceInfo
from closeranks._devices.torch_backend import TorchBackend
from closeranks._native import Communicator, DeviceCall

_DTYPES = {"float32", "bfloat16", "int32"}


def run_recorded_operations() -> None:
    importlib.import_module("torch_xla").sync(wait=True)


class TorchXlaBackend(TorchBackend):
    takes_splits = False

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        importlib.import_module("torch_xla.distributed.xla_backend")  # This registers the name.
        super().__init__(comm, device, "xla")
        self._model = importlib.import_module("torch_xla.core.xla_model")
        runtime = importlib.import_module("torch_xla.runtime")
        # world_size() would give 1 before replication is set, and remember that.
        if runtime.is_spmd():
            self.device_info["fallback_reason"] = "torch_xla is in SPMD mode"
        elif (runtime.addressable_device_count(), runtime.global_device_count()) != (1, comm.size):
            self.device_info["fallback_reason"] = "the communicator's ranks are not torch_xla's"
        self.device_info["ordinal"] = runtime.global_ordinal()

    def fallback_reason_among(self, device_infos: list[DeviceInfo]) -> str:
        distinct = len({device_info["ordinal"] for device_info in device_infos}) == self.size
        return "" if distinct else "the ranks are in different slices"

    def connect(self, device_infos: list[DeviceInfo]) -> None:
        # The runtime numbers the chips in an order of its own. XLA follows a replica group's order.
        self._replica_groups = [[device_info["ordinal"] for device_info in device_infos]]
        self._model.set_replication(self.device, self._model.get_xla_supported_devices())
        super().connect(device_infos)

    def _make_group(self) -> None:
        super()._make_group()
        self.group._mesh = self._replica_groups

    def fallback_reason_for(self, call: DeviceCall) -> str:
        if call.wire != "none":
            return "torch_xla cannot pack 8-bit blocks"
        if call.dtype not in _DTYPES:
            return f"torch_xla's collectives do not take {call.dtype}"
        return super().fallback_reason_for(call)

    def _run(self, method: str, options: str, *tensors: Any, **settings: Any) -> None:
        # With nothing else in it, the collective's program is the same on every rank.
        run_recorded_operations()
        super()._run(method, options, *tensors, **settings)
        run_recorded_operations()

    def _carrier(self, x: Any) -> Any:
        return x

    def all_to_all(self, x: Any, sent: list[int], received: list[int]) -> Any:
        # The group's own ignores the replica groups.
        run_recorded_operations()
        groups = self._replica_groups
        arrived = self._model.all_to_all(x, 0, 0, self.size, groups, pin_layout=False)
        run_recorded_operations()
        return arrived

    def broadcast(self, x: Any, root: int) -> Any:
        # Its own looks the group up in torch's tables, and lets any rank's NaN through.
        return self.all_gather(x).reshape(self.size, -1)[root]
