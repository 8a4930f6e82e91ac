"""Joining through the real TCPStore, as torchrun's agent serves it."""

import sys

import pytest

from launching import Launcher

dist = pytest.importorskip("torch.distributed")

SOURCE = """
    import closeranks as cr, numpy as np
    try:
        for _ in range(2):
            say("sum", cr.init(timeout=float(sys.argv[1])).all_reduce(np.array([rank]))[0])
    except cr.Error as error:
        say(type(error).__name__, error)
"""


@pytest.fixture
def launcher(tmp_path):
    with Launcher(tmp_path) as launcher:
        launcher.write_script(SOURCE)
        yield launcher


def serve(libuv=True):
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, use_libuv=libuv)


def start(launcher, store, rank, timeout=20):
    environment = {
        "RANK": str(rank),
        "WORLD_SIZE": "3",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        # An agent counts only the failures of its own ranks.
        "TORCHELASTIC_RESTART_COUNT": str(rank),
    }
    return launcher.start([sys.executable, "script.py", str(timeout)], env=environment)


@pytest.mark.filterwarnings("ignore:.*use_libuv")  # torch 2.16 has only that server
@pytest.mark.parametrize("libuv", [True, False])
def test_joins_again_in_a_store_that_holds_an_earlier_attempt(launcher, libuv):
    store = serve(libuv)
    for order in [(0, 1, 2), (2, 1, 0)]:
        for process in [start(launcher, store, rank) for rank in order]:
            assert (process.finish(), process.lines) == (0, ["sum 3"] * 2)


def test_rank_0_tells_who_was_absent(launcher):
    store = serve()
    for process in [start(launcher, store, 1), start(launcher, store, 0, timeout=2)]:
        assert process.finish() == 0
        assert process.output.startswith("Timeout")
        assert process.output.endswith("waiting for rank 2\n")
