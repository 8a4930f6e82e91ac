"""`closeranks run --elastic` and `--respawn`."""

import signal
import sys

import pytest

from closeranks.cli.launcher.plan import reserve_port
from launching import CLOSERANKS

JOIN = """
    import closeranks as cr
    replacement = "CLOSERANKS_JOIN" in os.environ
    comm = cr.init(timeout=1000)
    def lose(victim, number=signal.SIGKILL):
        comm.barrier()
        if comm.members[comm.rank] == victim: os.kill(os.getpid(), number)
        try: comm.barrier()
        except cr.RankFailure: return comm.shrink()
    def hold():
        while not os.path.exists("proceed"): time.sleep(0.01)
"""
QUICK_HEARTBEAT = {"CLOSERANKS_HEARTBEAT": "0.6"}


@pytest.fixture
def port():
    with reserve_port() as reservation:
        yield reservation.getsockname()[1]


def start_impatiently(launcher, ranks, nodes="", env=None, **flags):
    caller = (
        "import sys; from closeranks.cli.launcher.job import Nodes, GracePeriods, run_job; "
        "sys.exit(run_job("
        f"[sys.executable, 'script.py'], {ranks}, nodes=Nodes({nodes}), **{flags},"
        "grace=GracePeriods(0, 0.5, 0, for_stragglers=0.2, for_other_hosts=0.5,"
        "after_eviction=0.2)))"
    )
    return launcher.start([sys.executable, "-c", caller], env=env)


def proceed_after(launcher, job, news):
    job.expect(news)
    (launcher.directory / "proceed").touch()


def test_survivors_go_on(launcher):
    launcher.write_script(JOIN + "    comm = lose(0); hold(); say(comm.elastic, comm.members)")
    job = start_impatiently(launcher, 3, elastic=True)
    proceed_after(launcher, job, "the others go on")
    assert job.finish() == 0
    news, *results = sorted(job.lines, reverse=True)
    assert news.startswith("closeranks: rank 0 ")
    assert news.endswith("failed: killed by SIGKILL; the others go on")
    assert results == ["True [1, 2]"] * 2


def test_fails_as_the_first_rank_did_if_all_fail(launcher):
    job = launcher.run(2, JOIN + "    lose(1); sys.exit(3)", ["--elastic"])
    assert job.finish() == 128 + signal.SIGKILL
    assert "rank 1" in job.lines[-1]


@pytest.mark.parametrize("first", [0, 1])
def test_a_failure_after_the_last_call_counts_whoever_ends_first(launcher, first):
    source = f"""
    if rank == {first}: open("pid", "w").write(str(os.getpid()))
    comm.barrier()
    while rank != {first} and os.path.exists("/proc/" + open("pid").read()): time.sleep(0.01)
    sys.exit(5 if rank == 0 else 0)
    """
    assert launcher.run(2, JOIN + source, ["--elastic"]).finish() == 5


def test_catching_a_failure_without_shrinking_is_no_recovery(launcher):
    source = """
    if rank == 1: sys.exit(5)
    try: comm.barrier()
    except cr.RankFailure: say("caught")
    """
    job = launcher.run(2, JOIN + source, ["--elastic"])
    assert (job.finish(), job.lines.count("caught")) == (5, 1), job.output


def test_a_failure_before_init_stops_the_job(launcher):
    launcher.write_script("    if rank == 1: sys.exit(say('crash') or 3)" + JOIN)
    job = start_impatiently(launcher, 2, respawn=True)
    assert (job.finish(), job.lines.count("crash")) == (3, 1), job.output
    assert "closeranks: rank 1 has failed; terminating rank 0" in job.lines


def test_a_late_report_of_init_saves_the_job(launcher):
    source = """
        if "CLOSERANKS_JOIN" in os.environ: sys.exit(say("replaced"))
        if rank == 1: open("pid", "w").write(str(os.getpid())); sys.exit(3)
        while not os.path.exists("pid") or os.path.exists("/proc/" + open("pid").read()):
            time.sleep(0.01)
        import socket
        name = f"\\0closeranks/launcher/{os.geteuid()}/0/{os.environ['TORCHELASTIC_RUN_ID']}"
        time.sleep(0.05)
        for report in (b"joined 0 0", b"evicted 1"):
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(report, name)
        input()
    """
    job = launcher.run(2, source, ["--respawn"])
    job.expect("replaced")
    job.process.stdin.write(b"\n")
    job.process.stdin.flush()
    assert job.finish() == 0, job.output


def test_a_program_need_not_call_init(launcher):
    job = launcher.run(2, "say('done')", ["--respawn"])
    assert (job.finish(), job.lines) == (0, ["done"] * 2)


def test_forgives_a_rank_that_was_left_behind_and_ends_last(launcher):
    source = """
    if rank == 1: comm.barrier(); comm.close(); time.sleep(0.4); sys.exit(5)
    lose(None)
    """
    job = launcher.run(2, JOIN + source, ["--elastic"])
    assert job.finish() == 0, job.output


def test_a_replacement_gets_the_same_cpus_and_is_waited_for(launcher):
    source = """
    say("cpus", rank, os.sched_getaffinity(0))
    if not replacement: comm = lose(0).grow(1)
    if replacement: time.sleep(0.8)
    say("members", comm.members)
    """
    launcher.write_script(JOIN + source)
    job = start_impatiently(launcher, 2, respawn=True)
    assert job.finish() == 0, job.output
    assert job.lines.count("members [1, 2]") == 2
    original, replacement = (line for line in job.lines if line.startswith("cpus 0"))
    assert original == replacement


