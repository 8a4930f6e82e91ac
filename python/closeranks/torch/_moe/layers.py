"""The converted layers of one model: their forward pass, and generate."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from closeranks import Experts, _native
from closeranks.torch._moe import autograd, guards
from closeranks.torch._moe.compute import run_experts
from closeranks.torch._moe.layout import DTYPES, stacked_names
from closeranks.torch._moe.stack import Stack


class Layers:
    """Replaces the weights and the forward of each experts module. The routers stay as they are."""

    def __init__(
        self,
        model: nn.Module,
        modules: dict[str, Any],
        experts: Experts,
        wire: str | None,
        drop_missing: bool,
    ) -> None:
        self.model, self.experts, self.dropped = model, experts, 0
        self.stacks: dict[str, Stack] = {}
        self._wire, self._drop_missing = wire, drop_missing
        self._modules = list(modules.items())
        self._generating = self._in_collectives = False
        for index, (path, module) in enumerate(self._modules):
            for name in stacked_names(module):
                whole = getattr(module, name)
                stack = self.stacks[f"{path}.{name}"] = Stack(whole, experts.local_experts)
                delattr(module, name)
                module.add_module(name, stack)
                guards.watch(stack, whole)
            module.forward = functools.partial(self._forward, index)
        for owner in model.modules():
            if hasattr(type(owner), "generate") and guards.stacks_of(owner):
                generate: Any = owner.generate
                wrapper = functools.partial(self._generate, generate)
                vars(owner)["generate"] = functools.update_wrapper(wrapper, generate)
        guards.refuse_stock_save(model)

    def replicated_state(self) -> dict[str, Tensor]:
        """The part of the model's state_dict that every rank holds."""
        state = {
            name: tensor
            for name, tensor in self.model.state_dict(keep_vars=True).items()
            if name.rpartition(".")[0] not in self.stacks
        }
        for name, tensor in state.items():
            if hasattr(tensor, "device_mesh"):
                raise TypeError(f"ExpertParallel needs {name} whole on each rank, not as a DTensor")
        return state

    def _forward(
        self, index: int, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        guards.refuse_earlier_ddp()
        if self._generating:
            self._serve_until(index, top_k_index.size(-1), DTYPES.index(hidden_states.dtype))
        return self._run(index, hidden_states, top_k_index, top_k_weights)

    def _run(self, index: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        path, module = self._modules[index]
        # Ranks whose inputs take them to different layers must not serve each other's rows.
        experts = _native.experts_with_context(self.experts, f"the call of {path}")
        # The plain calls save a decode step the cost of autograd's.
        calls: Any = autograd if torch.is_grad_enabled() else Experts
        self._in_collectives = True
        batch = calls.dispatch(experts, x, ids, wire=self._wire, drop_missing=self._drop_missing)
        if self._drop_missing:
            self.dropped += batch.dropped.numel()
        outputs = run_experts(module, batch.rows, batch.counts, batch.local_experts)
        result: Tensor = calls.combine(experts, outputs, batch, weights, wire=self._wire)
        self._in_collectives = False
        return result

    def _generate(self, generate: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Returns when all ranks have finished, and serves their tokens until then."""
        if self._generating:
            return generate(*arguments, **options)
        finished = len(self._modules)
        self._generating, self._in_collectives = True, False
        try:
            try:
                result = generate(*arguments, **options)
            except Exception:
                # The other ranks know nothing of an error outside the collectives, and go on.
                if not self._in_collectives:
                    self._serve_until(finished)
                raise
            self._serve_until(finished)
            return result
        finally:
            self._generating = False

    @torch.no_grad()
    def _serve_until(self, index: int, top_k: int = 0, dtype: int = 0) -> None:
        """Runs other ranks' layers with no tokens, until no rank is before layer `index`."""
        comm = _native.with_context(_native.communicator_of(self.experts), "a step of generate")
        wanted = np.array([index << 40 | top_k << 8 | dtype])
        while True:
            self._in_collectives = True
            earliest = int(comm.all_reduce(wanted, "min")[0])
            if earliest >> 40 == index:
                return
            module = self._modules[earliest >> 40][1]
            hidden = module.down_proj.new_whole(0).size(2 if module.is_transposed else 1)
            x = torch.empty(0, hidden, dtype=DTYPES[earliest & 0xFF])
            ids = torch.empty(0, earliest >> 8 & 0xFFFFFFFF, dtype=torch.int64)
            self._run(earliest >> 40, x, ids, ids.float())
