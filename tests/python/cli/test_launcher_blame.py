"""`closeranks run` blames the rank that its peers lost, whatever the order of the exits."""

from closeranks.cli.launcher.blame import Failure, first_failure
from launching import Launcher


def test_blames_a_rank_that_closes_and_exits_after_its_victims(tmp_path):
    source = """
        import closeranks as cr, numpy as np
        with cr.init() as comm:
            pids = comm.all_gather(np.array([os.getpid()])).tolist()
            if rank != 1:
                comm.barrier()
        while any(os.path.exists(f"/proc/{pid}") for pid in pids if pid != os.getpid()):
            time.sleep(0.01)
        sys.exit(7)
    """
    with Launcher(tmp_path) as launcher:
        job = launcher.run(3, source)
        assert job.finish() == 7, job.output
        assert job.lines[-2] == "closeranks: ranks 0, 2 failed later: exit code 1"
        assert job.lines[-1].startswith("closeranks: rank 1 ")
        assert job.lines[-1].endswith("failed first: exit code 7")


def test_reports_are_read_as_they_come_so_that_none_waits_or_is_lost(tmp_path):
    source = """
        import socket
        name = f"\\0closeranks/launcher/{os.geteuid()}/0/{os.environ['TORCHELASTIC_RUN_ID']}"
        sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        sender.connect(name)
        sender.settimeout(10)
        for _ in range(1000): sender.send(b"joined 0 0")
    """
    with Launcher(tmp_path) as launcher:
        job = launcher.run(1, source)
        assert job.finish() == 0, job.output


def test_the_earliest_report_that_names_a_failed_rank_decides():
    failures = [Failure(rank, 100 + rank, 1, 0.0) for rank in range(3)]
    assert first_failure(failures, [{5}, {2}, {1, 2}]).rank == 2
    assert first_failure(failures, [{5}]).rank == 0
