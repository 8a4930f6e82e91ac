"""Real torch_xla on its CPU device. Only the ranks import it, whose threads survive no fork."""

import importlib
import re

import numpy as np
import pytest
import torch

import device_cases
from closeranks._devices import torch_xla_backend
from clusters import layout
from device_cases import BFLOAT16, staging_notices
from ranks import run_joined


@pytest.mark.parametrize(("size", "obstacles"), [(1, []), (2, ["ranks are not torch_xla's"])])
def test_device_calls(size, obstacles):
    """Its CPU runtime does not span processes, so only a lone rank gets the backend."""
    dtypes = [np.dtype(name) for name in ("int32", "float32", BFLOAT16)]
    pairs = [(dtype, op) for dtype in dtypes for op in ("sum", "min", "max")] + [("float32", "avg")]
    # Random bits move only as integers, since it may flush subnormal floats on the way.
    listed = [*device_cases.movements(size, dtypes[:1], 16), *device_cases.reductions(size, pairs)]

    def body(comm):
        device = importlib.import_module("torch_xla").device()
        to_device, to_host = device_cases.torch_converters(device)
        with staging_notices() as notices:
            device_cases.check(comm, listed, to_device, to_host)
            x = to_device(np.arange(5, dtype=np.float32) + comm.rank)
            comm.all_gather(x[:1] + 7, out=x[5 - size :])
        assert x.tolist() == [*range(comm.rank, comm.rank + 5 - size), *range(7, 7 + size)]
        assert all(text in notice for text, notice in zip(obstacles, notices, strict=True))

    # In a namespace, since torch_xla may look for a metadata server.
    with layout("a"):
        run_joined(size, body, env={"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"})


def test_each_collective_lists_the_replicas_in_the_order_of_the_ranks():
    """The CPU runtime cannot run a collective of several replicas, so this reads the programs."""
    ordinals = [2, 0, 1]

    def body(comm):
        native = importlib.import_module("torch_xla")._XLAC
        torch_xla_backend.run_recorded_operations = lambda: None
        backend = torch_xla_backend.TorchXlaBackend(comm, device := torch.device("xla", 0))
        backend.size = len(ordinals)
        backend.connect([{"ordinal": each} for each in ordinals])
        assert native._xla_get_replication_devices_count() == len(ordinals)
        x = torch.ones(6, device=device)
        results = {
            "all-reduce": backend.all_reduce(x, "sum"),
            "all-gather": backend.all_gather(x),
            "reduce-scatter": backend.reduce_scatter(x, "sum"),
            "all-to-all": backend.all_to_all(x, [], []),
        }
        return {name: native._get_xla_tensors_hlo([each]) for name, each in results.items()}

    settings = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "CPU_NUM_DEVICES": "3"}
    with layout("a"):
        (programs,) = run_joined(1, body, env=settings)
    for name, program in programs.items():
        assert set(re.findall(rf" {name}\(.*replica_groups=(\S+}}}})", program)) == {"{{2,0,1}}"}
