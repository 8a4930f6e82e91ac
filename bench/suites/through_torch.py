"""Times closeranks under torch on two ranks. The contenders take turns in the same processes."""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from closeranks.cli.bench.contenders import Call, bind_torch
from closeranks.cli.bench.data import Trial
from closeranks.cli.bench.report import format_number
from closeranks.torch import communicator
from harness.programs import COLLECTIVES
from harness.tables import markdown_table
from harness.torch_job import RANKS, Commands, backends
from harness.training import TRAINING_DEFAULTS, WRAPPERS, time_training
from harness.turns import UncheckedTrial, time_in_turn

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PROMPT = "Alan Turing theorized that computers would one day become"


def print_table(header: Sequence[str], rows: dict[str, Sequence[float]]) -> None:
    if dist.get_rank() == 0:
        cells = [[name, *map(format_number, figures)] for name, figures in rows.items()]
        print(f"\n{markdown_table([header, *cells])}", flush=True)


def overhead(_: argparse.Namespace) -> None:
    """what Python and torch add to a call of 8 bytes"""
    comm, fake = communicator(), dist.new_group(backend="fake")
    trial = UncheckedTrial(comm)
    x, array = trial.input, trial.input.numpy()
    calls: dict[str, Call] = {
        "NumPy, out=": lambda: comm.all_reduce(array, out=array),
        "NumPy, a new array": lambda: comm.all_reduce(array),
        "torch, out=": lambda: comm.all_reduce(x, out=x),
        "torch, a new tensor": lambda: comm.all_reduce(x),
    }
    for name, call in calls.items():
        trial.reset()
        if not torch.equal(torch.as_tensor(call()), Trial.expected(trial, 0)):
            sys.exit(f"{name}: wrong result")
    times = time_in_turn(comm, calls, trial)
    print_table(["comm.all_reduce", "µs"], {name: [each] for name, each in times.items()})

    rows: dict[str, Sequence[float]] = {}
    for collective in COLLECTIVES:
        trial = UncheckedTrial(comm, collective)
        ours, theirs = (bind_torch(group, trial, 0) for group in (dist.group.WORLD, fake))
        trial.reset()
        ours()
        if not torch.equal(trial.output, Trial.expected(trial, 0)):
            sys.exit(f"{collective}: wrong result")
        rows[collective] = [*time_in_turn(comm, {"ours": ours, "fake": theirs}, trial).values()]
    print_table(["torch.distributed, µs", "closeranks", "fake backend"], rows)

    group: Any = dist.group.WORLD
    zeros, options = list(torch.zeros(32, 2)), dist.AllreduceCoalescedOptions()
    options.asyncOp = False
    calls = {
        "32 calls": lambda: [dist.all_reduce(each) for each in zeros],
        "32 coalesced": lambda: group.allreduce_coalesced(zeros, options),
    }
    times = time_in_turn(comm, calls)
    print_table(["dist.all_reduce", "µs"], {name: [each] for name, each in times.items()})


def decode(arguments: argparse.Namespace) -> None:
    """the share of GPT-2's decode step that is spent communicating"""
    sys.path.append(str(EXAMPLES))
    from sharded_gpt2 import ShardedGpt2
    from transformers import AutoTokenizer, GPT2LMHeadModel

    def timed(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        collective(*args, **kwargs)
        calls.append(time.perf_counter() - start)

    calls: list[float] = []
    for name in ("all_reduce", "all_gather"):
        setattr(dist, name, functools.partial(timed, getattr(dist, name)))
    prompt = AutoTokenizer.from_pretrained(arguments.model).encode(PROMPT)
    model = GPT2LMHeadModel.from_pretrained(arguments.model, dtype=torch.float32)
    shard = ShardedGpt2(model, dist.get_rank(), RANKS)
    expected = list(shard.generate(prompt, arguments.tokens + 1))
    groups = backends()
    steps: dict[str, list[list[float]]] = {name: [] for name in groups}
    for name in [*groups] * arguments.rounds:
        tokens = shard.generate(prompt, len(expected), groups[name])
        for index, token in enumerate(expected):
            calls.clear()
            start = time.perf_counter()
            if next(tokens) != token:
                sys.exit(f"{name} generated other tokens")
            if index > 0:  # The first step reads the prompt.
                steps[name].append([time.perf_counter() - start, *calls])
    rows: dict[str, Sequence[float]] = {}
    for name, records in steps.items():
        by_rank = 1e3 * communicator().all_gather(np.array([records]))
        # The rank that came last waited for nobody, so the shorter time is a call's own cost.
        whole, cost = by_rank[:, :, 0].mean(0), by_rank[:, :, 1:].min(0).sum(1)
        waiting = by_rank[:, :, 1:].mean(0).sum(1) - cost
        rows[name] = [np.median(each) for each in (whole, cost, waiting, 100 * cost / whole)]
    print_table(["decode, ms", "step", "communicating", "waiting", "% communicating"], rows)


def training(arguments: argparse.Namespace) -> None:
    """steps of DDP and FSDP2, beside the computation alone"""
    groups = backends() | {"no communication": None}
    rows = {wrapper: time_training(arguments, wrapper, groups) for wrapper in WRAPPERS}
    print_table(
        ["training step, ms", *groups], {name: [*row.values()] for name, row in rows.items()}
    )


if __name__ == "__main__":
    commands = Commands(__doc__)
    commands.add(overhead)
    commands.add(decode, tokens=24, rounds=3).add_argument(
        "--model", default="openai-community/gpt2"
    )
    commands.add(training, **TRAINING_DEFAULTS)
    commands.run()
