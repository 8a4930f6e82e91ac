"""Dispatch and combine for autograd. Each is the other's backward."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from closeranks import _native
from closeranks._native import Collective, Experts

P = ParamSpec("P")
R = TypeVar("R")


def _refuse(experts: object, collective: Collective, error: TypeError) -> NoReturn:
    """Make the other ranks raise too if the arguments of a call are bad."""
    if isinstance(experts, Experts):
        _native.refuse(experts, collective, str(error))
    raise error


def _refusing_bad_signatures(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # The arguments did fit the signature, since the function has run.
            experts = args[0] if args else kwargs.get("experts")
            _refuse(experts, Collective[function.__name__], error)

    return call


class _Choices:
    """Which of this rank's (tokens, k) choices were sent, and which were dropped."""

    def __init__(self, routed: _native.Batch, expert_ids: Tensor, mask: Tensor | None) -> None:
        self.sent = expert_ids >= 0
        if mask is not None:
            self.sent &= mask if mask.dim() == 2 else mask[:, None]
        self.dropped = torch.zeros_like(self.sent)
        if routed.dropped.numel() > 0:
            self.dropped = _native.dropped_choices(routed)[:, : expert_ids.size(1)].bool()
            self.sent &= ~self.dropped

    def renormalise(self, weights: Tensor) -> Tensor:
        """The weights that combine applies, as a function that autograd can follow."""
        sent = weights.float().where(self.sent, 0)
        kept = sent.sum(1, keepdim=True)
        lost = weights.float().where(self.dropped, 0).sum(1, keepdim=True)
        return sent * (1 + lost / kept.where(kept != 0, torch.inf))


class Batch:
    """As closeranks.Batch, with `rows` in the autograd graph. Only dispatch makes one."""

    def __init__(self, routed: _native.Batch, rows: Tensor, choices: _Choices) -> None:
        self._routed, self._choices = _native.without_rows(routed), choices
        self.rows = rows
        self.dropped: Tensor = routed.dropped

    # These three cost time for each expert, chosen or not.
    @functools.cached_property
    def counts(self) -> Tensor:
        return cast(Tensor, self._routed.counts)

    @functools.cached_property
    def local_experts(self) -> list[int]:
        return self._routed.local_experts

    @functools.cached_property
    def load(self) -> Tensor:
        return cast(Tensor, self._routed.load)


@_refusing_bad_signatures
def dispatch(
    experts: Experts,
    x: Tensor,
    expert_ids: Tensor,
    *,
    mask: Tensor | None = None,
    wire: str | None = None,
    drop_missing: bool = False,
) -> Batch:
    """Experts.dispatch, differentiable in `x`. Gradients travel without `wire`."""
    if not all(isinstance(each, Tensor) for each in (x, expert_ids, x if mask is None else mask)):
        error = TypeError("x, expert_ids and mask must be torch tensors")
        _refuse(experts, Collective.dispatch, error)
    routed = experts.dispatch(x, expert_ids, mask=mask, wire=wire, drop_missing=drop_missing)
    choices = _Choices(routed, expert_ids, mask)
    # Other ranks' gradients pass through this one, even if nothing of its own needs any.
    anchor = torch.empty(0, requires_grad=True)
    return Batch(routed, _Dispatched.apply(x, anchor, experts, routed, expert_ids.shape), choices)


@_refusing_bad_signatures
def combine(
    experts: Experts, outputs: Tensor, batch: Batch, weights: Tensor, *, wire: str | None = None
) -> Tensor:
    """Experts.combine, differentiable in `outputs` and `weights`.

    Its backward is a collective, so every rank must run backward through the result, even if that
    is empty.
    """
    if not (isinstance(batch, Batch) and all(isinstance(x, Tensor) for x in (outputs, weights))):
        error = TypeError("outputs and weights must be torch tensors, and batch from moe.dispatch")
        _refuse(experts, Collective.combine, error)
    # With `rows` as an input, backward reaches the dispatch even if `outputs` ignores them.
    result: Tensor = _Combined.apply(outputs, weights, batch.rows, experts, batch, wire)
    return result


class _Dispatched(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        _x: Tensor,
        _anchor: Tensor,
        experts: Experts,
        routed: _native.Batch,
        ids_shape: torch.Size,
    ) -> Tensor:
        # Checkpointing can free only saved tensors, so the context must not hold the rows.
        context.call = experts, _native.without_rows(routed), ids_shape
        # The batch's own tensor would close a cycle that the collector cannot see.
        rows: Tensor = routed.rows.detach()
        return rows

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        experts, routed, ids_shape = context.call
        summed = _native.combine_as_weighted(experts, gradient, routed, torch.ones(ids_shape))
        return summed, None, None, None, None


class _Combined(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        outputs: Tensor,
        weights: Tensor,
        _rows: Tensor,
        experts: Experts,
        batch: Batch,
        wire: str | None,
    ) -> Tensor:
        result: Tensor = experts.combine(outputs, batch._routed, weights, wire=wire)
        context.call = experts, batch._routed, batch._choices
        context.save_for_backward(outputs, weights)
        return result

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        experts, routed, choices = context.call
        outputs, weights = context.saved_tensors
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            applied = choices.renormalise(weights)
        top_k = weights.size(1)
        # The shared experts have one more column between them, of weight 1.
        columns = _native.column_of_rows(routed).clamp(max=top_k)[:, None]
        factors = torch.nn.functional.pad(applied.detach(), (0, 1), value=1.0)
        factors = _native.dispatch_again(experts, factors, routed).gather(1, columns)
        by_row = _native.dispatch_again(experts, gradient, routed).float()

        # Each row's product returns in the column of its choice, where all other rows have 0.
        products = by_row.new_zeros(len(columns), top_k + 1)
        products.scatter_(1, columns, (by_row * outputs).sum(1, keepdim=True))
        products = _native.combine_as_weighted(experts, products, routed, torch.ones_like(applied))
        (for_weights,) = torch.autograd.grad(applied, weights, products[:, :top_k])
        return by_row * factors, for_weights, None, None, None, None
