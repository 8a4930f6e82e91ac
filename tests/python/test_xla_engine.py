"""JAX arrays on a device, moved by real XLA. The ranks' side is in xla_rank.py."""

import importlib.metadata
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from device_cases import GPUS, PLATFORMS
from ranks import job_environment, run_ranks


def run_scenario(scenario, platform, size, gpus_needed):
    if platform == "cuda":
        names = (package.name.replace("_", "-") for package in importlib.metadata.distributions())
        if not any(name.startswith("jax-cuda") for name in names):
            pytest.skip("JAX's CUDA plugin is not installed")
        if gpus_needed > GPUS:
            pytest.skip(f"this needs {gpus_needed} GPUs, and there are {GPUS}")
    settings = {
        "JAX_PLATFORMS": platform,
        "JAX_NUM_CPU_DEVICES": "2",
        "TPU_SKIP_MDS_QUERY": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    with job_environment(size) as spare:
        program = Path(__file__).with_name("xla_rank.py")
        command = [sys.executable, program, scenario, platform, spare["MASTER_PORT"]]

        def body(rank):
            ended = subprocess.run(command, capture_output=True, text=True)
            return ended.returncode, ended.stderr

        codes, errors = zip(*run_ranks(size, body, env=settings, timeout=200), strict=True)
    return list(codes), "\n".join(errors)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_collectives_and_then_a_kill(platform):
    codes, errors = run_scenario("xla", platform, 3, gpus_needed=3)
    assert codes == [0, 0, -signal.SIGKILL], errors


@pytest.mark.parametrize("platform", PLATFORMS)
def test_ranks_that_share_no_runtime_stage(platform):
    codes, errors = run_scenario("staged", platform, 2, gpus_needed=1)
    assert codes == [0, 0], errors
