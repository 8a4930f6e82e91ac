"""Loading an expert-parallel model, reading lost experts again, and saving."""

import ast
import copy
import functools
import itertools
import os
import re
import signal
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import closeranks as cr
from chaos_experts import example, greedy_answer
from closeranks.torch._moe import saving
from closeranks.torch.moe import ExpertParallel
from moe_models import (
    VOCABULARY,
    assert_same_output,
    assert_same_weights,
    loss_of,
    make_model,
    output_of,
)
from ranks import FORK, run_joined, run_ranks
from torch_jobs import die

ELASTIC = {"CLOSERANKS_ELASTIC": "1"}


def lose_the_last_rank(comm):
    comm.barrier()
    if comm.rank == comm.size - 1:
        die()
    with pytest.raises(cr.RankFailure):
        comm.barrier()
    return comm.shrink()


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def test_a_rank_reads_only_its_own_experts(tmp_path):
    oracle = make_model("mixtral", intermediate_size=512)
    oracle.generation_config.max_new_tokens = 3
    oracle.save_pretrained(tmp_path, max_shard_size="2MB")
    stored = sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))

    def body(comm):
        ExpertParallel.from_pretrained(tmp_path, comm)  # The first call imports modules.
        before = bytes_read()
        model = ExpertParallel.from_pretrained(str(tmp_path), comm, dtype=" BFloat16").model
        assert stored / 2 < bytes_read() - before < stored * 0.6
        assert model.generation_config.max_new_tokens == 3
        assert not model.training
        assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
        assert_same_weights(model, oracle.bfloat16())

    run_joined(2, body)


def test_a_checkpoint_that_cannot_give_the_model_is_refused(tmp_path):
    oracle = make_model("mixtral", num_hidden_layers=1)
    oracle.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    whole = {key: tensor.clone() for key, tensor in load_file(file).items()}

    def body(comm):
        gaps = {"experts.3.w1": "has 8 experts", "w2": "down_proj", "q_proj": "q_proj"}
        for gap, cause in gaps.items():
            save_file({key: each for key, each in whole.items() if gap not in key}, file)
            with pytest.raises(ValueError, match=cause):
                ExpertParallel.from_pretrained(tmp_path, comm)
        file.unlink()
        with pytest.raises(ValueError, match="replicas"):
            ExpertParallel.from_pretrained(tmp_path, comm, replicas=0)
        with pytest.raises(ValueError, match="must be float32"):
            ExpertParallel.from_pretrained(tmp_path, comm, dtype=torch.float64)
        with pytest.raises(FileNotFoundError, match="no such folder"):
            ExpertParallel.from_pretrained(tmp_path / "absent", comm)
        with pytest.raises(OSError, match=r"model\.safetensors"):
            ExpertParallel.from_pretrained(tmp_path, comm)
        oracle.config.quantization_config = {"quant_method": "fp8"}
        oracle.config.save_pretrained(tmp_path)
        with pytest.raises(ValueError, match="quantized"):
            ExpertParallel.from_pretrained(tmp_path, comm)

    run_joined(1, body)


def test_experts_without_a_replica_are_dropped_until_they_are_loaded(tmp_path):
    oracle = make_model("mixtral")

    def load(name, expert):
        return oracle.get_parameter(name)[expert]

    def body(comm):
        model = copy.deepcopy(oracle)
        parallel = ExpertParallel(model, comm, drop_missing=True)
        kept = set(model.parameters())
        comm = lose_the_last_rank(comm)

        with pytest.raises(cr.Error, match=r"experts \[6, 7\]"):
            parallel.rebalance(comm)
        with pytest.raises(cr.Error, match=r"experts \[6, 7\]"):
            parallel.save_pretrained(tmp_path, comm)
        with pytest.raises(cr.Error if comm.rank else ValueError, match="must return the shape"):
            parallel.rebalance(comm, load if comm.rank else lambda *_: torch.ones(3))
        output_of(model, comm.rank)
        assert parallel.placement[6:] == [[], []]
        dropped = parallel.dropped
        assert dropped > 0

        taken = parallel.rebalance(comm, load)
        assert_same_output(model, oracle, comm.rank)
        assert parallel.dropped == dropped
        assert kept < set(model.parameters())
        return taken

    first, second, _ = run_joined(3, body, may_die=[2], env=ELASTIC)
    assert sorted(first + second) == [6, 7]


def test_lost_experts_are_read_again_only_if_the_files_have_their_values(tmp_path):
    oracle = make_model("granitemoe", num_hidden_layers=2)
    for folder in ("first", "overwritten"):
        oracle.save_pretrained(tmp_path / folder)

    def body(comm):
        def load(folder="first"):
            parallel = ExpertParallel.from_pretrained(tmp_path / folder, comm)
            return parallel, [
                x for name, x in parallel.model.named_parameters() if "experts" in name
            ]

        def step(parallel):
            loss_of(parallel.model, comm.rank).backward()
            parallel.sum_gradients(comm)
            torch.optim.SGD(parallel.model.parameters(), 0.1).step()

        (untouched, _), (overwritten, _) = load(), load("overwritten")
        frozen, matrices = load()
        for matrix in matrices:
            matrix.requires_grad_(False)
        step(frozen)
        only_the_lost_trained, matrices = load()
        for matrix in matrices:
            matrix.requires_grad_(comm.rank == 2)
        step(only_the_lost_trained)
        edited, matrices = load()
        if comm.rank == 1:
            matrices[0].detach()[3, 5] = 1
        scaled, matrices = load()
        matrices[-1].data *= 2
        saved, _ = load()
        step(saved)
        saved.save_pretrained(tmp_path / "second", comm)
        if comm.rank == 0:
            make_model("granitemoe", num_hidden_layers=3).save_pretrained(tmp_path / "overwritten")

        comm = lose_the_last_rank(comm)
        for parallel in (only_the_lost_trained, edited, scaled):
            with pytest.raises(cr.Error, match=r"\[6, 7\].* have been trained"):
                parallel.rebalance(comm)
        with pytest.raises(OSError, match="have changed"):
            overwritten.rebalance(comm)
        for parallel in (untouched, frozen, saved):
            assert len(parallel.rebalance(comm)) == 1
        assert_same_output(untouched.model, oracle, comm.rank)
        assert not any(
            x.requires_grad for y, x in frozen.model.named_parameters() if "experts" in y
        )
        assert_same_weights(saved.model, type(oracle).from_pretrained(tmp_path / "second"))

    run_joined(3, body, may_die=[2], env=ELASTIC)


