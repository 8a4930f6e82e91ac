"""Times closeranks under torch on two ranks. The contenders take turns in the same processes."""

import argparse
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from closeranks.cli.bench.cases import Case
from closeranks.cli.bench.contenders import Call, bind_torch
from closeranks.cli.bench.data import Trial
from closeranks.cli.bench.report import format_number
from closeranks.cli.launcher.job import run_job
from closeranks.torch import communicator
from harness import deepspeed_op
from harness.flags import add_sizes, positive_count
from harness.programs import COLLECTIVES
from harness.tables import markdown_table
from harness.turns import UncheckedTrial, time_in_turn

RANKS = 2
ALL_CPUS = "BENCH_ALL_CPUS"
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PROMPT = "Alan Turing theorized that computers would one day become"
WARM_UP_STEPS = 2  # DDP makes its buckets again after the first.


def print_table(header: Sequence[str], rows: dict[str, Sequence[float]]) -> None:
    if dist.get_rank() == 0:
        cells = [[name, *map(format_number, figures)] for name, figures in rows.items()]
        print(f"\n{markdown_table([header, *cells])}", flush=True)


def backends() -> dict[str, Any]:
    """Gloo runs with its threads on all CPUs, and on the rank's own. Which is better varies."""
    groups: dict[str, Any] = {"closeranks": dist.group.WORLD}
    all_cpus = set(map(int, os.environ[ALL_CPUS].split(",")))
    for name, cpus in (("Gloo, unpinned", all_cpus), ("Gloo, pinned", os.sched_getaffinity(0))):
        os.sched_setaffinity(0, cpus)  # The group's threads inherit it.
        groups[name] = dist.new_group(backend="gloo")
    return groups


class Ready(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class Idle(dist.ProcessGroup):
    """A backend that does nothing, not even make a Work."""

    def __init__(self) -> None:
        super().__init__(dist.HashStore(), dist.get_rank(), RANKS)
        self._ready = Ready()

    def _nothing(self, *args: Any, opts: Any = None) -> Any:
        return self._ready

    allreduce = broadcast = all_gather_single = _nothing  # type: ignore[assignment]
    reduce_scatter_single = all_to_all_single = _nothing  # type: ignore[assignment]


def overhead(_: argparse.Namespace) -> None:
    """what Python and torch add to a call of 8 bytes"""
    comm, idle = communicator(), Idle()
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
        ours, theirs = (bind_torch(group, trial, 0) for group in (dist.group.WORLD, idle))
        trial.reset()
        ours()
        if not torch.equal(trial.output, Trial.expected(trial, 0)):
            sys.exit(f"{collective}: wrong result")
        rows[collective] = [*time_in_turn(comm, {"ours": ours, "idle": theirs}, trial).values()]
    print_table(["torch.distributed, µs", "closeranks", "idle backend"], rows)

    group: Any = dist.group.WORLD
    zeros, options = list(torch.zeros(32, 2)), dist.AllreduceCoalescedOptions()
    options.asyncOp = False
    calls = {
        "async, and wait": lambda: dist.all_reduce(zeros[0], async_op=True).wait(),
        "32 calls": lambda: [dist.all_reduce(each) for each in zeros],
        "32 coalesced": lambda: group.allreduce_coalesced(zeros, options),
    }
    times = time_in_turn(comm, calls)
    print_table(["dist.all_reduce", "µs"], {name: [each] for name, each in times.items()})


def tensors(arguments: argparse.Namespace) -> None:
    """all_reduce beside DeepSpeed's, as JSON for `make bench`"""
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
    if comm.rank == 0:
        print(json.dumps({"times": times, "unfit": unfit}))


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


def training_model(arguments: argparse.Namespace, wrapper: str, group: Any) -> nn.Module:
    torch.manual_seed(0)
    width, heads = 64 * arguments.heads, arguments.heads
    layer = functools.partial(nn.TransformerEncoderLayer, dropout=0, norm_first=True)
    model = nn.Sequential(*(layer(width, heads, 4 * width) for _ in range(arguments.layers)))
    if group is None:
        return model
    if wrapper == "DDP":
        return nn.parallel.DistributedDataParallel(model, process_group=group)
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def time_step(model: nn.Module, batch: torch.Tensor) -> float:
    """In milliseconds, on the slower rank."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    communicator().barrier()
    start = time.perf_counter()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    return 1e3 * float(communicator().all_reduce(np.array(time.perf_counter() - start), "max"))


def training(arguments: argparse.Namespace) -> None:
    """steps of DDP and FSDP2, beside the computation alone"""
    groups = backends()
    rows: dict[str, Sequence[float]] = {}
    for wrapper in ("DDP", "FSDP2"):
        contenders = groups | {"no communication": None}
        models = {name: training_model(arguments, wrapper, contenders[name]) for name in contenders}
        torch.manual_seed(dist.get_rank())
        batches = torch.randn(
            WARM_UP_STEPS + arguments.rounds, arguments.tokens, 64 * arguments.heads
        )
        times = [[time_step(model, batch) for model in models.values()] for batch in batches]
        for weights in zip(*(models[name].parameters() for name in groups), strict=True):
            ours, *others = (w.to_local() if isinstance(w, DTensor) else w for w in weights)
            if not all(torch.equal(ours, other) for other in others):
                sys.exit(f"{wrapper}: the backends have learnt different weights")
        rows[wrapper] = [*map(statistics.median, zip(*times[WARM_UP_STEPS:], strict=True))]
    print_table(["training step, ms", *models], rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add(run: Callable[[argparse.Namespace], None], **counts: int) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        for name, count in counts.items():
            command.add_argument(f"--{name}", type=positive_count, default=count, help=f"({count})")
        return command

    add(overhead)
    add_sizes(add(tensors), "of the tensor")
    add(decode, tokens=24, rounds=3).add_argument("--model", default="openai-community/gpt2")
    add(training, layers=6, heads=8, tokens=64, rounds=9)
    return parser.parse_args()


if __name__ == "__main__":
    parsed = parse_arguments()
    if ALL_CPUS not in os.environ:
        cpus = ",".join(map(str, os.sched_getaffinity(0)))
        variables = {ALL_CPUS: cpus, "GLOO_SOCKET_IFNAME": "lo", "CLOSERANKS_REPLACE_GLOO": "0"}
        sys.exit(run_job([sys.executable, *sys.argv], RANKS, environment=variables))
    dist.init_process_group("closeranks")
    parsed.run(parsed)
    dist.destroy_process_group()
