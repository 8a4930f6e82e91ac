"""Training an expert-parallel model: the result is one process's, or an error says what to call."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

import closeranks as cr
from closeranks.torch import communicator
from closeranks.torch.moe import ExpertParallel
from moe_models import (
    EXPERTS,
    assert_same_gradients,
    assert_same_output,
    assert_same_weights,
    gradients_of_one_process,
    loss_of,
    make_model,
    output_of,
    text_of,
)
from ranks import FORK, run_joined, run_ranks
from torch_jobs import die, run_job

ELASTIC = {"CLOSERANKS_ELASTIC": "1"}
MAX_NORM = 0.5
# A step moves a weight by up to the learning rate, which is 300 times this.
TOLERANCE = 1e-5


def make_small():
    return make_model("granitemoe", num_hidden_layers=2)


def make_optimizer(model):
    named = list(model.named_parameters())
    groups = [
        {"params": [each for each in named if "layers.1" not in each[0]]},
        {"params": [each for each in named if "layers.1" in each[0]], "weight_decay": 0.5},
    ]
    # A smaller eps would magnify the rounding of gradients near zero.
    return torch.optim.AdamW(groups, 3e-3, eps=1e-3)


def train_one_process(model, sizes):
    """Step i has the texts of sizes[i] ranks. Returns the gradients' norms."""
    optimizer, norms = make_optimizer(model), []
    for step, size in enumerate(sizes):
        optimizer.zero_grad()
        sum(loss_of(model, rank, step) for rank in range(size)).backward()
        norms.append(float(clip_grad_norm_(model.parameters(), MAX_NORM)))
        optimizer.step()
    assert min(norms) > MAX_NORM
    return norms


def train(parallel, optimizer, comm, steps):
    norms = []
    for step in steps:
        optimizer.zero_grad()
        loss_of(parallel.model, comm.rank, step).backward()
        parallel.sum_gradients(comm)
        norms.append(float(parallel.clip_grad_norm_(comm, MAX_NORM)))
        optimizer.step()
    return norms


@pytest.mark.parametrize("replicas", [1, 2])
def test_twenty_clipped_steps_and_a_save_match_one_process(replicas, tmp_path):
    oracle = make_small()
    oracle.save_pretrained(tmp_path)
    expected = train_one_process(oracle, [3] * 20)

    def body(comm):
        parallel = ExpertParallel.from_pretrained(tmp_path, comm, replicas=replicas)
        norms = train(parallel, make_optimizer(parallel.model), comm, range(20))
        parallel.save_pretrained(tmp_path, comm)
        return norms, parallel.model.lm_head.weight.detach().numpy().tobytes()

    first, *others = run_joined(3, body)
    assert others == [first] * 2
    assert_close(first[0], expected, atol=0, rtol=1e-4)
    assert_same_weights(type(oracle).from_pretrained(tmp_path), oracle, TOLERANCE)


def test_training_goes_on_through_a_death_and_a_newcomer():
    start, oracle = make_small(), make_small()
    train_one_process(oracle, [3, 3, 2, 2, 3, 3])

    def finish(comm, parallel, optimizer):
        parallel.rebalance(comm, optimizer=optimizer)
        train(parallel, optimizer, comm, [4, 5])
        assert_same_weights(parallel.model, oracle, TOLERANCE)
        groups = optimizer.param_groups
        held = {x: y for g in groups for x, y in zip(g["param_names"], g["params"], strict=True)}
        assert held == dict(parallel.model.named_parameters())
        comm.barrier()

    def join():
        os.environ["CLOSERANKS_JOIN"] = "1"
        comm = cr.init()
        parallel = ExpertParallel(start, comm, replicas=2, placement=[[]] * EXPERTS)
        optimizer = make_optimizer(parallel.model)
        optimizer.param_groups[0]["lr"] = 1.0  # The others' schedule takes its place.
        finish(comm, parallel, optimizer)

    def body(rank):
        if rank == 2:
            doomed = FORK.Process(target=serve, args=[rank])
            doomed.start()
            doomed.join()
            return join()
        return serve(rank)

    def serve(rank):
        comm = cr.init()
        parallel = ExpertParallel(start, comm, replicas=2)
        optimizer = make_optimizer(parallel.model)
        train(parallel, optimizer, comm, [0, 1])
        comm.barrier()
        if rank == 2:
            die()
        with pytest.raises(cr.RankFailure):
            train(parallel, optimizer, comm, [2])
        comm = comm.shrink()
        assert parallel.rebalance(comm, optimizer=optimizer)
        train(parallel, optimizer, comm, [2, 3])
        finish(comm.grow(1), parallel, optimizer)

    run_ranks(3, body, env=ELASTIC)


