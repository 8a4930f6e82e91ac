"""A sum over an 8-bit wire that adds what its rounding has lost to the next step."""

import torch
from torch import Tensor

from closeranks._native import Communicator, hosts

# The most that rounding takes from a value, as a part of the largest in its block.
_ROUNDING = {"e4m3": 16 / 448, "e5m2": 4096 / 57344, "hif8": 0.5 / 15, "int8": 0.5 / 127}
# Gradients that fall by more than this from one step to the next count as a spike.
_SPIKE = 4


class FeedbackSum:
    """all_reduce with `wire=` rounds twice where the caller cannot see it: each host's sum, and
    then the total. This takes the same steps one by one, and sends as much between hosts.

    Its tensors have a row for each block. Building one is a collective.
    """

    def __init__(self, comm: Communicator, wire: str) -> None:
        self._comm = comm
        self._wire = wire
        self._local_ranks = _local_ranks(comm)
        self._host = comm.split(self._local_ranks[0])
        self._alone = comm.split(comm.rank)
        self.communicators = (self._host, self._alone)

    def __call__(self, values: Tensor, residual: Tensor, tensor_ids: Tensor) -> None:
        """Replace `values` by their sum over the ranks. `tensor_ids` says whose each block is.

        A rank keeps in `residual` what was lost from the blocks that it rounds itself.
        """
        comm = self._comm
        pieces = _cut(len(values), comm.size)
        if self._host.size < comm.size:
            for part in self._sum_over_host(values, pieces):
                outgoing = values[part]
                self._add_residual(outgoing, residual[part], tensor_ids[part])
                # A call among one rank rounds exactly as the wire does.
                self._alone.broadcast(outgoing, out=outgoing, wire=self._wire)
                residual[part].sub_(outgoing)
        splits, own = _lengths(pieces), pieces[comm.rank]
        total = comm.reduce_scatter(values, splits=splits, wire=self._wire)
        self._add_residual(total, residual[own], tensor_ids[own])
        comm.all_gather(total, splits=splits, out=values, wire=self._wire)
        residual[own].sub_(values[own])

    def redistribute(self, residual: Tensor) -> None:
        """Send the residuals of moved blocks to the ranks that round them now. A collective."""
        pieces = _cut(len(residual), self._comm.size)
        total = self._comm.reduce_scatter(residual, splits=_lengths(pieces))
        residual.zero_()[pieces[self._comm.rank]] = total

    def _sum_over_host(self, values: Tensor, pieces: list[slice]) -> list[slice]:
        """Leave this rank's share of its host's sum, and return the parts that other hosts own."""
        shares = _cut(len(values), self._host.size)
        share = shares[self._host.rank]
        if self._host.size > 1:
            sums = self._host.reduce_scatter(values, splits=_lengths(shares))
            values.zero_()[share] = sums
        parts: list[slice] = []
        for owner, piece in enumerate(pieces):
            start, stop = max(piece.start, share.start), min(piece.stop, share.stop)
            if start < stop and owner not in self._local_ranks:
                if parts and parts[-1].stop == start:
                    start = parts.pop().start
                parts.append(slice(start, stop))
        return parts

    def _add_residual(self, values: Tensor, residual: Tensor, tensor_ids: Tensor) -> None:
        """Add the residual to values that are about to be rounded, and copy the result back to it.

        The program may have clipped or skipped a spike, so a block's residual is dropped if it is
        far too large to be a rounding error of these values. A block of zeros gives no measure: it
        stays zero, and keeps its residual.
        """
        largest = values.abs().amax(1)
        idle = largest == 0
        # One block's magnitude varies too much from step to step, so its tensor's counts too.
        typical = tensor_ids.bincount(largest) / tensor_ids.bincount((~idle).float())
        limit = torch.maximum(largest, typical[tensor_ids]) * (_SPIKE * _ROUNDING[self._wire])
        fits = residual.abs().amax(1) < limit  # Not if either is NaN.
        waiting = residual[idle]
        residual[idle | ~fits] = 0
        residual.copy_(values.add_(residual))
        residual[idle] = waiting


def _local_ranks(comm: Communicator) -> list[int]:
    """The ranks that share memory with this one, whose values reach it unrounded."""
    labels = hosts(comm)
    return [rank for rank, label in enumerate(labels) if label == labels[comm.rank]]


def _cut(count: int, parts: int) -> list[slice]:
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def _lengths(parts: list[slice]) -> list[int]:
    return [part.stop - part.start for part in parts]
