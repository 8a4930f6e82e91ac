"""One rank of the doctor's self-test. It prints nothing unless something is wrong."""

import os
import sys
from collections.abc import Sequence

import closeranks

_SECONDS_TO_WAIT = 40
# One size rides with the check of the arguments, and the other takes several steps.
_COUNTS = (3, 300_000)


def _check_collectives(comm: closeranks.Communicator) -> None:
    import numpy as np  # here, so that a broken NumPy is reported like any other failure

    for count in _COUNTS:
        inputs = [np.arange(count) * (member + 2) + member for member in comm.members]
        own = inputs[comm.rank]
        for name, result, expected in (
            ("all_reduce", comm.all_reduce(own), np.sum(inputs, axis=0)),
            ("all_gather", comm.all_gather(own), np.concatenate(inputs)),
            ("broadcast", comm.broadcast(own, root=0), inputs[0]),
        ):
            if not np.array_equal(result, expected):
                raise RuntimeError(f"{name} of {count} elements gave a wrong result")


def _lost_members(comm: closeranks.Communicator) -> Sequence[int]:
    try:
        comm.barrier()
    except closeranks.RankFailure as failure:
        return failure.members
    return []


def _test() -> None:
    comm = closeranks.init(timeout=_SECONDS_TO_WAIT, elastic=True)
    _check_collectives(comm)
    last = comm.size - 1
    if comm.rank == last:
        os._exit(0)
    if (lost := _lost_members(comm)) != [last]:
        raise RuntimeError(f"rank {last} has exited, but the ranks reported lost are {lost}")
    _check_collectives(comm.shrink())


if __name__ == "__main__":
    try:
        _test()
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        os.write(1, os.fsencode(f"rank {os.environ['RANK']}: {reason}\n"))
        sys.exit(1)
