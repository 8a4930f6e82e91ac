"""The experts' contenders. Each checks its result once and returns the call to time.

The check has experts that scale their rows, so it sees where a row went. The timed call has none.
"""

import ctypes
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import closeranks as cr
from closeranks.cli.bench.contenders import Call


class Case(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    experts: int

    @classmethod
    def random(cls, rank: int, tokens: int, top_k: int, experts: int, hidden: int) -> "Case":
        torch.manual_seed(rank)
        scores, ids = torch.randn(tokens, experts).topk(top_k)
        return cls(torch.randn(tokens, hidden).bfloat16(), ids, scores.softmax(1), experts)

    def check(self, result: Tensor) -> None:
        expected = self.x * (self.weights * _scale_of(self.ids)).sum(1, keepdim=True)
        torch.testing.assert_close(result.float(), expected, rtol=0.03, atol=1e-6)


def _scale_of(experts: Tensor) -> Tensor:
    return 1.0 + experts % 7


def _apply_experts(rows: Tensor, experts: Tensor, counts: Tensor) -> Tensor:
    return (rows * _scale_of(experts.repeat_interleave(counts))[:, None]).to(rows.dtype)


def with_experts(case: Case, comm: cr.Communicator) -> Call:
    experts = cr.Experts(comm, case.experts)
    batch = experts.dispatch(case.x, case.ids)
    outputs = _apply_experts(batch.rows, torch.tensor(batch.local_experts), batch.counts)
    case.check(experts.combine(outputs, batch, case.weights))

    def call() -> object:
        batch = experts.dispatch(case.x, case.ids)
        return experts.combine(batch.rows, batch, case.weights)

    return call


def with_torch(case: Case, group: dist.ProcessGroup | None) -> Call:
    """It is spared the second sort, which would group the rows by expert as closeranks does."""
    ranks, weights = dist.get_world_size(), case.weights.flatten().to(case.x.dtype)
    local_experts = torch.arange(case.experts).view(ranks, -1)[dist.get_rank()]

    def call(with_experts: bool = False) -> Tensor:
        order = case.ids.flatten().argsort(stable=True)
        tokens = order // case.ids.size(1)
        counts = case.ids.flatten().bincount(minlength=case.experts)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        sends, receives = (each.view(ranks, -1).sum(1).tolist() for each in (counts, arriving))
        sent = case.x.index_select(0, tokens)
        rows = sent.new_empty(sum(receives), sent.size(1))
        dist.all_to_all_single(rows, sent, receives, sends, group)
        if with_experts:
            rows = _apply_experts(rows, local_experts.repeat(ranks), arriving)
        dist.all_to_all_single(sent, rows, sends, receives, group)
        return torch.zeros_like(case.x).index_add_(0, tokens, sent.mul_(weights[order, None]))

    case.check(call(with_experts=True))
    return call


def copying_twice(case: Case) -> Call:
    """A row for each choice, from one buffer to a second and on to a third, by memmove."""
    first = case.x.repeat(case.ids.size(1), 1)
    second, third = torch.zeros_like(first), torch.zeros_like(first)

    def call() -> None:
        ctypes.memmove(second.data_ptr(), first.data_ptr(), first.nbytes)
        ctypes.memmove(third.data_ptr(), second.data_ptr(), first.nbytes)

    call()
    torch.testing.assert_close(third, first, rtol=0, atol=0)
    return call


class OpenMpi:
    """Its default error handler ends the job, so there is no status to check."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        self._library.MPI_Init(None, None)

    def finalize(self) -> None:
        self._library.MPI_Finalize()

    def there_and_back(self, case: Case, comm: cr.Communicator) -> Call:
        """Rows that are sorted already, with counts that are known, and no sum at the end."""
        holders, order = (case.ids.flatten() * comm.size // case.experts).sort()
        sends = holders.bincount(minlength=comm.size)
        sent = case.x[order // case.ids.size(1)]
        receives = comm.all_to_all(sends)
        rows, back = sent.new_zeros(int(receives.sum()), sent.size(1)), torch.zeros_like(sent)
        byte, world = (
            ctypes.byref(ctypes.c_char.in_dll(self._library, f"ompi_mpi_{name}"))
            for name in ("byte", "comm_world")
        )

        def describe(matrix: Tensor, counts: Tensor) -> tuple[object, ...]:
            sizes, ints = counts * sent[0].nbytes, ctypes.c_int * comm.size
            starts = sizes.cumsum(0) - sizes
            data = ctypes.c_void_p(matrix.data_ptr())
            return data, ints(*sizes.tolist()), ints(*starts.tolist()), byte

        there = (*describe(sent, sends), *describe(rows, receives), world)
        home = (*describe(rows, receives), *describe(back, sends), world)

        def call() -> tuple[Tensor, ...]:
            self._library.MPI_Alltoallv(*there)
            self._library.MPI_Alltoallv(*home)
            return sent, rows, back  # MPI has only their addresses, and this keeps them alive.

        call()
        torch.testing.assert_close(back, sent, rtol=0, atol=0)
        return call
