"""Times any calls from Python with the timing code of `closeranks bench`."""

import os
from collections.abc import Mapping

from closeranks import Communicator
from closeranks.cli.bench.cases import Case
from closeranks.cli.bench.contenders import Call, Contender
from closeranks.cli.bench.data import Trial
from closeranks.cli.bench.timing import measure


class UncheckedTrial(Trial):
    """For calls whose results the benchmark checks by itself, or that have none."""

    def __init__(self, comm: Communicator, collective: str = "all_reduce") -> None:
        super().__init__(
            Case(collective, "float32", comm.size), comm.rank, comm.size, as_tensors=True
        )

    def expected(self, root: int) -> None:
        return None


def time_in_turn(
    comm: Communicator, calls: Mapping[str, Call], trial: Trial | None = None
) -> dict[str, float]:
    """Median microseconds per call on the slowest rank. `trial` holds the calls' buffers."""

    def contender(name: str) -> Contender:
        return Contender(name, lambda *_: calls[name], os.sched_getaffinity(0))

    seconds = measure(comm, trial or UncheckedTrial(comm), [*map(contender, calls)])
    return {name: 1e6 * each for name, each in zip(calls, seconds, strict=True)}
