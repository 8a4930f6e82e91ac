"""How a job under `closeranks run` ends: signals, failures, and what is left."""

import os
import re
import shlex
import signal
import sys
import time

import pytest

from closeranks.cli.launcher.blame import Failure, first_failure
from launching import CLOSERANKS, state_of, wait_until

# SIGWINCH takes the same road as the signal under test, so any duplicate arrives before it.
COUNT_SIGNALS = """
    watched = {1, 2, 3, 10, 12, 15, signal.SIGWINCH}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    say("ready")
    while (received := signal.sigwaitinfo(watched)).si_signo != signal.SIGWINCH:
        say("got", rank, received.si_signo, received.si_pid == os.getppid())
"""
STUBBORN = """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: say("ignoring"))
    say("ready")
    time.sleep(100)
"""
WITH_DESCENDANTS = """
    subprocess.Popen(["sh", "-c", "trap '' TERM INT; sleep 100 & sleep 100"])
    subprocess.run(["sh", "-c", "sleep 100 &"], start_new_session={daemon})
    say("ready", os.getppid())
    if rank == 0: sys.exit(int(input()))
"""


def assert_each_rank_gets_once(job, number):
    job.expect("got", 2)
    job.process.send_signal(signal.SIGWINCH)
    assert job.finish() == 0
    assert sorted(re.findall("got.*", job.output)) == [f"got {r} {number:d} True" for r in (0, 1)]


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2"])
def test_forwards_a_signal_to_its_group_once(launcher, name):
    job = launcher.run(2, COUNT_SIGNALS)
    job.expect("ready", 2)
    os.killpg(job.process.pid, signal.Signals["SIG" + name])
    assert_each_rank_gets_once(job, signal.Signals["SIG" + name])


def test_forwards_ctrl_c_once(launcher):
    job = launcher.run(2, COUNT_SIGNALS, terminal=True)
    job.expect("ready", 2)
    job.type("\x03")
    assert_each_rank_gets_once(job, signal.SIGINT)


def test_second_ctrl_c_kills(launcher):
    job = launcher.run(2, STUBBORN, terminal=True)
    job.expect("ready", 2)
    job.type("\x03")
    job.expect("ignoring", 2)
    time.sleep(0.3)  # any sooner counts as the same key press
    job.type("\x03")
    assert job.process.wait(15) == 130
    job.expect("killed ranks 0, 1, which did not stop\ncloseranks: stopped by SIGINT")


def test_kills_ranks_that_outlast_the_grace_period(launcher):
    job = launcher.run_impatiently(2, STUBBORN)
    job.expect("ready", 2)
    job.process.terminate()
    assert job.finish() == 143
    assert "killed ranks 0, 1" in job.output


