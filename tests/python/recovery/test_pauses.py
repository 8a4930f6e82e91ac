"""A job that is stopped as a whole, as by a scheduler or Ctrl-Z, for longer than its timeout."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import closeranks as cr
from ranks import FORK, run_joined, run_ranks

TIMEOUT = 2


def receive(comm):
    x = np.array([5 + comm.rank])
    comm.recv(x, 1) if comm.rank == 0 else comm.send(x, 0)
    return x.item()


WAITS = {
    "init": (lambda comm: cr.init(timeout=TIMEOUT).size, 2),
    "all_reduce": (lambda comm: comm.all_reduce(np.array([1 + comm.rank])).item(), 3),
    "barrier": (lambda comm: comm.barrier(timeout=TIMEOUT), None),
    "recv": (receive, 6),
    "shrink": (lambda comm: comm.shrink().size, 2),
    "work": (lambda comm: comm.barrier(async_op=True).wait(TIMEOUT), None),
}


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_pause_counts_against_no_deadline(transport):
    """Each wait has a job of two ranks, and all the jobs share one pause."""

    def body(process):
        job, rank = divmod(process, 2)
        os.environ.update(
            RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(rank)
        )
        os.environ["CLOSERANKS_JOB"] += str(job)
        comm = cr.init(timeout=60)
        cr._native.set_timeout(comm, TIMEOUT)
        pids[process] = os.getpid()
        joined.wait()
        if process == 1:
            time.sleep(0.1)
            everyone = " ".join(map(str, pids))
            stop, resume = (
                f"kill -{int(each)} {everyone}" for each in (signal.SIGSTOP, signal.SIGCONT)
            )
            subprocess.run(f"{stop}; sleep {TIMEOUT + 0.5}; {resume}", shell=True, check=True)
            resumed.set()
        if rank == 1:
            resumed.wait()
            time.sleep(0.1)
        return list(WAITS.values())[job][0](comm)

    size = 2 * len(WAITS)
    pids, joined, resumed = FORK.RawArray("i", size), FORK.Barrier(size), FORK.Event()
    results = run_ranks(size, body, env={"CLOSERANKS_TRANSPORT": transport})
    assert results == [right for _, right in WAITS.values() for _ in range(2)]


@pytest.mark.parametrize(("size", "victims"), [(2, [0]), (5, [0, 1, 3])])
def test_deaths_during_a_pause_leave_the_survivors_their_quorum(size, victims):
    def body(comm):
        pids = comm.all_gather(np.array([os.getpid()])).ravel()
        comm.barrier()
        if comm.rank == size - 1:
            everyone, dying, living = (
                " ".join(map(str, each)) for each in (pids, pids[victims], pids[survivors])
            )
            script = f"kill -STOP {everyone}; sleep 0.7; kill -KILL {dying}; kill -CONT {living}"
            subprocess.run(script, shell=True, check=True)
        if comm.rank in victims:
            signal.pause()
        while comm.size > len(survivors):
            with pytest.raises(cr.RankFailure):
                comm.barrier()
            comm = comm.shrink()
        return comm.members

    survivors = [rank for rank in range(size) if rank not in victims]
    settings = {"CLOSERANKS_ELASTIC": "1", "CLOSERANKS_HEARTBEAT": "0.5"}
    results = run_joined(size, body, env=settings, may_die=victims)
    assert [results[rank] for rank in survivors] == [survivors] * len(survivors)


PREEMPTED_AFTER_SENDING = """
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

long sendmsg(int socket, const void* message, int flags) {
  const long sent = syscall(SYS_sendmsg, socket, message, flags);
  char thread[16];
  if (sent >= 0 && prctl(PR_GET_NAME, thread) == 0 && strcmp(thread, "cr-control") == 0 &&
      strcmp(getenv("RANK"), "0") == 0) usleep(30000);
  return sent;
}
"""


def test_a_pause_in_the_middle_of_a_heartbeat_leaves_the_survivor_its_quorum(tmp_path):
    library = tmp_path / "preempted.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=PREEMPTED_AFTER_SENDING, text=True, check=True)
    test = test_deaths_during_a_pause_leave_the_survivors_their_quorum.__name__
    program = f"import runpy; runpy.run_path({__file__!r})[{test!r}](2, [0])"
    variables = {"LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables, check=True, timeout=90
    )