def test_a_save_that_is_killed_at_any_step_leaves_a_whole_checkpoint(tmp_path):
    earlier = make_model("mixtral", num_hidden_layers=2)
    later = make_model("mixtral", num_hidden_layers=1, intermediate_size=32)
    outcomes = []

    def save(comm, folder, fatal):
        steps = itertools.count()

        def mortal(change):
            return lambda *x, **y: die() if next(steps) == fatal else change(*x, **y)

        os.replace, os.unlink, saving.save_file = map(mortal, (os.replace, os.unlink, save_file))
        ExpertParallel(later, comm).save_pretrained(folder, comm)
        return "finished"

    for fatal in itertools.count():
        folder = tmp_path / str(fatal)
        earlier.save_pretrained(folder)
        (folder / "tokenizer.json").write_text("{}")
        (result,) = run_joined(1, functools.partial(save, folder=folder, fatal=fatal), may_die=[0])
        found = type(later).from_pretrained(folder)
        outcomes.append(found.config.num_hidden_layers)
        assert_same_weights(found, earlier if outcomes[-1] == 2 else later)
        if result == "finished":
            break
    assert outcomes == sorted(outcomes, reverse=True)
    assert min(outcomes.count(2), outcomes.count(1)) > 3

    # The next save removes whatever a killed one has left.
    for interrupted in (tmp_path / "2", tmp_path / str(outcomes.index(1))):
        run_joined(1, functools.partial(save, folder=interrupted, fatal=None))
        names = [
            sorted(re.sub(r"-\w{8}", "", x.name) for x in y.iterdir())
            for y in (interrupted, folder)
        ]
        assert names[0] == names[1]
        assert "tokenizer.json" in names[0]


def test_all_ranks_learn_why_a_save_failed(tmp_path):
    oracle = make_model("mixtral", num_hidden_layers=1)
    (tmp_path / "file").touch()

    def body(comm):
        parallel = ExpertParallel(copy.deepcopy(oracle), comm)
        with pytest.raises(cr.Error if comm.rank else OSError, match="File exists"):
            parallel.save_pretrained(tmp_path / "file", comm)
        with pytest.raises(cr.Mismatch, match="save_pretrained to"):
            parallel.save_pretrained(tmp_path / str(comm.rank), comm)
        head, parallel.model.lm_head = parallel.model.lm_head, torch.nn.Identity()
        with pytest.raises(cr.Error if comm.rank else ValueError, match=r"lm_head\.weight"):
            parallel.save_pretrained(tmp_path / "model", comm)
        parallel.model.lm_head = head
        parallel.save_pretrained(tmp_path / "model", comm)
        assert_same_weights(type(oracle).from_pretrained(tmp_path / "model"), oracle)

    run_joined(2, body)


@pytest.mark.parametrize("replicas", ["1", "2"])
def test_the_example_changes_no_token(replicas, tmp_path, capfd, monkeypatch):
    oracle = make_model("granitemoe", num_hidden_layers=2)
    oracle.save_pretrained(tmp_path)
    words = sorted({word for question in example.QUESTIONS for word in question.split()})
    words += [f"w{each}" for each in range(len(words), VOCABULARY)]
    backend = Tokenizer(models.WordLevel({word: each for each, word in enumerate(words)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    example.AutoTokenizer.from_pretrained(tmp_path)  # Its imports then precede the forks.

    # Under the launcher each rank would take seconds to import transformers.
    def respawn(rank):
        if rank == 0:
            doomed = FORK.Process(target=example.main)
            doomed.start()
            doomed.join()
            assert doomed.exitcode == -signal.SIGKILL
            os.environ["CLOSERANKS_JOIN"] = "1"
        example.main()

    options = ["--model", str(tmp_path), "--replicas", replicas, "--tokens", "12"]
    monkeypatch.setattr("sys.argv", ["elastic_experts.py", *options])
    run_ranks(3, respawn)
    output = capfd.readouterr().out
    answers = re.findall(r"member (\d) ([a-z ]+), on (\d) ranks: (.*)", output)
    assert sorted(answer[:3] for answer in answers) == sorted(
        [(member, "undisturbed", "3") for member in "012"]
        + [(member, "through the kill", "2") for member in "12"]
        + [(member, "restored", "3") for member in "123"]
    )
    expected = [greedy_answer(oracle, tokenizer.encode(each), 12) for each in example.QUESTIONS]
    for member, _, _, text in answers:
        assert ast.literal_eval(text) == tokenizer.decode(expected[int(member)])
    assert re.search(r"member 3 joined and took experts \[\d, \d", output)
