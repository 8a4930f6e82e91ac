"""What was built before a change of members raises or stays right. What is built after works."""

import copy
import os
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import _functional_collectives as functional
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import closeranks as cr
from _closeranks_entry_points import on_torch_import
from closeranks.torch import communicator, compress_ddp, grow, recover
from ranks import FORK, run_ranks
from torch_jobs import assert_equal, die, run_elastic, run_job, values


def stale():
    return pytest.raises(RuntimeError, match="made before the members of its group changed")


def lose(victim):
    dist.barrier()
    if dist.get_rank() == victim:
        die()
    with pytest.raises(cr.RankFailure):
        dist.barrier()


def linear():
    module = torch.nn.Linear(4, 6, bias=False)
    module.weight.data = values(9, 6, 4)
    return module


class Sharded:
    """One of each thing that knows the ranks, for the job as it is now."""

    def __init__(self):
        rank, self.size = dist.get_rank(), dist.get_world_size()
        self.line = init_device_mesh("cpu", (self.size,))
        self.grid = init_device_mesh("cpu", (self.size // 2, 2), mesh_dim_names=("dp", "tp"))
        self.vector = DTensor.from_local(values(rank, 3), self.line, [Shard(0)])
        self.pair = DTensor.from_local(values(rank, 3), self.grid["tp"], [Shard(0)])
        self.model = fully_shard(linear(), mesh=self.line)
        self.flat = FullyShardedDataParallel(linear(), device_id=torch.device("cpu"))
        self.zero = ZeroRedundancyOptimizer(linear().parameters(), torch.optim.SGD, lr=1)

    def check(self):
        rank, ranks = dist.get_rank(), range(self.size)
        whole = torch.cat([values(each, 3) for each in ranks])
        assert_equal((self.vector * 2).full_tensor(), whole * 2)
        assert_equal((self.pair * 2).full_tensor(), whole.view(-1, 6)[rank // 2] * 2)
        replica = DTensor.from_local(whole, self.line, [Replicate()])
        assert_equal((replica + self.vector).to_local(), values(rank, 3) * 2)
        self.model.zero_grad()
        assert_equal(output := self.model(values(rank, 4)), values(9, 6, 4) @ values(rank, 4))
        output.sum().backward()
        average = sum(values(each, 4) for each in ranks) / self.size
        assert_equal(self.model.weight.grad.full_tensor(), average.expand(6, 4))
        self.zero.step()
        with torch.no_grad():
            assert_equal(self.flat(values(rank, 4)), output)

    def check_stale(self):
        for tensor in (self.vector, self.pair, copy.deepcopy(self.vector), self.model.weight):
            with stale():
                (tensor * 2).full_tensor()
        for model in (self.model, self.flat):
            with stale():
                model(torch.ones(4))
        for use in (self.model.unshard, lambda: self.grid["dp"]):
            with stale():
                use()


def test_a_rank_is_replaced_and_the_size_stays(tmp_path):
    """Rank 1 of 4 dies and another comes, so two survivors have new ranks on equal meshes."""

    def veteran(rank):
        old = Sharded()
        old.check()
        pickled, copied = pickle.dumps(old.vector), copy.deepcopy(old.vector)
        pending = fully_shard(linear(), mesh=old.line)(values(rank, 4)).sum()
        own_mesh = cr.Mesh(communicator(), tp=2)
        names = set(c10d._world.pg_names.values())
        lose(1)
        recover()
        old.check_stale()
        with pytest.raises(cr.Error):
            own_mesh["dp"].all_reduce(torch.ones(1))
        between = DTensor.from_local(values(rank, 3), init_device_mesh("cpu", (3,)), [Shard(0)])
        names |= {dist.new_group().group_name, dist.group.WORLD.group_name}
        assert grow(count=1) == 1
        new = check_new_ones()
        assert not names & set(c10d._world.pg_names.values())
        old.check_stale()
        assert_equal(old.vector.to_local(), values(rank, 3))
        for tensor in (between, copied, pickle.loads(pickled)):
            with stale():
                (tensor * 2).full_tensor()
            with pytest.raises((RuntimeError, ValueError), match=r"(?i)mesh"):
                new.vector.copy_(tensor)
        with stale():
            pending.backward()
        if rank > 1:
            with stale():
                old.zero.step()
        return new

    def check_new_ones():
        (new := Sharded()).check()
        names = [None] * 4
        dist.all_gather_object(names, [dist.group.WORLD.group_name, dist.new_group().group_name])
        assert names == names[:1] * 4
        return new

    def body(rank):
        os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
        if rank == 4:
            os.environ["CLOSERANKS_JOIN"] = "1"
            on_torch_import()
        dist.init_process_group("closeranks")
        new = veteran(rank) if rank < 4 else check_new_ones()
        new.check()

        reversed_rank = 3 - dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        method = (tmp_path / "store").as_uri()
        dist.init_process_group("closeranks", method, rank=reversed_rank, world_size=4)
        new.check_stale()
        Sharded().check()
        dist.barrier()

    run_ranks(5, body, may_die=[1], env={"CLOSERANKS_ELASTIC": "1"}, timeout=90)


def test_compiled_functions_follow_the_members(tmp_path):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def average(x):
        return functional.all_reduce(x, "sum", dist.group.WORLD) / dist.get_world_size()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def gather(x):
        return x.redistribute(x.device_mesh["all"], [Replicate()]).to_local()

    def check(member, members):
        expected = sum(values(each, 3) for each in members) / len(members)
        assert_equal(average(values(member, 3)), expected)
        mesh = init_device_mesh("cpu", (len(members),), mesh_dim_names=("all",))
        vector = DTensor.from_local(values(member, 3), mesh, [Shard(0)])
        assert_equal(gather(vector), torch.cat([values(each, 3) for each in members]))
        return vector, vector._stable_hash_for_caching()

    def body(rank):
        old, old_key = check(rank, [0, 1])
        recover()
        _, new_key = check(rank, [0, 1])
        assert new_key != old_key, "the cache on disk would give the old groups to new tensors"
        with stale():
            gather(old)
        lose(0)
        recover()
        assert_equal(average(values(1, 3)), values(1, 3))
        with pytest.raises((RuntimeError, dcp.CheckpointException), match="made before the"):
            dcp.save({"half": old}, checkpoint_id=tmp_path)

    run_elastic(2, body, may_die=[0], timeout=120)


def test_shrinking_a_subgroup_spoils_only_its_own_meshes():
    def body(rank):
        trio, pair = dist.new_group([0, 1, 2]), dist.new_group([0, 1])
        model = fully_shard(linear(), mesh=DeviceMesh.from_group(trio, "cpu"))
        if rank < 2:
            kept = fully_shard(linear(), mesh=DeviceMesh.from_group(pair, "cpu"))
            dist.shrink_group([2], trio)
            for use in (lambda: model(torch.ones(4)), model.weight.full_tensor):
                with stale():
                    use()
            for module in (kept, fully_shard(linear(), mesh=DeviceMesh.from_group(trio, "cpu"))):
                assert_equal(module(values(rank, 4)), values(9, 6, 4) @ values(rank, 4))
        finished.wait()

    finished = FORK.Barrier(3)
    run_elastic(3, body)


def test_copies_of_ddp_models_go_on():
    def gradient(model, rank):
        model.zero_grad()
        model(values(rank, 4)).sum().backward()
        return model.module.weight.grad[0]

    def body(rank):
        plain = DistributedDataParallel(linear())
        static = DistributedDataParallel(linear(), static_graph=True)
        compress_ddp(static, "e4m3")  # A copy lists the hook, but does not run it.
        copies = [pickle.loads(pickle.dumps(plain)), copy.deepcopy(plain), copy.deepcopy(static)]
        for model in copies * 3:
            torch.testing.assert_close(
                gradient(model, rank), sum(values(each, 4) for each in range(3)) / 3
            )
        if rank == 0:
            die()
        with pytest.raises(cr.RankFailure):
            gradient(copies[0], rank)
        recover()
        for model in copies * 2:
            assert_equal(gradient(model, rank), (values(1, 4) + values(2, 4)) / 2)

    run_elastic(3, body, may_die=[0])


def test_survivors_that_are_a_step_apart_do_not_train_on():
    def body(rank):
        model = DistributedDataParallel(linear())
        model(values(rank, 4)).sum().backward()
        if rank == 0:
            torch.optim.SGD(model.parameters(), lr=1).step()
        dist.barrier()
        recover()
        for each in (model, model, copy.deepcopy(model)):
            with pytest.raises(RuntimeError, match="weights differ"):
                each(values(rank, 4))
        dist.broadcast(model.module.weight.detach(), 0)
        for _ in range(2):
            model.zero_grad()
            model(values(rank, 4)).sum().backward()
            assert_equal(model.module.weight.grad[0], (values(0, 4) + values(1, 4)) / 2)

    run_job(2, body)
