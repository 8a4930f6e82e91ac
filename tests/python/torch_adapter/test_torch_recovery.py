"""DDP goes on after real deaths, and learns what one process would from the survivors' data."""

import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import closeranks as cr
from _closeranks_entry_points import on_torch_import
from closeranks.torch import _backend, communicator, recover
from ranks import FORK, Died, run_ranks
from torch_jobs import assert_job_is, die, run_elastic, run_job

EXAMPLES = Path(__file__).parents[3] / "examples"
STEPS = 5
# Room for one parameter each, so that a step has several buckets in flight.
SMALL_BUCKETS = {"bucket_cap_mb": 1e-5}


class Net(torch.nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(3))
        self.spare = torch.nn.Linear(2, 2) if spare else None
        self.register_buffer("scale", torch.full((6,), 0.9))
        self.double()

    def forward(self, x):
        for layer in self.layers:
            x = torch.tanh(layer(x)) * self.scale
        return x.square().sum()


def batch(member, step):
    generator = torch.Generator().manual_seed(100 * step + member)
    return torch.randn(4, 6, generator=generator, dtype=torch.float64)


def make_optimizer(module):
    return torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.5)


def weights(module):
    return [parameter.tolist() for parameter in module.layers.parameters()]


def assert_learnt(actual, history):
    """`history` lists the members that took part in each step."""
    module = Net()
    optimizer = make_optimizer(module)
    for step, members in enumerate(history):
        optimizer.zero_grad()
        (sum(module(batch(member, step)) for member in members) / len(members)).backward()
        optimizer.step()
    torch.testing.assert_close(actual, weights(module), rtol=0, atol=1e-12)


def train(model, member, before_step=lambda step: None, on_failure=recover):
    optimizer, history = make_optimizer(model), []
    while len(history) < STEPS:
        before_step(len(history))
        optimizer.zero_grad()
        try:
            model(batch(member, len(history))).backward()
        except cr.RankFailure:
            on_failure()
            continue
        optimizer.step()
        history.append(communicator().members)
    return weights(model.module), history


def die_at_call(number):
    """From now on this process makes `number` collectives, and dies in place of the next."""
    calls, run = itertools.count(), _backend.Backend._run

    def run_or_die(*arguments, **keywords):
        if next(calls) == number:
            die()
        return run(*arguments, **keywords)

    _backend.Backend._run = run_or_die
    dist.group.WORLD._hooked = True  # Or the common calls would stay in native code.


def check_survivors(results, history):
    survivors = [result for result in results if not isinstance(result, Died)]
    assert len(survivors) == len(history[-1])
    assert all(result == survivors[0] for result in survivors)
    assert survivors[0][1] == history
    assert_learnt(survivors[0][0], history)