def test_a_crashing_rank_is_replaced_only_so_often(launcher):
    source = """
    if rank == 1: say("crash")
    if "CLOSERANKS_JOIN" in os.environ: sys.exit(1)
    """
    job = launcher.run(2, source + JOIN + "    lose(1); input()", ["--respawn"])
    job.expect("no other is started")
    job.process.stdin.write(b"\n")
    job.process.stdin.flush()
    assert (job.finish(), job.lines.count("crash")) == (0, 4)


def test_a_script_that_crashes_everywhere_fails(launcher):
    launcher.write_script(JOIN + "    sys.exit(7)")
    job = start_impatiently(launcher, 2, respawn=True)
    assert job.finish() == 7, job.output


def test_a_replacement_that_nobody_admits_is_dismissed(launcher):
    launcher.write_script(JOIN + "    lose(1); hold()")
    job = start_impatiently(launcher, 2, respawn=True)
    proceed_after(launcher, job, "starting a replacement")
    assert job.finish() == 0, job.output
    assert "was still waiting to join" in job.lines[-1]


def test_a_frozen_rank_0_that_the_other_gave_up_on_ends_the_job(launcher):
    launcher.write_script(JOIN + "    lose(0, signal.SIGSTOP)")
    job = start_impatiently(launcher, 2, env=QUICK_HEARTBEAT, elastic=True)
    assert job.finish() != 0
    assert "which was frozen" in job.output


def test_a_frozen_rank_does_not_hold_up_the_end(launcher):
    launcher.write_script(JOIN + "    lose(2, signal.SIGSTOP)")
    job = start_impatiently(launcher, 3, env=QUICK_HEARTBEAT, elastic=True)
    assert job.finish() == 0, job.output
    assert "killed rank 2" in job.lines[-1]


def test_an_excluded_rank_is_killed_but_not_one_that_left_a_subgroup(launcher):
    source = """
    pair = comm.split(rank // 2, rank)
    if rank == 0:
        try: pair.barrier()
        except cr.RankFailure: pass
    pair.close()
    comm.barrier()
    if rank == 2: time.sleep(100)
    comm.shrink(exclude=[2])
    if rank == 1: time.sleep(0.9); say("saved")
    """
    launcher.write_script(JOIN + source)
    job = start_impatiently(launcher, 3, elastic=True)
    assert (job.finish(), job.lines[0]) == (0, "saved"), job.output
    assert job.lines[1].startswith("closeranks: killed rank 2 ")


def test_a_frozen_rank_is_replaced(launcher):
    source = """
    if not replacement: comm = lose(2, signal.SIGSTOP).grow(1)
    say(comm.members)
    """
    job = launcher.run(3, JOIN + source, ["--respawn"], env=QUICK_HEARTBEAT)
    assert (job.finish(), job.lines.count("[0, 1, 3]")) == (0, 3), job.output


def test_a_hung_rank_that_was_excluded_is_replaced(launcher):
    source = """
    if not replacement:
        if rank == 1: time.sleep(100)
        comm = comm.shrink(exclude=[1]).grow(1)
    say(comm.members)
    """
    launcher.write_script(JOIN + source)
    job = start_impatiently(launcher, 2, respawn=True)
    assert (job.finish(), job.lines.count("[0, 2]")) == (0, 2), job.output
    assert job.lines[0].endswith("which had been evicted")


def test_a_signal_ends_the_job_without_replacements(launcher):
    job = launcher.run(2, "say('ready'); time.sleep(100)", ["--respawn"])
    job.expect("ready", 2)
    job.process.terminate()
    assert job.finish() == 128 + signal.SIGTERM
    assert job.lines[2:] == ["closeranks: stopped by SIGTERM"]


@pytest.mark.parametrize("admitted", [True, False])
def test_a_node_that_has_lost_its_only_rank(launcher, port, admitted):
    launcher.write_script(JOIN + "    if not replacement: lose(0)" + ".grow(1)" * admitted)
    flags = ["-n1", "--respawn", "--nnodes=2", "--master-addr=localhost", f"--master-port={port}"]
    other = launcher.start([*CLOSERANKS, "run", *flags, "--node-rank=1", "script.py"])
    if admitted:
        bereft = launcher.start([*CLOSERANKS, "run", *flags, "--node-rank=0", "script.py"])
    else:
        bereft = start_impatiently(launcher, 1, f"2, 0, 'localhost', {port}", respawn=True)
    assert other.finish() == 0, other.output
    assert bereft.finish() == (0 if admitted else 128 + signal.SIGKILL), bereft.output


def test_extra_ranks_join_from_another_launcher(launcher, port):
    source = JOIN + "    say((comm if replacement else comm.grow(2)).members)"
    flags, secret = ["--elastic", f"--master-port={port}"], {"CLOSERANKS_JOB": f"secret{port}"}
    job = launcher.run(1, source, flags, env=secret)
    extra = launcher.start(
        [*CLOSERANKS, "run", "-n2", flags[1], "script.py"], env=secret | {"CLOSERANKS_JOIN": "1"}
    )
    assert (job.finish(), job.lines) == (0, ["[0, 1, 2]"])
    assert (extra.finish(), extra.lines) == (0, ["[0, 1, 2]"] * 2)


def test_extra_ranks_need_the_secret_and_the_port(launcher):
    job = launcher.run(1, "", env={"CLOSERANKS_JOIN": "1"})
    assert job.finish() == 2
    assert "needs the job's CLOSERANKS_JOB and its --master-port" in job.output
