import contextlib
import os

import pytest

from closeranks import _native
from clusters import layout
from launching import Launcher

# Ranks are forked from the test process, which therefore must not start OpenMP's threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

pytest.register_assert_rewrite("cases", "failing", "format_oracle", "layouts", "oracle")


def pytest_configure(config):
    # The programs that tests start import the same support modules.
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, config.getini("pythonpath")))


def pytest_generate_tests(metafunc):
    mark = metafunc.definition.get_closest_marker("across_hosts")
    if mark and mark.args:
        metafunc.parametrize("_placement", ["one host", *mark.args], indirect=True)


@pytest.fixture(autouse=True)
def _placement(request):
    letters = getattr(request, "param", "one host")
    with contextlib.nullcontext() if letters == "one host" else layout(letters):
        yield


@pytest.fixture
def launcher(tmp_path):
    with Launcher(tmp_path) as launcher:
        yield launcher


@pytest.fixture(params=_native.supported_isas())
def isa(request, monkeypatch):
    """Runs the test on each instruction set that this CPU has."""
    monkeypatch.setenv("CLOSERANKS_ISA", request.param)