# Step 1 broadcasts twice to rebuild the buckets and once for the buffer, and reduces six buckets.
MOMENTS = {
    "first step": (0, 1),
    "rebuild begins": (1, 0),
    "rebuild ends": (1, 1),
    "buffers": (1, 2),
    "first bucket": (1, 3),
    "fourth bucket": (2, 4),
    "last bucket": (2, 6),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_ddp_goes_on_without_rank_0(moment):
    fatal_step, call = MOMENTS[moment]

    def body(rank):
        model = DistributedDataParallel(Net(), **SMALL_BUCKETS)
        return train(
            model, rank, lambda step: (rank, step) == (0, fatal_step) and die_at_call(call)
        )

    history = [[0, 1, 2]] * fatal_step + [[1, 2]] * (STEPS - fatal_step)
    check_survivors(run_elastic(3, body, may_die=[0]), history)


@pytest.mark.parametrize("fatal_step", [0, 2])
@pytest.mark.parametrize(
    "option", ["find_unused_parameters", "gradient_as_bucket_view", "static_graph", "hook"]
)
def test_ddp_options(option, fatal_step):
    def body(rank):
        module = Net(spare=option in ("find_unused_parameters", "static_graph"))
        options = {} if option == "hook" else {option: True}
        model = DistributedDataParallel(module, **SMALL_BUCKETS, **options)
        if option == "hook":
            model.register_comm_hook(None, allreduce_hook)
        return train(model, rank, lambda step: (rank, step) == (1, fatal_step) and die_at_call(1))

    history = [[0, 1, 2]] * fatal_step + [[0, 2]] * (STEPS - fatal_step)
    check_survivors(run_elastic(3, body, may_die=[1]), history)


@pytest.mark.parametrize("when", ["the others wait for it", "they have just agreed"])
def test_another_rank_dies_during_recovery(when):
    def die_in_recovery():
        if when == "the others wait for it":
            time.sleep(0.1)
            die()
        _backend.Backend.adopt = lambda *_: die()
        recover()

    def body(rank):
        def before_step(step):
            if (rank, step) == (0, 2):
                die_at_call(3)

        def recover_at_once():
            recover()
            assert_job_is([2, 3])

        model = DistributedDataParallel(Net(), **SMALL_BUCKETS)
        return train(model, rank, before_step, die_in_recovery if rank == 1 else recover_at_once)

    check_survivors(run_elastic(4, body, may_die=[0, 1]), [[0, 1, 2, 3]] * 2 + [[2, 3]] * 3)


@pytest.mark.parametrize("run", [run_elastic, run_job], ids=["elastic", "plain"])
def test_ddp_goes_on_down_to_one_rank(run):
    def body(rank):
        def before_step(step):
            if (rank, step) in ((2, 1), (0, 3)):
                die()

        return train(DistributedDataParallel(Net(), **SMALL_BUCKETS), rank, before_step)

    check_survivors(run(3, body, may_die=[0, 2]), [[0, 1, 2], [0, 1], [0, 1], [1], [1]])


def test_other_errors_leave_backward_as_they_are():
    def fail(_gradient):
        raise ZeroDivisionError

    def body(rank):
        model = DistributedDataParallel(Net(), **SMALL_BUCKETS)
        model.module.layers[0].weight.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            model(batch(rank, 0)).backward()
        finished.wait()

    finished = FORK.Barrier(2)
    run_elastic(2, body)


def become_a_newcomer():
    os.environ["CLOSERANKS_JOIN"] = "1"
    on_torch_import()  # A forked rank has imported torch already.


def test_newcomers_catch_up_and_outlive_the_veterans():
    """Rank 0 dies in step 1, two ranks come for step 2, and the last veteran dies in step 4."""

    def body(rank):
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        if rank >= 2:
            become_a_newcomer()
        dist.init_process_group("closeranks")
        module, history = Net(), []
        optimizer, member = make_optimizer(module), communicator().members[dist.get_rank()]
        model = DistributedDataParallel(module, **SMALL_BUCKETS) if rank < 2 else None
        while len(history) < STEPS:
            if len(history) == 2 and dist.get_world_size() == 1:
                assert cr.torch.grow(count=2) == 2
                model = None
            if model is None:
                model = DistributedDataParallel(module, **SMALL_BUCKETS)
                assert_job_is([1, 2, 3])
                assert communicator(dist.new_group()).members == cr.init().members == [1, 2, 3]
                dist.broadcast_object_list(state := [history, optimizer.state_dict()], 0)
                history = state[0]
                optimizer.load_state_dict(state[1])
            if (member, len(history)) in ((0, 1), (1, 4)):
                die_at_call(4)
            optimizer.zero_grad()
            try:
                model(batch(member, len(history))).backward()
            except cr.RankFailure:
                recover()
                continue
            optimizer.step()
            history.append(communicator().members)
        return weights(module), history

    results = run_ranks(4, body, may_die=[0, 1], env={"CLOSERANKS_ELASTIC": "1"}, timeout=30)
    check_survivors(results, [[0, 1], [1], [1, 2, 3], [1, 2, 3], [2, 3]])


@pytest.mark.parametrize("meeting", ["env", "file", "store"])
def test_a_newcomer_skips_any_rendezvous(meeting, tmp_path):
    def body(rank):
        os.environ.update(WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")
        if rank == 1:
            become_a_newcomer()
        where = {
            "env": {},
            "file": {"init_method": (tmp_path / "store").as_uri()},
            "store": {"store": dist.HashStore()},
        }
        dist.init_process_group("closeranks", rank=0, world_size=1, **where[meeting])
        if rank == 0:
            assert cr.torch.grow(count=1) == 1
        assert_job_is([0, 1])
        assert_job_is(communicator(dist.new_group()).members)

    run_ranks(2, body, timeout=30, env={"CLOSERANKS_ELASTIC": "1"})


def test_the_example_loses_a_rank_and_regains_one(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import elastic_ddp as example

    command = [sys.executable, "-m", "closeranks", "run", "-n", "2", "--respawn", example.__file__]

    def body(rank):
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    (output,) = run_ranks(1, body, timeout=120)
    assert "step 10: lost [0], going on with 1 ranks" in output
    assert "a newcomer has joined, making 2 ranks" in output

    torch.manual_seed(0)
    module, optimizer = example.make_learner()
    expected = {}
    for step in range(example.STEPS):
        optimizer.zero_grad()
        example.squared_errors(module, step, 0, 1).mean().backward()
        optimizer.step()
        expected[step + 1] = example.squared_errors(module, step + 1, 0, 1).mean().item()
    losses = {int(step): float(loss) for step, loss in re.findall(r"(\d+): loss (\S+)", output)}
    assert losses == pytest.approx({step: expected[step] for step in range(5, 41, 5)}, abs=1e-5)
