"""The differentiable collectives of tensor and sequence parallelism, for CPU tensors.

They come in pairs, and each is the other's backward: copy and reduce, scatter and gather,
all_gather and reduce_scatter. Given no group, they use the one that closeranks.sharding would.
With `wire`, whatever a call or its backward sends travels in that 8-bit format.
"""

import typing as _typing
import weakref as _weakref

import torch as _torch
from torch import Tensor

from closeranks import _native
from closeranks._native import Communicator
from closeranks.sharding import _require_group

__all__ = ["all_gather", "copy", "gather", "reduce", "reduce_scatter", "scatter"]

_Step = _typing.Callable[[Tensor, Communicator, int, str | None], Tensor]
_BACKWARD = "the backward call of "

# For each group: how many of these calls have moved data, and how many have not since the last that
# did. The first is the same on all ranks, so a call that one rank makes alone upsets no later one.
_counts: _weakref.WeakKeyDictionary[Communicator, tuple[int, int]] = _weakref.WeakKeyDictionary()


def copy(
    x: Tensor, group: Communicator | None = None, *, expert: bool = False, wire: str | None = None
) -> Tensor:
    """Return a view of `x`, which all ranks hold alike. Its gradient is summed over the ranks."""
    return _apply(_keep, _sum, x, _require_group(group, expert), wire)


def reduce(
    x: Tensor, group: Communicator | None = None, *, expert: bool = False, wire: str | None = None
) -> Tensor:
    """Sum `x` over the ranks, which all go on to do the same with the result."""
    return _apply(_sum, _keep, x, _require_group(group, expert), wire)


def scatter(
    x: Tensor,
    group: Communicator | None = None,
    *,
    dim: int = -1,
    expert: bool = False,
    wire: str | None = None,
) -> Tensor:
    """Return this rank's equal piece of `x`, which all ranks hold alike."""
    return _apply(_cut, _join, x, _require_group(group, expert), wire, dim)


def gather(
    x: Tensor,
    group: Communicator | None = None,
    *,
    dim: int = -1,
    expert: bool = False,
    wire: str | None = None,
) -> Tensor:
    """Join the ranks' pieces, for work that is the same on all ranks. The gradient is cut."""
    return _apply(_join, _cut, x, _require_group(group, expert), wire, dim)


def all_gather(
    x: Tensor,
    group: Communicator | None = None,
    *,
    dim: int = 0,
    expert: bool = False,
    wire: str | None = None,
) -> Tensor:
    """Join the ranks' pieces, for work that differs by rank. The gradient is summed and cut."""
    return _apply(_join, _sum_and_cut, x, _require_group(group, expert), wire, dim)


def reduce_scatter(
    x: Tensor,
    group: Communicator | None = None,
    *,
    dim: int = 0,
    expert: bool = False,
    wire: str | None = None,
) -> Tensor:
    """Sum `x` over the ranks, and return this rank's equal piece."""
    return _apply(_sum_and_cut, _join, x, _require_group(group, expert), wire, dim)


def _keep(x: Tensor, _group: Communicator, _dim: int, _wire: str | None) -> Tensor:
    return x


def _sum(x: Tensor, group: Communicator, _dim: int, wire: str | None) -> Tensor:
    return group.all_reduce(x, wire=wire)


def _cut(x: Tensor, group: Communicator, dim: int, _wire: str | None) -> Tensor:
    piece = x.narrow(dim, *_native.equal_share(x.size(dim), group))
    # A view would keep the whole alive.
    return piece.clone(memory_format=_torch.contiguous_format)


def _join(x: Tensor, group: Communicator, dim: int, wire: str | None) -> Tensor:
    return group.all_gather(x, dim, wire=wire)


def _sum_and_cut(x: Tensor, group: Communicator, dim: int, wire: str | None) -> Tensor:
    return group.reduce_scatter(x, dim=dim, wire=wire)


class _Pair(_torch.autograd.Function):
    @staticmethod
    def forward(
        context: _typing.Any,
        step: _Step,
        adjoint: _Step,
        x: Tensor,
        group: Communicator,
        dim: int,
        wire: str | None,
        name: str,
    ) -> Tensor:
        context.call = step, adjoint, group, dim, wire, name
        # A rank's backward pass skips the calls whose results it did not use, or whose inputs need
        # no gradient. Their names keep the others from pairing with the wrong ones.
        is_backward = name.startswith(_BACKWARD)
        result = step(x, _native.with_context(group, name) if is_backward else group, dim, wire)
        if step not in (_keep, _cut):
            _counts[group] = _counts.get(group, (0, 0))[0] + 1, 0
        context.shape = x.shape
        return result

    @staticmethod
    def backward(context: _typing.Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        step, adjoint, group, dim, wire, name = context.call
        result = _Pair.apply(adjoint, step, gradient, group, dim, wire, _BACKWARD + name)
        # A scalar comes back from a gather as a piece of length 1.
        return None, None, result.reshape(context.shape), None, None, None, None


def _apply(
    step: _Step, adjoint: _Step, x: Tensor, group: Communicator, wire: str | None, dim: int = 0
) -> Tensor:
    if step in (_keep, _cut):
        _native.check_wire(wire)  # Only their backward sends anything.
    moving, local = _counts.get(group, (0, 0))
    if _torch.is_grad_enabled():
        _counts[group] = moving, local + 1
    name = f"parallel call {moving}.{local}"
    result: Tensor = _Pair.apply(step, adjoint, x, group, dim, wire, name)
    return result
