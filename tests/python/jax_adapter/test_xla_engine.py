"""Arrays on a device, moved by real XLA. For JAX, the ranks' side is in xla_jobs.py."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import pytest

from device_cases import GPUS, PLATFORMS
from jax_settings import quick_jax
from launching import Launcher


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
