"""Moves weights, and an optimizer's state, to the ranks of a new placement."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from closeranks import Communicator, Experts
from closeranks.torch._messages import exchange
from closeranks.torch._moe import guards
from closeranks.torch._moe.layers import Layers
from closeranks.torch._moe.stack import Route, Stack

Weights = dict[str, dict[int, Tensor]]  # by the name of a stack, and then by expert

# What ranks tell each other about an expert's matrix. From 0 on, it is the optimizer's group.
_NOT_HELD, _FROZEN, _NOT_OPTIMIZED = -3, -2, -1


class Move:
    """fetch() has the collectives and changes nothing. commit() has none."""

    def __init__(self, layers: Layers, after: Experts, optimizer: Optimizer | None) -> None:
        self._layers, self._after, self._optimizer = layers, after, optimizer
        self._groups = optimizer.param_groups if optimizer else []
        self._states: dict[str, dict[int, Any]] = {name: {} for name in layers.stacks}
        self._replicated: dict[Tensor, Any] = {}
        self._settings: list[dict[str, Any]] | None = None
        self._has_newcomers = False

    def fetch(self, comm: Communicator, routes: Sequence[Route], loaded: Weights) -> None:
        """Gets the experts that `routes` bring here, to add to those that were `loaded`."""
        self._weights, self._routes = loaded, routes
        self._roles = comm.all_reduce(self._own_roles(), "max")
        for name, stack in self._layers.stacks.items() if routes else ():
            self._weights[name].update(stack.swap(comm, routes, Tensor.detach))
            if self._optimizer:
                messages: list[dict[int, Any]] = [{} for _ in range(comm.size)]
                for expert, sender, to in routes:
                    if sender == comm.rank:
                        messages[to][expert] = self._state_of(stack[str(expert)])
                for message in exchange(comm, [each or None for each in messages]):
                    self._states[name].update(message or {})

    def fetch_replicated(self, comm: Communicator, root: int, newcomers: Sequence[int]) -> None:
        """Gives newcomers the rest of the model, which may have changed since they loaded it."""
        self._has_newcomers = True

        def from_root(message: object) -> Any:
            ranks = range(comm.size)
            sent = [message if comm.rank == root and to in newcomers else None for to in ranks]
            return exchange(comm, sent)[root]

        for tensor in dict.fromkeys(self._layers.replicated_state().values()):
            value = comm.broadcast(tensor.detach(), root)
            state = from_root(self._state_of(tensor)) if self._optimizer else None
            if comm.rank in newcomers:
                # A newcomer serves nobody yet, and a second copy would double its memory.
                tensor.detach().copy_(value)
                self._replicated[tensor] = state
        self._settings = from_root(
            [
                {key: value for key, value in group.items() if not key.startswith("param")}
                for group in self._groups
            ]
        )

    def commit(self) -> None:
        layers, optimizer = self._layers, self._optimizer
        for stack in layers.stacks.values() if self._routes else ():
            guards.invalidate_optimizers(stack.matrices, optimizer)
        if self._has_newcomers:
            guards.invalidate_optimizers(layers.model.parameters(), optimizer)
        for (name, stack), roles in zip(layers.stacks.items(), self._roles.tolist(), strict=True):
            before, arrivals = stack.matrices, self._weights.pop(name)
            stack.hold(self._after.local_experts, arrivals)
            guards.note_arrivals(stack, arrivals)
            self._forget(set(before) - set(stack.matrices))
            for expert in arrivals:
                # An expert that had no replica is treated like the others of its layer.
                role = max(roles) if roles[expert] == _NOT_HELD else roles[expert]
                self._enrol(name, stack, expert, role)
        if optimizer:
            optimizer.state.update({key: each for key, each in self._replicated.items() if each})
            for group, settings in zip(self._groups, self._settings or (), strict=False):
                group.update(settings)
        layers.experts = self._after

    def _state_of(self, parameter: Tensor) -> Mapping[str, Any] | None:
        return self._optimizer.state.get(parameter) if self._optimizer else None

    def _own_roles(self) -> Tensor:
        groups = enumerate(self._groups)
        group_of = {each: index for index, group in groups for each in group["params"]}
        roles = torch.full((len(self._layers.stacks), len(self._after.placement)), _NOT_HELD)
        for row, stack in zip(roles, self._layers.stacks.values(), strict=True):
            for expert, matrix in stack.items():
                trained = matrix.requires_grad
                row[int(expert)] = group_of.get(matrix, _NOT_OPTIMIZED) if trained else _FROZEN
        return roles

    def _forget(self, departed: set[Any]) -> None:
        if not (self._optimizer and departed):
            return
        for parameter in departed:
            self._optimizer.state.pop(parameter, None)
        for group in self._groups:
            stays = [each not in departed for each in group["params"]]
            for key in {"params", "param_names"} & group.keys():
                group[key] = [each for each, kept in zip(group[key], stays, strict=True) if kept]

    def _enrol(self, name: str, stack: Stack, expert: int, role: int) -> None:
        matrix = stack[str(expert)]
        if role == _NOT_HELD:
            role = 0 if stack.trainable else _FROZEN
        matrix.requires_grad_(role != _FROZEN)
        if self._optimizer and role >= 0:
            group = self._groups[role]
            group["params"].append(matrix)
            group.get("param_names", []).append(f"{name}.{expert}")
            if state := self._states[name].get(expert):
                self._optimizer.state[matrix] = state
