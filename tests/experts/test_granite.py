"""IBM's pretrained Granite, against one process. The tests need 12 GB of memory."""

import ast
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from chaos_experts import example
from closeranks.torch.moe import ExpertParallel
from ranks import run_joined, run_ranks

TOKENS = 16
LIMIT = 900

pytestmark = pytest.mark.timeout(LIMIT)


def answer(model, question, count=TOKENS):
    tokenizer = AutoTokenizer.from_pretrained(example.MODEL)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=count, do_sample=False)
    return [tokenizer.decode(each) for each in tokens[0, prompt["input_ids"].size(1) :]]


@pytest.fixture(scope="module")
def expected():
    def body(_rank):
        model = AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)
        return [answer(model, question) for question in example.QUESTIONS]

    return run_ranks(1, body, timeout=LIMIT)[0]


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_give_the_greedy_tokens_of_one_process(size, expected):
    def body(comm):
        model = ExpertParallel.from_pretrained(example.MODEL, comm, dtype=torch.float32).model
        return answer(model, example.QUESTIONS[comm.rank], TOKENS - comm.rank)

    found = run_joined(size, body, timeout=LIMIT)
    assert found == [expected[rank][: TOKENS - rank] for rank in range(size)]


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_example_finishes_the_same_text_through_a_kill(replicas, expected):
    launcher = [sys.executable, "-m", "closeranks", "run", "-n", "2", "--respawn"]
    options = ["--tokens", str(TOKENS), "--replicas", str(replicas)]
    command = [*launcher, example.__file__, *options]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    answers = re.findall(r"member (\d) ([a-z ]+), on \d ranks: (.*)", output)
    assert len(answers) == 5
    assert ("1", "through the kill") in [each[:2] for each in answers]
    for member, _, text in answers:
        assert ast.literal_eval(text) == "".join(expected[int(member)])
