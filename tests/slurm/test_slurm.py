"""Jobs under a real Slurm of two nodes. `make test-slurm` runs them."""

import os
import signal
import textwrap

import pytest

from clusters import new_cluster
from launching import wait_until
from manual import PAGES, samples_of
from slurm_cluster import SlurmCluster

PRELUDE = """\
import os, signal, sys, time
import numpy as np
import closeranks as cr
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""
REPORT = """
    os.environ.update(CLOSERANKS_ACCELERATOR="nvidia", CUDA_VISIBLE_DEVICES="0,1,2,3")
    device = (os.environ | cr.bootstrap(apply=False)).get("LOCAL_RANK")
    comm = cr.init(timeout=60)
    total, = set(comm.all_reduce(np.full(300_000, comm.rank + 1)).tolist())
    assert comm.local_size == 1 or device == str(comm.local_rank)
    say("report", comm.rank, os.uname().nodename, total)
"""
WITH_TORCH = """
    import torch, torch.distributed as dist
    dist.init_process_group("closeranks")
    dist.all_reduce(x := torch.tensor(dist.get_rank() + 1), group=dist.new_group())
    say("report", dist.get_rank(), os.uname().nodename, x.item())
    dist.barrier()
"""
SAMPLES = [
    pytest.param(sample, id=f"{page.name}:{sample.line}")
    for page in PAGES
    for sample in samples_of(page.read_text())
    if "slurm" in sample.options
]


@pytest.fixture(scope="module")
def booted():
    with new_cluster(2) as cluster, SlurmCluster(cluster.hosts) as slurm:
        slurm.boot()
        yield slurm


@pytest.fixture
def slurm(booted):
    yield booted
    booted.run("scancel", "--user=root", "--signal=KILL")
    wait_until(lambda: not booted.run("squeue", "--noheader"))


def write(slurm, source):
    (slurm.directory / "job.py").write_text(PRELUDE + textwrap.dedent(source))


def lines_of(output, label):
    return sorted(line.split()[1:] for line in output.splitlines() if line.startswith(label))


def assert_job_ran_on(output, *nodes):
    total = sum(range(len(nodes) + 1))
    expected = [[str(rank), node, str(total)] for rank, node in enumerate(nodes)]
    assert lines_of(output, "report") == expected, output


def run_batch(slurm, script):
    (slurm.directory / "job.sh").write_text(script)
    job = slurm.on_node("n1", "sbatch", "--wait", "--output=batch.txt", "job.sh")
    status, output = job.finish(150), (slurm.directory / "batch.txt").read_text()
    assert status == 0, job.output + output
    return output


def test_the_manual_has_scripts():
    assert len(SAMPLES) >= 2


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_manuals_script(slurm, sample):
    for name, code in sample.files.items():
        (slurm.directory / name).write_text(code)
    output = run_batch(slurm, sample.code)
    assert sample.output and not [line for line in sample.output if line not in output], output


@pytest.mark.parametrize(
    ("command", "nodes"),
    [
        ("srun -N2 -n3 -m cyclic python job.py", "n1 n2 n1"),
        ("srun -N2 -n2 --mpi=pmi2 python job.py", "n1 n2"),
        ("srun -n3 -w n2,n1,n2 -m arbitrary python job.py", "n2 n1 n2"),
        pytest.param(
            "srun -n1 -w n2 python job.py : -n2 -w n1 python job.py",
            "n2 n1 n1",
            id="heterogeneous job",
        ),
        pytest.param(
            "salloc -N2 -n4 srun -n1 -w n2 python job.py : -n2 -w n1 python job.py",
            "n2 n1 n1",
            id="heterogeneous step",
        ),
        ("srun -N2 closeranks run -n 2 --nnodes 2 job.py", "n1 n1 n2 n2"),
    ],
)
def test_layouts(slurm, command, nodes):
    write(slurm, REPORT)
    assert_job_ran_on(slurm.run(*command.split()), *nodes.split())


@pytest.mark.parametrize(
    ("flags", "nodes"), [("-w n2 -n2", "n2 n2"), ("-n2 -w n2,n1 -m arbitrary", "n2 n1")]
)
def test_torch_needs_no_variables(slurm, flags, nodes):
    write(slurm, WITH_TORCH)
    assert_job_ran_on(slurm.run("srun", *flags.split(), "python", "job.py"), *nodes.split())


def test_launchers_do_not_split_a_job_unasked(slurm):
    write(slurm, REPORT)
    command = ["srun", "-N2", "closeranks", "run", "-n", "2"]
    refused = slurm.on_node("n1", *command, "job.py")
    assert refused.finish() == 2 and "pass --nnodes 2 if they are one job" in refused.output
    totals = [words[2] for words in lines_of(slurm.run(*command, "--nnodes=1", "job.py"), "report")]
    assert totals == ["3"] * 4


def test_a_batch_script_that_a_task_submits_is_alone(slurm):
    write(slurm, REPORT)
    submit = "sbatch --wait -N1 -n1 -w n2 --output=inner.txt --wrap 'python job.py'"
    slurm.run("srun", "-N2", "sh", "-c", f'[ "$SLURM_PROCID" = 1 ] || {submit}')
    assert_job_ran_on((slurm.directory / "inner.txt").read_text(), "n2")


def test_a_program_in_an_interactive_shell_is_alone(slurm):
    write(slurm, REPORT)
    shell = slurm.on_node("n1", "srun", "-w", "n1", "-n4", "--pty", "sh", terminal=True)
    shell.expect("# ")
    shell.type("python job.py; exit\n")
    shell.expect("report 0 n1 1")
    assert shell.finish() == 0


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_killed_task_is_replaced_by_a_new_step(slurm, node):
    write(
        slurm,
        """
        comm = cr.init(timeout=60, elastic=True)
        if comm.epoch == 0:
            if comm.rank == 3: os.kill(os.getpid(), signal.SIGKILL)
            try: comm.barrier()
            except cr.RankFailure: comm = comm.shrink()
            open("lost", "w").close()
            comm = comm.grow(count=1)
        say("members", *comm.all_gather(np.array([comm.members[comm.rank]])))
        """,
    )
    output = run_batch(
        slurm,
        f"""#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2
