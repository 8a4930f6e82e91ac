"""What `closeranks run` starts, and with what."""

import importlib.metadata
import importlib.util
import json
import os
import re
import signal
import socket
import sys

import pytest

from launching import CLOSERANKS

CPUS = sorted(os.sched_getaffinity(0))[:2]
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


def evaluate(launcher, ranks, expression, **options):
    source = f"with open(f'{{rank}}.json', 'w') as file: json.dump({expression}, file)"
    job = launcher.run(ranks, source, **options)
    assert (job.finish(), job.output) == (0, "")
    return [json.loads((launcher.directory / f"{r}.json").read_text()) for r in range(ranks)]


def test_sets_torchruns_variables_over_inherited_ones(launcher):
    stale = {"TORCHELASTIC_USE_AGENT_STORE": "True", "RANK": "7", "CLOSERANKS_JOB": "old"}
    first = evaluate(launcher, 3, "dict(os.environ)", env=stale)
    for rank, environment in enumerate(first):
        expected = {
            **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "3"),
            **{k: first[0][k] for k in ["MASTER_PORT", "CLOSERANKS_JOB", "TORCHELASTIC_RUN_ID"]},
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "MASTER_ADDR": "127.0.0.1",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        assert {name: environment[name] for name in expected} == expected
    secret = first[0]["CLOSERANKS_JOB"]
    assert re.fullmatch("[0-9a-f]{32}", secret)
    assert first[0]["TORCHELASTIC_RUN_ID"] not in secret
    assert evaluate(launcher, 1, "os.environ['CLOSERANKS_JOB']") != [secret]


@pytest.mark.parametrize(
    "program",
    [["script.py"], ["--", "script.py"], ["-m", "script"], ["./tool"], ["tool"]],
    ids=" ".join,
)
def test_passes_arguments_untouched(launcher, program):
    launcher.write_script("say(json.dumps(sys.argv[1:]))")
    (launcher.directory / "tool").write_text(f'#!/bin/sh\nexec "{sys.executable}" script.py "$@"')
    (launcher.directory / "tool").chmod(0o755)
    arguments = ["--", "-n", "9", "--help", "-m", "--no-bind", "--version", "--", "", "a b", "$x"]
    path = {"PATH": f"{launcher.directory}:{os.environ['PATH']}"}
    job = launcher.start([*CLOSERANKS, "run", "-n", "2", *program, *arguments], env=path)
    assert job.finish() == 0, job.output
    assert job.lines == [json.dumps(arguments)] * 2


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("-n 0 plain", 2, "expected 1 to 4096 ranks, not '0'"),
        ("-n two plain", 2, "ranks, not 'two'"),
        ("plain", 2, "required: -n"),
        ("-n 2", 2, "name a script"),
        ("-n 2 absent.py", 2, "the script 'absent.py' does not exist"),
        ("-n 2 absent", 2, "'absent' is not on PATH"),
        ("-n 2 ./plain", 2, "'./plain' is not executable"),
        ("-n 2 .", 2, "is a directory"),
        ("-n 2 garbled", 2, "did you mean './garbled'?"),
        ("-n 2 ./garbled", 126, "cannot start './garbled' as rank 0: Exec format error"),
    ],
)
def test_explains_bad_input(launcher, words, status, message):
    for name, mode in [("plain", 0o644), ("garbled", 0o755)]:
        (launcher.directory / name).write_text("text")
        (launcher.directory / name).chmod(mode)
    job = launcher.start([*CLOSERANKS, "run", *words.split()], env={"PATH": "/usr/bin"})
    assert job.finish() == status
    assert message in job.lines[-1]


def test_version_and_help_load_no_framework(launcher):
    version = launcher.start([*CLOSERANKS, "--version"])
    assert version.finish() == 0
    assert version.lines == [f"closeranks {importlib.metadata.version('closeranks')}"]
    usage = launcher.start([*CLOSERANKS, "run", "--help"], env={"PYTHONPROFILEIMPORTTIME": "1"})
    usage.expect("closeranks run -n 4 train.py")
    assert usage.finish() == 0
    assert not re.search(r"\| +(torch|numpy)$", usage.output, re.MULTILINE)


