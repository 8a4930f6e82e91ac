"""Spreads the experts of a transformers model over ranks."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from closeranks import Communicator, Error, Experts, _native
from closeranks.torch._messages import exchange, run_together
from closeranks.torch._moe import gradients
from closeranks.torch._moe.layers import Layers
from closeranks.torch._moe.layout import find_experts, stacked_parameters, to_dtype
from closeranks.torch._moe.rebalancing import Move, Weights

if TYPE_CHECKING:
    from closeranks.torch._moe.loading import Checkpoint


class ExpertParallel:
    """Changes a mixture-of-experts model of transformers so that it keeps only local experts.

    Each rank then runs the model on inputs of its own, and all call it, or generate, equally often.
    One placement serves all layers. A newcomer passes one in which no expert has a rank, and calls
    rebalance(). The model's state_dict holds each local expert under a name of its own.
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
        modules = find_experts(model)
        count = len(next(iter(stacked_parameters(modules).values())))
        experts = Experts(comm, count, replicas=replicas, placement=placement)
        _native.check_wire(wire)
        self._layers = Layers(model, modules, experts, wire, drop_missing)
        self._replicas = replicas or max(1, *map(len, experts.placement))
        self._is_newcomer = not any(experts.placement)
        # Where lost experts can be read from, unless they have been trained since.
        self._checkpoint: Checkpoint | None = None
        self._trained = self._saved = False

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        comm: Communicator,
        *,
        dtype: torch.dtype | str | None = None,
        replicas: int | None = None,
        placement: Iterable[Iterable[int]] | None = None,
        wire: str | None = None,
        drop_missing: bool = False,
    ) -> "ExpertParallel":
        """Loads a model of the hub or a folder, and of its experts reads only this rank's.

        `dtype` is by default the checkpoint's. This is no collective.
        """
        from closeranks.torch._moe.loading import Checkpoint, build_skeleton, read_config

        name, dtype = os.path.expanduser(name_or_folder), to_dtype(dtype)
        options: dict[str, Any] = {"replicas": replicas, "wire": wire, "drop_missing": drop_missing}
        kind, config = read_config(name)
        # A trial on the meta device refuses a model or an option before the download.
        trial = cls(
            build_skeleton(kind, config, torch.float32), comm, placement=placement, **options
        )
        checkpoint = Checkpoint.find(name, kind, config, dtype)
        self = cls(checkpoint.load_without_experts(), comm, placement=trial.placement, **options)
        if local_experts := self._layers.experts.local_experts:
            for stack, stacked in checkpoint.load_experts(local_experts).items():
                self._layers.stacks[stack].adopt(stacked)
        self._checkpoint = checkpoint
        return self

    @property
    def model(self) -> Any:
        return self._layers.model

    @property
    def placement(self) -> list[list[int]]:
        """For each expert, the ranks that hold it."""
        return self._layers.experts.placement

    @property
    def dropped(self) -> int:
        """Counts this rank's tokens that lost an expert to `drop_missing`, in each layer."""
        return self._layers.dropped

    @dropped.setter
    def dropped(self, count: int) -> None:
        self._layers.dropped = count

    def sum_gradients(self, comm: Communicator) -> None:
        """A collective, after a step's last backward. Gives each parameter all ranks' gradient.

        A replica has only the gradient of the rows that came to it, so the replicas of an expert
        add theirs up, to equal bits. All other parameters' are summed over all ranks. After an
        error none has changed, but a dead replica's share is lost, so run the step again.
        """
        self._layers.experts.move_to(comm)
        # A rank may die right after its step, and be the only one whose experts have changed.
        self._trained |= gradients.sum_gradients(self._layers, comm)

    def clip_grad_norm_(self, comm: Communicator, max_norm: float) -> Tensor:
        """A collective, after sum_gradients. Returns the 2-norm of the whole model's gradient."""
        self._layers.experts.move_to(comm)
        return gradients.clip_grad_norm(self._layers, comm, float(max_norm))

    def save_pretrained(self, folder: str | os.PathLike[str], comm: Communicator) -> None:
        """A collective. Rank 0 writes a checkpoint that plain transformers can load.

        If the call is cut off, `folder` holds either the earlier checkpoint or the new one.
        """
        from closeranks.torch._moe.saving import save

        self._layers.experts.move_to(comm)
        trained = not comm.agree(not self._has_trained())
        saved = save(self._layers, folder, comm)
        # Other hosts may not see rank 0's folder, so a checkpoint that is still good is kept.
        if not comm.agree(not trained and self._checkpoint and self._checkpoint.is_unchanged()):
            self._checkpoint, self._saved, self._trained = saved, True, False
            for stack in self._layers.stacks.values():
                stack.mark_unchanged()

    def rebalance(
        self,
        comm: Communicator,
        load: Callable[[str, int], Tensor] | None = None,
        *,
        optimizer: Optimizer | None = None,
    ) -> list[int]:
        """A collective, after shrink() or grow(). Returns the experts that this rank has taken.

        Their weights come from a replica. If none is left they come from `load(name, expert)`,
        which returns that expert's slice of the original model's parameter `name`, or else from
        the checkpoint, unless the experts have been trained since it was loaded or saved.
        `optimizer` gets the new parameters with their state. After an error no expert has moved.
        """
        layers = self._layers
        layers.experts.move_to(comm)
        placement = self.placement
        flags = [self._is_newcomer, self._has_trained(), *(comm.rank in x for x in placement)]
        given = f"{len(optimizer.param_groups)} optimizer groups" if optimizer else "no optimizer"
        checked = _native.with_context(comm, f"the call of rebalance with {given}")
        newcomers, trained, *before = (
            column.nonzero().flatten().tolist()
            for column in checked.all_gather(torch.tensor([flags])).T
        )
        self._trained = bool(trained)
        # It takes over only once the weights are here, so a failure leaves a placement that works.
        after = Experts(comm, len(placement), replicas=self._replicas, placement=placement)
        taken = after.rebalance()

        move = Move(layers, after, optimizer)
        if 0 < len(newcomers) < comm.size:
            root = min(set(range(comm.size)) - set(newcomers))
            self._share_checkpoint(comm, root)
            move.fetch_replicated(comm, root, newcomers)
        lost = [expert for expert, holders in enumerate(before) if not holders]
        routes = [
            (expert, holders[to % len(holders)], to)
            for expert, (holders, ranks) in enumerate(zip(before, after.placement, strict=True))
            for to in ranks
            if holders and to not in holders
        ]
        move.fetch(comm, routes, self._load(comm, load, lost, sorted({*lost} & {*taken})))
        move.commit()
        self._is_newcomer = False
        if load and lost:
            self._trained = True  # Its values need not be the checkpoint's.
        return taken

    def _has_trained(self) -> bool:
        return self._trained or any(each.has_changed() for each in self._layers.stacks.values())

    def _share_checkpoint(self, comm: Communicator, root: int) -> None:
        """A newcomer may have loaded a checkpoint that is older than the others' last save."""
        files = list(self._checkpoint.files) if self._checkpoint and self._saved else None
        files = exchange(comm, [files if comm.rank == root else None] * comm.size)[root]
        if files and self._is_newcomer:
            from closeranks.torch._moe.loading import Checkpoint

            self._checkpoint, self._saved = Checkpoint.saved_from(self.model, files), True

    def _load(
        self,
        comm: Communicator,
        load: Callable[[str, int], Tensor] | None,
        lost: Sequence[int],
        mine: Sequence[int],
    ) -> Weights:
        stacks = self._layers.stacks
        weights: Weights = {name: {} for name in stacks}
        if not comm.agree(load or not mine or (self._checkpoint and not self._trained)):
            why = "a rank has no checkpoint to read them from"
            if self._trained:
                why = "the model's experts have been trained or changed since their checkpoint"
            raise Error(
                f"rebalance: no replica is left of experts {lost}, and {why}. Pass `load`, or "
                "start again from a checkpoint. The communicator still works"
            )

        def read() -> None:
            stored = self._checkpoint.load_experts(mine) if self._checkpoint and not load else {}
            for name, stack in stacks.items():
                matrices = [load(name, each) for each in mine] if load else stored.pop(name)
                for expert, matrix in zip(mine, matrices, strict=True):
                    weights[name][expert] = stack.conform(matrix, name)

        run_together(comm, f"rebalance: loading experts {lost}", read if mine else lambda: None)
        return weights
