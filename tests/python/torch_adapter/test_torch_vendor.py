"""Groups beside a vendor's backend. Gloo takes the CPU's tensors, in the place of NCCL's GPUs."""

import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh

import closeranks as cr
from closeranks import _devices
from closeranks.torch import Snapshot, _vendor, communicator, recover, replace_gloo
from closeranks.torch._work import Work
from launching import wait_until
from ranks import run_ranks
from torch_jobs import BESIDE_GLOO, assert_equal, die, run_elastic, run_job, total, values

CUDA = torch.device("cuda", 0)


def register_vendor(kind=dist.ProcessGroupGloo, devices=("cuda",)):
    """As torch_npu registers HCCL, which gives it the type CUSTOM."""

    def create(options, _):
        return kind(options.store, options.group_rank, options.group_size, options.timeout)

    dist.Backend.register_backend("vendor", create, extended_api=True, devices=list(devices))


def assert_sums(group, ranks):
    dist.all_reduce(x := values(dist.get_rank(), 5), group=group)
    assert_equal(x, sum(values(rank, 5) for rank in ranks))


@pytest.mark.parametrize("name", ["closeranks", "gloo"])
def test_a_group_in_a_job_that_is_bound_to_a_device(name):
    def body(rank):
        register_vendor()
        replace_gloo()
        dist.init_process_group("vendor")
        dist.group.WORLD.bound_device_id = CUDA
        with mock.patch.object(dist.distributed_c10d, "_get_split_source", return_value=None):
            group = dist.new_group(backend=name)
        assert communicator(group).size == 2
        assert_sums(group, [0, 1])

    run_ranks(2, body)


@pytest.mark.parametrize("config", ["cpu:closeranks,cuda:vendor", "cuda:vendor,cpu:closeranks"])
def test_another_vendor_keeps_its_devices_and_both_halves_split(config):
    def body(rank):
        register_vendor()
        dist.init_process_group(config)
        pair = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        for group in (dist.group.WORLD, pair):
            assert isinstance(group._get_backend(CUDA), dist.ProcessGroupGloo)
            assert group._get_backend(CUDA).size() == communicator(group).size == group.size()
        assert_sums(pair, [rank & 2, rank | 1])
        dist.barrier()

    run_ranks(4, body)


@pytest.mark.parametrize("backend", ["closeranks", BESIDE_GLOO])
def test_split_group(backend):
    def body(rank):
        part = dist.split_group(split_ranks=[[3, 0], [1]], timeout=timedelta(seconds=50))
        if rank == 2:
            assert part in (None, dist.GroupMember.NON_GROUP_MEMBER)
        else:
            ranks = [1] if rank == 1 else [3, 0]
            assert (part.rank(), dist.get_process_group_ranks(part)) == (ranks.index(rank), ranks)
            assert_sums(part, ranks)
        dist.barrier()

    run_elastic(4, body, backend=backend)


def test_device_tensors_go_to_gloo_in_its_place_and_are_otherwise_refused_by_name():
    def body(rank):
        replace_gloo()
        ours, as_gloo = dist.group.WORLD, dist.new_group(backend="gloo")
        with FakeTensorMode():
            x = torch.ones(1, device=CUDA)
        with pytest.raises(RuntimeError, match="closeranks backend takes CPU tensors"):
            ours.allreduce([x], c10d.AllreduceOptions())
        with mock.patch.object(_devices, "connect_vendor", side_effect=LookupError) as connect:
            with pytest.raises(LookupError):
                dist.all_reduce(x, group=as_gloo)
            assert connect.call_args.args[1:] == (CUDA, "gloo")

    run_job(1, body)


