"""The collectives of a vLLM group, in a form that torch.compile can trace. No vLLM is needed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.codegen import custom_extern_kernel_codegen as codegen

from closeranks import Communicator

# A compiled graph is cached between runs, so its operators find their group by vLLM's name for it.
_communicators: dict[str, Communicator] = {}


def _all_reduce_(x: Tensor, group: str) -> None:
    _communicators[group].all_reduce(x, out=x)


def _all_gather(x: Tensor, dim: int, extent: int, splits: Sequence[int], group: str) -> Tensor:
    out = _empty_with_extent(x, dim, extent)
    _communicators[group].all_gather(x, dim, splits=splits, out=out)
    return out


def _reduce_scatter(x: Tensor, dim: int, extent: int, splits: Sequence[int], group: str) -> Tensor:
    out = _empty_with_extent(x, dim, extent)
    _communicators[group].reduce_scatter(x, dim=dim, splits=splits, out=out)
    return out


# Ranks share the cache of compiled graphs, so an output's shape must follow from the arguments.
def _empty_with_extent(x: Tensor, dim: int, extent: int, *_: object) -> Tensor:
    shape = list(x.shape)
    shape[dim] = extent
    return x.new_empty(shape)


# torch.library.custom_op would add several times the cost of a small call.
_library = torch.library.Library("closeranks_vllm", "DEF")  # type: ignore[no-untyped-call]
_PIECES = "(Tensor x, int dim, SymInt extent, SymInt[] splits, str group) -> Tensor"
for _name, _schema, _kernel, _fake in (
    ("all_reduce_", "(Tensor(a!) x, str group) -> ()", _all_reduce_, lambda *_: None),
    ("all_gather", _PIECES, _all_gather, _empty_with_extent),
    ("reduce_scatter", _PIECES, _reduce_scatter, _empty_with_extent),
):
    _library.define(_name + _schema)  # type: ignore[no-untyped-call]
    _library.impl(_name, _kernel, "CPU")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"closeranks_vllm::{_name}", _fake, lib=_library)
_operators = torch.ops.closeranks_vllm


def _write_direct_call(node: Any, write_line: Callable[[str], None]) -> None:
    write_line(f"{node.python_kernel_name}.kernel({', '.join(node.codegen_args())})")


# Inductor's code skips the dispatcher, whose way back to Python costs more than a small sum.
_operators.all_reduce_.default.kernel = _all_reduce_
codegen.CUSTOM_EXTERN_KERNEL_CODEGEN["torch.ops.closeranks_vllm.all_reduce_.default"] = (
    codegen.CustomCodegen(python=_write_direct_call)
)


class Collectives:
    """The methods have the names and the parameters of vLLM's DeviceCommunicatorBase."""

    def __init__(self, comm: Communicator, unique_name: str) -> None:
        self._comm = _communicators[unique_name] = comm
        self._name, self._rank, self._size = unique_name, comm.rank, comm.size

    def destroy(self) -> None:
        _communicators.pop(self._name, None)

    def all_reduce(self, input_: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            _operators.all_reduce_(input_, self._name)
        else:
            self._comm.all_reduce(input_, out=input_)
        return input_

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self._all_gather(input_, dim, None)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, Tensor):
            return self._all_gather(input_, dim, sizes)
        return [self._all_gather(each, dim, sizes) for each in input_]

    def _all_gather(self, x: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        splits = [x.shape[dim]] * self._size if sizes is None else sizes
        gathered: Tensor = _operators.all_gather(x, dim, sum(splits), splits, self._name)
        return gathered

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.reduce_scatterv(input_, dim)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        splits = [input_.shape[dim] // self._size] * self._size if sizes is None else sizes
        # The collective refuses a list of the wrong length, and tells the peers.
        extent = splits[self._rank] if self._rank < len(splits) else 0
        piece: Tensor = _operators.reduce_scatter(input_, dim, extent, splits, self._name)
        return piece
