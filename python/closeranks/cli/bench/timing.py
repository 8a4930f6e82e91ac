"""Checks and times the contenders of the benchmark. All ranks take every decision alike."""

import itertools
import os
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from closeranks._native import Communicator
from closeranks.cli.bench.contenders import Contender
from closeranks.cli.bench.data import Trial

_ROUNDS = 5
_ROUND_SECONDS = 0.05
_BATCH_SECONDS = 0.002
_MAX_CALLS_PER_SECOND = 128_000


class WrongResult(Exception):
    pass


def measure(
    comm: Communicator,
    trial: Trial,
    contenders: Sequence[Contender],
    batch_seconds: float = _BATCH_SECONDS,
) -> list[float]:
    """Each contender's median seconds per call. They take turns, to meet the same noise."""
    root = comm.size - 1
    expected = trial.expected(root)
    timers = [_Timer(comm, trial, contender) for contender in contenders]
    for timer in timers:
        timer.check(root, expected)
        timer.warm_up(batch_seconds)
    for _, timer in itertools.product(range(_ROUNDS), timers):
        timer.run_round()
    for timer in timers:
        timer.check(root, expected)
    return [statistics.median(timer.samples) for timer in timers]


class _Timer:
    def __init__(self, comm: Communicator, trial: Trial, contender: Contender) -> None:
        self.samples: list[float] = []
        self._comm = comm
        self._trial = trial
        self._contender = contender
        self._call_by_root = [contender.bind(trial, root) for root in range(comm.size)]
        # With a fixed root, a broadcast could run ahead of its receivers.
        self._calls = itertools.cycle(self._call_by_root)
        self._batch_calls = 1
        self._calls_since_reset = 0

    def check(self, root: int, expected: Any) -> None:
        self._take_turn()
        self._call_by_root[root]()
        wrong = expected is not None and not (self._trial.output == expected).all()
        if self._largest(wrong):
            raise WrongResult(f"{self._contender.name} gave a wrong result for {self._trial.case}")

    def warm_up(self, batch_seconds: float) -> None:
        """Doubles the batch until it is long enough to time."""
        self._take_turn()
        most_calls = min(int(_MAX_CALLS_PER_SECOND * batch_seconds), self._trial.calls_per_reset)
        while self._time_batch() < batch_seconds and self._batch_calls < most_calls:
            self._batch_calls = min(2 * self._batch_calls, most_calls)

    def run_round(self) -> None:
        self._take_turn()
        start = time.perf_counter()
        while True:
            self.samples.append(self._time_batch() / self._batch_calls)
            if self._largest(time.perf_counter() - start) >= _ROUND_SECONDS:
                return

    def _take_turn(self) -> None:
        os.sched_setaffinity(0, self._contender.cpus)
        self._reset()

    def _reset(self) -> None:
        self._trial.reset()
        self._calls_since_reset = 0

    def _time_batch(self) -> float:
        """The seconds that the slowest rank takes."""
        if self._calls_since_reset + self._batch_calls > self._trial.calls_per_reset:
            self._reset()
        self._calls_since_reset += self._batch_calls
        batch = list(itertools.islice(self._calls, self._batch_calls))
        # A rank may sleep through the first barrier; all leave the second together.
        self._comm.barrier()
        self._comm.barrier()
        start = time.perf_counter()
        for call in batch:
            call()
        return self._largest(time.perf_counter() - start)

    def _largest(self, value: float) -> float:
        return float(self._comm.all_reduce(np.array([value], np.float64), "max")[0])
