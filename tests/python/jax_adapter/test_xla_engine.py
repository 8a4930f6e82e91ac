"""Arrays on a device, moved by real XLA. For JAX, the ranks' side is in xla_jobs.py."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

import device_cases
from clusters import layout
from device_cases import BFLOAT16, GPUS, PLATFORMS, staging_notices
from jax_settings import quick_jax
from launching import Launcher
from ranks import run_joined


@pytest.mark.parametrize("platform", PLATFORMS)
def test_jax_arrays(platform, tmp_path):
    if platform == "cuda":
        names = (package.name.replace("_", "-") for package in importlib.metadata.distributions())
        if not any(name.startswith("jax-cuda") for name in names):
            pytest.skip("JAX's CUDA plugin is not installed")
    settings = {
        **quick_jax(platform),
        "JAX_NUM_CPU_DEVICES": "2",
        "TPU_SKIP_MDS_QUERY": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    jobs = ["staged", "xla"] if platform == "cpu" or GPUS >= 3 else ["staged"]
    with Launcher(tmp_path) as launcher:
        program = Path(__file__).with_name("xla_jobs.py")
        launch = launcher.start([sys.executable, program, platform, *jobs], env=settings)
        assert launch.finish(300) == 0, launch.output
    if "xla" not in jobs:
        pytest.skip(f"staging works, but the engine needs 3 GPUs, and there are {GPUS}")


@pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="torch_xla is not installed")
@pytest.mark.parametrize(("size", "obstacles"), [(1, []), (2, ["ranks are not torch_xla's"])])
def test_torch_xla(size, obstacles):
    """Its CPU runtime does not span processes, so only a lone rank gets the engine."""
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
