"""Generates text with GPT-2 sharded over ranks, on Gloo and then on closeranks.

Both run generate.py, and only the backend's name differs. In the last act, elastic_generate.py
loses a rank in mid-sentence. The exit status is 1 unless all tokens equal the unsharded model's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


def run_script(
    launch: list[str], script: str, args: argparse.Namespace, *options: str, **variables: str
) -> Any:
    """Runs a job and returns its report."""
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    defaults["HF_HUB_OFFLINE"] = "1"  # This process has fetched the model already.
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", *launch, str(Path(__file__).with_name(script)), *options]
        command += [f"--model={args.model}", f"--prompt={args.prompt}"]
        command += [f"--tokens={args.tokens}", f"--report={report}"]
        if subprocess.run(command, env={**defaults, **variables, **os.environ}).returncode != 0:
            sys.exit(f"The job failed: {script} {' '.join(options)}")
        return json.loads(report.read_text())


def run_job(backend: str, launcher: str, args: argparse.Namespace) -> Result:
    variables = {}
    if launcher == "torchrun":
        launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launch.append(f"--nproc-per-node={args.ranks}")
        # Left alone, torchrun would give each rank a single thread.
        variables["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // args.ranks))
    else:
        launch = ["closeranks", "run", "-n", str(args.ranks)]
    options = [f"--backend={backend}", f"--repeats={args.repeats}"]
    return Result(**run_script(launch, "generate.py", args, *options, **variables))


def lose_a_rank(args: argparse.Namespace, decode: Callable[[list[int]], str]) -> list[int]:
    ranks = args.survivors + 1
    print(f"\ncloseranks, {ranks} ranks, of which one gets SIGKILL in mid-sentence:", flush=True)
    launch = ["closeranks", "run", "-n", str(ranks), "--elastic"]
    report = run_script(launch, "elastic_generate.py", args)
    tokens: list[int] = report["tokens"]
    before = report["sizes"].index(args.survivors)
    head, whole = decode(tokens[:before]), decode(tokens)
    show(f"{head} [{ranks} ranks -> {args.survivors}]{whole[len(head) :]}")
    return tokens


def show(text: str) -> None:
    print(textwrap.indent(text, "  | ", bool), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_generation_options(parser)
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--survivors", type=positive, default=2, help="of the last act")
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

    def decode(tokens: list[int]) -> str:
        return str(tokenizer.decode(prompt + tokens))

    def measure(backend: str, launcher: str) -> float:
        print(f"\n{backend}, {args.ranks} ranks, started by {launcher}:", flush=True)
        result = run_job(backend, launcher, args)
        show(decode(result.tokens))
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

    if (tokens := lose_a_rank(args, decode)) != expected:
        sys.exit(f"Wrong tokens after the loss: {tokens}\nThe unsharded model: {expected}")
    print("The survivors sharded the model again and finished with the same tokens.")


if __name__ == "__main__":
    main()
