"""One rank of a job that generates text with a sharded GPT-2, on any torch.distributed backend.

Start it with a launcher:

    closeranks run -n 2 examples/generate.py --backend closeranks
    torchrun --nproc-per-node 2 examples/generate.py --backend gloo
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sharded_gpt2 import ShardedGpt2
from transformers import AutoTokenizer, GPT2LMHeadModel

WARM_UP_TOKENS = 8


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_text_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="openai-community/gpt2", help="a GPT-2 on Hugging Face, or a folder")
    add("--prompt", default="Alan Turing theorized that computers would one day become")
    add("--tokens", type=positive, default=48, help="how many tokens to generate")


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    add_text_options(parser)
    parser.add_argument(
        "--repeats", type=positive, default=3, help="timed runs, of which the median counts"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_generation_options(parser)
    parser.add_argument("--backend", default="closeranks")
    parser.add_argument("--report", type=Path, help="write the result to this file, as JSON")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = GPT2LMHeadModel.from_pretrained(args.model, dtype=torch.float32)
    prompt = tokenizer.encode(args.prompt)

    dist.init_process_group(args.backend)
    shard = ShardedGpt2(model, dist.get_rank(), dist.get_world_size())
    list(shard.generate(prompt, min(WARM_UP_TOKENS, args.tokens)))

    speeds = []
    for _ in range(args.repeats):
        dist.barrier()
        began = time.perf_counter()
        tokens = list(shard.generate(prompt, args.tokens))
        speeds.append(len(tokens) / (time.perf_counter() - began))
    speed = statistics.median(speeds)

    if dist.get_rank() == 0:
        if args.report:
            args.report.write_text(json.dumps({"tokens": tokens, "tokens_per_second": speed}))
        else:
            print(f"{tokenizer.decode(prompt + tokens)}\n\n{speed:.1f} tokens/s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
