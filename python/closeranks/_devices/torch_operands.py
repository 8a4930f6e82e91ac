"""torch tensors on a device, as the arrays of a call."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from closeranks._devices.backend import DeviceBackend, Operands, Result
from closeranks._devices.torch_backend import TorchBackend, as_bytes
from closeranks._devices.torch_xla_backend import TorchXlaBackend, run_recorded_operations
from closeranks._native import Communicator

_side_streams = threading.local()
_SOME_OVERLAP = 1


class TorchOperands(Operands):
    backend_name = ""  # If not the device's usual one.

    def __init__(self, x: torch.Tensor, out: Any) -> None:
        self.device = x.device
        self.kind = x.device.type
        if out is not None:
            _validate_output(out, x.device)
        self.output = out
        # These keep the memory even if the caller assigns to `.data`.
        self._input = x.detach()
        self._target = None if out is None else out.detach()
        # torch_xla records operations in one graph for the whole process, and has no streams.
        self._lazy = self.kind == "xla"
        self.may_overlap = not self._lazy
        self._module: Any = getattr(torch, self.kind, None)
        self._ready: Any = None
        if getattr(self._module, "is_current_stream_capturing", lambda: False)():
            raise ValueError("a collective waits on the host, so it cannot be captured in a graph")

    @staticmethod
    def platform_of(array: Any) -> str | None:
        plain = type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        dense = array.layout is torch.strided and not array.is_nested and not array.is_quantized
        return str(array.device.type) if plain and dense else None

    @staticmethod
    def meta(array: Any) -> tuple[tuple[int, ...], str, int]:
        return tuple(array.shape), str(array.dtype).removeprefix("torch."), array.element_size()

    def provide_output(self, shape: list[int]) -> None:
        if self.output is None:
            self.output = self._target = self._input.new_empty(shape)
        if not self._lazy and hasattr(self._module, "Stream"):
            self._ready = self._module.Event()
            self._ready.record(self._module.current_stream(self.device))

    def make_backend(self, comm: Communicator) -> DeviceBackend:
        if self._lazy:
            return TorchXlaBackend(comm, self.device)
        return TorchBackend(comm, self.device, self.backend_name)

    def compute(self, function: Callable[[Any], Result]) -> Result:
        with self._on_device():
            return function(self._input.resolve_conj().resolve_neg())

    def host_bytes(self) -> Any:
        return as_bytes(self.compute(lambda x: x.cpu())).numpy()

    def from_host_bytes(self, data: Any, shape: list[int]) -> Any:
        if data.size == 0:
            return torch.empty(shape, dtype=self._input.dtype, device="cpu")
        return torch.from_numpy(data).view(self._input.dtype).reshape(shape)

    def deliver(self, result: Any) -> None:
        assert self._target is not None
        # Only in this mode may a tensor that was made in it be written.
        with self._on_device(), torch.inference_mode(self._target.is_inference()):
            self._target.copy_(result.reshape(self._target.shape))

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """What is inside follows the caller's earlier work, and has finished afterwards."""
        if self._ready is None:
            yield
            if self._lazy:
                run_recorded_operations()
            return
        self._module.set_device(self.device)
        streams = vars(_side_streams)
        if str(self.device) not in streams:
            streams[str(self.device)] = self._module.Stream()
        stream = streams[str(self.device)]
        with self._module.stream(stream):
            stream.wait_event(self._ready)
            yield
            finished = self._module.Event()
            finished.record(stream)
            finished.synchronize()


def _validate_output(out: Any, device: torch.device) -> None:
    if not isinstance(out, torch.Tensor) or TorchOperands.platform_of(out) is None:
        raise TypeError(f"x is on {device}, so out must be a dense tensor there too")
    if out.device != device:
        raise ValueError(f"x is on {device}, but out is on {out.device}")
    if device.type != "xla" and torch._debug_has_internal_overlap(out) == _SOME_OVERLAP:
        raise ValueError("elements of the output share memory, as in an expanded view; pass a copy")
