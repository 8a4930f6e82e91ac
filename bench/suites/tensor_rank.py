"""One rank of the all_reduce on torch tensors that tensors.py starts.

Rank 0 prints a line of JSON: each side's times, and why a side has none.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import closeranks
from closeranks.cli.bench.cases import Case
from closeranks.cli.bench.data import Trial
from harness import deepspeed_op

DTYPES = ("bfloat16", "float32")
BATCH_SECONDS = 2e-3
MIN_TURNS = 5
BLOCK = 1024


class Side(NamedTuple):
    name: str
    dtype: str
    bind: Callable[[Any], Callable[[], object]]  # to a tensor, which it sums in place
    cpus: Collection[int]


class Timer:
    """What loop.cpp's Measurement does."""

    def __init__(self, comm: closeranks.Communicator, side: Side, trial: Trial) -> None:
        self.comm, self.side, self.trial = comm, side, trial
        self.call = side.bind(trial.input)
        self.calls = 1
        self.batches: list[float] = []
        self.single_calls: list[float] = []

    def check(self, expected: Any) -> None:
        os.sched_setaffinity(0, self.side.cpus)
        self.trial.reset()
        self.first_inputs = self.trial.input[:BLOCK].clone()
        self.call()
        if largest(self.comm, not torch.equal(self.trial.output, expected)):
            sys.exit(f"error: {self.side.name} gave a wrong result for {self.trial.case}")

    def warm_up(self, fresh: bool) -> None:
        # A turn is one untimed call and up to two batches.
        most = (self.trial.calls_per_reset - 1) // 2
        self.calls = 1
        while self._time_each(fresh) < BATCH_SECONDS and self.calls < most:
            self.calls = min(2 * self.calls, most)
        self.batches, self.single_calls = [], []

    def take_turn(self, fresh: bool) -> None:
        seconds = self._time_each(fresh)
        if not fresh and self.calls > 1:
            call, batch = self.call, range(self.calls)
            start = time.perf_counter()
            for _ in batch:
                call()
            seconds = largest(self.comm, time.perf_counter() - start)
        self.batches.append(seconds / self.calls)

    def row(self, buffers: str) -> list[object]:
        p99 = float(np.quantile(self.single_calls, 0.99, method="inverted_cdf"))
        microseconds = statistics.median(self.batches) * 1e6, largest(self.comm, p99) * 1e6
        return [self.side.name, self.side.dtype, buffers, self.trial.input.nbytes, *microseconds]

    def _rewrite(self) -> None:
        whole = len(self.trial.input) // BLOCK * BLOCK
        if whole:
            self.trial.input[:whole].view(-1, BLOCK).copy_(self.first_inputs)
        self.trial.input[whole:] = self.first_inputs[: len(self.trial.input) - whole]

    def _time_each(self, fresh: bool) -> float:
        os.sched_setaffinity(0, self.side.cpus)
        self._rewrite()
        self.comm.barrier()
        self.call()  # The other sides have had the caches since its last.
        call, times = self.call, []
        for _ in range(self.calls):
            if fresh:
                self._rewrite()
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        self.single_calls += times
        return largest(self.comm, sum(times))


def largest(comm: closeranks.Communicator, value: float) -> float:
    return float(comm.all_reduce(np.array([value], np.float64), "max")[0])


def shared_memory_sides(comm: closeranks.Communicator, deepspeed: Sequence[str]) -> list[Side]:
    """`deepspeed` has the types that DeepSpeed can take."""
    cpus = os.sched_getaffinity(0)
    sides = [
        Side("closeranks", dtype, lambda x: functools.partial(comm.all_reduce, x, out=x), cpus)
        for dtype in DTYPES
    ]
    sides.append(Side("closeranks backend", "bfloat16", through(dist.group.WORLD), cpus))
    for dtype in deepspeed:
        op = torch.ops.deepspeed.inference_all_reduce_.default
        sides.append(Side("DeepSpeed", dtype, functools.partial(functools.partial, op), cpus))
    return sides


def gloo_sides(all_cpus: Collection[int]) -> list[Side]:
    sides = []
    for name, cpus in (("Gloo, unpinned", all_cpus), ("Gloo, pinned", os.sched_getaffinity(0))):
        os.sched_setaffinity(0, cpus)  # the group's threads inherit it
        sides.append(Side(name, "bfloat16", through(dist.new_group(backend="gloo")), cpus))
    return sides


def through(group: Any) -> Callable[[Any], Callable[[], object]]:
    return lambda x: functools.partial(dist.all_reduce, x, group=group)


def measure(
    comm: closeranks.Communicator, timers: Sequence[Timer], fresh: bool, seconds: float
) -> None:
    """The sides take turns batch by batch, so that all meet the same state of the machine."""
    for timer in timers:
        timer.warm_up(fresh)
    end = time.perf_counter() + seconds * len(timers)
    while len(timers[0].batches) < MIN_TURNS or largest(comm, time.perf_counter() - end) < 0:
        for timer in timers:
            timer.take_turn(fresh)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepspeed", action="store_true")
    parser.add_argument("--seconds", type=float, required=True)
    for flag, kind in (("--buffers", str), ("--sizes", int), ("--cpus", int)):
        parser.add_argument(flag, type=kind, nargs="+", required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    comm = closeranks.init()
    dist.init_process_group("closeranks")
    unfit = deepspeed_op.start(comm) if arguments.deepspeed else {}
    fit = [dtype for dtype in DTYPES if arguments.deepspeed and dtype not in unfit]
    # Gloo sleeps, and so lets a virtual machine's CPUs move. It takes its turns apart.
    heats = shared_memory_sides(comm, fit), gloo_sides(arguments.cpus)
    rows = []
    for size in arguments.sizes:
        cases = (Case("all_reduce", name, size // getattr(torch, name).itemsize) for name in DTYPES)
        trials = {case.dtype: Trial(case, comm.rank, comm.size, as_tensors=True) for case in cases}
        expected = {dtype: trial.expected(0) for dtype, trial in trials.items()}
        for sides in heats:
            timers = [Timer(comm, side, trials[side.dtype]) for side in sides]
            for timer in timers:
                timer.check(expected[timer.side.dtype])
            for buffers in arguments.buffers:
                measure(comm, timers, buffers == "fresh", arguments.seconds)
                rows += [timer.row(buffers) for timer in timers]
            for timer in timers:
                timer.check(expected[timer.side.dtype])
    if comm.rank == 0:
        print(json.dumps({"rows": rows, "deepspeed_unfit": unfit}))
    comm.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
