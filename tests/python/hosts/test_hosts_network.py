"""Finding a way between hosts, saying why there is none, and keeping strangers out."""

import contextlib
import os
import random
import socket
from pathlib import Path

import numpy as np
import pytest

import closeranks as cr
from clusters import layout, new_cluster
from ranks import FORK, placed_on, run_joined, run_ranks


@pytest.fixture
def cluster():
    with new_cluster() as cluster:
        yield cluster


def talk_to_all(comm):
    """Needs a link between every two ranks."""
    x = np.full((comm.size, 50_000), comm.rank)
    assert (comm.all_to_all(x) == np.arange(comm.size)[:, None]).all()
    assert (comm.all_reduce(x) == sum(range(comm.size))).all()


def assert_job_works(hosts, **variables):
    with placed_on(hosts, **variables):
        run_joined(2 * len(hosts), talk_to_all, patience=20)


@pytest.mark.parametrize(
    "families", [["4", "4"], ["6", "6"], ["4", "46"], ["6", "46", "46"]], ids=str
)
def test_address_families(cluster, families):
    for family in families:
        cluster.plug_eth0(cluster.add_host(), ipv4="4" in family, ipv6="6" in family)
    assert_job_works(cluster.hosts)


def test_each_pair_of_hosts_uses_the_family_that_it_shares(cluster, tmp_path):
    first, second, third = (cluster.add_host() for _ in range(3))
    cluster.plug(first, "eth0", "main", "10.77.0.1/24", "fd77::1/64")
    cluster.plug(second, "eth0", "main", "10.77.0.2/24", "fd78::2/64")
    cluster.plug(third, "eth0", "main", "fd77::3/64", "fd78::3/64")
    assert_job_works(cluster.hosts, CLOSERANKS_STORE=tmp_path.as_uri())


def test_a_host_without_ipv6_in_its_kernel_settings(cluster):
    for _ in range(2):
        host = cluster.add_host()
        host.run("tee /proc/sys/net/ipv6/conf/all/disable_ipv6", stdin="1")
        cluster.plug_eth0(host, ipv6=False)
    assert_job_works(cluster.hosts)


def add_hosts_with_a_dead_end(cluster, addresses):
    """Two hosts whose first interface leads to a bridge of its own."""
    for index, address in enumerate(addresses):
        host = cluster.add_host()
        cluster.plug(host, "docker0", f"island{index}", address)
        cluster.plug_eth0(host)


@pytest.mark.parametrize(
    "addresses",
    [
        pytest.param(["10.1.0.1/24", "10.1.0.2/24"], id="silent"),
        pytest.param(["10.1.0.1/24", "10.2.0.1/24"], id="no route"),
        pytest.param(["10.1.0.1/24", "10.1.0.1/24"], id="duplicate"),
    ],
)
def test_a_first_interface_that_leads_nowhere(cluster, addresses):
    add_hosts_with_a_dead_end(cluster, addresses)
    assert_job_works(cluster.hosts)


@pytest.mark.parametrize(("choice", "prefix"), [("eth1", "10.5."), ("fd77::1,fd77::2", "[fd77::")])
def test_the_setting_chooses_the_interface(cluster, tmp_path, choice, prefix):
    for number in (1, 2):
        host = cluster.add_host()
        cluster.plug_eth0(host)
        cluster.plug(host, "eth1", "fast", f"10.5.0.{number}/24")

    def body(comm):
        talk_to_all(comm)
        sockets = cluster.hosts[comm.rank].run("ss -Htn state established")
        comm.barrier()
        return [line.split()[3] for line in sockets.splitlines()]

    with placed_on(cluster.hosts, CLOSERANKS_INTERFACE=choice, CLOSERANKS_STORE=tmp_path.as_uri()):
        for peers in run_joined(2, body):
            assert peers and all(prefix in peer for peer in peers)


def errors_of_init(size, variables_of=lambda rank: {}, timeout=1):
    def body(rank):
        os.environ.update(variables_of(rank))
        with pytest.raises((cr.Error, ValueError)) as caught:
            cr.init(timeout=timeout)
        # A rank that left would give the others a different error.
        failed.wait()
        return caught.value

    failed = FORK.Barrier(size)
    return run_ranks(size, body, timeout=20)


@pytest.mark.parametrize("other", ["10.1.0.2", "10.2.0.2"], ids=["silent", "no route"])
def test_a_failure_to_connect_lists_the_addresses_and_the_setting(cluster, other):
    add_hosts_with_a_dead_end(cluster, ["10.1.0.1/24", f"{other}/24"])
    with placed_on(cluster.hosts, CLOSERANKS_INTERFACE="docker0"):
        errors = errors_of_init(4)
    for error in errors:
        assert "CLOSERANKS_INTERFACE" in str(error), errors
        assert "10.1.0.1:" in str(error) or f"{other}:" in str(error), errors


def test_an_unknown_interface_lists_those_that_exist():
    with layout("ab") as hosts:
        errors = errors_of_init(2, lambda rank: {"CLOSERANKS_INTERFACE": "ib0"})
    for host, error in zip(hosts, errors, strict=True):
        assert "CLOSERANKS_INTERFACE is 'ib0'" in str(error), errors
        assert f"eth0 ({host.ipv4})" in str(error)


def test_a_rank_with_another_secret_stays_out():
    with layout("aab"):
        *members, outsider = errors_of_init(3, lambda rank: {"CLOSERANKS_JOB": str(rank // 2)})
    assert "CLOSERANKS_JOB differs" in str(outsider)
    assert [(type(error), error.members) for error in members] == [(cr.Timeout, [2])] * 2


def test_ranks_must_agree_on_the_transport():
    with layout("aab"):
        errors = errors_of_init(
            3, lambda rank: {"CLOSERANKS_TRANSPORT": ("auto", "tcp")[rank // 2]}, timeout=10
        )
    assert all("another CLOSERANKS_TRANSPORT" in str(error) for error in errors), errors


def tcp_sockets():
    """The state and the local port of each TCP socket in this namespace."""
    tables = [Path("/proc/self/net", name).read_text() for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [(row[3], int(row[1].rpartition(":")[2], 16)) for row in rows]


def test_a_job_on_one_host_opens_no_tcp_port():
    def body(comm):
        talk_to_all(comm.split(0))
        return tcp_sockets()

    with layout("aaa"):
        assert run_joined(3, body) == [[]] * 3


def test_strangers_do_not_disturb_the_job():
    listening = "0A"
    noise = random.Random(0).randbytes(2**16)
    openings = [noise, noise[:3], b"\xff" * 4096, b"\0" * 4096, b"GET / HTTP/1.1\r\n\r\n"]

    def pester(port, strangers):
        for opening in openings + [b""] * 200:
            stranger = strangers.enter_context(socket.create_connection(("127.0.0.1", port), 10))
            with contextlib.suppress(ConnectionError):
                stranger.sendall(opening)
        socket.create_connection(("127.0.0.1", port), 10).close()

    def body(comm):
        with contextlib.ExitStack() as strangers:
            # By now only the leaders have a link, so the others must get through the crowd.
            if comm.local_rank == 0:
                ports = [port for state, port in tcp_sockets() if state == listening]
                assert len(ports) >= 2
                for port in ports:
                    with contextlib.suppress(ConnectionRefusedError):
                        pester(port, strangers)
            crowded.wait()
            talk_to_all(comm)
        talk_to_all(comm)

    crowded = FORK.Barrier(4)
    with layout("aabb"):
        run_joined(4, body, patience=20)
