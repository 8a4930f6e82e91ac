"""A rank's identity and settings."""

import os
import time

import numpy as np
import pytest

import closeranks as cr
from closeranks import _native
from ranks import FORK, run_program, run_ranks

LAUNCHER_VARIABLES = [
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "CLOSERANKS_JOB"),
]


def set_only(variables):
    for name in LAUNCHER_VARIABLES:
        del os.environ[name]
    os.environ.update(variables)


@pytest.mark.parametrize("variables", [{}, {"WORLD_SIZE": "1"}, {"RANK": "0", "WORLD_SIZE": "1"}])
def test_a_world_of_one(variables):
    def body(rank):
        set_only(variables)
        comm = cr.init()
        assert (comm.rank, comm.size, comm.members, comm.epoch) == (0, 1, [0], 0)
        assert repr(comm) == "<closeranks.Communicator rank 0 of 1>"
        assert comm.all_reduce(np.arange(3)).tolist() == [0, 1, 2]

    run_ranks(1, body)


UNSUPPORTED_ISA = "avx2" if "neon" in _native.supported_isas() else "neon"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK is 'one'"),
        ({"RANK": "1.0", "WORLD_SIZE": "2"}, "RANK is '1.0'"),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, "RANK is '-1'"),
        ({"RANK": "0", "WORLD_SIZE": "9" * 12}, "WORLD_SIZE is '999"),
        ({"RANK": "0", "WORLD_SIZE": "0"}, "WORLD_SIZE is only 0"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2"),
        ({"RANK": "0"}, "WORLD_SIZE is not"),
        ({"WORLD_SIZE": "2"}, "RANK is not"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_PORT or CLOSERANKS_JOB"),
        ({"RANK": "0", "WORLD_SIZE": "2000000", "CLOSERANKS_JOB": "j"}, "at most"),
        ({"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}, "one host"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "OMPI_COMM_WORLD_SIZE"),
        ({"CLOSERANKS_ISA": "mmx"}, "CLOSERANKS_ISA is 'mmx'.*portable"),
        ({"CLOSERANKS_ISA": UNSUPPORTED_ISA}, "CLOSERANKS_ISA.*supports only"),
        ({"CLOSERANKS_REPLACE_GLOO": "maybe"}, "CLOSERANKS_REPLACE_GLOO is 'maybe'"),
    ],
)
def test_a_bad_variable_is_named(variables, message):
    def body(rank):
        set_only(variables)
        with pytest.raises(ValueError, match=message):
            cr.init(timeout=1)

    run_ranks(1, body)


@pytest.mark.parametrize(("timeout", "error"), [(-1, ValueError), ("soon", TypeError)])
def test_a_bad_timeout(timeout, error):
    def body(rank):
        with pytest.raises(error, match="timeout"):
            cr.init(timeout=timeout)

    run_ranks(1, body)


def test_an_infinite_timeout():
    def body(rank):
        time.sleep(0.1 * rank)
        comm = cr.init(timeout=float("inf"))
        time.sleep(0.1 * rank)
        comm.barrier(timeout=1e300)

    run_ranks(2, body)


def test_an_unknown_setting_warns_once_and_torch_stays_unloaded():
    program = (
        "import sys, closeranks as cr; cr.init(); cr.init(); assert 'torch' not in sys.modules"
    )
    (output,) = run_program(1, program, env={"CLOSERANKS_TYPO": "1"})
    assert output.count("CLOSERANKS_TYPO") == 1


@pytest.mark.parametrize("claimed", [0, 1])
def test_two_processes_with_one_rank(claimed):
    def body(rank):
        os.environ["RANK"] = str(claimed if rank == 2 else rank)
        with pytest.raises(cr.Error) as caught:
            cr.init(timeout=1)
        return str(caught.value)

    errors = " ".join(run_ranks(3, body))
    assert f"claim to be rank {claimed}" in errors or f"process is rank {claimed}" in errors


def test_ranks_that_disagree_on_the_size():
    def body(rank):
        os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(2 + rank)
        with pytest.raises(cr.Error) as caught:
            cr.init(timeout=1)
        return str(caught.value)

    assert "rank 1 expects 3 ranks" in run_ranks(2, body)[0]


@pytest.mark.parametrize("differing", ["CLOSERANKS_JOB", "MASTER_PORT"])
def test_two_jobs_side_by_side_do_not_mix(differing):
    def body(process):
        job, rank = divmod(process, 2)
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ[differing] += str(job)
        return cr.init().all_gather(np.array([process])).tolist()

    assert run_ranks(4, body) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_init_works_again_after_it_timed_out():
    def body(rank):
        if rank < 2:
            with pytest.raises(cr.Timeout):
                cr.init(timeout=0.3)
        timed_out.wait()
        for _ in range(20):
            assert cr.init(timeout=20).all_reduce(np.ones(1)) == 3

    timed_out = FORK.Barrier(3)
    run_ranks(3, body)


def test_torchs_own_backends_are_left_alone_under_srun():
    program = """
    import pytest, torch.distributed as dist
    with pytest.raises(ValueError, match="RANK expected"):
        dist.init_process_group("gloo")
    import closeranks.torch
    closeranks.torch.replace_gloo()
    dist.init_process_group("gloo")
    assert closeranks.torch.communicator().size == 1
    """
    unset = dict.fromkeys(LAUNCHER_VARIABLES, "")
    run_program(1, program, env=unset | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"})


def test_rank_0_says_that_it_listened_only_on_its_host():
    def body(rank):
        set_only(
            {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "CLOSERANKS_JOB": job}
        )
        with pytest.raises(
            cr.Timeout, match=r"only on its own host, because MASTER_ADDR"
        ) as caught:
            cr.init(timeout=0.1)
        assert caught.value.members == [1]

    job = os.urandom(8).hex()
    run_ranks(1, body)
