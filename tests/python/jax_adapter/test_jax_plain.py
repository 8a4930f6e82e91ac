"""Unmodified JAX programs under `closeranks run --jax`."""

import collections
import contextlib
import importlib.util
import json
import os
import re
import signal
import socket
import textwrap
from pathlib import Path

import pytest

from closeranks.cli.launcher.plan import reserve_port
from fake_hosts import FakeHost
from jax_settings import quick_jax
from launching import CLOSERANKS, Launcher

HERE = Path(__file__).parent
LIMIT = 150
JOIN = """
    import jax, numpy as np
    from jax.sharding import Mesh, PartitionSpec as P
    def start_psum(side=1):
        mesh = Mesh(np.array(jax.devices()), "i")
        add = jax.shard_map(
            lambda x: jax.lax.psum(x @ x, "i"), mesh=mesh, in_specs=P("i"), out_specs=P()
        )
        ones = np.ones((side, side))
        mine = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, P("i")), ones)
        return jax.jit(add)(mine)
    def psum():
        return np.asarray(start_psum())[0, 0]
    jax.distributed.initialize()
"""

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("JAX_", "XLA_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in quick_jax().items():
        monkeypatch.setenv(name, value)
    with Launcher(tmp_path) as launcher:
        yield launcher


@contextlib.contextmanager
def two_ports_in_a_row():
    while True:
        with reserve_port() as first, socket.socket() as second:
            port = first.getsockname()[1]
            try:
                second.bind(("", port + 1))
            except (OSError, OverflowError):
                continue
            second.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            yield port
            return


def run_joined(launcher, ranks, source, flags=(), **options):
    program = textwrap.dedent(JOIN) + textwrap.dedent(source)
    return launcher.run(ranks, program, ["--jax", *flags], **options)


@needs_jax
def test_collectives_on_two_nodes_match_numpy(launcher):
    with two_ports_in_a_row() as port:
        flags = f"run -n 2 --jax --nnodes 2 --master-addr 127.0.0.1 --master-port {port}".split()
        nodes = [
            launcher.start([*CLOSERANKS, *flags, f"--node-rank={node}", HERE / "jax_plain_rank.py"])
            for node in range(2)
        ]
        statuses = [node.finish(LIMIT) for node in nodes]
    output = "".join(node.output for node in nodes)
    assert (statuses, output.count("passed\n")) == ([0, 0], 4), output


@needs_jax
def test_the_example_trains_to_the_same_loss_as_on_gloo(launcher):
    def train(command, **env):
        example = HERE.parents[2] / "examples" / "jax_mlp.py"
        job = launcher.start(
            host.command(command, "-n", 2, "--jax", example, "--steps=60"), env=env
        )
        assert job.finish(LIMIT) == 0, job.output
        assert ("JAX uses gloo, not closeranks" in job.output) == bool(env)
        return [float(loss) for loss in re.findall(r"loss (\S+)", job.output)]

    # On a host with GPUs, so that the ranks get the variables for those too.
    host = FakeHost(launcher.directory / "host")
    for minor in range(2):
        host.add_nvidia(minor)
    ours, gloo = train("trace"), train("run", JAX_CPU_COLLECTIVES_IMPLEMENTATION="gloo")
    assert ours == pytest.approx(gloo, rel=1e-6)
    assert len(ours) == 3 and ours[-1] < ours[0] / 4
    events = json.loads((launcher.directory / "closeranks-trace.json").read_text())["traceEvents"]
    calls = collections.Counter(each["pid"] for each in events if each["name"] == "all_reduce")
    assert len(calls) == 2 and min(calls.values()) >= 60


@needs_jax
@pytest.mark.parametrize(
    ("ending", "status"), [("os.kill(os.getpid(), signal.SIGKILL)", 137), ("sys.exit(3)", 3)]
)
def test_names_a_rank_that_is_gone(launcher, ending, status):
    source = f"""
        import closeranks as cr
        assert psum() == 2
        cr.init().barrier()
        if rank == 1:
            {ending}
        try:
            psum()
        except Exception as error:
            say("caught", error)
    """
    # With --elastic the launcher stops nobody, as if the survivor were on another host.
    job = run_joined(launcher, 2, source, flags=["--elastic"])
    assert job.finish(LIMIT) == status, job.output
    assert re.search("caught .*closeranks: all_reduce failed.*rank 1", job.output), job.output
    assert ("JAX cannot shut down without rank 1" in job.output) == (status == 137)
    assert "jax.distributed cannot outlive a rank" in job.output


@needs_jax
def test_ctrl_c_ends_a_wait_for_a_rank_that_never_comes(launcher):
    # Rank 1 ignores it, and waits in a communicator that rank 0 is not using.
    source = """
        import closeranks as cr
        import closeranks.jax as crj
        comm = cr.init()
        assert psum() == 2
        signal.signal(signal.SIGINT, [signal.default_int_handler, signal.SIG_IGN][rank])
        comm.barrier()

        @crj.checked
        def queue_two_calls():
            total = start_psum(256)  # XLA runs so costly a program in the background.
            jax.jit(crj.all_reduce)(total.addressable_data(0), comm)
            say("waiting")

        if rank == 0:
            queue_two_calls()
        try:
            comm.recv(np.ones(1), 0)
        except cr.Error:
            psum()
    """
    job = run_joined(launcher, 2, source)
    job.expect("waiting")
    job.process.send_signal(signal.SIGINT)
    assert job.finish(LIMIT) == 128 + signal.SIGINT, job.output
    assert "KeyboardInterrupt" in job.output and "rank 0 was interrupted" in job.output
    assert "did not stop" not in job.output


@needs_jax
def test_refuses_several_devices_in_a_process(launcher):
    job = run_joined(launcher, 1, "psum()", env={"JAX_NUM_CPU_DEVICES": "2"})
    assert job.finish(LIMIT) == 1
    assert "--jax takes one CPU device per process, not 2" in job.output


def test_a_rank_gets_the_variables_of_its_tpus_too(launcher, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    host = FakeHost(launcher.directory / "host")
    host.add_tpus("v4", 4)
    echo = "echo $TPU_VISIBLE_CHIPS $JAX_PLATFORMS $OMPI_COMM_WORLD_RANK ${MPITRAMPOLINE_LIB:+mpi}"
    command = host.command("run", "-n", 2, "--jax", "sh", "-c", echo)
    job = launcher.start(command, env={"TPU_LIBRARY_PATH": host.libtpu})
    assert job.finish() == 0, job.output
    assert sorted(job.lines) == ["0,1 tpu,cpu 0 mpi", "2,3 tpu,cpu 1 mpi"]


def test_the_rest_of_mpi_says_that_it_is_missing(launcher):
    source = "import ctypes; ctypes.CDLL(os.environ['MPITRAMPOLINE_LIB']).MPIABI_Bcast()"
    job = launcher.run(1, source, ["--jax"])
    assert job.finish() == 1
    assert "MPI_Bcast is not implemented" in job.output


@pytest.mark.parametrize("own_address", ["", "127.0.0.2:1234"])
def test_keeps_the_coordinator_on_loopback_and_ignores_another_mpi(launcher, own_address):
    other_mpi = {"MPITRAMPOLINE_LIB": "other.so", "MPITRAMPOLINE_DELAY_INIT": "1"}
    env = {"JAX_COORDINATOR_ADDRESS": own_address, **other_mpi}
    job = launcher.run(1, "json.dump(dict(os.environ), open('found', 'w'))", ["--jax"], env=env)
    assert job.finish() == 0, job.output
    found = json.loads((launcher.directory / "found").read_text())
    address = own_address or f"127.0.0.1:{found['MASTER_PORT']}"
    assert found["JAX_COORDINATOR_ADDRESS"] == found["JAX_COORDINATOR_BIND_ADDRESS"] == address
    assert Path(found["MPITRAMPOLINE_LIB"]).is_file() and "MPITRAMPOLINE_DELAY_INIT" not in found
