"""Expert-parallel models of transformers, with seeded random weights, against a single process."""

import copy
import itertools
import json
import os
import re
import signal

import pytest
import torch
from torch.testing import assert_close
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import closeranks as cr
from chaos_experts import example, greedy_answer, run_kills
from closeranks.torch import _expert_model
from closeranks.torch.moe import ExpertParallel
from ranks import FORK, run_joined, run_ranks
from torch_jobs import die


def make_qwen():
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=example.VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        moe_intermediate_size=24,
        num_hidden_layers=3,
        mlp_only_layers=[1],
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=4,
        initializer_range=0.2,
    )
    return Qwen3MoeForCausalLM(config).eval()


def text_of(rank):
    return torch.tensor([example.make_prompt(3 * rank)])


def counterpart(tensors, name):
    """Of a parameter of an expert-parallel model, among those of the original."""
    stack, _, expert = name.rpartition(".")
    return tensors[stack][int(expert)] if expert.isdigit() else tensors[name]


def assert_same_logits(model, oracle, rank):
    assert_close(model(text_of(rank)).logits, oracle(text_of(rank)).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make_model", [example.make_model, make_qwen], ids=["mixtral", "qwen"])
def test_logits_and_gradients_match_one_process(make_model):
    oracle = make_model()
    for rank in range(3):
        oracle(text_of(rank), labels=text_of(rank)).loss.backward()
    gradients = {name: parameter.grad for name, parameter in oracle.named_parameters()}
    oracle.zero_grad()

    def check(comm, **options):
        model, text = copy.deepcopy(oracle), text_of(comm.rank)
        parallel = ExpertParallel(model, comm, **options)
        assert_same_logits(model, oracle, comm.rank)
        model(text, labels=text).loss.backward()
        parallel.sum_gradients(comm)
        for name, parameter in model.named_parameters():
            assert_close(parameter.grad, counterpart(gradients, name), atol=1e-4, rtol=1e-4)
            assert parameter.untyped_storage().nbytes() == parameter.nbytes
        stack = model.model.layers[0].mlp.experts.down_proj
        own = [expert for expert, ranks in enumerate(parallel.placement) if comm.rank in ranks]
        assert sorted(map(int, stack)) == own
        greedy = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(text, **greedy), oracle.generate(text, **greedy))
        return [each.grad.numpy().tobytes() for each in model.parameters()]

    def body(comm):
        check(comm)
        check(comm, replicas=2)
        check(comm, placement=[[0, 2]] * oracle.model.layers[0].mlp.experts.num_experts)
        return check(comm, replicas=3)

    first, *others = run_joined(3, body)
    assert others == [first] * 2


def test_experts_without_a_replica_are_dropped_until_they_are_loaded():
    oracle = example.make_model()

    def load(name, expert):
        return oracle.get_parameter(name)[expert]

    def body(comm):
        model = copy.deepcopy(oracle)
        with pytest.raises(ValueError, match="no Mixtral"):
            ExpertParallel(model.lm_head, comm)
        parallel = ExpertParallel(model, comm, drop_missing=True)
        kept = set(model.parameters())
        comm.barrier()
        if comm.rank == 2:
            die()
        with pytest.raises(cr.RankFailure):
            model(text_of(comm.rank))
        comm = comm.shrink()

        with pytest.raises(cr.Error, match=r"experts \[6, 7\]"):
            parallel.rebalance(comm)
        with pytest.raises(cr.Error if comm.rank else ValueError):
            parallel.rebalance(comm, load if comm.rank else lambda *_: torch.ones(3))
        model(text_of(comm.rank))
        assert parallel.placement[6:] == [[], []]
        dropped = parallel.dropped
        assert dropped > 0

        taken = parallel.rebalance(comm, load)
        assert_same_logits(model, oracle, comm.rank)
        assert parallel.dropped == dropped
        assert kept < set(model.parameters())
        return taken

    first, second, _ = run_joined(3, body, may_die=[2], env={"CLOSERANKS_ELASTIC": "1"})
    assert sorted(first + second) == [6, 7]


def test_the_example_changes_no_token(capfd, monkeypatch):
    # Under the launcher each rank would take seconds to import transformers.
    def respawn(rank):
        if rank == 0:
            doomed = FORK.Process(target=example.main)
            doomed.start()
            doomed.join()
            assert doomed.exitcode == -signal.SIGKILL
            os.environ["CLOSERANKS_JOIN"] = "1"
        example.main()

    monkeypatch.setattr("sys.argv", ["elastic_experts.py"])
    run_ranks(4, respawn)
    output = capfd.readouterr().out
    answers = re.findall(r"member (\d) ([a-z ]+), on (\d) ranks: (.*)", output)
    assert sorted(answer[:3] for answer in answers) == sorted(
        [(member, "undisturbed", "4") for member in "0123"]
        + [(member, "through the kill", "3") for member in "123"]
        + [(member, "restored", "4") for member in "1234"]
    )
    oracle = example.make_model()
    expected = [greedy_answer(oracle, example.make_prompt(member), 12) for member in range(5)]
    for member, _, _, tokens in answers:
        assert json.loads(tokens) == expected[int(member)]
    assert re.search(r"member 4 joined and took experts \[\d, \d, \d, \d\]", output)


def test_random_kills_yield_no_wrong_token():
    tally = run_kills(seed=0, count=6)
    assert tally["killed in dispatch"] + tally["killed in combine"] == 6
    assert tally["right tokens"] > 0
    assert tally["wrong tokens"] == 0


def test_a_failed_sum_of_gradients_changes_none():
    oracle = make_qwen()

    calls = itertools.count(1)

    def die_at_the_third(parameter):
        return die() if next(calls) == 3 else parameter.grad

    def body(comm):
        model, text = copy.deepcopy(oracle), text_of(comm.rank)
        parallel = ExpertParallel(model, comm, replicas=2)
        model(text, labels=text).loss.backward()
        before = [each.grad.clone() for each in model.parameters()]
        if comm.rank == 2:
            _expert_model._gradient_of = die_at_the_third
        with pytest.raises(cr.RankFailure):
            parallel.sum_gradients(comm)
        return all(map(torch.equal, before, (each.grad for each in model.parameters())))

    assert run_joined(3, body, env={"CLOSERANKS_ELASTIC": "1"}, may_die=[2])[:2] == [True, True]


def test_a_rank_whose_experts_get_no_rows_still_runs_backward():
    oracle = example.make_model()

    def body(comm):
        model = copy.deepcopy(oracle)
        ExpertParallel(model, comm)
        layer = model.model.layers[0].mlp.experts
        x = torch.ones(3, model.config.hidden_size)
        y = layer(x, torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1))
        gradients = torch.autograd.grad(y.sum(), list(layer.parameters()))
        comm.barrier()
        return any(bool(each.any()) for each in gradients)

    assert run_joined(2, body) == [True, False]
