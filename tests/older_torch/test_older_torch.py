"""The backend on torch 2.9 to 2.13. `make test-oldest` runs these on the first."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import closeranks as cr
from ranks import run_program
from torch_jobs import assert_equal, die, run_job, total, values


def test_every_collective():
    def body(rank):
        def own(*shape):
            return values(rank, *shape)

        whole = torch.cat([values(each, 3) for each in range(3)])
        dist.all_reduce(x := own(3), async_op=True).get_future().wait()
        assert_equal(x, total(3, 3))
        dist.group.WORLD.allreduce(x := own(3)).wait()
        assert_equal(x, total(3, 3))
        dist.broadcast(x := own(3), 1)
        assert_equal(x, values(1, 3))
        dist.all_gather_into_tensor(x := torch.empty(9), own(3))
        assert_equal(x, whole)
        dist.all_gather(pieces := list(torch.empty(3, 3)), own(3))
        assert_equal(torch.cat(pieces), whole)
        dist.reduce_scatter_tensor(x := torch.empty(2), own(6))
        assert_equal(x, total(3, 6)[2 * rank :][:2])
        dist.all_to_all_single(x := torch.empty(3), own(3))
        assert_equal(x, whole[rank::3])
        dist.reduce(x := own(3), 2)
        assert_equal(x, total(3, 3) if rank == 2 else own(3))
        dist.scatter(x := torch.empty(3), list(whole.view(3, 3)) if rank == 0 else None)
        assert_equal(x, own(3))
        dist.gather(own(3), pieces := list(torch.empty(3, 3)) if rank == 0 else None)
        assert rank != 0 or torch.equal(torch.cat(pieces), whole)
        sending = dist.isend(own(3), (rank + 1) % 3)
        x = torch.empty(3)
        assert dist.recv(x) == (rank - 1) % 3 and sending.wait()
        assert_equal(x, values((rank - 1) % 3, 3))
        dist.all_gather_object(names := [None] * 3, f"rank {rank}")
        assert names == ["rank 0", "rank 1", "rank 2"]
        assert_equal(functional.all_reduce(own(3), "sum", dist.group.WORLD) + 0, total(3, 3))
        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(x := own(3), group=pair)
            assert_equal(x, values(0, 3) + values(2, 3))
        dist.barrier()
        dist.destroy_process_group()

    run_job(3, body)


def train(wrap, ranks):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.cat([values(rank, 4, 5) for rank in ranks])).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_training_matches_one_process(kind):
    expected = list(train(lambda model: model, range(2)).parameters())

    def shard(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    def body(rank):
        model = train(DistributedDataParallel if kind == "ddp" else shard, [rank])
        whole = [x.full_tensor() if kind == "fsdp2" else x for x in model.parameters()]
        assert_close(whole, expected)

    run_job(2, body)


def test_dtensors_on_two_dimensions_and_a_snapshot():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        x = DTensor.from_local(values(rank, 2, 4), mesh, [Shard(0), Partial()])
        whole = torch.cat([values(top, 2, 4) + values(top + 1, 2, 4) for top in (0, 2)])
        sharded = x.redistribute(placements=[Shard(0), Shard(1)])
        assert_equal(sharded.full_tensor(), whole)
        snapshot, state = cr.torch.Snapshot(), {"x": torch.empty(4, 4)}
        snapshot.save({"x": sharded})
        assert snapshot.load(state)
        assert_equal(state["x"], whole)

    run_job(4, body)


def test_a_death_is_named_and_what_cannot_work_is_refused():
    def body(rank):
        for name, call in {
            "recover": cr.torch.recover,
            "grow": cr.torch.grow,
            "replace_gloo": cr.torch.replace_gloo,
            "mixes backends": lambda: dist.new_group(backend="cpu:closeranks,cuda:gloo"),
        }.items():
            with pytest.raises(RuntimeError, match=f"needs torch 2.14 or newer for .*{name}"):
                call()
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(cr.RankFailure, match="rank 1"):
            dist.all_reduce(torch.ones(1))

    run_job(2, body, may_die=[1])


@pytest.mark.parametrize(
    ("setting", "backend", "output"),
    [
        ("CLOSERANKS_LOG=warning", "closeranks", "sum 1"),
        ("CLOSERANKS_REPLACE_GLOO=1", "gloo", "2.14 or newer for replace_gloo"),
        ("CLOSERANKS_JOIN=1", "closeranks", "2.14 or newer for CLOSERANKS_JOIN"),
    ],
)
def test_torch_imports_under_any_setting_and_finds_the_backend(setting, backend, output):
    program = f"""
        import torch, torch.distributed as dist
        try:
            dist.init_process_group({backend!r})
            dist.all_reduce(x := torch.tensor(1))
            print("sum", x.item())
        except RuntimeError as error:
            print(error)
    """
    assert output in run_program(1, program, env=dict([setting.split("=")]))[0]
