"""Hosts as users have them: no root, little room, few descriptors, other jobs."""

import contextlib
import ctypes
import os
import resource
import secrets
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import closeranks as cr
from closeranks.cli import main
from closeranks.cli.launcher.job import run_job
from clusters import missing
from ranks import FORK, leave_descriptors, run_ranks

NOBODY = 65534
ADVICE = "(the limit is 256; raise it with ulimit -n)"


def work(comm, count=1000):
    x = np.arange(count) + count * comm.rank
    sending = comm.send(x, (comm.rank + 1) % comm.size, async_op=True)
    received = np.empty_like(x)
    comm.recv(received)
    sending.wait()
    assert (received == np.arange(count) + count * ((comm.rank - 1) % comm.size)).all()
    expected = comm.size * np.arange(count) + count * sum(range(comm.size))
    assert (comm.all_reduce(x) == expected).all()


def become_nobody():
    os.chdir("/")
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_ordinary_user_with_a_tiny_dev_shm(transport):
    def body(rank):
        libc, new_mounts, all_private = ctypes.CDLL(None), 0x20000, 0x44000
        if libc.unshare(new_mounts) != 0 or libc.mount(b"", b"/", None, all_private, None) != 0:
            return False
        assert libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=1m") == 0
        assert shutil.disk_usage("/dev/shm").total == 1 << 20
        become_nobody()
        comm = cr.init(timeout=30, elastic=True)
        work(comm, 1 << 19)
        work(comm.shrink())
        assert run_job(["/bin/sh", "-c", "exit $((RANK * 3))"], 2) == 3
        return True

    if not all(run_ranks(3, body, env={"CLOSERANKS_TRANSPORT": transport})):
        missing("needs the privilege to make a mount namespace")


@contextlib.contextmanager
def half_a_cpu():
    """Yields the folder of a new cgroup inside this process's own."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {name: path for _, names, path in lines for name in names.split(",")}
    if "cpu" in own:
        parent, limit, value = f"/sys/fs/cgroup/cpu{own['cpu']}", "cpu.cfs_quota_us", "50000"
    else:
        parent, limit, value = f"/sys/fs/cgroup{own.get('', '')}", "cpu.max", "50000 100000"
    group = Path(parent, f"closeranks-test-{secrets.token_hex(4)}")
    with contextlib.ExitStack() as made:
        try:
            group.mkdir()
            made.callback(group.rmdir)
            assert (group / limit).read_text()
            (group / limit).write_text(value)
        except OSError as error:
            # Not a failure in CI either: a container seldom has a cgroup to give away.
            pytest.skip(f"cannot make a cgroup with a CPU quota: {error}")
        yield group


def test_a_cpu_quota():
    def body(rank):
        (group / "cgroup.procs").write_text(str(os.getpid()))
        comm = cr.init(timeout=30, elastic=True)
        for _ in range(20):
            work(comm, 1 << 16)
        if rank == 0:
            del os.environ["OMP_NUM_THREADS"]
            assert run_job(["/bin/sh", "-c", "exit $((10 + OMP_NUM_THREADS))"], 1) == 11

    with half_a_cpu() as group:
        run_ranks(4, body)


def test_twenty_jobs_at_once():
    """They share one secret, as a user's profile would have it, and differ only in their ports."""

    def body(process):
        job, rank = divmod(process, 2)
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ["MASTER_PORT"] = str(20000 + job)
        together.wait(50)
        return cr.init(timeout=50).all_gather(np.array([process])).tolist()

    together = FORK.Barrier(40)
    assert run_ranks(40, body) == [[n - n % 2, n - n % 2 + 1] for n in range(40)]


def test_twenty_launchers_at_once(tmp_path):
    def body(job):
        together.wait(50)
        note = f"echo $MASTER_PORT $CLOSERANKS_JOB > {tmp_path}/{job}"
        # Each holds its port until all have one.
        wait = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"
        release = f"[ $(ls {tmp_path} | wc -l) -lt 20 ] || touch {tmp_path}/go"
        return run_job(["/bin/sh", "-c", f"{note}; {release}; {wait}"], 1)

    together = FORK.Barrier(20)
    assert run_ranks(20, body) == [0] * 20
    notes = [(tmp_path / str(job)).read_text().split() for job in range(20)]
    assert [len(set(column)) for column in zip(*notes, strict=True)] == [20, 20]


ROUTES = {
    "tcp store": {"CLOSERANKS_TRANSPORT": "tcp", "CLOSERANKS_STORE": "tcp://localhost:{port}"},
    "directory": {"CLOSERANKS_STORE": "file://{folder}"},
    "ucx": {"CLOSERANKS_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"},
}


@pytest.mark.parametrize(
    ("route", "short_rank"), [("tcp store", 0), ("tcp store", 1), ("directory", 1), ("ucx", 0)]
)
def test_running_out_of_descriptors_in_init_names_the_limit(route, short_rank, tmp_path):
    """With more each time, it runs out at each step in turn."""

    def body(rank):
        for name, value in ROUTES[route].items():
            os.environ[name] = value.format(port=os.environ["MASTER_PORT"], folder=tmp_path)
        if rank != short_rank:
            threading.Thread(target=lambda: has_ended.wait() and os._exit(0)).start()
            with contextlib.suppress(cr.Error):
                work(cr.init(timeout=20))
            return has_ended.wait()
        leave_descriptors(spare)
        try:
            return work(cr.init(timeout=20))
        except cr.Error as error:
            return str(error)
        finally:
            has_ended.set()

    for spare in range(0, 64, 5 if route == "ucx" else 1):
        has_ended = FORK.Event()
        error = run_ranks(2, body, may_die=[1 - short_rank])[short_rank]
        if error is None:
            break
        assert ADVICE in error, (spare, error)
    assert error is None and spare > 3


@pytest.mark.parametrize("short_rank", [0, 1])
def test_running_out_of_descriptors_in_split_names_the_limit(short_rank):
    def body(rank):
        comm = cr.init(timeout=20)
        if rank == short_rank:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        with pytest.raises(cr.Error) as caught:
            comm.split(0).barrier()
        return str(caught.value)

    assert "the limit is 3;" in run_ranks(2, body)[short_rank]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_call_that_finds_no_memory_evicts_nobody_and_can_be_retried(transport):
    def body(rank):
        comm = cr.init(elastic=True, timeout=3600)
        x = np.arange(2**24) + rank
        comm.barrier()
        if rank == 1:
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + x.nbytes // 4, -1))
        with pytest.raises(cr.Error, match="rank 1 failed in all_reduce: out of memory") as caught:
            comm.all_reduce(x, out=x)
        assert caught.value.members == [1]
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        comm = comm.shrink()
        assert (comm.all_reduce(x, out=x) == 2 * np.arange(2**24) + 1).all()

    run_ranks(2, body, env={"CLOSERANKS_TRANSPORT": transport})


def test_the_launcher_names_the_descriptor_limit(capfd):
    def body(rank):
        leave_descriptors(spare)
        return main(["run", "-n", "2", "true"])

    for spare in range(32):
        (status,) = run_ranks(1, body)
        printed = capfd.readouterr().err
        if status == 0:
            break
        assert ADVICE in printed and "Traceback" not in printed, (spare, printed)
    assert status == 0 and spare > 3
