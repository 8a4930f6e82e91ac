"""Starts the `closeranks` command for a test, and checks that it leaves no process behind."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
import termios
import textwrap
import time
from pathlib import Path

LIMIT = 30
CLOSERANKS = [sys.executable, "-m", "closeranks"]
PRELUDE = """\
import json, os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


def wait_until(condition, limit=LIMIT):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def has_died(pid):
    try:
        return pid != 0 and state_of(pid) == "Z"
    except OSError:
        return True


class Launch:
    """A running command. Its stdout and stderr gather in `output`."""

    def __init__(self, command, *, terminal=False, ignore=(), cpus=None, **options):
        def prepare():
            for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
                signal.signal(number, signal.SIG_DFL)
            for number in ignore:
                signal.signal(number, signal.SIG_IGN)
            if cpus:
                os.sched_setaffinity(0, cpus)
            if terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        self.reader, writer = os.openpty() if terminal else os.pipe()
        self.process = subprocess.Popen(
            command,
            stdin=writer if terminal else subprocess.PIPE,
            stdout=writer,
            stderr=writer,
            start_new_session=True,
            preexec_fn=prepare,
            **options,
        )
        os.close(writer)
        self.output = ""

    def _read(self, seconds):
        chunk = b""
        if select.select([self.reader], [], [], seconds)[0]:
            with contextlib.suppress(OSError):
                chunk = os.read(self.reader, 1 << 16)
        self.output += chunk.decode().replace("\r", "")
        return chunk

    def expect(self, text, times=1):
        while self.output.count(text) < times:
            assert self._read(LIMIT), f"expected {text!r} {times} times in:\n{self.output}"

    def type(self, keys):
        os.write(self.reader, keys.encode())

    def finish(self, limit=LIMIT):
        status = self.process.wait(limit)
        while self._read(0):
            pass
        return status

    @property
    def lines(self):
        return self.output.splitlines()


class Launcher:
    def __init__(self, directory):
        self.directory = directory
        self.launches = []

    def start(self, command, env=None, **options):
        tuned = ("OMP_", "GOMP_", "KMP_", "PYTHONUNBUFFERED")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(tuned)}
        environment |= {"LAUNCHED_FOR": str(self.directory), **(env or {})}
        self.launches.append(Launch(command, env=environment, cwd=self.directory, **options))
        return self.launches[-1]

    def write_script(self, source):
        (self.directory / "script.py").write_text(PRELUDE + textwrap.dedent(source))

    def run(self, ranks, source, flags=(), **options):
        self.write_script(source)
        return self.start([*CLOSERANKS, "run", "-n", str(ranks), *flags, "script.py"], **options)

    def run_impatiently(self, ranks, source):
        self.write_script(source)
        caller = (
            "import sys; from closeranks.cli.launcher.job import GracePeriods, run_job; "
            "sys.exit(run_job("
            f"[sys.executable, 'script.py'], {ranks}, grace=GracePeriods(0.1, 0.5, 0)))"
        )
        return self.start([sys.executable, "-c", caller])

    def survivors(self):
        """Every live process that descends from a command started here."""
        mark, found = f"LAUNCHED_FOR={self.directory}\0".encode(), []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (process / "environ").read_bytes():
                    found.append(int(process.name))
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        survivors = self.survivors()
        for pid in survivors:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for launch in self.launches:
            with launch.process:
                os.close(launch.reader)
        assert not survivors


class NamespaceLauncher(Launcher):
    """For daemons, whose processes drop their environment. All that runs on `hosts` is its own."""

    def __init__(self, directory, hosts):
        super().__init__(directory)
        self.hosts = hosts

    def survivors(self):
        namespaces, found = {os.readlink(host.path) for host in self.hosts}, []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns" / "net") in namespaces:
                    found.append(int(process.name))
        return found

    def __exit__(self, *details):
        def all_are_killed():
            survivors = self.survivors()
            for pid in survivors:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not survivors

        wait_until(all_are_killed)
        super().__exit__(*details)
