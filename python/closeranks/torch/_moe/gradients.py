"""Sums and clips the gradients of a model whose experts are spread over ranks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from closeranks import Communicator, Error, _native
from closeranks.torch._moe.layers import Layers


def sum_gradients(layers: Layers, comm: Communicator) -> bool:
    """Returns whether any rank trains an expert."""
    routes = [
        (expert, sender, to)
        for expert, holders in enumerate(layers.experts.placement)
        for sender in holders
        for to in holders
        if len(holders) > 1
    ]
    replicated = [each for each in _replicated_parameters(layers) if each.requires_grad]
    stacks = list(layers.stacks.values())
    flags = [each.grad is not None for each in replicated]
    flags += [any(each.grad is not None for each in stack.matrices) for stack in stacks]
    # What no rank has used keeps a gradient of None, and so escapes weight decay.
    used = comm.all_reduce(torch.tensor(flags), "max").tolist()
    totals: dict[Tensor, Tensor] = {
        each: comm.all_reduce(_gradient_of(each))
        for each, is_used in zip(replicated, used, strict=False)
        if is_used
    }
    trained = [each for each, flag in zip(stacks, used[len(replicated) :], strict=True) if flag]
    for stack in trained if routes else ():
        sums: dict[int, Tensor] = {}
        for expert, part in stack.swap(comm, routes, _gradient_of):
            sums[expert] = part.float() + sums.get(expert, 0)
        for expert, total in sums.items():
            if (matrix := stack[str(expert)]).requires_grad:
                totals[matrix] = total.to(matrix.dtype)
    of_experts = (totals.get(each, each.grad) for stack in trained for each in stack.matrices)
    all_finite = comm.agree(
        all(each.sum(dtype=torch.float32).isfinite() for each in of_experts if each is not None)
    )
    for parameter, total in totals.items():
        parameter.grad = total
    # A GradScaler sees only its rank's gradients, and all ranks must skip the step.
    for parameter in () if all_finite else layers.model.parameters():
        if parameter.grad is not None:
            parameter.grad.fill_(math.nan)
    return bool(trained)


def _gradient_of(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _replicated_parameters(layers: Layers) -> list[Tensor]:
    state = layers.replicated_state().values()
    return list(dict.fromkeys(each for each in state if isinstance(each, torch.nn.Parameter)))


@torch.no_grad()
def clip_grad_norm(layers: Layers, comm: Communicator, max_norm: float) -> Tensor:
    holders = layers.experts.placement
    counted = [
        matrix
        for stack in layers.stacks.values()
        for expert, matrix in stack.items()
        if holders[int(expert)][0] == comm.rank
    ]
    squares = [_sum_of_squares(_replicated_parameters(layers)), _sum_of_squares(counted)]
    comm = _native.with_context(comm, f"the call of clip_grad_norm_ to {max_norm}")
    replicated, of_experts = comm.all_gather(torch.tensor([squares], dtype=torch.float64)).T
    if not max_norm >= 0:
        raise ValueError(f"max_norm is {max_norm}, but must be 0 or more")
    # Equal gradients may give slightly different norms on different CPUs.
    if not replicated.allclose(replicated[0], rtol=1e-3, atol=0, equal_nan=True):
        raise Error(
            "clip_grad_norm_: the ranks have different gradients of the parameters that they all "
            "hold. Call parallel.sum_gradients(comm) first"
        )
    norm = torch.tensor(math.sqrt(sum(of_experts.tolist(), replicated[0].item())))
    torch.nn.utils.clip_grads_with_norm_(layers.model.parameters(), max_norm, norm)
    return norm


def _sum_of_squares(parameters: Iterable[Tensor]) -> float:
    gradients = (each.grad for each in parameters if each.grad is not None)
    return sum(
        float(torch.linalg.vector_norm(each, dtype=torch.float32)) ** 2 for each in gradients
    )
