"""Times the small all-reduce of the vLLM plugin beside DeepSpeed's operator."""

import argparse
import functools
from typing import Any

import torch

from closeranks.cli.bench.cases import Case
from closeranks.cli.bench.contenders import Call
from closeranks.cli.bench.data import Trial
from closeranks.torch import communicator
from closeranks.vllm._collectives import Collectives
from harness import deepspeed_op
from harness.tables import markdown_table
from harness.torch_job import Commands
from harness.turns import time_in_turn

HIDDEN_SIZES = (768, 4096)


@torch.inference_mode()
def all_reduce(_: argparse.Namespace) -> None:
    """one token's activations in float32, as an eager and as a compiled model sums them"""
    comm = communicator()
    unfit = deepspeed_op.start(comm).get("float32")
    if unfit:
        raise SystemExit(f"DeepSpeed cannot run: {unfit}")
    group = Collectives(comm, "tp:0")
    operator: Any = torch.ops.closeranks_vllm.all_reduce_.default
    rows = []
    for count in HIDDEN_SIZES:
        trial = Trial(Case("all_reduce", "float32", count), comm.rank, comm.size, as_tensors=True)
        x = trial.input
        calls: dict[str, Call] = {
            "eager": functools.partial(group.all_reduce, x),
            "compiled": functools.partial(operator.kernel, x, "tp:0"),
            "DeepSpeed": functools.partial(torch.ops.deepspeed.inference_all_reduce_.default, x),
        }
        times = time_in_turn(comm, calls, trial)
        rows.append([str(count), *(f"{each:.2f}" for each in times.values())])
    if comm.rank == 0:
        print(markdown_table([["elements, µs", *calls], *rows]))


if __name__ == "__main__":
    commands = Commands(__doc__)
    commands.add(all_reduce)
    commands.run()
