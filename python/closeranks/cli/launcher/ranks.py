"""The processes of the ranks: starting them, signalling them, and seeing them end in order."""

import contextlib
import os
import select
import signal
import subprocess

from closeranks.cli import processes
from closeranks.cli.launcher.plan import RankPlan


class Ranks:
    """Reaps every child of this process, so it belongs in a process of its own."""

    def __init__(self, signal_mask: set[int | signal.Signals]) -> None:
        self._signal_mask = signal_mask
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        # wait() lists children by age, but epoll lists pidfds in the order they became ready.
        self._exits = select.epoll()
        self._pid_of_pidfd: dict[int, int] = {}
        self._exit_order: list[int] = []

    @property
    def running(self) -> list[int]:
        return sorted(rank for rank, _ in self._running.values())

    def start(self, plan: RankPlan) -> int:
        """Returns the pid."""
        parent = os.getpid()

        def prepare() -> None:
            os.setpgid(0, 0)
            processes.die_with_parent(parent)
            if plan.cpus:
                # Some sandboxes forbid it, and the job can do without.
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, plan.cpus)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)

        process = subprocess.Popen(
            plan.command,
            env=plan.environment,
            stdin=None if plan.rank == 0 else subprocess.DEVNULL,
            close_fds=False,  # arguments such as <(command) name inherited descriptors
            preexec_fn=prepare,
        )
        self._running[process.pid] = (plan.rank, process)
        if (pidfd := processes.open_pidfd(process.pid)) is not None:
            self._pid_of_pidfd[pidfd] = process.pid
            self._exits.register(pidfd, select.EPOLLIN | select.EPOLLONESHOT)
        return process.pid

    def signal_ranks(self, number: int) -> None:
        for pid in self._running:
            with contextlib.suppress(PermissionError):
                os.kill(pid, number)

    def signal_groups(self, number: int, only: int | None = None) -> None:
        """Reaches the ranks' children too, as a terminal would. `only` is a rank's pid."""
        for pid in self._running if only is None else [only]:
            with contextlib.suppress(PermissionError):
                os.killpg(os.getpgid(pid), number)

    def reap(self) -> list[tuple[int, int, int]]:
        """Rank, pid and exit code (or minus the signal) of those newly ended, earliest first."""
        codes = processes.reap_children()
        for pidfd, _ in self._exits.poll(0, len(self._pid_of_pidfd) + 1):
            self._exit_order.append(self._pid_of_pidfd.pop(pidfd))
            os.close(pidfd)
        ended = []
        for pid in (*self._exit_order, *codes):
            if pid in codes and pid in self._running:
                rank, process = self._running.pop(pid)
                process.returncode = codes[pid]
                ended.append((rank, pid, codes[pid]))
        self._exit_order = [pid for pid in self._exit_order if pid in self._running]
        return ended
