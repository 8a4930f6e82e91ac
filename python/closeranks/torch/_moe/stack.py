"""The weights of a rank's experts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from closeranks import Communicator

Route = tuple[int, int, int]  # an expert, the rank that sends its matrix, and the one that gets it

_SAMPLES = 64


class Stack(nn.ParameterDict):
    """One matrix or bias of one layer, as a Parameter for each local expert by its id.

    The ids give optimizers and checkpoints names that hold in any placement. The Parameters lie
    side by side in one storage, so that a grouped product can read them without a copy.
    """

    def __init__(self, whole: Tensor, local_experts: Sequence[int]) -> None:
        super().__init__()
        # A buffer, so that it follows the model to another dtype.
        self._empty: Tensor
        empty = whole.new_empty(0, *whole.shape[1:], device="cpu")
        self.register_buffer("_empty", empty, persistent=False)
        self.trainable = whole.requires_grad
        self.hold(local_experts, {each: whole.detach()[each] for each in local_experts})

    @property
    def matrices(self) -> list[nn.Parameter]:
        return list(self._parameters.values())  # type: ignore[arg-type]

    @torch.inference_mode(False)
    def hold(self, local_experts: Iterable[int], arrivals: Mapping[int, Tensor]) -> None:
        """Experts that stay keep their Parameter, and so their state in an optimizer."""
        before = dict(self.items())
        self.clear()
        for expert in local_experts:
            if str(expert) in before:
                self[str(expert)] = before[str(expert)]
            else:
                self[str(expert)] = nn.Parameter(arrivals[expert], self.trainable)
        if list(before) != list(self):
            self._pack()
        self.mark_unchanged()

    @torch.inference_mode(False)
    def adopt(self, stacked: Tensor) -> None:
        """Takes `stacked` as the storage of the experts that the stack holds."""
        for expert, matrix in zip(list(self), stacked.detach(), strict=True):
            self[expert] = nn.Parameter(matrix, self.trainable)
        self.mark_unchanged()

    def stacked(self) -> Tensor:
        """All local experts as one differentiable tensor."""
        if not (matrices := self.matrices):
            return self._empty
        if not _are_adjacent(matrices):
            self._pack()
        if torch.is_grad_enabled():
            result: Tensor = _Stacked.apply(*matrices)
            return result
        return _span(matrices)

    @torch.inference_mode(False)
    def _pack(self) -> None:
        if matrices := self.matrices:
            packed = torch.stack([each.detach() for each in matrices])
            for matrix, piece in zip(matrices, packed, strict=True):
                matrix.data = piece

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Stack":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.stacked()
        return self

    def mark_unchanged(self) -> None:
        self._marks = [(each._version, _sample(each).clone()) for each in self.matrices]

    def has_changed(self) -> bool:
        """The version counts writes in place. The sample shows those through `.data`, too."""
        return any(
            each._version != version or not torch.equal(_sample(each), sample.to(each.dtype))
            for each, (version, sample) in zip(self.matrices, self._marks, strict=True)
            if not (each.is_meta or sample.is_meta)
        )

    def new_whole(self, count: int) -> Tensor:
        return self._empty.new_empty(count, *self._empty.shape[1:])

    def conform(self, matrix: Tensor, name: str) -> Tensor:
        if matrix.shape != self._empty.shape[1:]:
            wanted, found = tuple(self._empty.shape[1:]), tuple(matrix.shape)
            raise ValueError(f"load must return the shape {wanted} for {name}, not {found}")
        return matrix.detach().to("cpu", self._empty.dtype)

    def swap(
        self, comm: Communicator, routes: Sequence[Route], pick: Callable[[Tensor], Tensor]
    ) -> list[tuple[int, Tensor]]:
        """Sends pick(matrix) along `routes`. Returns what came here, by sender, with its expert."""
        outgoing = sorted((to, expert) for expert, sender, to in routes if sender == comm.rank)
        incoming = sorted((sender, expert) for expert, sender, to in routes if to == comm.rank)
        pieces = [pick(self[str(expert)]).detach()[None] for _, expert in outgoing]
        received = comm.all_to_all(
            torch.cat([self._empty, *pieces]),
            send_splits=[sum(to == rank for to, _ in outgoing) for rank in range(comm.size)],
            recv_splits=[sum(by == rank for by, _ in incoming) for rank in range(comm.size)],
        )
        return [(expert, matrix) for (_, expert), matrix in zip(incoming, received, strict=True)]


def _sample(matrix: Tensor) -> Tensor:
    return matrix.detach().flatten()[:: matrix.numel() // _SAMPLES + 1]


def _are_adjacent(matrices: Sequence[Tensor]) -> bool:
    first = matrices[0]
    start, size = first.data_ptr(), first.nbytes
    room = first.untyped_storage().nbytes() - first.storage_offset() * first.itemsize
    return bool(
        first.is_contiguous()
        and room >= len(matrices) * size
        and all(each.data_ptr() == start + index * size for index, each in enumerate(matrices))
    )


def _span(matrices: Sequence[Tensor]) -> Tensor:
    first = matrices[0].detach()
    return first.as_strided((len(matrices), *first.shape), (first.numel(), *first.stride()))


class _Stacked(torch.autograd.Function):
    """torch.stack, for tensors that are adjacent already."""

    @staticmethod
    def forward(_context: Any, *matrices: Tensor) -> Tensor:
        return _span(matrices)

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.unbind()