export CLOSERANKS_JOB={os.urandom(16).hex()}
rm -f lost
srun --kill-on-bad-exit=0 --wait=0 python job.py &
until [ -e lost ]; do sleep 0.1; done
CLOSERANKS_JOIN=1 srun --overlap -N1 -n1 -w {node} python job.py || exit
wait $!
[ $? = {128 + signal.SIGKILL} ]
""",
    )
    assert lines_of(output, "members") == [["0", "1", "2", "4"]] * 4, output


@pytest.mark.parametrize(
    "command",
    [
        "srun -N2 -n4 python job.py",
        "srun -N2 closeranks run -n 2 --nnodes 2 job.py",
        "srun -N2 sh -c 'trap true USR1 TERM; closeranks run -n 2 --nnodes 2 job.py; true'",
    ],
)
def test_scancel_reaches_each_rank_once_and_leaves_time_to_finish(slurm, command):
    write(
        slurm,
        """
        received = []
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
        comm = cr.init(timeout=60)
        for stage, name in enumerate(["SIGUSR1", "SIGTERM"]):
            say("ready", stage, os.environ["SLURM_JOB_ID"])
            while name not in received: pass
            time.sleep(0.5)
        comm.barrier()
        open(f"signals-{os.environ['SLURM_JOB_ID']}-{comm.rank}", "w").write(" ".join(received))
        """,
    )
    job = slurm.on_node("n1", "sh", "-c", command)
    job.expect("ready 0", times=4)
    number = lines_of(job.output, "ready")[0][1]
    slurm.run("scancel", "--signal=USR1", number)
    job.expect("ready 1", times=4)
    slurm.run("scancel", number)
    job.finish()
    wait_until(lambda: not slurm.run("squeue", "--noheader"))
    files = slurm.directory.glob(f"signals-{number}-*")
    assert [file.read_text() for file in files] == ["SIGUSR1 SIGTERM"] * 4, job.output