def test_the_vendor_moves_the_tensors_before_and_after_a_loss():
    def body(rank):
        def use_all_ranks():
            size = dist.get_world_size()
            assert_sums(None, range(size))
            before = communicator().stats()["calls"]
            dist.all_gather_single(whole := torch.empty(size * 4), values(dist.get_rank(), 4))
            assert_equal(whole, torch.cat([values(each, 4) for each in range(size)]))
            work = dist.all_reduce(x := values(dist.get_rank(), 3), async_op=True)
            assert_equal(work.get_future().wait()[0], total(size, 3))
            if dist.get_rank() < 2:
                (dist.send if dist.get_rank() else dist.recv)(x, 1 - dist.get_rank())
            assert communicator().stats()["calls"] == before
            assert_sums(init_device_mesh("cpu", (1, size)).get_group(1), range(size))

        use_all_ranks()
        dist.barrier()
        if rank == 0:
            die()
        with pytest.raises(cr.RankFailure, match="rank 0"):
            dist.all_reduce(torch.ones(9))
        recover()
        use_all_ranks()
        dist.barrier()

    run_elastic(4, body, backend=BESIDE_GLOO, may_die=[0], timeout=60)


class OnAStream(c10d.Backend):
    """As NCCL: a blocking call joins a stream, and there waits for a dead peer until abort()."""

    aborted = threading.Event()

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)

    def allreduce(self, tensors, options):
        return Work(None, [])

    def abort(self):
        self.aborted.set()


def test_a_call_on_a_stream_is_aborted_and_its_result_is_not_saved():
    def body(rank):
        register_vendor(OnAStream, ["cpu"])
        dist.init_process_group("meta:closeranks,cpu:vendor")
        snapshot = Snapshot()
        dist.all_reduce(torch.ones(1))
        snapshot.save({"step": 1})
        if rank == 1:
            die()
        dist.all_reduce(torch.ones(2))
        OnAStream.aborted.wait()  # As for the device.
        with pytest.raises(cr.RankFailure, match="rank 1"):
            snapshot.save({"step": 2})
        recover()
        state = {"step": 0}
        assert snapshot.load(state) and state == {"step": 1}
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        wait_until(lambda: "closeranks-vendor" not in [x.name for x in threading.enumerate()])

    run_ranks(2, body, env={"CLOSERANKS_ELASTIC": "1"}, may_die=[1])


class InBatches(OnAStream):
    """As NCCL, which needs the store for a transfer outside a batch."""

    calls = []  # noqa: RUF012
    supports_coalescing = property(lambda _: True)

    def start_coalescing(self):
        self.calls.append("start")

    def end_coalescing(self):
        self.calls.append("end")
        return Work(None, [])

    def send(self, tensors, peer, tag):
        self.calls.append("send")
        return Work(None, [])


def test_a_vendors_transfers_are_always_in_a_batch_even_as_the_first_call():
    def body(rank):
        register_vendor(InBatches, ["cpu"])
        dist.init_process_group("meta:closeranks,cpu:vendor")
        with mock.patch.object(_vendor, "_COALESCING", ["vendor"]):
            dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(1), 1 - rank)] * 2)
            dist.send(torch.ones(1), 1 - rank)
        assert InBatches.calls == ["start", "send", "send", "end", "start", "send", "end"]
        dist.destroy_process_group()

    run_ranks(2, body, env={"CLOSERANKS_ELASTIC": "1"})


def test_an_elastic_group_does_not_ignore_the_vendors_options():
    def body(rank):
        register_vendor()
        with pytest.raises(ValueError, match="takes no pg_options"):
            dist.init_process_group(
                "cpu:closeranks,cuda:vendor", pg_options=dist.ProcessGroupGloo._Options()
            )

    run_ranks(1, body, env={"CLOSERANKS_ELASTIC": "1"})


def test_an_elastic_group_must_name_closeranks_first():
    def body(rank):
        register_vendor()
        with pytest.raises(ValueError, match="must name closeranks first"):
            dist.init_process_group("cuda:vendor,cpu:closeranks")

    run_ranks(1, body, env={"CLOSERANKS_ELASTIC": "1"})
