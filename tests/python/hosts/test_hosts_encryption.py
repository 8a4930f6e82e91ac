"""CLOSERANKS_ENCRYPT=1: what crosses the network, and what init refuses."""

import contextlib
import os
import secrets
import socket

import numpy as np
import pytest

import closeranks as cr
from clusters import layout
from ranks import FORK, run_joined, run_program, run_ranks

KEY = secrets.token_hex(16)
ENCRYPTED = {"CLOSERANKS_ENCRYPT": "1", "CLOSERANKS_JOB": KEY}
ALL_PROTOCOLS, SO_RCVBUFFORCE = socket.htons(3), 33


@contextlib.contextmanager
def capture(host):
    """Fills a bytearray with every packet of the host's eth0."""
    packets = bytearray()
    with host.call(lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW, ALL_PROTOCOLS)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
        host.call(lambda: tap.bind(("eth0", 0)))
        yield packets
        tap.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                packets += tap.recv(1 << 17)


def own_secret():
    """The last field of this process's address, which a peer must prove that it holds."""
    return cr._native.own_peer_info()[56:72]


@pytest.mark.parametrize("encrypt", [False, True])
def test_a_capture_holds_the_data_and_secrets_only_of_a_plain_job(encrypt):
    def body(process):
        os.environ.update(WORLD_SIZE="2", CLOSERANKS_JOIN=str(int(process == 2)))
        if process == 2:
            started.wait()
        comm = cr.init(timeout=20, elastic=True)
        if process != 2:
            started.set()
            comm = comm.grow(1)
        for name, count in [(b"a small call", 1), (b"a large call", 30_000)]:
            x = np.frombuffer(name * count, np.uint8)
            assert (comm.broadcast(x * (comm.rank == 0)) == x).all()
        message = np.frombuffer(b"a sent message", np.uint8).copy()
        comm.send(message, (comm.rank + 1) % 3)
        comm.recv(message)
        return own_secret()

    started = FORK.Event()
    with layout("abc") as hosts, capture(hosts[0]) as packets:
        own = run_ranks(3, body, env=ENCRYPTED | {"CLOSERANKS_ENCRYPT": str(int(encrypt))})
    assert len(packets) > 300_000
    assert KEY.encode() not in packets
    for text in (b"a small call", b"a large call", b"a sent message", b"job-size", *own):
        assert (text in packets) != encrypt, text


def test_a_directory_holds_no_secret(tmp_path):
    def body(rank):
        if rank == 0:
            comm = cr.init(timeout=20)
            return comm.size, own_secret(), b""
        while not (stored := read_all()).count(b"encrypted"):
            pass
        return cr.init(timeout=20).size, own_secret(), stored

    def read_all():
        with contextlib.suppress(FileNotFoundError):
            return b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        return b""

    with layout("ab"):
        first, second = run_ranks(2, body, env=ENCRYPTED | {"CLOSERANKS_STORE": tmp_path.as_uri()})
    assert first[0] == second[0] == 2
    assert first[1] not in second[2]


@pytest.mark.parametrize("encrypt", [False, True])
def test_a_changed_byte_reaches_a_buffer_only_in_a_plain_job(encrypt):
    # Every tenth large packet has a byte changed, and its checksum mended.
    rules = """
        table inet tamper {
            chain input {
                type filter hook input priority 0
                meta length > 4000 numgen inc mod 10 == 3 counter @th,1600,8 set 255
            }
        }
    """

    def body(comm):
        x = (np.arange(900_000) % 251).astype(np.uint8)
        if comm.rank == 1:
            hosts[1].run("nft -f -", rules)
        comm.barrier()
        return (comm.broadcast(x * (comm.rank == 0)) == x).all()

    with layout("ab") as hosts:
        intact = run_joined(2, body, env=ENCRYPTED if encrypt else {}, patience=20)
        assert "counter packets 0 " not in hosts[1].run("nft list ruleset")
    assert intact == [True, encrypt]


def errors_of_init(size, variables_of):
    def body(rank):
        os.environ.update(variables_of(rank))
        with pytest.raises((cr.Error, ValueError)) as caught:
            cr.init(timeout=20)
        return str(caught.value)

    return run_ranks(size, body, timeout=15)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"CLOSERANKS_JOB": ""}, "CLOSERANKS_JOB, which is not set"),
        ({"CLOSERANKS_JOB": "my-secret-job-42"}, "CLOSERANKS_JOB, which is too short"),
        ({"CLOSERANKS_JOB": "ab" * 20}, "CLOSERANKS_JOB, which repeats"),
        ({"CLOSERANKS_TRANSPORT": "shm+ucx"}, "cannot cover UCX"),
        ({"CLOSERANKS_TRANSPORT": "ucx", "CLOSERANKS_JOIN": "1"}, "cannot cover UCX"),
    ],
)
def test_init_refuses_what_it_cannot_protect(variables, cause):
    for error in errors_of_init(2, lambda rank: ENCRYPTED | variables):
        assert cause in error


@pytest.mark.parametrize("odd_one", [0, 2])
@pytest.mark.parametrize("most", [0, 1])
def test_ranks_that_differ_on_the_setting_all_fail(most, odd_one):
    def variables_of(rank):
        return ENCRYPTED | {"CLOSERANKS_ENCRYPT": str(most ^ (rank == odd_one))}

    with layout("aab"):
        errors = errors_of_init(3, variables_of)
    assert all("CLOSERANKS_ENCRYPT=1, but this rank" in error for error in errors), errors
    assert f"rank {odd_one} {'lacks' if most else 'has'}" in errors[1]


def test_the_setting_cannot_change_under_open_links():
    def body(comm):
        os.environ.update(ENCRYPTED)
        with pytest.raises((ValueError, cr.Error), match="CLOSERANKS_ENCRYPT has changed"):
            cr.init(timeout=20)

    run_joined(2, body, env={"CLOSERANKS_TRANSPORT": "tcp"})


def test_only_encryption_needs_the_library(tmp_path):
    (tmp_path / "libssl.so.3").touch()
    program = """
        import os
        import closeranks as cr

        cr.init().close()
        os.environ["CLOSERANKS_ENCRYPT"] = "1"
        try:
            cr.init()
        except cr.Error as error:
            print(error)
    """
    (output,) = run_program(
        1, program, env={"LD_LIBRARY_PATH": str(tmp_path), "CLOSERANKS_JOB": KEY}
    )
    assert "needs OpenSSL 3, but libssl.so.3 cannot be loaded" in output


def test_a_program_that_has_started_openssl_itself_exits_cleanly():
    program = """
        import ctypes
        import ssl

        import numpy as np

        import closeranks as cr

        ssl.create_default_context()
        comm = cr.init()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(comm))  # Its links outlive the interpreter.
        print(comm.all_reduce(np.ones(1)))
    """
    outputs = run_program(2, program, env=ENCRYPTED | {"CLOSERANKS_TRANSPORT": "tcp"})
    assert [output.splitlines()[0] for output in outputs] == ["[2.]"] * 2
