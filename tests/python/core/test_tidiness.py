"""Forks, exits and what a communicator leaves behind."""

import contextlib
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import closeranks as cr
from ranks import (
    FOREVER,
    FORK,
    leave_descriptors,
    run_joined,
    run_program,
    run_ranks,
    signal_self_soon,
)


def descriptors():
    targets = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(entry))
    return targets


def shared_bytes():
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:closeranks" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def use(comm):
    x = np.ones(2**17)
    sending = comm.send(x, (comm.rank + 1) % comm.size, async_op=True)
    comm.recv(x.copy())
    sending.wait()
    assert (comm.all_reduce(x, async_op=True).wait() == comm.size).all()


def run_in_child(function):
    child = FORK.Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_forked_child_is_inert_and_harmless():
    def body(comm):
        use(comm)
        inbox = np.zeros(1)
        pending = comm.recv(inbox, 1 - comm.rank, tag=9, async_op=True)

        def child():
            for call in (
                comm.barrier,
                pending.wait,
                lambda: comm.send(inbox, 0),
                lambda: comm.all_reduce(inbox, async_op=True),
                lambda: comm.split(0),
            ):
                with pytest.raises(cr.Error, match="forked child"):
                    call()
            comm.close()

        run_in_child(child)
        use(comm)
        comm.send(np.full(1, 5.0), 1 - comm.rank, tag=9)
        pending.wait()
        assert inbox == 5

    run_joined(2, body)


def test_a_forked_child_may_exit_through_the_interpreter():
    program = """
        import os, sys
        import closeranks as cr

        comm = cr.init()
        work = comm.barrier(async_op=True)
        if os.fork() == 0:
            sys.exit(0)
        assert os.wait()[1] == 0
        work.wait()
        comm.barrier()
    """
    run_program(2, program)


def test_a_forked_child_may_start_a_job_of_its_own():
    def body(comm):
        use(comm)

        def child():
            os.environ["CLOSERANKS_JOB"] += "-children"
            use(cr.init())

        run_in_child(child)
        use(comm)

    run_joined(2, body)


def test_a_forked_child_does_not_hide_the_death_of_its_parent():
    def body(comm):
        use(comm)
        if comm.rank == 0:
            if os.fork() == 0:
                noticed.wait()
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(cr.RankFailure) as caught:
            comm.barrier()
        assert caught.value.members == [0]
        noticed.set()

    noticed = FORK.Event()
    run_joined(2, body, may_die=[0], timeout=20)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_ended_communicators_leave_no_descriptor_mapping_or_thread(ending):
    def holdings():
        return len(descriptors()), shared_bytes(), len(os.listdir("/proc/self/task"))

    def body(comm):
        use(comm)
        before, kept = holdings(), []
        for _ in range(10):
            for made in (cr.init(), comm.split(0)):
                use(made)
                if ending == "close":
                    made.close()
                    kept.append(made)
        del made
        deadline = time.monotonic() + 30
        while any(now > then for now, then in zip(holdings(), before, strict=True)):
            assert time.monotonic() < deadline, f"{before} became {holdings()}"
            time.sleep(0.01)

    run_joined(2, body)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_closing_the_last_communicator_gives_everything_back(transport):
    def holdings():
        return len(descriptors()), shared_bytes(), len(os.listdir("/proc/self/task"))

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def body(rank):
        x = np.ones(2**23)
        before, resident, kept = holdings(), resident_bytes(), []
        for _ in range(3):
            comm = cr.init(elastic=True)
            part = comm.split(0)
            use(comm)
            part.all_reduce(x, out=x)
            assert comm.grow() is comm
            kept += [comm, part, comm.shrink()]
            part.close()
            kept[-1].close()
            deadline = time.monotonic() + 30
            while holdings() != before:
                assert time.monotonic() < deadline, f"{before} became {holdings()}"
                time.sleep(0.001)
        assert resident_bytes() - resident < x.nbytes / 2

    run_ranks(2, body, env={"CLOSERANKS_TRANSPORT": transport, "CLOSERANKS_THREADS": "2"})


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_closed_standard_streams_stay_closed(transport):
    def body(rank):
        saved = [os.dup(number) for number in range(3)]
        os.closerange(0, 3)
        try:
            comm = cr.init(timeout=30)
            use(comm.split(0))
            return [number for number in range(3) if os.path.lexists(f"/proc/self/fd/{number}")]
        finally:
            for number, copy in enumerate(saved):
                os.dup2(copy, number)

    assert run_ranks(2, body, env={"CLOSERANKS_TRANSPORT": transport}) == [[], []]


