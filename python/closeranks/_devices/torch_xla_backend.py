"""torch_xla's backend, which always spans the whole runtime and cannot reinterpret bytes."""

import importlib
from typing import Any

import torch

from closeranks._devices.torch_backend import TorchBackend
from closeranks._native import Communicator, DeviceCall

_DTYPES = {"float32", "bfloat16", "int32"}
# It overrides these methods under their older names.
_OLDER_NAMES = {
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_gather_single": "_allgather_base",
    "all_to_all_single": "alltoall_base",
}


def run_recorded_operations() -> None:
    importlib.import_module("torch_xla").sync(wait=True)


class TorchXlaBackend(TorchBackend):
    takes_splits = False

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        super().__init__(comm, device)
        runtime = importlib.import_module("torch_xla.runtime")
        if runtime.is_spmd():
            self.device_info["fallback_reason"] = "torch_xla is in SPMD mode"
        elif (runtime.global_ordinal(), runtime.world_size()) != (comm.rank, comm.size):
            self.device_info["fallback_reason"] = "the communicator's ranks are not torch_xla's"

    def _find_backend(self) -> str:
        # This registers it, although not as the device's default.
        importlib.import_module("torch_xla.distributed.xla_backend")
        return "xla"

    def fallback_reason_for(self, call: DeviceCall) -> str:
        if call.wire != "none":
            return "torch_xla cannot pack 8-bit blocks"
        if call.dtype not in _DTYPES:
            return f"torch_xla's collectives do not take {call.dtype}"
        return super().fallback_reason_for(call)

    def take_store_keys(self) -> dict[str, str]:
        return {}

    def abort(self) -> None:
        self._group = self._c10d_backend = None

    def _run(self, method: str, options: str, *tensors: Any, **settings: Any) -> None:
        # With nothing else in it, the collective's program is the same on every rank.
        run_recorded_operations()
        super()._run(_OLDER_NAMES.get(method, method), options, *tensors, **settings)
        run_recorded_operations()

    def _carrier(self, x: Any) -> Any:
        return x

    def broadcast(self, x: Any, root: int) -> Any:
        # Its own looks the group up in torch's tables, and lets any rank's NaN through.
        return self.all_gather(x).reshape(self.size, -1)[root]
