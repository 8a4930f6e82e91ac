"""vLLM's device communicator."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from closeranks.torch import communicator
from closeranks.vllm._collectives import Collectives


class DeviceCommunicator(Collectives, DeviceCommunicatorBase):  # type: ignore[misc]
    """The base class makes the remaining calls on `device_group`, whose backend is closeranks."""

    # Otherwise the stages of a pipeline pass their tensors over Gloo.
    supports_tensor_dict = True

    def __init__(
        self,
        cpu_group: dist.ProcessGroup,
        device: torch.device | None = None,
        device_group: dist.ProcessGroup | None = None,
        unique_name: str = "",
        **options: Any,
    ) -> None:
        DeviceCommunicatorBase.__init__(
            self, cpu_group, device, device_group, unique_name, **options
        )
        Collectives.__init__(self, communicator(device_group), unique_name)
        if self.use_all2all:
            # As on vLLM's own CPU platform, this is the one exchange for experts.
            self.all2all_manager = AgRsAll2AllManager(cpu_group)

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch(*args, **kwargs)

    def combine(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.combine(*args, **kwargs)

    def send_tensor_dict(self, tensor_dict: dict[str, Any], dst: int) -> None:
        tensors = {key: each for key, each in tensor_dict.items() if isinstance(each, torch.Tensor)}
        layouts = {key: (tuple(each.shape), each.dtype) for key, each in tensors.items()}
        header = [tensor_dict | dict.fromkeys(tensors), layouts]
        dist.send_object_list([header], group=self.device_group, group_dst=dst)
        for tensor in tensors.values():
            self._comm.send(tensor, dst)

    def recv_tensor_dict(self, src: int) -> dict[str, Any]:
        received: list[Any] = [None]
        dist.recv_object_list(received, group=self.device_group, group_src=src)
        tensor_dict, layouts = received[0]
        for key, (shape, dtype) in layouts.items():
            tensor_dict[key] = torch.empty(shape, dtype=dtype)
            self._comm.recv(tensor_dict[key], src)
        return dict(tensor_dict)