def test_an_optimizer_that_missed_a_rebalance_raises():
    model = make_small()

    def body(comm):
        parallel = ExpertParallel(model, comm, replicas=2)
        adam, sgd = make_optimizer(model), torch.optim.SGD(model.parameters())
        train(parallel, adam, comm, [0])
        comm.barrier()
        if comm.rank == 2:
            die()
        comm = comm.shrink([2])
        with pytest.raises(cr.Mismatch, match=r"2 optimizer groups.* no optimizer"):
            parallel.rebalance(comm, optimizer=None if comm.rank else adam)
        before = set(model.parameters())
        parallel.rebalance(comm)
        with pytest.raises(RuntimeError, match=r"lacks experts.*optimizer=optimizer"):
            sgd.step()
        sgd.add_param_group({"params": list(set(model.parameters()) - before)})
        sgd.step()
        with pytest.raises(RuntimeError, match=r"drift apart.*optimizer=optimizer"):
            adam.step()
        train(parallel, make_optimizer(model), comm, [1])

    run_joined(3, body, env=ELASTIC, may_die=[2])


def test_stock_calls_that_would_corrupt_the_model_say_what_to_call(tmp_path):
    oracle = make_small()

    def body(rank):
        comm, model = communicator(), copy.deepcopy(oracle)
        early_optimizer = torch.optim.SGD(model.parameters())
        early_ddp = DistributedDataParallel(model)
        parallel = ExpertParallel(model, comm)
        loss_of(model, rank).backward()
        with pytest.raises(cr.Error, match="sum_gradients"):
            parallel.clip_grad_norm_(comm, 1)
        parallel.sum_gradients(comm)
        with pytest.raises(cr.Mismatch, match="clip_grad_norm_ to 2"):
            parallel.clip_grad_norm_(comm, 1 + rank)
        with pytest.raises(ValueError, match="max_norm"):
            parallel.clip_grad_norm_(comm, -1)

        mesh = init_device_mesh("cpu", (2,))
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)
        gradients = [each.grad for each in model.parameters()]
        refusals = [
            ("parallel.save_pretrained", lambda: model.save_pretrained(tmp_path)),
            ("parallel.save_pretrained", lambda: model.model.save_pretrained(tmp_path)),
            ("parallel.clip_grad_norm_", lambda: clip_grad_norm_(model.parameters(), 0.01)),
            ("parallel.clip_grad_norm_", lambda: nn.utils.get_total_norm(gradients)),
            ("parallel.sum_gradients", lambda: DistributedDataParallel(model)),
            ("parallel.sum_gradients", lambda: DistributedDataParallel(nn.Sequential(model))),
            ("parallel.sum_gradients", lambda: early_ddp(text_of(rank))),
            ("parallel.sum_gradients", lambda: fully_shard(model.model.layers[0], mesh=mesh)),
            ("parallel.sum_gradients", lambda: fully_shard(model, mesh=mesh)),
            ("after the conversion", early_optimizer.step),
            ("plain optimizer", zero.step),
        ]
        for advice, call in refusals:
            with pytest.raises(RuntimeError, match=advice):
                call()
        assert not any(tmp_path.iterdir())
        assert_same_weights(model, oracle)
        assert_same_output(model, oracle, rank)
        assert_same_gradients(model, gradients_of_one_process(oracle, 2))
        assert clip_grad_norm_(model.lm_head.parameters(), 1) > 0

        with pytest.raises(RuntimeError, match=r"parallel\.sum_gradients"):
            output_of(replicate(ExpertParallel(copy.deepcopy(oracle), comm).model), rank)

        fully_shard(oracle, mesh=mesh)
        with pytest.raises(ValueError, match="sharded"):
            ExpertParallel(oracle, comm)

    run_job(2, body)