@needs_two_cpus
@pytest.mark.parametrize(
    ("ranks", "options", "cpus", "threads"),
    [
        (2, {}, [CPUS[:1], CPUS[1:]], "1"),
        (3, {}, [CPUS] * 3, "1"),
        (1, {"cpus": CPUS[1:]}, [CPUS[1:]], "1"),
        (2, {"flags": ["--no-bind"]}, [CPUS] * 2, "1"),
        (2, {"env": {"OMP_NUM_THREADS": "5", "OMP_PLACES": "cores"}}, [CPUS[:1], CPUS[1:]], "5"),
        (2, {"env": {"GOMP_CPU_AFFINITY": "0 1"}}, [CPUS] * 2, "1"),
    ],
)
def test_shares_out_cpus(launcher, ranks, options, cpus, threads):
    expression = "[sorted(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS']]"
    shares = evaluate(launcher, ranks, expression, **{"cpus": CPUS, **options})
    assert sorted(shares) == [[share, threads] for share in cpus]


def test_holds_the_port_without_listening(launcher):
    job = launcher.run(1, "say(os.environ['MASTER_PORT']); sys.stdin.read()")
    job.expect("\n")
    address = ("127.0.0.1", int(job.output))
    with socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.bind(address)
    with socket.create_server(address) as server:
        assert server.getsockname() == address
    job.process.communicate()
    assert job.finish() == 0


def test_torch_hosts_its_store_on_the_held_port(launcher):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs torch")
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        say("total", total.item(), dist.is_torchelastic_launched())
        dist.destroy_process_group()
    """
    job = launcher.run(2, source, env={"TORCHELASTIC_USE_AGENT_STORE": "True"})
    assert job.finish(limit=180) == 0, job.output  # importing torch is slow on a busy host
    assert job.lines.count("total 3 True") == 2


def test_only_rank_0_reads_stdin_and_output_is_unbuffered(launcher):
    job = launcher.run(2, "sys.stdout.write(f'{rank} {sys.stdin.read()!r}\\n'); os._exit(0)")
    job.expect("1 ''")
    job.process.communicate(b"data")
    assert job.finish() == 0
    assert job.lines == ["1 ''", "0 'data'"]


def test_pdb_works_at_a_terminal(launcher):
    source = "answer = 6\nif rank == 0: breakpoint()\nsay('done')"
    job = launcher.run(2, source, terminal=True, env={"TERM": "dumb", "PYTHONBREAKPOINT": ""})
    job.expect("(Pdb)")
    job.type("p f'<{answer * 7}>'\n")
    job.expect("(Pdb)", 2)
    job.type("continue\n")
    assert job.finish() == 0
    assert "<42>" in job.output
    assert job.output.count("done\n") == 2


def test_run_job_leaves_its_caller_as_it_was(launcher):
    caller = """if True:
        import signal, subprocess
        from closeranks.cli.launcher.job import run_job
        other = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        statuses = [run_job(["sh", "-c", "exit $CODE"], 2, environment={"CODE": c}) for c in "50"]
        print(statuses, other.poll(), signal.getsignal(signal.SIGINT).__name__)
        other.communicate()
    """
    job = launcher.start([sys.executable, "-c", caller])
    assert job.finish() == 0
    assert job.lines[-1] == "[5, 0] None default_int_handler"


def test_ranks_start_with_ordinary_signals(launcher):
    command = [*CLOSERANKS, "run", "-n", "1", "grep", "^Sig[BI]", "/proc/self/status"]
    job = launcher.start(command, ignore=[signal.SIGHUP, signal.SIGCHLD])
    assert job.finish() == 0
    blocked, ignored = (int(line.split()[1], 16) for line in job.lines)
    assert (blocked, ignored & 0x1FFFF) == (0, 1 << signal.SIGHUP - 1)
