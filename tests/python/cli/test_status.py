"""`closeranks status`, on jobs that are stuck in every way that they can be."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import closeranks as cr
from clusters import layout, missing
from launching import CLOSERANKS, LIMIT, Launcher, wait_until
from ranks import FOREVER, FORK, run_joined, run_ranks

NOBODY = 65534


def status(*words):
    command = [*CLOSERANKS, "status", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)


def status_showing(patterns, *words):
    """Asks until the answer has all the patterns, since a wait must first grow old."""
    deadline = time.monotonic() + LIMIT
    while True:
        time.sleep(0.5)
        asked = status(*words)
        lacking = [each for each in patterns if not re.search(each, asked.stdout, re.MULTILINE)]
        if not lacking:
            assert asked.returncode == 0
            return asked.stdout
        assert time.monotonic() < deadline, f"{lacking} not in:\n{asked.stdout}{asked.stderr}"


def row(rank, doing, pid=r"\d+"):
    return rf"^ +{rank} +{pid} +([\d.]+ m?s)? +{doing}$"


STUCK = """
    import ctypes
    import numpy as np
    import closeranks as cr

    comm = cr.init()
    pair = comm.split(0 if rank in (1, 4) else None)
    x = np.zeros(6, np.float32)
    comm.all_reduce(x)
    say("ready", rank, os.getpid())
    if rank == 0:
        unused = comm.recv(x, 1, tag=5, async_op=True)
        comm.all_gather(np.zeros(3, np.int64))
    if rank == 1:
        pair.broadcast(x, 0)
    if rank == 2:
        time.sleep(3600)
    if rank == 3:
        ctypes.PyDLL(None).sleep(3600)  # holds the GIL
    if rank == 4:
        comm.recv(x, 5, tag=7)
    if rank == 5:
        time.sleep(3600)
