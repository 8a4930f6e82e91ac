"""Linux process control that the standard library lacks."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from closeranks.cli import clock

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)


class _Status(NamedTuple):
    pid: int
    state: bytes
    parent: int
    session: int

    @property
    def zombie(self) -> bool:
        return self.state == b"Z"


def own_module_command(module: str) -> list[str]:
    """As `python -m`, but a random.py or the like in the current directory is not imported."""
    start = "import sys; sys.path[:] = filter(None, sys.path); import runpy"
    return [sys.executable, "-c", f"{start}; runpy.run_module({module!r}, run_name='__main__')"]


def fill_standard_descriptors() -> None:
    """A closed one would go to the next socket or pipe, which would then receive our messages."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def die_with_parent(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Makes descendants that lose their parent children of this process, daemons included."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def open_pidfd(pid: int) -> int | None:
    """None where the kernel has no pidfds. Some builds of Python lack os.pidfd_open."""
    pidfd: int = _libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    return pidfd if pidfd >= 0 else None


def reap_children() -> dict[int, int]:
    """The children that have ended: pid -> exit code, or minus the signal."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def kill_descendants(grace: float) -> None:
    """Lets them end by themselves for `grace` seconds first. Needs adopt_orphans()."""
    deadline = clock.now() + grace
    with contextlib.suppress(ChildProcessError):
        while clock.now() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.005)
        # Each round's orphans are the next round's children.
        me = os.getpid()
        while killed := [p.pid for p in _all_processes() if p.parent == me and _kill(p.pid)]:
            for pid in killed:
                os.waitpid(pid, 0)


def kill_session(session: int) -> None:
    while [p for p in _all_processes() if p.session == session and not p.zombie and _kill(p.pid)]:
        time.sleep(0.005)


def parent_of(pid: int) -> int | None:
    status = _read_status(pid)
    return None if status is None else status.parent


def is_stopped(pid: int) -> bool:
    """By a signal, that is, and not by a debugger."""
    status = _read_status(pid)
    return status is not None and status.state == b"T"


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        error = ctypes.get_errno()
        raise OSError(error, os.strerror(error), "prctl")


def _read_status(pid: int) -> _Status | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, parent, _, session = file.read().rpartition(b")")[2].split()[:4]
    except (OSError, ValueError):
        return None
    return _Status(pid, state, int(parent), int(session))


def _all_processes() -> Iterator[_Status]:
    return filter(None, (_read_status(int(name)) for name in os.listdir("/proc") if name.isdigit()))
