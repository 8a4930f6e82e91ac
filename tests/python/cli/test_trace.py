"""`closeranks trace`: the timeline, and whom it blames."""

import collections
import itertools
import json
import re

import pytest

import closeranks
from launching import CLOSERANKS, wait_until


def trace(launcher, ranks, source, *flags):
    launcher.write_script(source)
    return launcher.start([*CLOSERANKS, "trace", "-n", str(ranks), *flags, "script.py"])


def events_by_rank(path):
    """Checks too that no two spans of a lane overlap, which a viewer could not draw."""
    timeline = json.loads(path.read_text())
    assert timeline["otherData"] == {"version": f"closeranks {closeranks.__version__}"}
    events = timeline["traceEvents"]
    lanes, by_rank = collections.defaultdict(list), collections.defaultdict(list)
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    for event in events:
        if event["ph"] != "M":
            by_rank[int(names[event["pid"]].split()[1])].append(event)
        if event["ph"] == "X":
            lanes[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for spans in lanes.values():
        assert all(one[1] <= other[0] + 1e-4 for one, other in itertools.pairwise(sorted(spans)))
    return by_rank


def named(events, name):
    return [event for event in events if event["name"] == name]


def test_the_slow_rank_is_named_and_not_the_one_that_it_delays(launcher):
    # Rank 2 is slow. Rank 1 is always late too, but only because of it.
    source = """
        import numpy as np
        import closeranks as cr

        comm = cr.init()
        pair = comm.split(0 if rank < 2 else None)
        x = np.zeros(5, np.float32)
        for step in range(4):
            if rank == 1:
                comm.recv(x, 2, tag=step)
            if rank == 2:
                time.sleep(0.2)
                comm.send(x, 1, tag=step)
            else:
                pair.all_reduce(x)
            works = [comm.all_gather(x, async_op=True) for _ in range(2)]
            for work in works:
                work.wait()
    """
    job = trace(launcher, 3, source)
    assert job.finish() == 0, job.output
    assert "the timeline is in closeranks-trace.json" in job.output
    assert "The others waited longest for rank 2: " in job.output
    assert re.search(r"^rank 1 .* \d+ of 13 ", job.output, re.MULTILINE), job.output

    events = events_by_rank(launcher.directory / "closeranks-trace.json")
    late = {
        rank: sum(e["dur"] for e in named(events[rank], "keeps others waiting")) for rank in events
    }
    assert late[2] > late[1]
    for rank in range(3):
        gathers = sorted(named(events[rank], "all_gather"), key=lambda event: event["ts"])
        assert [event["args"] for event in gathers] == [
            {"number": number, "bytes": 20, "dtype": "float32", "group": "ranks 0-2", "epoch": 0}
            for number in range(2, 10)
        ]
    assert [event["args"]["group"] for event in named(events[0], "all_reduce")] == [
        "ranks 0, 1"
    ] * 4
    sends, receives = named(events[2], "send"), named(events[1], "recv")
    assert [(event["args"]["peer"], event["args"]["tag"]) for event in receives] == [
        (2, step) for step in range(4)
    ]
    for send, receive in zip(sends, receives, strict=True):
        assert send["ts"] <= receive["ts"] + receive["dur"]
    assert all(later["ts"] - sooner["ts"] >= 2e5 for sooner, later in itertools.pairwise(sends))


def test_a_killed_rank_keeps_its_events_and_the_recovery_shows(launcher):
    source = """
        import numpy as np
        import closeranks as cr

        comm, x = cr.init(), np.zeros(1)
        for _ in range(7):
            comm.all_reduce(x)
        if rank == 1:
            pending = comm.recv(x, 0, async_op=True)
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            while True:
                comm.all_reduce(x)
        except cr.RankFailure:
            comm = comm.shrink()
        comm.barrier()
    """
    job = trace(launcher, 3, source, "--elastic", "-o", "out.json")
    assert job.finish() == 0, job.output
    events = events_by_rank(launcher.directory / "out.json")
    assert [each["args"]["number"] for each in named(events[1], "all_reduce")] == [*range(1, 8)]
    assert named(events[1], "recv (unfinished)")
    assert named(events[1], "rank 1 ended")
    for rank in (0, 2):
        story = ["RankFailure", "shrink", "epoch 1", "barrier", f"rank {rank} ended"]
        found = [each for name in story for each in named(events[rank], name)]
        assert [each["name"] for each in sorted(found, key=lambda each: each["ts"])] == story
        assert "rank 1 died" in named(events[rank], "all_reduce (failed)")[0]["args"]["error"]
        assert named(events[rank], "epoch 1")[0]["args"] == {"group": "ranks 0, 2"}


def test_more_calls_than_the_ring_or_the_file_holds_are_all_counted(launcher):
    source = """
        import closeranks as cr

        comm = cr.init()
        for _ in range(100_000):
            comm.barrier()
        sys.exit(3)
    """
    job = trace(launcher, 1, source, "--max-spans", "500")
    assert job.finish() == 3
    assert " 0 of 100000 " in job.output
    left_out = int(re.search(r"leaves out (\d+) spans", job.output)[1])
    barriers = named(events_by_rank(launcher.directory / "closeranks-trace.json")[0], "barrier")
    assert len(barriers) + left_out == 100_000
    assert all(event["dur"] >= 1000 for event in barriers[500:])


def test_the_timeline_is_whole_even_if_the_launcher_is_killed(launcher):
    source = "import closeranks as cr; c = cr.init(); c.barrier(); say('ready'); time.sleep(3600)"
    job = trace(launcher, 1, source)
    job.expect("ready")
    job.process.kill()
    job.finish()
    wait_until(lambda: not launcher.survivors())
    assert named(events_by_rank(launcher.directory / "closeranks-trace.json")[0], "barrier")
    assert {path.name for path in launcher.directory.iterdir()} == {
        "script.py",
        "closeranks-trace.json",
    }


@pytest.mark.parametrize(
    ("source", "output", "status", "message"),
    [
        ("", "no/such.json", 2, "the directory 'no' does not exist"),
        ("import closeranks as cr; cr.init()", "./script.py", 2, "the job uses './script.py'"),
        ("", "unused.json", 0, "no rank used closeranks"),
        ("import closeranks as cr; cr.init()", "/dev/full", 1, "write /dev/full: No space left"),
    ],
)
def test_a_timeline_that_is_not_written_is_explained(launcher, source, output, status, message):
    job = trace(launcher, 1, source, "-o", output)
    assert job.finish() == status
    assert message in job.output
    assert [path.name for path in launcher.directory.iterdir()] == ["script.py"]
