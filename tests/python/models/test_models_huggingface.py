"""Hugging Face's libraries, each against a single process."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM

from closeranks.torch import communicator, replace_gloo
from ranks import run_ranks
from small_model import assert_trains_like_one_process, make_model

ACCELERATE_SCRIPT = """
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
total = accelerator.reduce(torch.tensor([3.0, 4.0])[accelerator.process_index], "sum")

# Imported last, so that only the variable can have replaced Gloo.
from closeranks.torch import communicator

print(communicator().size, total.item())
"""


def test_transformers_tp_plan(tmp_path):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    oracle = LlamaForCausalLM(config).eval()
    oracle.save_pretrained(tmp_path)
    prompt = torch.randint(3, config.vocab_size, (2, 7))
    greedy = {"max_new_tokens": 8, "do_sample": False}

    def body(rank):
        dist.init_process_group("closeranks")
        model = LlamaForCausalLM.from_pretrained(tmp_path, tp_plan="auto")
        weight = model.model.layers[0].mlp.up_proj.weight
        assert weight.to_local().shape == (24, 32)
        assert communicator(weight.device_mesh.get_group()).size == 2
        with torch.no_grad():
            assert_close(model(prompt).logits, oracle(prompt).logits)
        assert torch.equal(model.generate(prompt, **greedy), oracle.generate(prompt, **greedy))

    run_ranks(2, body)


def test_accelerate_trains_on_closeranks_after_replace_gloo():
    def body(rank):
        replace_gloo()
        accelerator = Accelerator(cpu=True)
        assert communicator().size == 2
        assert_trains_like_one_process(accelerator.prepare(make_model(seed=rank)), rank, 2)
        assert accelerator.gather(torch.tensor([10 + rank])).tolist() == [10, 11]

    run_ranks(2, body)


def test_an_unchanged_accelerate_script_runs_on_closeranks_with_the_variable():
    def body(rank):
        # A fresh interpreter, because the variable must be set before torch is imported.
        return subprocess.check_output([sys.executable, "-c", ACCELERATE_SCRIPT], text=True)

    outputs = run_ranks(2, body, env={"CLOSERANKS_REPLACE_GLOO": "1"}, timeout=120)
    assert outputs == ["2 7.0\n"] * 2


def test_accelerate_stays_on_gloo_unless_asked():
    def body(rank):
        Accelerator(cpu=True).wait_for_everyone()
        assert dist.get_backend() == "gloo"
        with pytest.raises(ValueError):
            communicator()

    run_ranks(2, body)
