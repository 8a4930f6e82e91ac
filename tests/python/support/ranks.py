"""Runs a function as the ranks of a job, each in a forked process."""

import contextlib
import contextvars
import gc
import multiprocessing
import multiprocessing.connection
import os
import resource
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from pathlib import Path

import closeranks as cr

FORK = multiprocessing.get_context("fork")
# Far above any test's limit, so that an error which needs a timeout fails the test.
FOREVER = 3600
_placement = contextvars.ContextVar("placement", default=((), {}))


class Died:
    """Stands for the result of a rank that ended without returning."""

    def __init__(self, exit_code):
        self.exit_code = exit_code

    def __repr__(self):
        return f"Died({self.exit_code})"


@contextlib.contextmanager
def job_environment(size):
    """Yields the variables that all ranks of a new job share, and holds its port meanwhile."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(reservation.getsockname()[1]),
            "CLOSERANKS_JOB": secrets.token_hex(16),
        }


@contextlib.contextmanager
def placed_on(hosts, **variables):
    """Jobs started inside get `variables`, and run rank i on hosts[i], going round if need be."""
    token = _placement.set((hosts, variables))
    try:
        yield
    finally:
        _placement.reset(token)


def _take_place(rank, size):
    hosts, variables = _placement.get()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    if hosts:
        own = hosts[rank % len(hosts)]
        own.enter()
        neighbours = [other for other in range(size) if hosts[other % len(hosts)] is own]
        os.environ.update(
            LOCAL_RANK=str(neighbours.index(rank)),
            LOCAL_WORLD_SIZE=str(len(neighbours)),
            MASTER_ADDR=hosts[0].ipv4 or hosts[0].ipv6,
            # No reservation holds there, so this is below the ports that the kernel hands out.
            MASTER_PORT="29500",
        )
    os.environ.update(variables)


def _run_rank(body, rank, size, environment, overrides, start, results):
    # To collect all that the test process has imported would stall a rank for a second or so.
    gc.freeze()
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        os.environ.update(environment)
        _take_place(rank, size)
        os.environ.update(overrides)
        start.wait()
        results.send((True, body(rank)))
    except BaseException:
        results.send((False, traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def run_ranks(size, body, *, timeout=60, env=None, may_die=()):
    """Calls body(rank) in `size` processes and returns their results by rank.

    Fails if a rank raises, outlasts `timeout`, or dies without being in `may_die`.
    """
    processes, pending, results, failures = [], {}, [None] * size, []
    # Forks are slow, and a short timeout in the first rank must not have to cover them.
    start = FORK.Barrier(size)
    with job_environment(size) as environment:
        try:
            for rank in range(size):
                reader, writer = FORK.Pipe(duplex=False)
                arguments = (body, rank, size, environment, env or {}, start, writer)
                process = FORK.Process(target=_run_rank, args=arguments)
                process.start()
                writer.close()
                processes.append(process)
                pending[reader] = rank
            deadline = time.monotonic() + timeout
            while pending:
                ready = multiprocessing.connection.wait(pending, deadline - time.monotonic())
                if not ready:
                    failures.append(f"ranks {sorted(pending.values())} did not finish")
                    break
                for reader in ready:
                    rank = pending.pop(reader)
                    try:
                        returned, results[rank] = reader.recv()
                    except EOFError:
                        processes[rank].join()
                        returned, results[rank] = rank in may_die, Died(processes[rank].exitcode)
                    reader.close()
                    if not returned:
                        failures.append(f"rank {rank}: {results[rank]}")
                        deadline = min(deadline, time.monotonic() + 2)
        finally:
            for process in processes:
                # A rank leads its own process group, so this takes its children too.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
    assert not failures, "\n".join(failures)
    return results


def run_joined(size, body, *, patience=FOREVER, **options):
    """As run_ranks, but calls body(comm) with a communicator over all ranks.

    `patience` is its timeout from the moment that all have joined.
    """

    def join_and_run(rank):
        comm = cr.init(timeout=FOREVER)
        if patience != FOREVER:
            cr._native.set_timeout(comm, patience)
            joined.wait()
        return body(comm)

    joined = FORK.Barrier(size)
    return run_ranks(size, join_and_run, **options)


def run_program(size, source, *, exit_codes=None, **options):
    """Runs `source` in a fresh interpreter per rank. Returns their outputs.

    Each must exit with 0, or with its entry in `exit_codes`.
    """

    def body(rank):
        command = [sys.executable, "-c", textwrap.dedent(source)]
        ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        expected = exit_codes[rank] if exit_codes else 0
        assert ended.returncode == expected, f"exit code {ended.returncode}: {ended.stdout}"
        return ended.stdout

    return run_ranks(size, body, **options)


def signal_self_soon(number, delay=0.1):
    threading.Timer(delay, os.kill, (os.getpid(), number)).start()


def interrupt_once_asleep():
    """Sends Ctrl-C once the main thread waits. A delay could end before it has got that far."""

    def watch():
        stat, asleep_for = Path(f"/proc/self/task/{os.getpid()}/stat"), 0
        while asleep_for < 5:
            time.sleep(0.01)
            asleep = stat.read_text().rpartition(")")[2].split()[0] == "S"
            asleep_for = asleep_for + 1 if asleep else 0
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def leave_descriptors(spare):
    """Lowers this process's limit to 256, and takes all but `spare` of them."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for descriptor in taken[:spare]:
        os.close(descriptor)
