"""The share of the demo's GPT-2 decode step that two ranks spend communicating, beside Gloo.

Each collective is timed on both ranks, around torch's own function. The rank that came last waited
for nobody, so the shorter of the two times is the call's cost and the rest is a wait.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from closeranks.cli.bench.report import format_number
from closeranks.torch import communicator
from harness.two_ranks import RANKS, above_zero, gloo_groups, in_job, print_table, run_as_job

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PROMPT = "Alan Turing theorized that computers would one day become"
COLLECTIVES = ("all_reduce", "all_gather")


class Step(NamedTuple):
    """In seconds."""

    whole: float
    communicating: float
    waiting: float  # the mean over the ranks


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="openai-community/gpt2", help="a GPT-2 on Hugging Face, or a folder")
    add("--tokens", type=above_zero(int), default=24, help="timed steps per turn (default: 24)")
    add("--rounds", type=above_zero(int), default=3, help="turns for each side (default: 3)")
    return parser.parse_args()


def time_collectives() -> list[float]:
    """Returns a list to which each of the model's collectives adds its time from now on."""
    times: list[float] = []

    def timed(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> None:
            start = time.perf_counter()
            collective(*args, **kwargs)
            times.append(time.perf_counter() - start)

        return call

    for name in COLLECTIVES:
        setattr(dist, name, timed(getattr(dist, name)))
    return times


def take_turn(tokens: Any, times: list[float]) -> tuple[list[int], list[Step]]:
    """Runs a generator of tokens to its end. The first reads the prompt, and is not timed."""
    made, records = [next(tokens)], []
    times.clear()
    start = time.perf_counter()
    for token in tokens:
        records.append([time.perf_counter() - start, *times])
        made.append(token)
        times.clear()
        start = time.perf_counter()
    by_rank = communicator().all_gather(np.array([records]))
    whole, calls = by_rank[:, :, 0].mean(0), by_rank[:, :, 1:]
    least = calls.min(0).sum(1)
    return made, list(map(Step, whole, least, calls.mean(0).sum(1) - least))


def row_of(name: str, steps: list[Step]) -> list[str]:
    medians = [1e3 * statistics.median(column) for column in zip(*steps, strict=True)]
    share = statistics.median(step.communicating / step.whole for step in steps)
    return [name, *map(format_number, medians), f"{share:.1%}"]


def run_rank(arguments: argparse.Namespace) -> None:
    sys.path.append(str(EXAMPLES))
    from sharded_gpt2 import ShardedGpt2
    from transformers import AutoTokenizer, GPT2LMHeadModel

    prompt = AutoTokenizer.from_pretrained(arguments.model).encode(PROMPT)
    model = GPT2LMHeadModel.from_pretrained(arguments.model, dtype=torch.float32)
    dist.init_process_group("closeranks")
    groups = {"closeranks": None, **gloo_groups()}
    shard = ShardedGpt2(model, dist.get_rank(), RANKS)
    times = time_collectives()
    expected = list(shard.generate(prompt, arguments.tokens + 1))

    steps: dict[str, list[Step]] = {name: [] for name in groups}
    for _ in range(arguments.rounds):
        for name, group in groups.items():
            tokens, timed = take_turn(shard.generate(prompt, len(expected), group), times)
            if tokens != expected:
                sys.exit(f"{name} generated other tokens")
            steps[name] += timed
    print_table(
        f"A decode step of {arguments.model} on {RANKS} ranks: medians, in milliseconds",
        ["Backend", "Step", "Communicating", "Waiting", "Share communicating"],
        [row_of(name, each) for name, each in steps.items()],
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    parsed = parse_arguments()
    run_rank(parsed) if in_job() else run_as_job()
