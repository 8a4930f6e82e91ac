"""Tensor-parallel generation that loses a rank in mid-sentence, and finishes the sentence.

    closeranks run -n 3 --elastic examples/elastic_generate.py

Rank 0 kills itself halfway, and takes its attention heads and their cache with it. The others
shard the model again between them, and rebuild the cache from the text so far.
"""

import argparse
import json
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from generate import add_text_options
from sharded_gpt2 import ShardedGpt2
from transformers import AutoTokenizer, GPT2LMHeadModel

from closeranks import RankFailure
from closeranks.torch import recover


def generate_through_failures(
    model: GPT2LMHeadModel, prompt: list[int], count: int
) -> Iterator[int]:
    tokens: list[int] = []
    while len(tokens) < count:
        shard = ShardedGpt2(model, dist.get_rank(), dist.get_world_size())
        try:
            for token in shard.generate(prompt + tokens, count - len(tokens)):
                tokens.append(token)
                yield token
        except RankFailure:
            # On an elastic group a call fails for all survivors or none, so they have equal tokens.
            recover()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_text_options(parser)
    parser.add_argument("--report", type=Path, help="write the result to this file, as JSON")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = GPT2LMHeadModel.from_pretrained(args.model, dtype=torch.float32)
    prompt = tokenizer.encode(args.prompt)

    dist.init_process_group("closeranks")
    doomed = dist.get_rank() == 0
    stream = generate_through_failures(model, prompt, args.tokens)
    tokens, sizes = [], []
    for index in range(args.tokens):
        if doomed and index == args.tokens // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        tokens.append(next(stream))
        sizes.append(dist.get_world_size())

    if dist.get_rank() == 0:
        if args.report:
            args.report.write_text(json.dumps({"tokens": tokens, "sizes": sizes}))
        else:
            print(f"{tokenizer.decode(prompt + tokens)}\n\nRanks at work on each token: {sizes}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
