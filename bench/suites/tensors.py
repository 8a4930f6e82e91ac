"""all_reduce on torch tensors from Python: closeranks beside DeepSpeed and Gloo."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from harness import deepspeed_op
from harness.peers import Peer, under_our_launcher
from harness.programs import CannotRun, Case, Plan, Results, Times, flag_round_trips, launch

OURS = "closeranks, bfloat16"
OUR_FLOAT32 = "closeranks, float32"
DEEPSPEED = "DeepSpeed, bfloat16"
DEEPSPEED_FLOAT32 = "DeepSpeed, float32"


def measure_tensors(plan: Plan) -> Results:
    """The sides share two processes, so if those fail they run again without DeepSpeed."""
    command = under_our_launcher(2, sys.executable, Path(__file__).with_name("tensor_rank.py"))
    ranks = Peer(OURS, command, {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})
    results = Results([ranks], plan, round_trips=flag_round_trips())
    print("all_reduce on tensors", file=sys.stderr)
    try:
        if not (deepspeed_op.HOME / ".ready").exists():
            raise CannotRun("`make bench-peers` has not built it")
        report = _run(ranks, plan, "--deepspeed")
    except CannotRun as reason:
        results.reasons["DeepSpeed"] = str(reason)
        try:
            report = _run(ranks, plan)
        except CannotRun as own_reason:
            results.reasons = {OURS: str(own_reason)}
            return results
    results.round_trips += flag_round_trips()
    for dtype, why in report["deepspeed_unfit"].items():
        results.reasons[f"DeepSpeed, {dtype}"] = why
    for name, dtype, buffers, size, median, p99 in report["rows"]:
        times = results.times.setdefault(f"{name}, {dtype}", {})
        times[Case("all_reduce", buffers, size)] = Times(median, p99, 0)
    return results


def _run(ranks: Peer, plan: Plan, *flags: str) -> Any:
    seconds = plan.seconds * plan.rounds
    arguments = [
        f"--seconds={seconds}",
        *("--buffers", *plan.buffers, "--sizes", *map(str, plan.sizes)),
        *("--cpus", *map(str, os.sched_getaffinity(0)), *flags),
    ]
    # Up to seven sides share the launch.
    output = launch(ranks, arguments, 3 * plan._replace(seconds=3 * seconds).time_limit())
    return json.loads(output.splitlines()[-1])
