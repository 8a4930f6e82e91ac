"""The loss curves of a small language model that is trained over an 8-bit wire.

closeranks run -n 2 bench/wire_loss.py TEXT

The model predicts a byte from those before it. All runs start from the same weights and see the
same batches, but for one, which shows how much chance alone does.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from closeranks.torch import compress_all_gather, compress_ddp, compress_reduce_scatter

RECIPES = ("e4m3", "hybrid", "hif8")
CONTEXT = 8
BATCH = 128  # on each rank
HELD_OUT_SAMPLES = 4096
CHECKPOINTS = 5

Wrap = Callable[[nn.Module], nn.Module]


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(256, 16),
        nn.Flatten(),
        nn.Linear(CONTEXT * 16, 256),
        nn.GELU(),
        nn.Linear(256, 256),
    )


def ddp(model: nn.Module, wire: str | None = None, error_feedback: bool = True) -> nn.Module:
    wrapped = DistributedDataParallel(model)
    if wire:
        compress_ddp(wrapped, wire, error_feedback=error_feedback)
    return wrapped


def fsdp(model: nn.Module, wire: str) -> nn.Module:
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    compress_all_gather(model, wire)
    compress_reduce_scatter(model, wire)
    return model


def loss_on(model: nn.Module, text: Tensor, count: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=generator)
    samples = text[starts + torch.arange(CONTEXT + 1)]
    return nn.functional.cross_entropy(model(samples[:, :-1]), samples[:, -1])


def train(wrap: Wrap, text: Tensor, steps: int, seed: int) -> Iterator[float]:
    """Yields the loss on the text's last tenth, which it does not train on, at each checkpoint."""
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    model = wrap(make_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    batches = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        torch.autograd.backward(loss_on(model, training, BATCH, batches))
        optimizer.step()
        schedule.step()
        if step % (steps // CHECKPOINTS) == 0:
            with torch.no_grad():
                same_samples = torch.Generator().manual_seed(0)
                loss = loss_on(model, held_out, HELD_OUT_SAMPLES, same_samples)
            yield float(loss)


def print_row(*cells: object) -> None:
    if dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=500, help="of each run (500)")
    args = parser.parse_args()
    text = torch.tensor(list(b" ".join(args.text.read_bytes().split())))
    if args.steps < 1 or args.steps % CHECKPOINTS or len(text) < 1000:
        parser.error(f"needs a multiple of {CHECKPOINTS} steps, and 1000 bytes of text")

    runs: list[tuple[str, Wrap, int]] = [
        ("DDP, float32", ddp, 1),
        ("DDP, float32, other batches", ddp, 2),
    ]
    runs += [(f"DDP, {name}", partial(ddp, wire=name), 1) for name in RECIPES]
    runs += [
        (f"DDP, {name}, no error feedback", partial(ddp, wire=name, error_feedback=False), 1)
        for name in RECIPES
    ]
    runs += [(f"FSDP2, {name}", partial(fsdp, wire=name), 1) for name in RECIPES]

    dist.init_process_group("closeranks")
    interval = args.steps // CHECKPOINTS
    print_row("held-out nats per byte after step", *range(interval, args.steps + 1, interval))
    print_row("---", *["---:"] * CHECKPOINTS)
    for name, wrap, seed in runs:
        print_row(name, *(f"{loss:.4f}" for loss in train(wrap, text, args.steps, seed)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
