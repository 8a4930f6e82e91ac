"""Step times of DDP and FSDP2 on two ranks, beside Gloo and beside the computation alone.

Both overlap their collectives with the computation as they do by default. All sides train the same
transformer layers on the same data, in turn, and must end with the same weights.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from closeranks.cli.bench.report import format_number
from closeranks.torch import communicator
from harness.two_ranks import RANKS, above_zero, gloo_groups, in_job, print_table, run_as_job

ALONE = "no communication"
WARM_UP_STEPS = 2  # DDP makes its buckets again after the first.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default, text in (
        ("--layers", 6, "transformer layers"),
        ("--heads", 8, "attention heads, each 64 wide"),
        ("--tokens", 64, "per rank and step"),
        ("--rounds", 9, "timed steps for each side"),
    ):
        parser.add_argument(flag, type=above_zero(int), default=default, help=f"{text} ({default})")
    return parser.parse_args()


def make_model(arguments: argparse.Namespace) -> nn.Sequential:
    torch.manual_seed(0)
    width, heads = 64 * arguments.heads, arguments.heads
    layers = [
        nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0, norm_first=True)
        for _ in range(arguments.layers)
    ]
    return nn.Sequential(*layers)


def with_ddp(model: nn.Sequential, group: Any) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def with_fsdp(model: nn.Sequential, group: Any) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def time_step(self, batch: Tensor) -> float:
        """In milliseconds, on the slower rank."""
        communicator().barrier()
        start = time.perf_counter()
        self.optimizer.zero_grad()
        self.model(batch).square().mean().backward()
        self.optimizer.step()
        return 1e3 * float(communicator().all_reduce(np.array(time.perf_counter() - start), "max"))

    def weights(self) -> list[Tensor]:
        parameters = self.model.parameters()
        return [each.to_local() if isinstance(each, DTensor) else each for each in parameters]


def compare(title: str, trainers: dict[str, Trainer], arguments: argparse.Namespace) -> None:
    generator = torch.Generator().manual_seed(dist.get_rank())
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(WARM_UP_STEPS + arguments.rounds):
        batch = torch.randn(arguments.tokens, 64 * arguments.heads, generator=generator)
        for name, trainer in trainers.items():
            times[name].append(trainer.time_step(batch))
    ours = trainers["closeranks"].weights()
    for name, trainer in trainers.items():
        if name != ALONE and not all(map(torch.equal, trainer.weights(), ours)):
            sys.exit(f"{title}: closeranks and {name} have learnt different weights")

    median = {name: statistics.median(each[WARM_UP_STEPS:]) for name, each in times.items()}
    parameters = sum(each.numel() for each in trainers[ALONE].weights())
    print_table(
        f"{title}, {parameters / 1e6:.1f} million parameters, {arguments.tokens} tokens on each "
        f"of {RANKS} ranks",
        ["Backend", "Step, ms", "Over closeranks"],
        [
            [name, format_number(each), f"{each / median['closeranks']:.2f}"]
            for name, each in median.items()
        ],
    )


def run_rank(arguments: argparse.Namespace) -> None:
    dist.init_process_group("closeranks")
    groups = {"closeranks": dist.group.WORLD, **gloo_groups()}
    for title, wrap in (("DDP", with_ddp), ("FSDP2", with_fsdp)):
        models = {name: wrap(make_model(arguments), group) for name, group in groups.items()}
        models[ALONE] = make_model(arguments)
        compare(title, {name: Trainer(model) for name, model in models.items()}, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    parsed = parse_arguments()
    run_rank(parsed) if in_job() else run_as_job()