def test_time_in_which_the_job_was_stopped_is_not_part_of_the_grace_period(launcher):
    launcher.write_script("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        say("ready")
        signal.sigwait([signal.SIGTERM])
        os.kill(os.getppid(), signal.SIGSTOP)
        time.sleep(2)
        os.kill(os.getppid(), signal.SIGCONT)
        time.sleep(0.2)
    """)
    caller = (
        "import sys; from closeranks.cli.launcher.job import GracePeriods, run_job; "
        "sys.exit(run_job([sys.executable, 'script.py'], 1, grace=GracePeriods(after_signal=1.8)))"
    )
    job = launcher.start([sys.executable, "-c", caller])
    job.expect("ready")
    job.process.terminate()
    assert job.finish() == 0, job.output


def test_a_launcher_without_stdio_keeps_its_messages_out_of_its_own_sockets(launcher):
    launcher.write_script("""
        targets = [os.readlink(f"/proc/{pid}/fd/{fd}") for pid in (os.getpid(), os.getppid())
                   for fd in range(3)]
        sys.exit(7 if set(targets) == {os.devnull} else 1)
    """)
    command = shlex.join([*CLOSERANKS, "run", "-n", "1", "script.py"])
    assert launcher.start(["sh", "-c", f"exec {command} <&- >&- 2>&-"]).finish() == 7


def test_ctrl_z_suspends_the_ranks_until_fg(launcher):
    launcher.write_script("say('pid', os.getpid()); sys.stdin.readline()")
    command = shlex.join([*CLOSERANKS, "run", "-n", "1", "script.py"])
    job = launcher.start(["bash", "-mc", f"{command}; echo paused; read; fg"], terminal=True)
    job.expect("\n")
    pid = int(job.output.split()[1])
    job.type("\x1a")
    job.expect("paused")
    wait_until(lambda: state_of(pid) == "T")
    job.type("for the shell\nfor the rank\n")
    assert job.finish() == 0


@pytest.mark.parametrize(
    ("death", "status", "how"),
    [
        ("os._exit(7)", 7, "exit code 7"),
        ("os._exit(1)", 1, "exit code 1 .only just.*"),
        ("os.kill(os.getpid(), 9)", 137, "killed by SIGKILL .*out of memory.*"),
        ("os.kill(os.getpid(), 15)", 143, "killed by SIGTERM"),
    ],
)
def test_blames_the_first_to_end_even_if_it_sees_all_at_once(launcher, death, status, how):
    source = f"""
        signal.signal(signal.SIGUSR1, lambda *_: {death} if rank == 2 else os._exit(1))
        say(rank, os.getpid(), os.getppid())
        while True: time.sleep(0.01)
    """
    job = launcher.run(4, source)
    job.expect("\n", 4)
    _, pids, parents = zip(*sorted(tuple(map(int, x.split())) for x in job.lines), strict=True)
    os.kill(parents[0], signal.SIGSTOP)
    wait_until(lambda: state_of(parents[0]) == "T")
    for pid in (pids[2], pids[0], pids[3], pids[1]):
        os.kill(pid, signal.SIGUSR1)
        wait_until(lambda pid=pid: state_of(pid) == "Z")
    os.kill(parents[0], signal.SIGCONT)
    assert job.finish() == status
    assert job.lines[-2] == "closeranks: ranks 0, 1, 3 failed later: exit code 1"
    assert re.fullmatch(rf"closeranks: rank 2 \(pid {pids[2]}\) failed first: {how}", job.lines[-1])


@pytest.mark.parametrize(
    ("code", "delay", "culprit"),
    [
        (-signal.SIGKILL, 0.01, 1),
        (-signal.SIGSEGV, 0.01, 1),
        (-signal.SIGKILL, 2, 0),
        (-signal.SIGABRT, 0.01, 0),
        (-signal.SIGPIPE, 0.01, 0),
        (2, 0.01, 0),
    ],
)
def test_blames_a_killed_rank_that_its_victim_overtook(code, delay, culprit):
    failures = [Failure(0, pid=10, code=1, time=5), Failure(1, pid=11, code=code, time=5 + delay)]
    assert first_failure(failures).rank == culprit


def test_peers_of_a_failed_rank_may_speak_before_they_are_terminated(launcher):
    os.mkfifo(launcher.directory / "link")
    source = """
        if rank == 2: time.sleep(100)
        link = os.open("link", os.O_WRONLY if rank == 1 else os.O_RDONLY)
        if rank == 1: os._exit(9)
        os.read(link, 1)
        time.sleep(0.2)
        sys.exit("lost my peer")
    """
    job = launcher.run(3, source)
    assert job.finish() == 9
    assert job.lines[:-1] == [
        "lost my peer",
        "closeranks: rank 1 has failed; terminating rank 2",
        "closeranks: rank 0 failed later: exit code 1",
    ]


@pytest.mark.parametrize("code", [0, 3])
def test_leaves_no_descendant_when_the_ranks_exit(launcher, code):
    job = launcher.run(2, WITH_DESCENDANTS.format(daemon=True))
    job.expect("ready", 2)
    wait_until(lambda: len(launcher.survivors()) >= 7)
    job.process.communicate(b"%d\n" % code)
    assert job.finish() == code
    assert launcher.survivors() == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_leaves_no_descendant_when_the_launcher_is_killed(launcher, number):
    job = launcher.run(2, WITH_DESCENDANTS.format(daemon=True))
    job.expect("ready", 2)
    os.killpg(job.process.pid, number)
    assert job.finish() == (143 if number == signal.SIGTERM else -9)
    wait_until(lambda: not launcher.survivors())


def test_leaves_no_descendant_when_the_supervisor_is_killed(launcher):
    job = launcher.run(2, WITH_DESCENDANTS.format(daemon=False))
    job.expect("ready", 2)
    os.kill(int(job.output.split()[1]), signal.SIGKILL)
    assert job.finish() == 137
    assert job.lines[-1] == "closeranks: the job's supervisor was killed by SIGKILL"
    assert launcher.survivors() == []


@pytest.mark.parametrize(
    ("flags", "variable"), [(["--shutdown-timeout", " 200 MS"], "3600"), ([], "0.2")]
)
def test_the_time_after_sigterm_can_be_set(launcher, flags, variable):
    source = "signal.signal(signal.SIGTERM, signal.SIG_IGN); say('ready'); time.sleep(3600)"
    job = launcher.run(1, source, flags, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": variable})
    job.expect("ready")
    job.process.terminate()
    assert job.finish(20) == 128 + signal.SIGTERM
    assert "killed rank 0, which did not stop" in job.output
    refused = launcher.run(1, "", ["--shutdown-timeout=-1"])
    assert refused.finish() == 2 and "expected a time such as 90" in refused.output