def test_ddp_works_among_ranks_that_hold_the_same_experts():
    oracle = make_small()
    expected = {name: x / 2 for name, x in gradients_of_one_process(oracle, 4).items()}

    def body(rank):
        comm = communicator().split(rank // 2)
        across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        parallel = ExpertParallel(oracle, comm)
        ddp = DistributedDataParallel(oracle, process_group=across)
        loss_of(ddp, rank).backward()
        parallel.sum_gradients(comm)
        assert_same_gradients(oracle, expected)

    run_job(4, body)


def test_a_distributed_checkpoint_resumes_in_another_placement(tmp_path):
    start, oracle = make_small(), make_small()
    train_one_process(oracle, [3] * 3)

    def body(_rank):
        comm = communicator()
        first = ExpertParallel(copy.deepcopy(start), comm)
        optimizer = make_optimizer(first.model)
        train(first, optimizer, comm, [0, 1])
        model_state, optimizer_state = get_state_dict(first.model, optimizer)
        dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=tmp_path)

        scattered = [[expert % 3, (expert + 1) % 3] for expert in range(EXPERTS)]
        second = ExpertParallel(start, comm, placement=scattered)
        optimizer = make_optimizer(start)
        model_state, optimizer_state = get_state_dict(start, optimizer)
        state = {"model": model_state, "optimizer": optimizer_state}
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(
            start, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(second, optimizer, comm, [2])
        assert_same_weights(start, oracle, TOLERANCE)

    run_job(3, body)


def test_a_snapshot_brings_back_trained_experts_into_another_placement():
    oracle = make_small()
    trained = copy.deepcopy(oracle)
    train_one_process(trained, [3, 3, 2])

    def body(comm):
        snapshot, parallel = cr.torch.Snapshot(), ExpertParallel(copy.deepcopy(oracle), comm)
        optimizer = make_optimizer(parallel.model)
        train(parallel, optimizer, comm, [0, 1])
        with pytest.raises(ValueError, match="must also hold their model"):
            snapshot.save({"optimizer": optimizer}, comm)
        snapshot.save({"model": parallel.model, "optimizer": optimizer}, comm)
        if comm.rank == 0:
            die()
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        comm = comm.shrink()
        parallel = ExpertParallel(copy.deepcopy(oracle), comm)
        optimizer = make_optimizer(parallel.model)
        assert snapshot.load({"model": parallel.model, "optimizer": optimizer}, comm)
        train(parallel, optimizer, comm, [2])
        assert_same_weights(parallel.model, trained, TOLERANCE)

    run_joined(3, body, env=ELASTIC, may_die=[0])


def test_all_ranks_skip_a_step_in_which_one_experts_gradient_overflows(tmp_path):
    oracle = make_small()

    def body(comm):
        parallel, scaler = ExpertParallel(copy.deepcopy(oracle), comm), torch.amp.GradScaler("cpu")
        scaler.scale(loss_of(parallel.model, comm.rank)).backward()
        if comm.rank == 0:
            experts = (x for name, x in parallel.model.named_parameters() if "down_proj." in name)
            next(each for each in experts if each.grad is not None).grad[0, 0] = torch.inf
        parallel.sum_gradients(comm)
        scaler.step(make_optimizer(parallel.model))
        scaler.update()
        assert_same_weights(parallel.model, oracle)
        with pytest.raises(RuntimeError, match="save_model would leave out the experts"):
            Accelerator.save_model(None, parallel.model, tmp_path)
        return scaler.get_scale()

    assert run_joined(2, body) == [2**15] * 2
