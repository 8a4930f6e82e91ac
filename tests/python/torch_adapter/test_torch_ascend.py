"""Ascend's named communicator and barrier. There is no NPU, so Gloo stands behind HCCL's name."""

import functools
import gc
import os
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import closeranks as cr
from closeranks import _devices, _through
from closeranks._devices import hccl, identities, torch_backend
from growing import run_growing
from launching import wait_until
from ranks import run_joined
from torch_jobs import assert_equal, die

made = weakref.WeakValueDictionary()


class Hccl(dist.ProcessGroupGloo):
    """As torch_npu's, it connects through its store when it is first asked for its name."""

    def get_hccl_comm_name(self, rankid, init_comm=True):
        assert isinstance(self.store.underlying_store, dist.TCPStore), "it holds the GIL here"
        assert self._get_sequence_number_for_group() == 0, "no other operator may use it"
        return f"{self.label} as {self.rank()} of {self.size()}"

    def abort_hccl_comm(self, reason):
        os._exit(1)  # torch_npu's holds the GIL, for as long as HCCL takes.


def register_hccl():
    def create(options, _):
        backend = Hccl(options.store, options.group_rank, options.group_size, options.timeout)
        backend.label, backend.store = options.group_id, options.store
        backend.mode = os.environ.get("TORCH_HCCL_ASYNC_ERROR_HANDLING")
        made[backend.label] = backend
        return backend

    _devices.treat_cpu_as_device()
    dist.Backend.register_backend("hccl", create, extended_api=True, devices=["cpu"])
    dist.Backend.default_device_backend_map["cpu"] = "hccl"


def test_the_name_fits_the_table_through_a_loss_and_a_replacement():
    def founder(comm):
        register_hccl()
        first = comm.hccl_comm_name("cpu")
        assert [each.mode for each in made.values()] == ["0"], "its watchdog would kill survivors"
        assert "TORCH_HCCL_ASYNC_ERROR_HANDLING" not in os.environ
        assert comm.all_reduce(torch.ones(1)) == 3
        assert comm.hccl_comm_name("cpu") == first and len(made) == 2
        comm.barrier()
        if comm.rank == 1:
            die()
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        comm = comm.shrink()
        assert comm.hccl_comm_name("cpu") == first and first.endswith("of 3")
        assert len(comm.elastic_info()) == 4 + 2 * 3
        wait_until(lambda: len(made) == 1)
        second = (comm := comm.grow(1)).hccl_comm_name("cpu")
        assert second != first
        comm.close()
        wait_until(lambda: gc.collect() >= 0 and not made)
        return second

    def newcomer(_):
        register_hccl()
        return cr.init().hccl_comm_name("cpu")

    first, _, last, new = run_growing(3, 1, founder, newcomer, may_die=[1])
    assert [name.split(" as ")[1] for name in (first, new, last)] == ["0 of 3", "1 of 3", "2 of 3"]


def test_what_has_no_name():
    def body(comm):
        _devices.treat_cpu_as_device()
        with pytest.raises(cr.Error, match="the backend is gloo"):
            comm.hccl_comm_name("cpu")
        with pytest.raises(RuntimeError, match="npu"):
            comm.hccl_comm_name()
        register_hccl()
        with (
            mock.patch.object(hccl, "device_identity", return_value="the only one"),
            pytest.raises(cr.Error, match="share a device"),
        ):
            comm.hccl_comm_name("cpu")
        comm.barrier()
        if comm.rank == 1:
            die()
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        with pytest.raises(cr.Error, match="the elastic table is for 2 ranks and 1 are left"):
            comm.shrink().hccl_comm_name("cpu")

    run_joined(2, body, may_die=[1], env={"CLOSERANKS_ELASTIC": "1"})


def test_hccls_one_error_mode_is_left_to_a_job_that_is_not_elastic():
    def body(comm):
        register_hccl()
        elastic = cr.init(elastic=True)
        assert torch_backend.variables_for("hccl", comm) == {}
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.warns(RuntimeWarning, match="an HCCL group exists already"):
            torch_backend.variables_for("hccl", elastic)

    run_joined(1, body)


def test_gpus_are_told_apart_by_uuid_and_not_by_their_numbers():
    def body(comm):
        def get_uuid(uuid, device):
            uuid.raw = bytes([real + device] * 16)
            return 0

        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # As in each task of srun --gpus-per-task=1.
        names = []
        with mock.patch("ctypes.CDLL", return_value=mock.Mock(cuDeviceGetUuid_v2=get_uuid)):
            for real in (1, 2, 1):  # noqa: B007
                names.append(identities.by_gpu_index(comm, 0))
        assert names[0] == names[2] != names[1]

    run_joined(1, body)


def test_a_tensor_of_microseconds_is_not_taken_for_seconds():
    def body(comm):
        for time_out in (torch.tensor([100_000], dtype=torch.int32), np.array(100_000)):
            for table in (None, comm.elastic_info()):
                with pytest.raises(TypeError, match="microseconds"):
                    comm.barrier(time_out, elastic_info=table)
        comm.barrier(np.int64(5))
        comm.barrier(torch.tensor(5.0))

    run_joined(1, body)


@pytest.mark.parametrize("tracer", ["compile", "make_fx"])
def test_a_traced_barrier_runs_in_each_call(tracer):
    def body(comm):
        def step(x, on):
            on.barrier(through=x)
            return on.barrier(60, elastic_info=table, through=x + 1) * 2

        table, other = torch.from_numpy(comm.elastic_info()), cr.init()
        barrier = _through.barrier_now = mock.Mock(wraps=_through.barrier_now)
        x = torch.arange(3.0, requires_grad=True)
        compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
        for each in (comm, other):
            traced = functools.partial(compiled, on=each)
            if tracer == "make_fx":
                traced = make_fx(lambda x: step(x, each))(x)  # noqa: B023
            barrier.reset_mock()
            for _ in range(3):
                assert_equal(y := traced(x), (x + 1) * 2)
            assert [call.args for call in barrier.call_args_list] == [(each, None), (each, 60)] * 3
        assert_equal(torch.autograd.grad(y.sum(), x)[0], torch.full((3,), 2.0))

    run_joined(2, body, timeout=120)