"""


def test_status_names_ranks_that_sleep_hold_the_gil_are_stopped_or_never_came(tmp_path):
    unfinished = "import closeranks as cr; time.sleep(3600) if rank == 1 else cr.init()"
    with Launcher(tmp_path) as launcher:
        job = launcher.run(6, STUCK, env={"CLOSERANKS_HEARTBEAT": "3600"})
        job.expect("ready", 6)
        pids = {int(line.split()[1]): int(line.split()[2]) for line in job.lines}
        os.kill(pids[5], signal.SIGSTOP)
        other = launcher.run(2, unfinished)
        expected = [
            r"^Job \d: python[\d.]* script.py$",
            row(0, r"#3 all_gather\(3 int64\), waiting for ranks 1-5", pids[0]),
            r"recv\(6 float32 from rank 1, tag 5\) in the background",
            row(1, r"#1 broadcast\(6 float32\) in the group of ranks 1, 4, waiting for rank 4"),
            row(2, "outside any call", pids[2]),
            row(3, "outside any call", pids[3]),
            r"last collectives of the job: #1 split, #2 all_reduce\(6 float32\)$",
            row(4, r"recv\(6 float32 from rank 5, tag 7\), waiting for rank 5"),
            row(5, "is stopped by a signal", pids[5]),
            r"^Held up by ranks 2, 3, each of which stays outside any call\.$",
            r"^Held up by rank 5, which is stopped by a signal\.$",
            r"^Job 2: ",
            row(0, "init, waiting for rank 1"),
            r"^Held up by rank 1, which has not reached init\(\) on this host\.$",
            r"\A(?!(.*\n)*Held up by rank [04])(?!(.*\n)*Held up by .*busy)",
        ]
        text = status_showing(expected, job.process.pid, other.process.pid)
        assert 1 <= float(re.search(rf" {pids[2]} +([\d.]+) s", text)[1]) < 3 * LIMIT

        # One rank's pid stands for its job.
        text = status("--calls", pids[4]).stdout
        assert "Job 2" not in text
        assert len(re.findall(r"^ +#2 all_reduce\(6 float32\)$", text, re.MULTILINE)) == 5

        for launch in (job, other):
            launch.process.kill()
            launch.finish()
        wait_until(lambda: not launcher.survivors())
        gone = status(*pids.values())
        assert (gone.returncode, gone.stdout) == (1, "")
        assert "no job of yours is running under pid" in gone.stderr


def test_status_follows_a_deadlock_a_death_and_a_shrink():
    def body(rank):
        comm = cr.init(timeout=FOREVER, elastic=True)
        pids = comm.all_gather(np.array([os.getpid()]))
        if rank == 0:
            status_showing([r"^Deadlock: .*: ranks 1, 2\.$"], os.getpid())
            os.kill(pids[3], signal.SIGKILL)
        with pytest.raises(cr.RankFailure):
            comm.recv(np.zeros(1), [3, 2, 1, 1][rank])
        if rank == 0:
            expected = [
                row(1, "shrink, waiting for rank 0"),
                r"^Ended: rank 3\.$",
                r"^Fault: the communicator of the job is broken: recv failed: rank 3 died",
                r"^Held up by rank 0, which stays outside any call\.$",
            ]
            status_showing(expected, os.getpid())
        comm = comm.shrink()
        comm.barrier()
        if rank == 0:
            assert "collectives of the job in epoch 1" in status("--calls", os.getpid()).stdout
        comm.barrier()

    run_ranks(4, body, may_die=[3])


def test_a_rank_that_has_only_left_a_call_in_the_background_is_in_no_deadlock():
    def body(comm):
        if comm.rank == 1:
            comm.recv(np.zeros(1), 0)
            return comm.barrier()
        work = comm.barrier(async_op=True)
        expected = [
            # Both waits must be long enough to count.
            r" [\d.]+ s  #1 barrier in the background, waiting for rank 1$",
            r"^Held up by rank 0, which stays outside any call\.$",
        ]
        status_showing(expected, os.getpid())
        comm.send(np.zeros(1), 1)
        return work.wait()

    run_joined(2, body)


def test_status_names_a_late_rank_on_another_host():
    def body(comm):
        if comm.rank == 3:
            asked.wait(2 * LIMIT)
        work = comm.barrier(async_op=True)
        if comm.rank == 1:
            # The host is this test's own, so all of its jobs may be listed.
            expected = [
                row(0, "#1 barrier in the background, waiting for rank 3"),
                r"^On other hosts: ranks 2, 3\.\nHeld up by rank 3, which is on another host",
            ]
            assert status_showing(expected).count("Job") == 1
            asked.set()
        work.wait()

    asked = FORK.Event()
    with layout("aabb"):
        run_joined(4, body)


def connect_to_own_desk(pid):
    prefix = f"@closeranks/status/0/{pid}/"
    (name,) = {word for word in Path("/proc/net/unix").read_text().split() if prefix in word}
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(LIMIT)
    client.connect("\0" + name[1:])
    return client


def test_another_user_gets_no_answer_and_bad_clients_disturb_nothing():
    if os.geteuid() != 0:
        missing("changing the user needs root")

    def ask_as_nobody(pid):
        os.setuid(NOBODY)
        assert connect_to_own_desk(pid).recv(1) == b""
        assert cr._native.ask_jobs([pid], False) == ([], 1)

    def body(comm):
        stranger = FORK.Process(target=ask_as_nobody, args=[os.getpid()])
        stranger.start()
        stranger.join()
        assert stranger.exitcode == 0
        assert connect_to_own_desk(os.getpid()).recv(1) != b""

        deaf = [connect_to_own_desk(os.getpid()) for _ in range(50)]
        for client in deaf[::2]:
            with contextlib.suppress(OSError):
                client.sendall(os.urandom(1 << 20))
        comm.barrier()
        assert len(re.findall(r"^ +[01] ", status(os.getpid()).stdout, re.MULTILINE)) == 2
        comm.barrier()

    run_joined(2, body)


def test_a_bad_pid_is_refused():
    refused = status("train.py")
    assert refused.returncode == 2
    assert "expected a process id, not 'train.py'" in refused.stderr
