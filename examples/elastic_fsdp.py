"""Fine-tunes SmolLM2-135M with FSDP2 through a SIGKILL, and writes no checkpoint.

    python examples/elastic_fsdp.py

It runs the job twice under `closeranks run --respawn`, and plots both runs' losses. In the second
run rank 0 is killed. The others load their snapshot, re-shard and train on, and then take in the
launcher's replacement. Each step learns from the same batch however many ranks share it.
"""

import argparse
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import closeranks as cr
import closeranks.torch

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = Path(__file__).parents[1] / "LICENSE"
RANKS, BATCH, TOKENS = 3, 6, 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a Llama's name or folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="what to learn (the licence)")
    parser.add_argument("--steps", type=int, default=12, help="at least 4 (default: 12)")
    parser.add_argument("--plot", type=Path, default=Path("losses.svg"), help="(losses.svg)")
    parser.add_argument("--kill", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--log", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < 4:
        parser.error("--steps must be at least 4")
    return arguments


def build(config: Any) -> tuple[Any, torch.optim.Optimizer]:
    """An empty model, sharded over the ranks that the job has now."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # No state_dict has its buffer.
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


def load_pretrained(model: Any, name: str) -> None:
    whole = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).state_dict()
    set_model_state_dict(model, whole, options=StateDictOptions(full_state_dict=True))


def read_tokens(name: str, text: Path) -> torch.Tensor:
    words = " ".join(text.read_text().split())
    return torch.tensor(AutoTokenizer.from_pretrained(name).encode(words))


def take_step(model: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor, step: int) -> float:
    places = torch.arange(BATCH * TOKENS) + step * BATCH * TOKENS
    batch = ids[places % len(ids)].view(BATCH, TOKENS)[dist.get_rank() :: dist.get_world_size()]
    loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
    return float(mean)


def train(arguments: argparse.Namespace, ids: torch.Tensor, snapshot: cr.torch.Snapshot) -> bool:
    """Goes on from the snapshot. Returns False if newcomers have joined, and True at the end."""
    model, optimizer = build(AutoConfig.from_pretrained(arguments.model))
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "history": []}
    if not snapshot.load(state):
        load_pretrained(model, arguments.model)
    history = state["history"]
    while (step := len(history)) < arguments.steps:
        snapshot.save(state)
        rank, size = dist.get_rank(), dist.get_world_size()
        # So short a run could end before the replacement is ready, so here the ranks wait for it.
        awaited = RANKS - size if step == arguments.steps * 2 // 3 else 0
        if cr.torch.grow(count=awaited):
            return False
        is_first_member = cr.torch.communicator().members[rank] == 0
        if arguments.kill and is_first_member and step == arguments.steps // 3:
            os.kill(os.getpid(), signal.SIGKILL)
        history.append((take_step(model, optimizer, ids, step), size))
        if rank == 0:
            print(f"step {step}: loss {history[-1][0]:.4f} on {size} ranks")
    if dist.get_rank() == 0:
        arguments.log.write_text(json.dumps(history))
    return True


def run_rank(arguments: argparse.Namespace) -> None:
    ids = read_tokens(arguments.model, arguments.text)
    dist.init_process_group("closeranks")  # A replacement waits here until the others call grow().
    snapshot, finished = cr.torch.Snapshot(), False
    while not finished:
        try:
            finished = train(arguments, ids, snapshot)
        except cr.RankFailure:
            cr.torch.recover()
        gc.collect()  # The old model's modules are in cycles.
    dist.destroy_process_group()


def run_job(*flags: str) -> list[tuple[float, int]]:
    launcher = [sys.executable, "-m", "closeranks", "run", "-n", str(RANKS), "--respawn"]
    with tempfile.NamedTemporaryFile("r") as log:
        if status := subprocess.call([*launcher, *sys.argv, *flags, "--log", log.name]):
            sys.exit(status)
        return list(json.load(log))


def compare_runs(plot: Path) -> None:
    from matplotlib.figure import Figure

    calm, disturbed = run_job(), run_job("--kill")
    axes = (figure := Figure(figsize=(7, 3.5), layout="tight")).subplots()
    axes.plot([loss for loss, _ in calm], linewidth=5, alpha=0.4, label="undisturbed")
    axes.plot([loss for loss, _ in disturbed], "k.-", label="rank 0 killed and replaced")
    short = [step for step, (_, size) in enumerate(disturbed) if size < RANKS]
    axes.axvspan(short[0] - 0.5, short[-1] + 0.5, color="0.9", label=f"on {RANKS - 1} ranks")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(plot)
    gap = max(abs(one[0] - other[0]) for one, other in zip(calm, disturbed, strict=True))
    print(f"The losses differ by at most {gap:.1e}. See {plot}")


if __name__ == "__main__":
    parsed = parse_arguments()
    if parsed.log:
        run_rank(parsed)
    else:
        compare_runs(parsed.plot)
