"""A world of one inside another launcher, and another launcher inside a world of one."""

import os
import signal
import sys
from pathlib import Path

import pytest

from launching import CLOSERANKS, state_of, wait_until

REPORT = [sys.executable, "-c", "import closeranks; print('size', closeranks.init().size)"]
ALONE = [*CLOSERANKS, "run", "-n", "1", "--nnodes", "1"]


def as_rank(*variables):
    """Like a launcher, this stays the parent of a command that gets `variables`."""
    return ["sh", "-c", f'{" ".join(variables)} "$@"; exit $?', "sh"]


MPIRUN = as_rank("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE=2")
LONE_HYDRA = as_rank("PMI_RANK=0", "PMI_SIZE=1", "MPI_LOCALNRANKS=1")
SRUN = as_rank("SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=2")


@pytest.mark.parametrize(("lone", "several"), [(ALONE, MPIRUN), (ALONE, SRUN), (LONE_HYDRA, SRUN)])
def test_only_the_inner_launcher_can_make_a_world_of_one(launcher, lone, several):
    inside = launcher.start([*several, *lone, *REPORT])
    outside = launcher.start([*lone, *several, *REPORT])
    assert (inside.finish(), inside.output) == (0, "size 1\n")
    assert outside.finish() == 1 and "two launchers conflict" in outside.output


@pytest.mark.parametrize("outer", [MPIRUN, SRUN])
def test_one_of_several_launchers_must_say_whether_they_are_one_job(launcher, outer):
    job = launcher.start([*outer, *CLOSERANKS, "run", "-n", "2", *REPORT])
    assert job.finish() == 2
    assert "started 2 copies of this launcher: pass --nnodes 2 if" in job.output


def test_the_outer_launcher_gives_the_node_and_the_master(launcher):
    step = {
        "SLURM_PROCID": "1",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": "node[07-08]",
    }
    source = 'say(rank, os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"])'
    job = launcher.run(2, source, ["--nnodes=2"], env=step)
    assert (job.finish(), sorted(job.lines)) == (0, ["2 4 node07", "3 4 node07"])


@pytest.mark.parametrize(("step", "passed_on"), [("1", False), ("", True)])
def test_only_a_batch_scripts_signals_from_slurm_are_passed_on(launcher, step, passed_on):
    """This process is the launcher's parent, as slurmstepd is. Its SIGWINCH always gets through."""
    source = """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM, signal.SIGWINCH])
    say("ready")
    signal.sigwait([signal.SIGWINCH])
    say(sorted(map(int, signal.sigpending())))
    """
    variables = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": step}
    job = launcher.run(1, source, env=variables)
    job.expect("ready")
    for number in (signal.SIGUSR1, signal.SIGTERM):
        os.kill(job.process.pid, number)
    wait_until(lambda: "ShdPnd:\t0000000000000000" in status_of(job.process.pid))
    wait_until(lambda: state_of(job.process.pid) == "S")
    os.kill(job.process.pid, signal.SIGWINCH)
    assert job.finish() == 0
    assert job.lines[1] == str([10, 15] if passed_on else [])


def status_of(pid):
    return Path(f"/proc/{pid}/status").read_text()
