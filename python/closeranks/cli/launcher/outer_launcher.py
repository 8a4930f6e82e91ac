"""For a `closeranks run` that srun or mpirun has started."""

import os
import signal
from typing import NamedTuple

from closeranks import _native
from closeranks.cli import processes

_SI_USER = 0  # a signal from kill(), and not from the terminal


class Task(NamedTuple):
    launcher: str
    rank: int
    size: int


def own_task() -> Task | None:
    """This process's place among those that srun or mpirun has started, if there are several."""
    if os.environ.get("TORCHELASTIC_RUN_ID"):  # A rank starts a job of its own.
        return None
    try:
        task = Task(*_native.describe_launch())
    except ValueError:  # The ranks get variables that override these.
        return None
    return task if task.size > 1 and task.launcher in ("Slurm", "Open MPI", "PMI") else None


def slurm_daemon() -> int | None:
    """The pid of the slurmstepd whose signals reach the ranks without being passed on.

    Slurm signals every process of a step. Only a batch script's own process can get a signal alone.
    """
    if not os.environ.get("SLURM_JOB_ID"):
        return None
    text = os.environ.get("SLURM_TASK_PID", "")
    task = int(text) if text.isdecimal() else os.getpid()
    if task == os.getpid() and not os.environ.get("SLURM_STEP_NUM_TASKS"):
        return None
    # In a container with pids of its own, the task is unknown and the daemon's pid shows as 0.
    return processes.parent_of(task) or 0


def is_from(daemon: int, received: signal.struct_siginfo) -> bool:
    return received.si_code == _SI_USER and received.si_pid == daemon
