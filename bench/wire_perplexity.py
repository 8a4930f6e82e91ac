"""The perplexity of tensor-parallel GPT-2 when the ranks add up its activations in 8 bits.

closeranks run -n 2 bench/wire_perplexity.py TEXT        # with examples/ on PYTHONPATH
"""

import argparse
import math
from pathlib import Path

import torch
import torch.distributed as dist
from generate import positive
from sharded_gpt2 import RowParallel, ShardedGpt2, share
from torch import Tensor
from torch.nn import functional
from transformers import AutoTokenizer, GPT2LMHeadModel

from closeranks.torch import communicator

WIRES = ("float32", "bfloat16", "int8", "e4m3", "hif8", "e5m2")


class WiredRowParallel(RowParallel):
    def __init__(self, layer: RowParallel, wire: str) -> None:
        self.weight, self.bias, self.wire = layer.weight, layer.bias, wire

    def __call__(self, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        result = torch.addmm(self.bias, x, self.weight)
        if self.wire in ("float32", "bfloat16"):
            return communicator(group).all_reduce(result.to(getattr(torch, self.wire))).float()
        return communicator(group).all_reduce(result, wire=self.wire)


@torch.inference_mode()
def evaluate(shard: ShardedGpt2, windows: Tensor, wire: str) -> tuple[Tensor, Tensor]:
    """For this rank's share of the positions: the loss, and the likeliest token."""
    for block in shard.blocks:
        block.attention.project_out = WiredRowParallel(block.attention.project_out, wire)
        block.mlp.contract = WiredRowParallel(block.mlp.contract, wire)
    losses, choices = [], []
    for tokens in windows:
        x = shard.token_embedding[tokens] + shard.position_embedding[: len(tokens)]
        for block in shard.blocks:
            x = block(x, 0, None)
        mine = share(len(tokens) - 1, dist.get_rank(), dist.get_world_size())
        logits = shard.final_norm(x[mine]) @ shard.token_embedding.T
        losses.append(functional.cross_entropy(logits, tokens[1:][mine], reduction="none"))
        choices.append(logits.argmax(1))
    return torch.cat(losses).double(), torch.cat(choices)


def mean_over_ranks(values: Tensor) -> float:
    total, count = communicator().all_reduce(torch.tensor([float(values.sum()), len(values)]))
    return float(total / count)


@torch.inference_mode()
def unsharded_perplexity(model: GPT2LMHeadModel, windows: Tensor) -> float:
    mine = windows[share(len(windows), dist.get_rank(), dist.get_world_size())]
    losses = [
        float(functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:]))
        for tokens in mine
    ]
    return math.exp(mean_over_ranks(torch.tensor(losses)))


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--windows", type=positive, default=4, help="from the text's start (4)")
    parser.add_argument("--length", type=positive, default=512, help="tokens in a window (512)")
    args = parser.parse_args()

    model = GPT2LMHeadModel.from_pretrained(args.model, dtype=torch.float32)
    # Line breaks and indentation would be the easiest tokens to predict.
    text = " ".join(args.text.read_text(errors="replace").split())
    count = args.windows * args.length
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer.encode(text, truncation=True, max_length=count)
    if len(tokens) < count or not 2 <= args.length <= model.config.n_positions:
        parser.error(f"needs {count} tokens of text, in windows of 2 to {model.config.n_positions}")
    windows = torch.tensor(tokens).view(args.windows, args.length)

    dist.init_process_group("closeranks")
    shard = ShardedGpt2(model, dist.get_rank(), dist.get_world_size())
    say(f"\n{args.model} on {dist.get_world_size()} ranks, {args.windows} x {args.length} tokens.")
    say(f"The unsharded model's perplexity is {unsharded_perplexity(model, windows):.3f}.\n")
    say("| wire | perplexity | change | standard error | same likeliest token |")
    say("|---|---:|---:|---:|---:|")
    for wire in WIRES:
        losses, choices = evaluate(shard, windows, wire)
        if wire == "float32":
            exact_losses, exact_choices = losses, choices
        change = mean_over_ranks(losses - exact_losses)
        variance = mean_over_ranks((losses - exact_losses - change) ** 2)
        error = math.sqrt(variance / (count - args.windows))
        perplexity = math.exp(mean_over_ranks(losses))
        same = mean_over_ranks(choices == exact_choices)
        say(f"| {wire} | {perplexity:.3f} | {math.expm1(change):+.2%} | {error:.2%} | {same:.1%} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
