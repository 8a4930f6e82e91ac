"""Expert-parallel models of transformers, with seeded random weights, against a single process."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import closeranks as cr
from chaos_experts import run_kills
from closeranks.torch._moe import compute, gradients
from closeranks.torch.moe import ExpertParallel
from moe_models import (
    EXPERTS,
    assert_same_gradients,
    assert_same_output,
    check_family,
    gradients_of_one_process,
    loss_of,
    make_model,
    output_of,
    text_of,
)
from ranks import run_joined
from torch_jobs import die


# One of each layout and stored format. `make test-experts` has all the families.
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoe", "ergo"])
def test_a_family_matches_one_process(family, tmp_path):
    check_family(family, tmp_path)


# grouped_mm refuses rows of 18 floats.
@pytest.mark.parametrize("width", [24, 18])
def test_outputs_and_gradients_match_one_process_in_any_placement(width):
    oracle = make_model("qwen3_moe", mlp_only_layers=[1], moe_intermediate_size=width)
    expected = gradients_of_one_process(oracle, 3)

    def check(comm, checkpointing=False, **options):
        model = copy.deepcopy(oracle).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        parallel = ExpertParallel(model, comm, **options)
        assert_same_output(model, oracle, comm.rank)
        loss_of(model, comm.rank).backward()
        parallel.sum_gradients(comm)
        assert_same_gradients(model, expected)
        stack = model.model.layers[0].mlp.experts.down_proj
        own = [expert for expert, ranks in enumerate(parallel.placement) if comm.rank in ranks]
        assert sorted(map(int, stack)) == own
        assert all(x.untyped_storage().nbytes() == len(own) * x.nbytes for x in stack.values())
        return [each.grad.numpy().tobytes() for each in model.parameters()]

    def body(comm):
        check(comm)
        check(comm, checkpointing=True, replicas=2)
        check(comm, placement=[[0, 2]] * EXPERTS)
        return check(comm, replicas=3)

    first, *others = run_joined(3, body)
    assert others == [first] * 2


def test_a_layer_runs_two_grouped_products_after_any_change_of_its_weights(monkeypatch):
    oracle = make_model("mixtral", num_hidden_layers=1)
    calls, grouped_mm = [], nn.functional.grouped_mm
    monkeypatch.setattr(
        nn.functional, "grouped_mm", lambda *x, **y: calls.append(x) or grouped_mm(*x, **y)
    )

    def body(comm):
        model = copy.deepcopy(oracle)
        with torch.inference_mode():
            ExpertParallel(model, comm)
        doubled = {name: 2 * tensor for name, tensor in model.state_dict().items()}
        model.load_state_dict(doubled, assign=True)
        oracle.load_state_dict({name: 2 * tensor for name, tensor in oracle.state_dict().items()})
        assert_same_output(model, oracle, comm.rank)
        assert len(calls) == 2

        layer, whole = (each.model.layers[0].mlp.experts for each in (model, oracle))
        routed = torch.randn(4, 64), torch.arange(8).view(4, 2), torch.rand(4, 2)
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(layer(*routed), whole(*routed), atol=0.05, rtol=0.02)
        model.bfloat16()
        assert output_of(model, comm.rank).dtype == torch.bfloat16
        assert len(calls) == 4

    run_joined(2, body)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_many_rows_are_multiplied_in_float32_where_the_cpu_lacks_the_dtype(
    family, dtype, monkeypatch
):
    model = make_model(family, num_hidden_layers=1).to(dtype)
    oracle = copy.deepcopy(model).float().model.layers[0].mlp.experts
    monkeypatch.setattr(compute, "_lacks_kernels", lambda _: True)
    # Expert 0 gets no row.
    x, ids = torch.randn(64, 64).to(dtype), torch.arange(128).view(64, 2) % 7 + 1
    weights = torch.rand(64, 2).to(dtype)
    expected = oracle(x.float(), ids, weights.float()).detach()

    def body(comm):
        ExpertParallel(model, comm)
        monkeypatch.delattr(nn.functional, "grouped_mm")
        with torch.no_grad():
            found = model.model.layers[0].mlp.experts(x, ids, weights)
        assert found.dtype == dtype
        error = (found - expected).norm() / expected.norm()
        assert error < 2 * torch.finfo(dtype).eps

    run_joined(2, body)


class Adapter(nn.Module):
    """As PEFT wraps the module of a parameter in `target_parameters`."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer


def test_what_cannot_be_converted_is_refused_before_any_change():
    oracle = make_model("mixtral")

    class Overriding(type(oracle.model.layers[0].mlp.experts)):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    def fewer(block, _first):
        for name, parameter in list(block.experts.named_parameters()):
            setattr(block.experts, name, nn.Parameter(parameter[:4]))

    changes = [
        ("LoRA", lambda x, _: setattr(x, "experts", Adapter(x.experts))),
        (
            "LoRA",
            lambda x, _: parametrize.register_parametrization(x.experts, "down_proj", nn.Tanh()),
        ),
        ("replaced the forward", lambda x, _: setattr(x.experts, "__class__", Overriding)),
        ("has .*'scale'", lambda x, _: x.experts.register_buffer("scale", torch.ones(8))),
        ("float64", lambda x, _: x.double()),
        ("tied", lambda x, first: setattr(x.experts, "down_proj", first.experts.down_proj)),
        (r"have \[4, 8\] experts", fewer),
    ]

    def body(comm):
        def assert_refused(model, cause, **options):
            before = dict(model.named_parameters())
            with pytest.raises(ValueError, match=cause):
                ExpertParallel(model, comm, **options)
            assert list(map(id, model.parameters())) == list(map(id, before.values()))

        for cause, change in changes:
            model = copy.deepcopy(oracle)
            change(model.model.layers[-1].mlp, model.model.layers[0].mlp)
            assert_refused(model, cause)
        assert_refused(oracle.lm_head, "no module that uses the experts interface")
        assert_refused(oracle, "e9m9", wire="e9m9")
        assert_refused(ExpertParallel(oracle, comm).model, "already")

    run_joined(1, body)


def test_ranks_in_different_layers_raise():
    oracle = make_model("mixtral")

    def body(comm):
        layer = ExpertParallel(oracle, comm).model.model.layers[comm.rank].mlp
        with pytest.raises(cr.Mismatch, match=r"layers\.0\.mlp\.experts.*layers\.1\.mlp"):
            layer(torch.ones(1, 2, 64))

    run_joined(2, body)


def test_generate_serves_other_ranks_until_all_have_finished():
    oracle = make_model("gpt_oss")
    stop = int(oracle.generate(text_of(0), max_new_tokens=2)[0, -1])
    requests = [
        {"max_new_tokens": 20, "eos_token_id": stop},
        {"max_new_tokens": 7, "num_beams": 2},
        {"max_new_tokens": 4, "prefill_chunk_size": 3},
    ]
    answers = [oracle.generate(text_of(rank), **each) for rank, each in enumerate(requests)]
    assert answers[0].size(1) <= text_of(0).size(1) + 2

    def body(comm):
        model, text = ExpertParallel(oracle, comm).model, text_of(comm.rank)
        assert torch.equal(model.generate(text, **requests[comm.rank]), answers[comm.rank])
        if comm.rank == 0:
            with pytest.raises(ValueError, match="no_such_option"):
                model.generate(text, no_such_option=1)
        else:
            assert torch.equal(model.generate(text, **requests[comm.rank]), answers[comm.rank])
        comm.barrier()

    run_joined(3, body)


def test_random_kills_yield_no_wrong_token():
    tally = run_kills(seed=0, count=6)
    assert tally["killed in dispatch"] + tally["killed in combine"] == 6
    assert tally["right tokens"] > 0
    assert tally["wrong tokens"] == 0


def test_a_failed_sum_of_gradients_changes_none():
    oracle = make_model("qwen3_moe")

    calls = itertools.count(1)

    def die_at_the_third(parameter):
        return die() if next(calls) == 3 else parameter.grad

    def body(comm):
        model = copy.deepcopy(oracle)
        parallel = ExpertParallel(model, comm, replicas=2)
        loss_of(model, comm.rank).backward()
        before = [each.grad.clone() for each in model.parameters()]
        if comm.rank == 2:
            gradients._gradient_of = die_at_the_third
        with pytest.raises(cr.RankFailure):
            parallel.sum_gradients(comm)
        return all(map(torch.equal, before, (each.grad for each in model.parameters())))

    assert run_joined(3, body, env={"CLOSERANKS_ELASTIC": "1"}, may_die=[2])[:2] == [True, True]


def test_a_rank_whose_experts_get_no_rows_still_runs_backward():
    oracle = make_model("mixtral")

    def body(comm):
        model = copy.deepcopy(oracle)
        ExpertParallel(model, comm)
        layer = model.model.layers[0].mlp.experts
        x = torch.ones(3, model.config.hidden_size)
        y = layer(x, torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1))
        found = torch.autograd.grad(y.sum(), list(layer.parameters()))
        comm.barrier()
        return any(bool(each.any()) for each in found)

    assert run_joined(2, body) == [True, False]
