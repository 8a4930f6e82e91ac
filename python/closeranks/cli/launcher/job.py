"""Runs a command as the ranks of a job.

The launcher forks a supervisor, and the supervisor starts the ranks. Whichever of the two is
killed, the other clears the job away. The supervisor leads a new session, so a signal from the
terminal or to the launcher's group reaches a rank only by being passed on, and so only once. Job
control does not apply across sessions, which lets rank 0 read the terminal.
"""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

from closeranks.cli import output, processes
from closeranks.cli.launcher import outer_launcher
from closeranks.cli.launcher.elastic import Elasticity, ElasticSupervisor
from closeranks.cli.launcher.plan import Nodes, RankPlan, is_newcomer, plan_ranks, reserve_port
from closeranks.cli.launcher.rank_reports import LossReports
from closeranks.cli.launcher.ranks import Ranks
from closeranks.cli.launcher.supervisor import (
    ALREADY_DELIVERED,
    TERMINATING_SIGNALS,
    USER_SIGNALS,
    GracePeriods,
    Supervisor,
)

_RELAYED_SIGNALS = (*TERMINATING_SIGNALS, *USER_SIGNALS, signal.SIGTSTP, signal.SIGWINCH)
_SENT_BY_SLURM = (*TERMINATING_SIGNALS, *USER_SIGNALS)
_DEFAULT_GRACE = GracePeriods()
_ONE_NODE = Nodes()
_USAGE_ERROR = 2  # as argparse has it


def run_job(
    command: Sequence[str],
    ranks: int,
    *,
    nodes: Nodes = _ONE_NODE,
    bind: bool = True,
    elastic: bool = False,
    respawn: bool = False,
    environment: Mapping[str, str] | None = None,
    grace: GracePeriods = _DEFAULT_GRACE,
    amend: Callable[[RankPlan], RankPlan] | None = None,
) -> int:
    """Returns the job's exit status, having explained a failure on stderr.

    `environment` adds to this process's. Call it from the main thread; it leaves the caller's
    signal handlers and other children as they were.
    """
    inherited = {**os.environ, **(environment or {})}
    elasticity = None
    if elastic or respawn:
        elasticity = Elasticity(respawn, nodes.total > 1 or is_newcomer(inherited))
    with contextlib.ExitStack() as held:
        if nodes.master_port is None:
            nodes = nodes._replace(master_port=held.enter_context(reserve_port()).getsockname()[1])
        try:
            plans = plan_ranks(
                command,
                ranks,
                nodes=nodes,
                bind=bind,
                elastic=elasticity is not None,
                inherited=inherited,
            )
        except ValueError as error:
            output.say(str(error))
            return _USAGE_ERROR
        if amend is not None:
            plans = [amend(plan) for plan in plans]
        return _run_plans(plans, grace, elasticity)


def _run_plans(
    plans: Sequence[RankPlan], grace: GracePeriods, elasticity: Elasticity | None
) -> int:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    to_supervisor, to_launcher = socket.socketpair()
    with to_supervisor, to_launcher, _relaying_signals(to_supervisor):
        # These signals stay blocked in the supervisor, which obeys only the launcher.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED_SIGNALS)
        try:
            supervisor = os.fork()
            if supervisor == 0:
                to_supervisor.close()
                _supervise(plans, to_launcher, grace, elasticity, mask)
            # Another thread, such as one of a BLAS, could take the signals that this one awaits.
            daemon = outer_launcher.slurm_daemon()
            if daemon is not None and len(os.listdir("/proc/self/task")) == 1:
                signal.pthread_sigmask(signal.SIG_SETMASK, {*mask, *_SENT_BY_SLURM, signal.SIGCHLD})
                _relay_by_sender(supervisor, to_supervisor, daemon)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return _wait_for(supervisor)


def _supervise(
    plans: Sequence[RankPlan],
    to_launcher: socket.socket,
    grace: GracePeriods,
    elasticity: Elasticity | None,
    signal_mask: set[int | signal.Signals],
) -> NoReturn:
    status = 1
    try:
        os.setsid()
        # A rank must not run the launcher's handlers between fork and exec.
        for number in _RELAYED_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        parts = (Ranks(signal_mask), LossReports(plans[0].environment), to_launcher, grace)
        supervisor = (
            Supervisor(*parts) if elasticity is None else ElasticSupervisor(*parts, elasticity)
        )
        status = supervisor.run(plans)
    except BaseException as error:
        if not output.explain_if_out_of_descriptors(error):
            sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def _relay_by_sender(supervisor: int, to_supervisor: socket.socket, slurm_daemon: int) -> None:
    """Until the supervisor ends. A handler would not learn who sent a signal."""
    numbers = [number for number in _SENT_BY_SLURM if signal.getsignal(number) != signal.SIG_IGN]
    while not os.waitid(os.P_PID, supervisor, os.WEXITED | os.WNOWAIT | os.WNOHANG):
        received = signal.sigwaitinfo([*numbers, signal.SIGCHLD])
        if received.si_signo != signal.SIGCHLD:
            delivered = outer_launcher.is_from(slurm_daemon, received)
            _relay(to_supervisor, received.si_signo + ALREADY_DELIVERED * delivered)


def _relay(to_supervisor: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        to_supervisor.send(bytes([number]), socket.MSG_DONTWAIT)


def _wait_for(supervisor: int) -> int:
    # Until the supervisor is reaped, no other session can have its id.
    ending = os.waitid(os.P_PID, supervisor, os.WEXITED | os.WNOWAIT)
    if ending is not None and ending.si_code != os.CLD_EXITED:
        processes.kill_session(supervisor)
        output.say(f"the job's supervisor was killed by {output.signal_name(ending.si_status)}")
    code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    return code if code >= 0 else 128 - code


@contextlib.contextmanager
def _relaying_signals(to_supervisor: socket.socket) -> Iterator[None]:
    def relay(number: int, _frame: object = None) -> None:
        _relay(to_supervisor, number)

    def suspend(_number: int, _frame: object) -> None:
        relay(signal.SIGSTOP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)  # returns at `fg` or `bg`
        signal.signal(signal.SIGTSTP, suspend)
        relay(signal.SIGCONT)

    # An ignored SIGCHLD would discard the supervisor's exit status.
    previous = {signal.SIGCHLD: signal.signal(signal.SIGCHLD, signal.SIG_DFL)}
    for number in _RELAYED_SIGNALS:
        # What nohup or a shell ignores stays ignored, by the ranks too.
        if signal.getsignal(number) != signal.SIG_IGN:
            previous[number] = signal.signal(number, suspend if number == signal.SIGTSTP else relay)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
