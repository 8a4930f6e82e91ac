"""The torch jobs of `make bench`. Each prints its times as JSON."""

import argparse
import functools
import json
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from closeranks.cli.bench.cases import Case
from closeranks.cli.bench.contenders import Call, Contender, bind_torch
from closeranks.cli.bench.data import Trial
from closeranks.cli.bench.timing import measure
from closeranks.torch import communicator
from harness import deepspeed_op
from harness.flags import add_sizes
from harness.torch_job import ALL_CPUS, RANKS, Commands, backends
from harness.training import TRAINING_DEFAULTS, WRAPPERS, time_training
from harness.turns import time_in_turn

# A batch must span many time slices and a quota's period, or the median would leave the stalls out.
LONG_BATCH_SECONDS = 0.1
SMALL_CALL_BYTES = 2048


def report(**fields: Any) -> None:
    if dist.get_rank() == 0:
        print(json.dumps(fields))


def deepspeed(arguments: argparse.Namespace) -> None:
    """all_reduce beside DeepSpeed's"""
    comm = communicator()
    unfit = deepspeed_op.start(comm)
    times: dict[str, list[float]] = {}
    for size in arguments.sizes:
        for dtype in ("bfloat16", "float32"):
            case = Case("all_reduce", dtype, size // getattr(torch, dtype).itemsize)
            trial = Trial(case, comm.rank, RANKS, as_tensors=True)
            x = trial.input
            calls: dict[str, Call] = {"closeranks": functools.partial(comm.all_reduce, x, out=x)}
            if dtype not in unfit:
                operator = torch.ops.deepspeed.inference_all_reduce_.default
                calls["DeepSpeed"] = functools.partial(operator, x)
            for name, each in time_in_turn(comm, calls, trial).items():
                times.setdefault(f"{name}, {dtype}", []).append(each)
    report(times=times, unfit=unfit)


def gloo(arguments: argparse.Namespace) -> None:
    """all_reduce beside Gloo's, in long batches"""
    comm, own_cpus = communicator(), os.sched_getaffinity(0)
    all_cpus = set(map(int, os.environ[ALL_CPUS].split(",")))
    contenders = [
        Contender(
            name, functools.partial(bind_torch, group), all_cpus if "unpinned" in name else own_cpus
        )
        for name, group in backends().items()
    ]
    times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for size in arguments.sizes:
        # Integers wrap, whereas floats would overflow within a long batch.
        trial = Trial(Case("all_reduce", "int32", size // 4), comm.rank, RANKS, as_tensors=True)
        medians = measure(comm, trial, contenders, LONG_BATCH_SECONDS)
        for row, seconds in zip(times.values(), medians, strict=True):
            row.append(1e6 * seconds)
    report(times=times)


def small_calls(group: Any, x: torch.Tensor) -> dict[str, Call]:
    peer = 1 - dist.get_rank()
    send = functools.partial(dist.send, x, peer, group)
    recv = functools.partial(dist.recv, x, peer, group)
    first, second = (send, recv) if peer else (recv, send)
    start: Any = functools.partial(dist.all_reduce, x, group=group, async_op=True)
    return {
        "blocking": functools.partial(dist.all_reduce, x, group=group),
        "async, and wait": lambda: start().wait(),
        "get_future().wait()": lambda: start().get_future().wait(),
        "functional": lambda: functional.wait_tensor(functional.all_reduce(x, "sum", group)),  # type: ignore[no-untyped-call]
        "both send, then recv": lambda: (send(), recv()),
        "send and recv in turn": lambda: (first(), second()),
    }


def fake(arguments: argparse.Namespace) -> None:
    """small calls and training steps beside torch's fake backend, which moves nothing"""
    comm = communicator()
    groups = {"closeranks": dist.group.WORLD, "fake": dist.new_group(backend="fake")}
    count = SMALL_CALL_BYTES // 4
    x = torch.arange(count, dtype=torch.int32) * (comm.rank + 1)
    forms = {name: small_calls(group, x) for name, group in groups.items()}
    if not torch.equal(forms["closeranks"]["functional"](), 3 * torch.arange(count)):  # type: ignore[arg-type]
        sys.exit("wrong result")
    calls = {
        form: time_in_turn(comm, {name: forms[name][form] for name in groups})
        for form in forms["closeranks"]
    }
    report(calls=calls, steps={each: time_training(arguments, each, groups) for each in WRAPPERS})


if __name__ == "__main__":
    commands = Commands(__doc__)
    for command in (deepspeed, gloo):
        add_sizes(commands.add(command), "of the tensor")
    commands.add(fake, **TRAINING_DEFAULTS)
    commands.run()
