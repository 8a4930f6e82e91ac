"""Generates text with GPT-2 sharded over ranks, on Gloo and then on closeranks.

Both run generate.py, and only the backend's name differs. The exit status is 1 unless their
tokens equal those of the unsharded model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch
from generate import add_generation_options, positive
from transformers import AutoTokenizer, GPT2LMHeadModel


@dataclass
class Result:
    tokens: list[int]
    tokens_per_second: float


def unsharded_tokens(model: GPT2LMHeadModel, prompt: list[int], count: int) -> list[int]:
    inputs = torch.tensor([prompt])
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
    )
    return [int(token) for token in output[0, len(prompt) :]]


def run_job(backend: str, launcher: str, args: argparse.Namespace) -> Result:
    environment = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **os.environ}
    if launcher == "torchrun":
        command = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command.append(f"--nproc-per-node={args.ranks}")
        # Left alone, torchrun would give each rank a single thread.
        threads = max(1, torch.get_num_threads() // args.ranks)
        environment.setdefault("OMP_NUM_THREADS", str(threads))
    else:
        command = ["closeranks", "run", "-n", str(args.ranks)]

    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command.append(str(Path(__file__).with_name("generate.py")))
        command += [f"--backend={backend}", f"--report={report}"]
        command += [f"--model={args.model}", f"--prompt={args.prompt}"]
        command += [f"--tokens={args.tokens}", f"--repeats={args.repeats}"]
        if subprocess.run([sys.executable, "-m", *command], env=environment).returncode != 0:
            sys.exit(f"The job on {backend} failed.")
        return Result(**json.loads(report.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_generation_options(parser)
    parser.add_argument("--ranks", type=positive, default=2)
    args = parser.parse_args()

    print(f"Running {args.model} unsharded, for reference", flush=True)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = GPT2LMHeadModel.from_pretrained(args.model, dtype=torch.float32)
    prompt = tokenizer.encode(args.prompt)
    if not 0 < len(prompt) <= model.config.n_positions - args.tokens:
        parser.error(
            f"the prompt must not be empty, and must fit with the new tokens in the model's "
            f"{model.config.n_positions} positions"
        )
    expected = unsharded_tokens(model, prompt, args.tokens)

    def measure(backend: str, launcher: str) -> float:
        print(f"\n{backend}, {args.ranks} ranks, started by {launcher}:", flush=True)
        result = run_job(backend, launcher, args)
        print(textwrap.indent(str(tokenizer.decode(prompt + result.tokens)), "  | ", bool))
        print(f"  {result.tokens_per_second:.1f} tokens/s", flush=True)
        if result.tokens != expected:
            sys.exit(f"Wrong tokens on {backend}: {result.tokens}\nThe unsharded model: {expected}")
        return result.tokens_per_second

    # `closeranks run` pins ranks to cores and torchrun does not. Which suits Gloo's threads
    # depends on the machine, so Gloo gets the better of the two.
    gloo = max(measure("gloo", "torchrun"), measure("gloo", "closeranks run"))
    closeranks = measure("closeranks", "closeranks run")

    print(f"\nAll {args.tokens} tokens equal the unsharded model's, on both backends.")
    print(f"gloo        {gloo:6.1f} tokens/s")
    print(f"closeranks  {closeranks:6.1f} tokens/s, {closeranks / gloo:.2f}x Gloo")


if __name__ == "__main__":
    main()
