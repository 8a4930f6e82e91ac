"""FSDP2's custom collectives, on an 8-bit wire."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from closeranks import _native
from closeranks._native import Collective, run_flat
from closeranks.torch._backend import reduction_of
from closeranks.torch._registry import communicator
from closeranks.torch._work import Work


class _Collective:
    def __init__(self, wire: str) -> None:
        self.wire = wire

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> Work | None:
        # Weights of mixed dtypes come as plain bytes, and float8 ones are small already.
        wire = self.wire if input_tensor.itemsize > 1 else None
        arguments = (Collective.all_gather, input_tensor, output_tensor, async_op)
        return _work(run_flat(communicator(group), *arguments, wire=wire), output_tensor)


class ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Work | None:
        options = c10d.ReduceScatterOptions()
        options.reduceOp = op
        arguments = (Collective.reduce_scatter, input_tensor, output_tensor, async_op)
        call = run_flat(communicator(group), *arguments, *reduction_of(options), wire=self.wire)
        return _work(call, output_tensor)


def _work(call: "_native.Work[None] | None", output: Tensor) -> Work | None:
    return None if call is None else Work([call], [output], None, lambda: None)
