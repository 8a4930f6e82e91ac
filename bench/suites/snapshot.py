"""Measures Snapshot on the model of examples/elastic_fsdp.py, with AdamW, and prints the targets.

A save is timed in turn with plain copies of the same state. Recovery is timed from a SIGKILL to the
next finished step, in turn with torchrun's restart on Gloo from torch.distributed.checkpoint.
"""

import argparse
import gc
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import elastic_fsdp as example
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

import closeranks as cr
from harness.flags import positive_count
from harness.memory import memory_mib, reset_peak
from harness.tables import markdown_table

RANKS = 2
SAVES = 9


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=example.MODEL, help="a name or a folder")
    parser.add_argument("--rounds", type=positive_count, default=3, help="kills (default: 3)")
    parser.add_argument("--job", choices=list(JOBS), help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


class Learner:
    def __init__(self, name: str) -> None:
        self.name, self.config = name, AutoConfig.from_pretrained(name)
        self.ids = example.read_tokens(name, example.TEXT)
        self.build()

    def build(self) -> None:
        self.model, self.optimizer = example.build(self.config)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def warm_up(self) -> None:
        example.load_pretrained(self.model, self.name)
        self.step()

    def step(self) -> None:
        example.take_step(self.model, self.optimizer, self.ids, 0)


def report(folder: Path, **figures: float) -> None:
    if dist.get_rank() == 0:
        for name, figure in figures.items():
            (folder / f"{name}.json").write_text(json.dumps(figure))


def seconds_for(action: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start


def time_saves(arguments: argparse.Namespace) -> None:
    dist.init_process_group("closeranks")
    learner = Learner(arguments.model)
    learner.warm_up()
    leaves = tree_leaves([each.state_dict() for each in learner.state.values()])
    shards = [getattr(x, "_local_tensor", x) for x in leaves if isinstance(x, torch.Tensor)]
    snapshot = cr.torch.Snapshot()
    gc.collect()
    before = memory_mib("VmRSS")
    reset_peak()
    for _ in range(3):
        snapshot.save(learner.state)
    peak, state = memory_mib("VmHWM") - before, sum(each.nbytes for each in shards) / 2**20
    copies = [each.clone() for each in shards * 2]
    turns = [
        (
            seconds_for(lambda: snapshot.save(learner.state)),
            seconds_for(lambda: torch._foreach_copy_(copies, shards * 2)),
        )
        for _ in range(SAVES)
    ]
    save, copy = map(statistics.median, zip(*turns, strict=True))
    report(arguments.folder, save=save, copy=copy, peak=peak, state=state)


def kill_last_rank(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == RANKS - 1:
        (folder / "killed.json").write_text(json.dumps(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)


def finish_next_step(learner: Learner, folder: Path) -> None:
    loaded = time.monotonic()
    learner.step()
    report(folder, loaded=loaded, stepped=time.monotonic())


def recover_from_memory(arguments: argparse.Namespace) -> None:
    dist.init_process_group("closeranks")
    learner, snapshot = Learner(arguments.model), cr.torch.Snapshot()
    learner.warm_up()
    snapshot.save(learner.state)
    kill_last_rank(arguments.folder)
    try:
        learner.step()
    except cr.RankFailure:
        cr.torch.recover()
        learner.build()
        snapshot.load(learner.state)
        finish_next_step(learner, arguments.folder)


def restart_from_disk(arguments: argparse.Namespace) -> None:
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun's own store would hand the new ranks the addresses of the dead ones.
    store = (arguments.folder / f"store{attempt}").as_uri()
    dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=RANKS)
    learner = Learner(arguments.model)
    if attempt == "0":
        learner.warm_up()
    model, optimizer = get_state_dict(learner.model, learner.optimizer)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer}
    if attempt == "0":
        dcp.save(state, checkpoint_id=arguments.folder / "checkpoint")  # type: ignore[attr-defined]
        kill_last_rank(arguments.folder)
        learner.step()
    dcp.load(state, checkpoint_id=arguments.folder / "checkpoint")  # type: ignore[attr-defined]
    set_state_dict(
        learner.model, learner.optimizer, model_state_dict=model, optim_state_dict=optimizer
    )
    finish_next_step(learner, arguments.folder)


OURS = f"-m closeranks run -n {RANKS} --elastic"
TORCHRUN = f"-m torch.distributed.run --nproc-per-node {RANKS} --max-restarts 1"
JOBS = {
    "save": (time_saves, OURS),
    "Snapshot": (recover_from_memory, OURS),
    "torchrun": (restart_from_disk, f"{TORCHRUN} --monitor-interval 0.01"),
}


def run(job: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *JOBS[job][1].split(), *sys.argv, "--job", job]
        ended = subprocess.run(
            [*command, "--folder", folder],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        if ended.returncode:
            sys.exit(ended.stderr)
        return {path.stem: json.loads(path.read_text()) for path in Path(folder).glob("*.json")}


def print_targets(rounds: int) -> None:
    saves = run("save")
    kills = [{job: run(job) for job in ("Snapshot", "torchrun")} for _ in range(rounds)]

    def until(event: str) -> list[float]:
        jobs = ("Snapshot", "torchrun")
        return [statistics.median(x[job][event] - x[job]["killed"] for x in kills) for job in jobs]

    rows = [["", "Snapshot", "beside", "ratio", "goal", ""]]
    for what, (ours, other), goal in (
        ("a save, and two copies of the state, s", (saves["save"], saves["copy"]), 1.5),
        ("peak memory, and the rank's state, MiB", (saves["peak"], saves["state"]), 4),
        ("SIGKILL to the state loaded, and torchrun, s", until("loaded"), None),
        ("SIGKILL to the next finished step, and torchrun, s", until("stepped"), 0.1),
    ):
        outcome = [f"≤ {goal}", "met" if ours / other <= goal else "missed"] if goal else ["", ""]
        rows.append([what, f"{ours:.4g}", f"{other:.4g}", f"{ours / other:.3f}", *outcome])
    print(markdown_table(rows))


if __name__ == "__main__":
    parsed = parse_arguments()
    if parsed.job:
        JOBS[parsed.job][0](parsed)
    else:
        print_targets(parsed.rounds)
