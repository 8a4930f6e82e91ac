"""PyTorch's own tests of a distributed backend."""

import contextlib
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

RUNNER = Path(__file__).parents[2] / "torch_suite" / "run_torch_suite.py"

# From `run_torch_suite.py gloo`. Gloo fails four more tests, of all_to_all on uneven lists.
PASSED_BY_GLOO = {"2.14.1": 120, "2.16.0": 120}
FAILED_BY_GLOO = 4
OLDEST_TORCH = next(iter(PASSED_BY_GLOO))


@pytest.mark.timeout(460)
def test_passes_all_that_gloo_passes_and_more(monkeypatch):
    version = importlib.metadata.version("torch").partition("+")[0]
    # The transport does not depend on torch's version, so each version takes one.
    transport = "auto" if version == OLDEST_TORCH else "tcp"
    monkeypatch.setenv("CLOSERANKS_TRANSPORT", transport)
    command = [sys.executable, RUNNER, "closeranks", "--world-size=3", "--timeout=30"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as runner:
        try:
            output, _ = runner.communicate(timeout=450)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(runner.pid, signal.SIGKILL)

    assert runner.returncode == 0, output
    passed, failed = map(int, re.search(r"^(\d+) passed, (\d+) failed", output, re.M).groups())
    assert failed == 0, output

    if version not in PASSED_BY_GLOO:
        pytest.skip(f"{passed} passed and none failed, but Gloo's count on {version} is unknown")
    assert passed >= PASSED_BY_GLOO[version] + FAILED_BY_GLOO, output
