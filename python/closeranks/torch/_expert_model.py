"""Spreads the experts of a transformers model over ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from closeranks import Communicator, Error, Experts
from closeranks.torch._expert_autograd import combine, dispatch

# Other models have modules of the same shape that compute something else.
_KNOWN_MODULES = ("MixtralExperts", "Qwen3MoeExperts")
_MATRICES = ("gate_up_proj", "down_proj")

_Route = tuple[int, int, int]  # an expert, the rank that sends its matrix, and the one that gets it


class _Stack(nn.ParameterDict):
    """One matrix of one layer, for each local expert by its id."""

    def __init__(self, whole: Tensor, local_experts: Iterable[int]) -> None:
        super().__init__()
        # A buffer, so that it follows the model to another dtype.
        self._sample: Tensor
        self.register_buffer("_sample", whole.new_empty(0, *whole.shape[1:]), persistent=False)
        self._trained = whole.requires_grad
        self.hold(local_experts, dict(enumerate(whole.detach())))

    def hold(self, local_experts: Iterable[int], arrivals: Mapping[int, Tensor]) -> None:
        """Experts that stay keep their Parameter, and so their state in an optimizer."""
        before = dict(self.items())
        if before:
            self._trained = any(matrix.requires_grad for matrix in before.values())
        self.clear()
        for expert in local_experts:
            if str(expert) in before:
                self[str(expert)] = before[str(expert)]
            else:
                # A view would keep the other experts' memory alive.
                self[str(expert)] = nn.Parameter(arrivals[expert].clone(), self._trained)

    def conform(self, matrix: Tensor, name: str) -> Tensor:
        if matrix.shape != self._sample.shape[1:]:
            wanted, found = tuple(self._sample.shape[1:]), tuple(matrix.shape)
            raise ValueError(f"load must return the shape {wanted} for {name}, not {found}")
        return matrix.detach().to("cpu", self._sample.dtype)

    def swap(
        self, comm: Communicator, routes: Sequence[_Route], pick: Callable[[Tensor], Tensor]
    ) -> list[tuple[int, Tensor]]:
        """Sends pick(matrix) along `routes`. Returns what came here, by sender, with its expert."""
        outgoing = sorted((to, expert) for expert, sender, to in routes if sender == comm.rank)
        incoming = sorted((sender, expert) for expert, sender, to in routes if to == comm.rank)
        pieces = [pick(self[str(expert)]).detach()[None] for _, expert in outgoing]
        received = comm.all_to_all(
            torch.cat([self._sample.new_empty(self._sample.shape, device="cpu"), *pieces]),
            send_splits=[sum(to == rank for to, _ in outgoing) for rank in range(comm.size)],
            recv_splits=[sum(by == rank for by, _ in incoming) for rank in range(comm.size)],
        )
        return [(expert, matrix) for (_, expert), matrix in zip(incoming, received, strict=True)]


class _LocalExperts(nn.Module):
    """Stands in for a block's `experts`. The router stays as it is."""

    def __init__(self, whole: nn.Module, owner: "ExpertParallel") -> None:
        super().__init__()
        self._owner = owner
        self.act_fn: Callable[[Tensor], Tensor] = whole.act_fn  # type: ignore[assignment]
        self.gate_up_proj, self.down_proj = (
            _Stack(whole.get_parameter(name), owner._experts.local_experts) for name in _MATRICES
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, wire = self._owner._experts, self._owner._wire
        batch = dispatch(
            experts, hidden_states, top_k_index, wire=wire, drop_missing=self._owner._drop_missing
        )
        self._owner.dropped += batch.dropped.numel()
        pieces = torch.split(batch.rows, batch.counts.tolist()) if batch.local_experts else ()
        outputs = [batch.rows[:0]]
        for expert, rows in zip(batch.local_experts, pieces, strict=True):
            # Even on no rows, or autograd could prune this rank's part of a backward collective.
            gate, up = nn.functional.linear(rows, self.gate_up_proj[str(expert)]).chunk(2, -1)
            output = nn.functional.linear(self.act_fn(gate) * up, self.down_proj[str(expert)])
            outputs.append(output.to(rows.dtype))
        return combine(experts, torch.cat(outputs), batch, top_k_weights, wire=wire)


class ExpertParallel:
    """Changes a Mixtral or Qwen3-MoE model of transformers so that it keeps only local experts.

    Each rank then runs the model on inputs of its own, and all run it equally often. One placement
    serves all layers. A newcomer passes one in which no expert has a rank, and calls rebalance().
    `dropped` counts this rank's tokens that lost an expert to `drop_missing`, in each layer.
    The model's state_dict then holds only local experts, which the original class cannot load.
    """

    def __init__(
        self,
        model: nn.Module,
        comm: Communicator,
        *,
        replicas: int | None = None,
        placement: Iterable[Iterable[int]] | None = None,
        wire: str | None = None,
        drop_missing: bool = False,
    ) -> None:
        found = {
            name: module
            for name, module in model.named_modules()
            if type(module).__name__ in _KNOWN_MODULES
        }
        if not found:
            raise ValueError(
                "the model has no Mixtral or Qwen3-MoE experts of transformers 5, or they are "
                "expert-parallel already"
            )
        count = len(next(iter(found.values())).get_parameter(_MATRICES[0]))
        self._experts = Experts(comm, count, replicas=replicas, placement=placement)
        self._model = model
        self._replicas = replicas or max(1, *map(len, self._experts.placement))
        self._wire, self._drop_missing = wire, drop_missing
        self.dropped = 0
        self._stacks: dict[str, _Stack] = {}
        for name in list(found):
            layer = _LocalExperts(found.pop(name), self)
            model.set_submodule(name, layer)
            self._stacks |= {f"{name}.{matrix}": getattr(layer, matrix) for matrix in _MATRICES}

    @property
    def placement(self) -> list[list[int]]:
        """For each expert, the ranks that hold it."""
        return self._experts.placement

    def rebalance(
        self, comm: Communicator, load: Callable[[str, int], Tensor] | None = None
    ) -> list[int]:
        """A collective, after shrink() or grow(). Returns the experts that this rank has taken.

        Their weights come from a replica. If none is left, `load(name, expert)` must return that
        expert's slice of the original model's parameter `name`. After an error nothing has changed.
        """
        self._experts.move_to(comm)
        # It takes over only once the weights are here, so a failure leaves a placement that works.
        placement = self.placement
        experts = Experts(comm, len(placement), replicas=self._replicas, placement=placement)
        holds = torch.tensor([[comm.rank in ranks for ranks in placement]])
        before = [column.nonzero().flatten().tolist() for column in comm.all_gather(holds).T]
        taken = experts.rebalance()

        lost = [expert for expert, ranks in enumerate(before) if not ranks]
        arrivals = self._load(comm, load, lost, taken)
        routes = [
            (expert, holders[to % len(holders)], to)
            for expert, (holders, after) in enumerate(zip(before, experts.placement, strict=True))
            for to in after
            if holders and to not in holders
        ]
        for name, stack in self._stacks.items():
            arrivals[name].update(stack.swap(comm, routes, Tensor.detach))
        for name, stack in self._stacks.items():
            stack.hold(experts.local_experts, arrivals.pop(name))
        self._experts = experts
        return taken

    def _load(
        self,
        comm: Communicator,
        load: Callable[[str, int], Tensor] | None,
        lost: Sequence[int],
        taken: Sequence[int],
    ) -> dict[str, dict[int, Tensor]]:
        loaded: dict[str, dict[int, Tensor]] = {name: {} for name in self._stacks}
        mine = sorted({*lost} & {*taken})
        try:
            for name, stack in self._stacks.items():
                if load is not None:
                    loaded[name] = {each: stack.conform(load(name, each), name) for each in mine}
        except Exception:
            comm.agree(False)
            raise
        if not comm.agree(load is not None or not mine):
            raise Error(
                f"rebalance: no replica is left of experts {lost}, and a rank has no `load` that "
                "works. The communicator still works"
            )
        return loaded

    def sum_gradients(self, comm: Communicator) -> None:
        """A collective, after backward. Gives each parameter the gradient of all ranks' losses.

        A replica has only the gradient of the rows that came to it, so the replicas of an expert
        add theirs up, to equal bits. All other parameters' are summed over all ranks. After an
        error none has changed, but a dead replica's share is lost, so run the step again.
        """
        self._experts.move_to(comm)
        routes = [
            (expert, sender, to)
            for expert, holders in enumerate(self.placement)
            for sender in holders
            for to in holders
            if len(holders) > 1
        ]
        of_experts = {matrix for stack in self._stacks.values() for matrix in stack.values()}
        totals = {
            each: _gradient_of(each) if each in of_experts else comm.all_reduce(_gradient_of(each))
            for each in self._model.parameters()
            if each.requires_grad
        }
        trained = torch.tensor([any(each.requires_grad for each in of_experts)])
        replicas_differ = bool(routes) and bool(comm.all_reduce(trained, "max").item())
        for stack in self._stacks.values() if replicas_differ else ():
            sums: dict[int, Tensor] = {}
            for expert, part in stack.swap(comm, routes, _gradient_of):
                sums[expert] = part.float() + sums.get(expert, 0)
            for expert, total in sums.items():
                if (matrix := stack[str(expert)]) in totals:
                    totals[matrix] = total.to(matrix.dtype)
        for parameter, total in totals.items():
            parameter.grad = total


def _gradient_of(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
