"""The plugin in a real vLLM, against the tokens that transformers gives in one process."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from clusters import new_cluster
from launching import CLOSERANKS, has_died
from vllm_server import MODELS, Server

pytestmark = pytest.mark.timeout(900)

PROMPTS = ["Alan Turing theorized that computers would one day become", "The capital of France is"]
TOKENS = 16
EAGER = "--enforce-eager"


@functools.cache
def expected(model):
    tokenizer = AutoTokenizer.from_pretrained(MODELS / model)
    whole = AutoModelForCausalLM.from_pretrained(MODELS / model, dtype=torch.float32)
    continuations = []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        for _ in range(TOKENS):
            with torch.no_grad():
                ids = torch.cat([ids, whole(ids).logits[:, -1:].argmax(-1)], 1)
        continuations.append(ids[0, -TOKENS:].tolist())
    return continuations


@contextlib.contextmanager
def serving(nodes, model, *flags, **variables):
    variables |= {"CLOSERANKS_LOG": "debug"}
    with (
        new_cluster(nodes) as cluster,
        Server(cluster.hosts, model, *flags, variables=variables) as server,
    ):
        server.wait_until_ready()
        yield server


def check_tokens(server, model, *calls):
    """The prompts go in together, so that a batch holds requests of different lengths."""
    start = len(server.nodes[0].output)
    with ThreadPoolExecutor() as threads:
        tokens = list(threads.map(lambda prompt: server.complete(prompt, TOKENS), PROMPTS))
    assert tokens == expected(model)
    logged = re.findall(r"closeranks DEBUG .*", server.nodes[0].output[start:])
    for call in calls:
        assert sum(call in line for line in logged) >= TOKENS, call


def worker(node, rank):
    return int(re.search(rf"\(Worker_TP{rank} pid=(\d+)\)", node.output)[1])


def status_on(host):
    return subprocess.run(
        host.command(*CLOSERANKS, "status"), capture_output=True, text=True
    ).stdout


def lose_worker_1(server, *, frozen=False):
    first, lost = server.nodes[0], worker(server.nodes[-1], 1)
    survivor, start = worker(first, 0), len(first.output)
    with ThreadPoolExecutor() as thread:
        request = thread.submit(server.complete, PROMPTS[0], 200)
        first.wait_for(lambda: first.output[start:].count("all_reduce") > 100)
        os.kill(lost, signal.SIGSTOP)
        if not frozen:
            # Between two steps vLLM itself would be the first to notice the death.
            first.wait_for(lambda: "waiting for rank 1" in status_on(server.hosts[0]), 60)
            os.kill(lost, signal.SIGKILL)
        signalled = time.monotonic()
        first.wait_for(lambda: re.search(r"Worker_TP0.*RankFailure: .*rank 1 ", first.output), 60)
        print(f"named after {time.monotonic() - signalled:.2f} s")
        with pytest.raises(OSError):
            request.result()
    print(f"the request failed after {time.monotonic() - signalled:.2f} s")
    first.wait_for(lambda: has_died(survivor), 60)
    print(f"worker 0 ended after {time.monotonic() - signalled:.2f} s")


@pytest.mark.parametrize("nodes", [1, 2])
def test_two_workers_give_one_processs_tokens_and_name_a_dead_one(nodes):
    with serving(nodes, "gpt2", "-tp", 2, EAGER, CLOSERANKS_HEARTBEAT="60") as server:
        check_tokens(server, "gpt2", "all_reduce")
        lose_worker_1(server)


def test_a_compiled_model_gives_the_same_tokens_and_names_a_frozen_worker():
    variables = {"VLLM_TARGET_DEVICE": "cpu", "CLOSERANKS_HEARTBEAT": "3"}
    with serving(1, "gpt2", "-tp", 2, **variables) as server:
        check_tokens(server, "gpt2", "all_reduce")
        lose_worker_1(server, frozen=True)


def test_pipeline_stages():
    with serving(1, "gpt2", "-pp", 2, EAGER) as server:
        check_tokens(server, "gpt2")


def test_a_mixture_of_experts_runs_data_parallel():
    expected("granite")  # Before the workers take their share of the memory.
    with serving(1, "granite", "-dp", 2, "--api-server-count", 1, EAGER) as server:
        check_tokens(server, "granite", "all_gather", "reduce_scatter")


def test_expert_parallel_is_refused():
    with pytest.raises(RuntimeError, match="cpu_fused_moe takes no map of experts"):
        serving(1, "granite", "-dp", 2, "--enable-expert-parallel", EAGER).__enter__()
