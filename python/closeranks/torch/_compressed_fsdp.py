"""FSDP2's custom collectives, on an 8-bit wire."""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from closeranks import _native
from closeranks._native import Collective, run_flat
from closeranks.torch._block_layout import BlockLayout
from closeranks.torch._calls import reduction_of
from closeranks.torch._registry import communicator


def _from_fsdp(name: str) -> Any:
    """A variable of the function that called the collective.

    FSDP2 passes only a flat buffer, and which tensors are in it can change from call to call.
    """
    variables = sys._getframe(2).f_locals
    if name not in variables:
        raise RuntimeError("closeranks cannot find where the tensors lie in this buffer of FSDP2")
    return variables[name]


class _Collective:
    def __init__(self, wire: str) -> None:
        self.wire = wire

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def _run(
        self,
        group: dist.ProcessGroup,
        collective: Collective,
        layout: BlockLayout,
        source: Tensor,
        target: Tensor,
        async_op: bool,
        op: str = "sum",
        factor: float | None = None,
    ) -> dist.Work | None:
        # Weights of mixed dtypes come as plain bytes, and float8 ones are small already.
        wire = self.wire if source.itemsize > 1 else None
        padded = wire is not None and layout.has_gaps
        arrived = target
        if padded:
            source = layout.pad(source.view(-1, layout.length))
            target = target.view(-1, layout.length)
            arrived = target.new_empty(len(target), layout.padded_length)
        arguments = (collective, source.view(-1), arrived.view(-1), async_op, op, factor)
        call = run_flat(communicator(group), *arguments, wire=wire)

        def deliver() -> None:
            if padded:
                layout.unpad(arrived, target)

        if call is not None:
            return _Pending(call, deliver)
        deliver()
        return None


class AllGather(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        layout = BlockLayout(_from_fsdp("inp_split_sizes"))
        operands = (input_tensor, output_tensor)
        return self._run(group, Collective.all_gather, layout, *operands, async_op)


class ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> dist.Work | None:
        parameters = _from_fsdp("fsdp_params")
        layout = BlockLayout(each.padded_sharded_param_size.numel() for each in parameters)
        options = c10d.ReduceScatterOptions()
        options.reduceOp = op
        arguments = (input_tensor, output_tensor, async_op, *reduction_of(options))
        return self._run(group, Collective.reduce_scatter, layout, *arguments)


class _Pending(dist.Work):
    """FSDP2 only waits for it, and reads the output afterwards."""

    def __init__(self, call: "_native.Work[None]", deliver: Callable[[], None]) -> None:
        super().__init__()
        self._call, self._deliver = call, deliver

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._call.wait(timeout or None)
        self._deliver()
        return True
