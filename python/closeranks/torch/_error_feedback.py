"""An average over an 8-bit wire that knows exactly what its rounding has lost."""

from torch import Tensor

from closeranks._native import Communicator, hosts

# On the wire, this many values share a scale, counted from the start of each rank's piece.
_BLOCK = 128


class FeedbackAverage:
    """all_reduce with `wire=` rounds twice where the caller cannot see it: each host's sum, and
    then the total. This takes the same steps one by one, and sends as much between hosts.

    Building one is a collective.
    """

    def __init__(self, comm: Communicator, wire: str) -> None:
        self._comm = comm
        self._wire = wire
        self._neighbours = _neighbours(comm)
        self._host = comm.split(self._neighbours[0])
        self._alone = comm.split(comm.rank)

    def __call__(self, gradients: Tensor, residual: Tensor) -> Tensor:
        """The average of `gradients + residual` over the ranks, in float32.

        Afterwards the ranks' residuals add up to what the result lacks, times the number of ranks.
        """
        comm = self._comm
        values = residual + gradients.float()
        residual.zero_()
        pieces = _cut(len(values), comm.size)
        if self._host.size < comm.size:
            self._round_for_other_hosts(values, pieces, residual)
        splits = _lengths(pieces)
        average = comm.reduce_scatter(values, "avg", splits=splits, wire=self._wire)
        comm.all_gather(average, splits=splits, out=values, wire=self._wire)
        own = pieces[comm.rank]
        residual[own].add_(average.sub_(values[own]), alpha=comm.size)
        return values

    def _round_for_other_hosts(self, values: Tensor, pieces: list[slice], lost: Tensor) -> None:
        """Leave values whose sum over this host passes the wire unchanged."""
        shares = _cut(len(values), self._host.size)
        share = shares[self._host.rank]
        if self._host.size > 1:
            sums = self._host.reduce_scatter(values, splits=_lengths(shares))
            values.zero_()[share] = sums
        for owner, piece in enumerate(pieces):
            part = slice(max(piece.start, share.start), min(piece.stop, share.stop))
            if part.start < part.stop and owner not in self._neighbours:
                outgoing = values[part]
                lost[part] = outgoing
                # A call among one rank rounds exactly as the wire does.
                self._alone.broadcast(outgoing, out=outgoing, wire=self._wire)
                lost[part].sub_(outgoing)


def _neighbours(comm: Communicator) -> list[int]:
    """The ranks that share memory with this one, whose values reach it unrounded."""
    labels = hosts(comm)
    return [rank for rank, label in enumerate(labels) if label == labels[comm.rank]]


def _cut(count: int, parts: int) -> list[slice]:
    """Nearly equal parts, cut between blocks."""
    blocks = -(-count // _BLOCK)
    ends = [min(count, blocks * part // parts * _BLOCK) for part in range(parts + 1)]
    return [slice(ends[part], ends[part + 1]) for part in range(parts)]


def _lengths(parts: list[slice]) -> list[int]:
    return [part.stop - part.start for part in parts]
