"""The demo, and the sharded model behind it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from ranks import run_ranks

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.timeout(660)
def test_demo_generates_the_tokens_of_the_unsharded_model():
    command = [sys.executable, EXAMPLES / "demo.py", "--tokens=6", "--repeats=1", "--survivors=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as demo:
        try:
            # The limit leaves time to download the model.
            output, _ = demo.communicate(timeout=600)
        finally:
            if demo.poll() is None:
                # The launchers are in the group, and take their ranks with them.
                os.killpg(demo.pid, signal.SIGTERM)

    assert demo.returncode == 0, output
    assert output.count("become the most powerful machines on the") == 3
    assert "All 6 tokens equal the unsharded model's" in output
    assert "x Gloo" in output
    assert "become the most powerful [2 ranks -> 1] machines on the" in output
    assert "finished with the same tokens" in output


@pytest.fixture
def small_gpt2(monkeypatch):
    """A model, a prompt and the next 16 tokens."""
    monkeypatch.syspath_prepend(EXAMPLES)
    from demo import unsharded_tokens

    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=2, n_head=5, n_embd=40, n_inner=53, vocab_size=101, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():
        # Biases start at zero, which would hide one that is added on every rank.
        torch.nn.init.normal_(parameter, mean=0, std=0.2 if parameter.dim() == 1 else 0.5)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            torch.nn.init.normal_(module.weight, mean=1, std=0.2)
    prompt = [3, 14, 15, 92]
    expected = unsharded_tokens(model, prompt, 16)
    assert len(set(expected)) > 4
    return model, prompt, expected


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_shards_may_be_uneven_or_hold_no_head(size, small_gpt2):
    from sharded_gpt2 import ShardedGpt2

    model, prompt, expected = small_gpt2

    def body(rank):
        dist.init_process_group("closeranks")
        return list(ShardedGpt2(model, rank, size).generate(prompt, 16))

    assert run_ranks(size, body) == [expected] * size


def test_generation_outlives_one_rank_after_another(small_gpt2):
    from elastic_generate import generate_through_failures

    model, prompt, expected = small_gpt2
    last_token = {0: 3, 2: 9}

    def body(rank):
        dist.init_process_group("closeranks")
        tokens = []
        for token in generate_through_failures(model, prompt, 16):
            tokens.append(token)
            if len(tokens) == last_token.get(rank):
                os.kill(os.getpid(), signal.SIGKILL)
        return tokens, dist.get_world_size()

    results = run_ranks(4, body, may_die=last_token, env={"CLOSERANKS_ELASTIC": "1"})
    assert results[1] == results[3] == (expected, 2)
