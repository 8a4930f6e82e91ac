"""Times training steps of a small transformer under DDP and FSDP2."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from closeranks.torch import communicator

WRAPPERS = ("DDP", "FSDP2")
TRAINING_DEFAULTS = {"layers": 6, "heads": 8, "tokens": 64, "rounds": 9}
WARM_UP_STEPS = 2  # DDP makes its buckets again after the first.


def training_model(arguments: argparse.Namespace, wrapper: str, group: Any) -> nn.Module:
    torch.manual_seed(0)
    width, heads = 64 * arguments.heads, arguments.heads
    layer = functools.partial(nn.TransformerEncoderLayer, dropout=0, norm_first=True)
    model = nn.Sequential(*(layer(width, heads, 4 * width) for _ in range(arguments.layers)))
    if group is None:
        return model
    if wrapper == "DDP":
        if dist.get_backend(group) != "fake":
            return nn.parallel.DistributedDataParallel(model, process_group=group)
        # The fake backend's calls give no results for DDP to read.
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=group, init_sync=False)
        wrapped.register_comm_hook(None, noop_hook)
        return wrapped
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


def time_training(
    arguments: argparse.Namespace, wrapper: str, groups: Mapping[str, Any]
) -> dict[str, float]:
    """The median step on each group. None stands for the model alone."""
    models = {name: training_model(arguments, wrapper, group) for name, group in groups.items()}
    torch.manual_seed(dist.get_rank())
    batches = torch.randn(WARM_UP_STEPS + arguments.rounds, arguments.tokens, 64 * arguments.heads)
    times = [[time_step(model, batch) for model in models.values()] for batch in batches]
    real = [name for name, group in groups.items() if group and dist.get_backend(group) != "fake"]
    for weights in zip(*(models[name].parameters() for name in real), strict=True):
        ours, *others = (w.to_local() if isinstance(w, DTensor) else w for w in weights)
        if not all(torch.equal(ours, other) for other in others):
            sys.exit(f"{wrapper}: the backends have learnt different weights")
    medians = map(statistics.median, zip(*times[WARM_UP_STEPS:], strict=True))
    return dict(zip(models, medians, strict=True))
