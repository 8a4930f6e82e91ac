"""What Python and torch add to a small call on two ranks. It prints Markdown tables.

`make bench-overhead` builds the C++ program that it compares with.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed import _functional_collectives as functional

from closeranks import Communicator
from closeranks.cli.bench.report import format_number
from closeranks.torch import communicator
from harness.peers import PROGRAMS
from harness.two_ranks import RANKS, above_zero, in_job, print_table, run_another_job, run_as_job

PROGRAM = PROGRAMS / "bench_closeranks"
COUNT = 2
CALLS_PER_BATCH = 100  # A sum in place doubles each time, and must stay finite.
COALESCED = 32


class Case(NamedTuple):
    call: Callable[[], Any]
    output: Any = None  # None if the call returns it
    expected: Any = None  # None if there is nothing to check


class Ready(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class Idle(dist.ProcessGroup):
    """A backend that does nothing, not even make a Work."""

    def __init__(self) -> None:
        super().__init__(HashStore(), dist.get_rank(), RANKS)
        self._ready = Ready()

    def _nothing(self, *args: Any, opts: Any = None) -> Any:
        return self._ready

    def allreduce(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        return self._ready

    broadcast = barrier = all_gather_single = _nothing  # type: ignore[assignment]
    reduce_scatter_single = all_to_all_single = _nothing  # type: ignore[assignment]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=above_zero(int), default=5, help="(default: 5)")
    parser.add_argument("--batches", type=above_zero(int), default=20, help="per round (20)")
    arguments = parser.parse_args()
    if not PROGRAM.exists():
        parser.error(f"{PROGRAM} is missing; `make bench-overhead` makes it")
    return arguments


class Buffers:
    """Small whole numbers, different on each rank, whose sums are exact in bfloat16."""

    def __init__(self, rank: int) -> None:
        self.of_rank = [torch.arange(1.0, COUNT + 1) + COUNT * each for each in range(RANKS)]
        self.own, self.total = self.of_rank[rank], torch.stack(self.of_rank).sum(0)
        self.x, self.narrow = self.own.clone(), self.own.bfloat16()
        self.many = self.own.repeat(COALESCED, 1)

    def refill(self) -> None:
        for buffer in (self.x, self.narrow, self.many):
            buffer.copy_(self.own)


def native_cases(comm: Communicator, data: Buffers) -> dict[str, Case]:
    x, array, narrow, total = data.x, data.x.numpy(), data.narrow, data.total
    return {
        "NumPy, `out=`": Case(lambda: comm.all_reduce(array, out=array), x, total),
        "NumPy, a new array": Case(lambda: comm.all_reduce(array), None, total),
        "torch float32, `out=`": Case(lambda: comm.all_reduce(x, out=x), x, total),
        "torch bfloat16, `out=`": Case(lambda: comm.all_reduce(narrow, out=narrow), narrow, total),
        "torch, a new tensor": Case(lambda: comm.all_reduce(x), None, total),
    }


def torch_cases(group: Any, data: Buffers, rank: int) -> dict[str, Case]:
    x, total = data.x, data.total
    joined, piece, swapped = torch.empty(RANKS * COUNT), torch.empty(1), torch.empty(COUNT)
    return {
        "all_reduce": Case(lambda: dist.all_reduce(x, group=group), x, total),
        "all_gather_single": Case(
            lambda: dist.all_gather_single(joined, x, group), joined, torch.cat(data.of_rank)
        ),
        "reduce_scatter_single": Case(
            lambda: dist.reduce_scatter_single(piece, x, group=group), piece, total[rank, None]
        ),
        "all_to_all_single": Case(
            lambda: dist.all_to_all_single(swapped, x, group=group),
            swapped,
            torch.stack(data.of_rank)[:, rank],
        ),
        "broadcast": Case(lambda: dist.broadcast(x, group=group, group_src=1), x, data.of_rank[1]),
        "barrier": Case(lambda: dist.barrier(group)),
        "all_reduce, async and wait": Case(
            lambda: dist.all_reduce(x, group=group, async_op=True).wait(), x, total
        ),
    }


def compound_cases(group: Any, data: Buffers) -> dict[str, Case]:
    rows, totals = list(data.many), data.total.repeat(COALESCED, 1)
    options = dist.AllreduceCoalescedOptions()
    options.asyncOp = False
    return {
        "functional all_reduce and wait": Case(
            lambda: functional.all_reduce(data.x, "sum", group).wait(), None, data.total
        ),
        f"{COALESCED} calls of all_reduce": Case(
            lambda: [dist.all_reduce(row) for row in rows], data.many, totals
        ),
        f"allreduce_coalesced of {COALESCED}": Case(
            lambda: group.allreduce_coalesced(rows, options), data.many, totals
        ),
    }


def check(name: str, case: Case, data: Buffers) -> None:
    data.refill()
    returned = case.call()
    output = torch.as_tensor(returned if case.output is None else case.output)
    if not torch.equal(output.float(), case.expected):
        sys.exit(f"{name}: wrong result")


def time_batch(comm: Communicator, case: Case, data: Buffers) -> float:
    """Microseconds per call on the slower rank."""
    data.refill()
    call = case.call
    comm.barrier()
    comm.barrier()
    start = time.perf_counter()
    for _ in range(CALLS_PER_BATCH):
        call()
    seconds = np.array(time.perf_counter() - start)
    return 1e6 * float(comm.all_reduce(seconds, "max")) / CALLS_PER_BATCH


def time_program(comm: Communicator) -> float:
    """The same call from C++, in a job of its own, while this job's ranks sleep."""
    microseconds = np.zeros(1)
    if comm.rank == 0:
        flags = ["--buffers", "warm", "--seconds", "0.1"]
        microseconds[0] = float(
            run_another_job([str(PROGRAM), *flags, str(4 * COUNT)]).split(",")[3]
        )
    return float(comm.broadcast(microseconds, 0)[0])


def run_rank(arguments: argparse.Namespace) -> None:
    dist.init_process_group("closeranks")
    comm, world = communicator(), dist.group.WORLD
    data = Buffers(comm.rank)
    native, compound = native_cases(comm, data), compound_cases(world, data)
    through_torch = torch_cases(world, data, comm.rank)
    cases = native | through_torch | compound
    for name, case in cases.items():
        if case.expected is not None:
            check(name, case, data)
    cases |= {f"idle {name}": case for name, case in torch_cases(Idle(), data, comm.rank).items()}

    samples: dict[str, list[float]] = {name: [] for name in ("C++", *cases)}
    for _ in range(arguments.rounds):
        samples["C++"].append(time_program(comm))
        for _ in range(arguments.batches):
            for name, case in cases.items():
                samples[name].append(time_batch(comm, case, data))
    median = {name: statistics.median(times) for name, times in samples.items()}

    def beside(name: str, base: str) -> list[str]:
        ours, theirs = median[name], median[base]
        return [name, format_number(ours), format_number(theirs), f"{ours - theirs:.2f}"]

    unit = f"{4 * COUNT} B, {RANKS} ranks: microseconds per call"
    header = ["`comm.all_reduce` of", "Python", "C++", "More"]
    print_table(f"From Python, {unit}", header, [beside(name, "C++") for name in native])
    header = ["Call", "closeranks", "Idle backend", "More"]
    rows = [beside(name, f"idle {name}") for name in through_torch]
    rows += [[name, format_number(median[name]), "", ""] for name in compound]
    print_table(f"Through torch.distributed, {unit}", header, rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    parsed = parse_arguments()
    run_rank(parsed) if in_job() else run_as_job()
