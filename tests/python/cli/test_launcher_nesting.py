"""A world of one inside another launcher, and another launcher inside a world of one."""

import sys

import pytest

from launching import CLOSERANKS

REPORT = [sys.executable, "-c", "import closeranks; print('size', closeranks.init().size)"]
ALONE = [*CLOSERANKS, "run", "-n", "1"]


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
