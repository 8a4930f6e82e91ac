"""PyTorch's ways of spreading a model over ranks, each against a single process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional_collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from closeranks.torch import communicator
from ranks import run_ranks
from small_model import (
    STEPS,
    WIDTH,
    assert_same_state,
    assert_trains_like_one_process,
    make_batch,
    make_model,
    seeded,
    whole,
)


def run_job(size, body, **options):
    def join_and_run(rank):
        dist.init_process_group("closeranks")
        assert communicator().size == size
        body(rank)
        dist.destroy_process_group()

    run_ranks(size, join_and_run, **options)


def shard_data_parallel(model, mesh, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def shard_tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()})


@pytest.mark.parametrize("size", [2, 3])
def test_ddp(size):
    def body(rank):
        # Only rank 0 starts with the oracle's weights. Tiny buckets keep several calls in flight.
        model = DistributedDataParallel(make_model(seed=rank), bucket_cap_mb=0.0005)
        assert_trains_like_one_process(model, rank, size)

    run_job(size, body)


@pytest.mark.parametrize("size", [2, 3])
def test_fsdp2(size):
    def body(rank):
        model = shard_data_parallel(make_model(), init_device_mesh("cpu", (size,)))
        assert_trains_like_one_process(model, rank, size)

    run_job(size, body)


def test_fsdp2_with_a_gradient_divide_factor():
    def body(rank):
        model = shard_data_parallel(make_model(), init_device_mesh("cpu", (2,)))
        for module in (*model, model):
            module.set_gradient_divide_factor(8)
        assert_trains_like_one_process(model, rank, 2, loss_scale=2 / 8)

    run_job(2, body)


def test_fsdp2_in_bfloat16():
    def body(rank):
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
        model = shard_data_parallel(make_model(), init_device_mesh("cpu", (2,)), mp_policy=policy)
        inputs, targets = (tensor.bfloat16().chunk(2) for tensor in make_batch(0))
        mse_loss(model(inputs[rank]), targets[rank]).backward()

        oracle = make_model().bfloat16()
        gradients = [
            torch.autograd.grad(mse_loss(oracle(x), y), list(oracle.parameters()))
            for x, y in zip(inputs, targets, strict=True)
        ]
        for parameter, first, second in zip(model.parameters(), *gradients, strict=True):
            # The average is rounded once, so the bits are known.
            expected = ((first.float() + second.float()) / 2).bfloat16().float()
            assert_close(whole(parameter.grad), expected, rtol=0, atol=0)

    run_job(2, body)


def test_dtensor_tensor_parallelism():
    def body(rank):
        # The weights come from rank 0.
        model = shard_tensor_parallel(make_model(seed=rank), init_device_mesh("cpu", (2,)))
        assert model[0][0].weight.to_local().shape == (8, WIDTH)
        assert_trains_like_one_process(model)

    run_job(2, body)


def test_dtensor_redistributes_uneven_shards():
    def body(rank):
        tensor = distribute_tensor(seeded(rank, 7, 5), init_device_mesh("cpu", (3,)), [Shard(0)])
        for placement in (Shard(1), Replicate(), Shard(0)):
            tensor = tensor.redistribute(placements=[placement])
            assert torch.equal(tensor.full_tensor(), seeded(0, 7, 5))

    run_job(3, body)


def test_mesh_dimensions_are_separate_groups():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for name, peer in (("dp", rank ^ 2), ("tp", rank ^ 1)):
            group = mesh.get_group(name)
            assert communicator(group).size == 2
            values = seeded(rank, 9)
            dist.all_reduce(values, group=group)
            assert torch.equal(values, seeded(rank, 9) + seeded(peer, 9))

    run_job(4, body)


def test_fsdp2_over_tensor_parallelism_on_a_2x2_mesh():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = shard_data_parallel(shard_tensor_parallel(make_model(), mesh["tp"]), mesh["dp"])
        assert_trains_like_one_process(model, mesh.get_local_rank("dp"), 2)

    run_job(4, body)


@pytest.mark.parametrize("schedule_type", [ScheduleGPipe, Schedule1F1B])
def test_pipelining(schedule_type):
    def body(rank):
        oracle = make_model(blocks=3)
        block = copy.deepcopy(oracle[rank])
        stage = PipelineStage(block, rank, num_stages=3, device=torch.device("cpu"))
        schedule = schedule_type(stage, n_microbatches=4, loss_fn=mse_loss)
        for step in range(STEPS):
            inputs, targets = make_batch(step)
            expected = oracle(inputs)
            mse_loss(expected, targets).backward()
            if rank == 0:
                schedule.step(inputs)
            elif rank == 1:
                schedule.step()
            else:
                assert_close(schedule.step(target=targets), expected)
            assert_same_state(block, oracle[rank])
            block.zero_grad()
            oracle.zero_grad()

    run_job(3, body)


def test_functional_collectives_compiled_by_inductor(tmp_path):
    def body(rank):
        group = dist.group.WORLD

        @torch.compile(backend="inductor", fullgraph=True)
        def collectives(x):
            return (
                functional_collectives.all_reduce(x * 2, "sum", group) + 1,
                functional_collectives.all_gather_single(x, 0, group),
                functional_collectives.reduce_scatter_single(x, "avg", 0, group),
                functional_collectives.all_to_all_single(x, None, None, group),
            )

        for step in range(STEPS):
            a, b = inputs = make_batch(step)
            expected = (
                (a + b) * 2 + 1,
                torch.cat(inputs),
                ((a + b) / 2).chunk(2)[rank],
                torch.cat([x.chunk(2)[rank] for x in inputs]),
            )
            assert_close(collectives(inputs[rank]), expected)

    inductor = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    run_job(2, body, env=inductor, timeout=200)


def test_compiled_tensor_parallel_training():
    def body(rank):
        model = shard_tensor_parallel(make_model(), init_device_mesh("cpu", (2,)))
        assert_trains_like_one_process(torch.compile(model, backend="aot_eager", fullgraph=True))

    run_job(2, body)