def test_sigkill_leaves_nothing_with_a_name(tmp_path):
    def body(comm):
        use(comm)
        for line in Path("/proc/self/maps").read_text().splitlines():
            if line.split()[1] == "rw-s":
                assert line.endswith("(deleted)") or "/" not in line
        sockets = {target[8:-1] for target in descriptors() if target.startswith("socket:")}
        for line in Path("/proc/net/unix").read_text().splitlines():
            inode, *name = line.split()[6:]
            assert inode not in sockets or not name or name[0].startswith("@")
        comm.barrier()
        signal_self_soon(signal.SIGKILL, 0.05)
        with contextlib.suppress(cr.RankFailure):
            while True:
                use(comm)
        time.sleep(FOREVER)

    run_joined(3, body, may_die=range(3), env={"TMPDIR": str(tmp_path)})
    assert not list(tmp_path.iterdir())
    assert not list(Path("/dev/shm").glob("*closeranks*"))


def test_staging_at_8_ranks_is_small_and_does_not_grow_with_the_message():
    def body(comm):
        use(comm)
        before = shared_bytes()
        x = np.ones(2**23, np.float32)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        comm.all_reduce(x, out=x)
        grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak)
        assert 0 < shared_bytes() == before <= comm.size * 2**24
        assert grown < x.nbytes / 2
        comm.barrier()  # A rank that exits takes its page out of the others' maps.

    run_joined(8, body)


def test_a_waiting_rank_sleeps():
    def body(comm):
        start = time.process_time()
        if comm.rank == 0:
            time.sleep(3)
        if comm.rank == 1:
            comm.barrier(async_op=True).wait()
        else:
            comm.barrier()
        assert time.process_time() - start < 0.02 * 3

    run_joined(3, body)


@pytest.mark.parametrize(
    "ending",
    [
        "work = comm.all_reduce(x, async_op=True)",
        "comm.recv(x, 1, async_op=True); comm.send(x, 1, async_op=True)",
        "Thread(target=comm.barrier, daemon=True).start(); time.sleep(0.1)",
        "Thread(target=keep_calling, daemon=True).start(); time.sleep(0.1)",
    ],
)
def test_the_interpreter_exits_cleanly_with_calls_pending(ending):
    program = f"""
        import time
        from threading import Thread
        import numpy as np
        import closeranks as cr

        comm, x = cr.init(), np.ones(2**17)
        alone = comm.split(comm.rank)

        def keep_calling():
            while True:
                alone.all_reduce(x, async_op=True).wait()

        if comm.rank == 0:
            {ending}
        else:
            try:
                comm.recv(x, 0, tag=1)
            except cr.RankFailure as failure:
                assert failure.members == [0]
    """
    assert run_program(2, program, timeout=30) == ["", ""]


@pytest.mark.parametrize("spare", range(16))
def test_a_low_descriptor_limit_is_named(spare):
    def body(rank):
        leave_descriptors(spare)
        try:
            use(cr.init(timeout=2))
        except cr.Error as error:
            return str(error)
        return None

    errors = [error for error in run_ranks(3, body) if error]
    assert errors or spare > 2
    assert not errors or any("the limit is 256" in error for error in errors), errors
