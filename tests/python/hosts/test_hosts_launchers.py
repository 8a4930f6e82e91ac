"""Jobs under real launchers: torchrun and `closeranks run` on two hosts, and mpirun."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from clusters import missing, new_cluster
from launching import CLOSERANKS, wait_until

REPOSITORY = Path(__file__).parents[3]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
REPORT = """
import os, numpy as np, closeranks as cr
def report(label, comm):
    total, = set(comm.all_reduce(np.full(300_000, comm.rank + 1)).tolist())
    os.write(1, f"{label} {comm.rank} {comm.node} {comm.local_rank} {total}\\n".encode())
report("alone", cr.init(timeout=60))
"""
THEN_WITH_TORCH = """
import torch, torch.distributed as dist
dist.init_process_group("closeranks")
x = torch.full((300_000,), dist.get_rank() + 1)
dist.all_reduce(x)
assert (x == sum(range(dist.get_world_size() + 1))).all()
report("torch", cr.init(timeout=60))
dist.destroy_process_group()
"""


@pytest.fixture
def hosts():
    with new_cluster(2) as cluster:
        yield cluster.hosts


def start_nodes(launcher, hosts, command, ranks, *program, **options):
    flags = ["--nnodes=2", f"--master-addr={hosts[0].ipv4}", "--master-port=29500"]
    return [
        launcher.start(
            host.command(*command, ranks[node], *flags, f"--node-rank={node}", *program), **options
        )
        for node, host in enumerate(hosts)
    ]


def finish(launches):
    statuses = [launch.finish(120) for launch in launches]
    assert not any(statuses), "\n".join(launch.output for launch in launches)
    return [line for launch in launches for line in launch.lines]


def reports(label, lines):
    """Each rank's rank, node, local rank and total."""
    found = [line.split()[1:] for line in lines if line.startswith(f"{label} ")]
    return sorted(tuple(map(int, words)) for words in found)


def test_torchrun_with_and_without_torchs_init(launcher, hosts):
    (launcher.directory / "job.py").write_text(REPORT + THEN_WITH_TORCH)
    ranks = ["--nproc-per-node=2", "--nproc-per-node=1"]
    lines = finish(start_nodes(launcher, hosts, TORCHRUN, ranks, "job.py"))
    expected = [(0, 0, 0, 6), (1, 0, 1, 6), (2, 1, 0, 6)]
    assert reports("alone", lines) == reports("torch", lines) == expected


def test_torchrun_restarts_ranks_that_use_no_torch(launcher, hosts):
    fails_once = """
comm = cr.init(timeout=60)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os._exit(1)
report("again", comm)
"""
    (launcher.directory / "job.py").write_text(REPORT + fails_once)
    command = [*TORCHRUN, "--max-restarts=1"]
    lines = finish(start_nodes(launcher, hosts, command, ["--nproc-per-node=1"] * 2, "job.py"))
    assert reports("again", lines) == [(0, 0, 0, 3), (1, 1, 0, 3)]


def test_closeranks_run(launcher, hosts):
    (launcher.directory / "job.py").write_text(REPORT)
    lines = finish(start_nodes(launcher, hosts, [*CLOSERANKS, "run"], ["-n2"] * 2, "job.py"))
    assert reports("alone", lines) == [(rank, *divmod(rank, 2), 10) for rank in range(4)]


@pytest.mark.parametrize(
    ("mpi", "flags"), [("openmpi", ["--allow-run-as-root", "--oversubscribe"]), ("mpich", [])]
)
def test_mpirun(launcher, hosts, mpi, flags):
    mpirun = REPOSITORY / "build" / "venv" / mpi / "bin" / "mpirun"
    if not mpirun.exists():
        missing(f"{mpi} is not installed; `make test-newest` does that")
    command = hosts[0].command(mpirun, *flags, "-n", 3, sys.executable, "-c", REPORT)
    # Two at once, which must not mistake each other's ranks for their own.
    for job in [launcher.start(command) for _ in range(2)]:
        assert reports("alone", finish([job])) == [(rank, 0, rank, 6) for rank in range(3)]


def test_open_mpi_starts_torchs_backend_on_two_hosts(launcher, hosts):
    mpirun = REPOSITORY / "build/venv/openmpi/bin/mpirun"
    if not mpirun.exists():
        missing("Open MPI is not installed; `make test-newest` does that")
    # Like ssh, it runs a line on the other host, which has its own name and no MASTER_ADDR.
    login = ["nsenter", f"--net={hosts[1].path}", "env", "-u", "MASTER_ADDR"]
    login += ["unshare", "--uts", "sh", "-c"]
    agent = launcher.directory / "log-in"
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(login)} "hostname second; $*"\n')
    agent.chmod(0o755)
    (launcher.directory / "job.py").write_text(REPORT + THEN_WITH_TORCH)
    flags = ["--allow-run-as-root", "--oversubscribe", "--prtemca", "plm_ssh_agent", agent]
    flags += ["-H", f"{hosts[0].ipv4},{hosts[1].ipv4}", "--map-by", "node", "-x", "MASTER_ADDR"]
    command = hosts[0].command(mpirun, *flags, sys.executable, "job.py")
    lines = finish([launcher.start(command, env={"MASTER_ADDR": hosts[0].ipv4})])
    assert reports("alone", lines) == reports("torch", lines) == [(0, 0, 0, 3), (1, 1, 0, 3)]
    wait_until(lambda: not launcher.survivors())  # Open MPI's remote daemon ends after mpirun.


@pytest.mark.timeout(660)
def test_the_demos_model_gives_the_same_tokens(launcher, hosts):
    # The hosts have no route out, so the model is fetched here.
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    model = snapshot_download("openai-community/gpt2", allow_patterns=files)
    program = [REPOSITORY / "examples" / "generate.py", f"--model={model}", "--tokens=6"]
    program += ["--repeats=1", "--report=report.json"]
    offline = {"HF_HUB_OFFLINE": "1"}
    finish(start_nodes(launcher, hosts, [*CLOSERANKS, "run"], ["-n1"] * 2, *program, env=offline))
    tokens = json.loads((launcher.directory / "report.json").read_text())["tokens"]
    # test_demo.py shows that the unsharded model says this.
    assert (
        AutoTokenizer.from_pretrained(model).decode(tokens) == " the most powerful machines on the"
    )
