"""What CLOSERANKS_LOG sends to stderr."""

import os
import re
import signal

import numpy as np
import pytest

import closeranks as cr
from ranks import placed_on, run_joined


def lines_of(capfd, level):
    return re.findall(rf"^closeranks {level} \S+:\d+: (.*)$", capfd.readouterr().err, re.MULTILINE)


def two_calls(comm):
    comm.all_reduce(np.ones(1 << 18, np.float32))
    comm.barrier(async_op=True).wait()


@pytest.mark.parametrize("level", ["", "WARN"])
def test_nothing_is_logged_by_default(capfd, level):
    run_joined(2, two_calls, env={"CLOSERANKS_LOG": level})
    assert capfd.readouterr().err == ""


def test_info_says_what_was_chosen_and_why(capfd):
    with placed_on((), CLOSERANKS_LOG=" Info ", CLOSERANKS_THREADS="1"):
        run_joined(3, two_calls)
    version, host, kernels = lines_of(capfd, "(?:INFO|DEBUG)")
    assert version == f"version {cr.__version__}; ranks: 3; hosts: 1; not elastic"
    assert host.endswith("on shared memory")
    assert re.fullmatch(r"kernels: \w+ \(.+\); threads .*: 1 \(CLOSERANKS_THREADS\)", kernels)


def test_info_names_the_transport_and_the_address(capfd):
    with placed_on((), CLOSERANKS_LOG="info", CLOSERANKS_TRANSPORT="tcp"):
        run_joined(2, two_calls)
    assert any(
        re.search(r"TCP.*\d.*CLOSERANKS_TRANSPORT", line) for line in lines_of(capfd, "INFO")
    )


def test_info_reports_a_change_of_members(capfd):
    def body(comm):
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(cr.RankFailure):
            comm.barrier()
        comm.shrink().close()

    with placed_on((), CLOSERANKS_LOG="info", CLOSERANKS_ELASTIC="1"):
        run_joined(3, body, may_die=[1])
    assert re.fullmatch(
        r"epoch 1, after shrink, has .*; rank 1 left \(.*rank 1 died.*\)",
        lines_of(capfd, "INFO")[-1],
    )


@pytest.mark.parametrize(
    ("transport", "algorithms"),
    [
        ("auto", ("shm_two_shot", "shm_barrier")),
        ("tcp", ("hierarchical_all_reduce", "bruck_barrier")),
    ],
)
def test_debug_names_each_algorithm_once(capfd, transport, algorithms):
    with placed_on(
        (), CLOSERANKS_LOG="debug", CLOSERANKS_ELASTIC="1", CLOSERANKS_TRANSPORT=transport
    ):
        run_joined(3, two_calls)
    assert [line for line in lines_of(capfd, "DEBUG") if line.startswith("rank 2: ")] == [
        f"rank 2: #1 all_reduce(262144 float32): {algorithms[0]}",
        f"rank 2: #2 barrier: {algorithms[1]}",
    ]
