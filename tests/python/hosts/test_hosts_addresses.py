"""Which network the data takes, and where a rank listens."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import closeranks as cr
import closeranks.torch
from clusters import layout, new_cluster
from ranks import FORK, placed_on, run_joined, run_ranks

WORDS = 250_000


@pytest.fixture
def cluster():
    with new_cluster() as cluster:
        yield cluster


def add_hosts_on_two_networks(cluster, count=3):
    """The management network comes first, and MASTER_ADDR is on eth0."""
    for number in range(1, count + 1):
        host = cluster.add_host()
        cluster.plug(host, "eno1", "management", f"192.168.5.{number}/24", f"fd05::{number}/64")
        cluster.plug_eth0(host)


def exchange(comm):
    x = np.full((comm.size, WORDS), comm.rank)
    assert (comm.all_to_all(x) == np.arange(comm.size)[:, None]).all()
    comm.barrier()


def busy_interfaces():
    """Those of this host that have sent data, and not only handshakes."""
    counters = Path("/sys/class/net").glob("*/statistics/tx_bytes")
    return [counter.parts[-3] for counter in counters if int(counter.read_text()) > WORDS]


def exchange_and_look(comm):
    exchange(comm)
    return busy_interfaces()


def listeners(host, protocol="t"):
    lines = host.run(f"ss -H{protocol}ln").splitlines()
    return sorted(tuple(line.split()[3].rsplit(":", 1)) for line in lines)


@pytest.mark.parametrize("master", ["10.77.0.1", "fd77::1"])
def test_data_takes_the_network_of_the_store(cluster, master):
    add_hosts_on_two_networks(cluster)
    for number, host in enumerate(cluster.hosts):
        # More addresses than a rank can offer, all listed before the right one.
        host.ip(*[f"address add 172.16.{each}.{number + 1}/24 dev eno1" for each in range(70)])
    with placed_on(cluster.hosts, MASTER_ADDR=master):
        assert run_joined(3, exchange_and_look) == [["eth0"]] * 3


def test_rank_0_need_not_know_its_own_address(cluster):
    def body(rank):
        if rank == 0:
            os.environ["MASTER_ADDR"] = "127.0.1.1"
        return exchange_and_look(cr.init(timeout=20))

    add_hosts_on_two_networks(cluster)
    with placed_on(cluster.hosts):
        assert run_ranks(3, body) == [["eth0"]] * 3


@pytest.mark.parametrize(
    ("backend", "variables", "expected"),
    [
        ("closeranks", {}, "eth0"),
        ("gloo", {"GLOO_SOCKET_IFNAME": "eno1"}, "eno1"),
        ("gloo", {"GLOO_SOCKET_IFNAME": "eno1", "CLOSERANKS_INTERFACE": "eth0"}, "eth0"),
    ],
)
def test_torchs_store_and_gloos_variable(cluster, backend, variables, expected):
    def body(rank):
        del os.environ["MASTER_ADDR"]
        if backend == "gloo":
            closeranks.torch.replace_gloo()
        dist.init_process_group(backend, "tcp://10.77.0.1:29500", rank=rank, world_size=2)
        dist.all_reduce(x := torch.ones(WORDS))
        assert x.eq(2).all()
        return exchange_and_look(closeranks.torch.communicator())

    add_hosts_on_two_networks(cluster, 2)
    with placed_on(cluster.hosts, **variables):
        assert run_ranks(2, body) == [[expected]] * 2


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_hosts_that_share_only_link_local_addresses(cluster, tmp_path, store):
    def body(rank):
        os.environ["MASTER_ADDR"] = f"fe80::1%link{rank}"
        if store == "file":
            os.environ.update(CLOSERANKS_STORE=tmp_path.as_uri(), MASTER_ADDR="localhost")
        return exchange_and_look(cr.init(timeout=20))

    for number in range(3):
        host = cluster.add_host()
        host.run("tee /proc/sys/net/ipv6/conf/default/addr_gen_mode", stdin="1")
        cluster.plug(host, "docker0", f"island{number}", "172.17.0.1/16", "fe80::d/64")
        cluster.plug(host, f"link{number}", "main", f"fe80::{number + 1}/64")
    with placed_on(cluster.hosts):
        assert run_ranks(3, body) == [[f"link{rank}"] for rank in range(3)]


@pytest.mark.parametrize(("choice", "expected"), [("", "eth0"), ("eno1", "eno1")])
def test_ucx_takes_the_same_network(cluster, choice, expected):
    add_hosts_on_two_networks(cluster, 2)
    for number, host in enumerate(cluster.hosts):
        cluster.plug(host, "docker0", f"island{number}", "172.17.0.1/16")
    with placed_on(cluster.hosts, CLOSERANKS_TRANSPORT="shm+ucx", CLOSERANKS_INTERFACE=choice):
        assert run_joined(2, exchange_and_look, patience=20) == [[expected]] * 2


def test_a_rank_listens_only_where_it_is_told(cluster):
    add_hosts_on_two_networks(cluster, 2)
    first = cluster.hosts[0]

    def body(rank):
        if rank == 1:
            while not (of_store := listeners(first))[2:]:
                time.sleep(0.01)
            assert of_store == [(each, "29500") for each in ("10.77.0.1", *own(1))]
        comm = cr.init(timeout=20, elastic=True)
        comm = comm.grow()
        exchange(comm)
        host = cluster.hosts[rank % 2]
        found = listeners(host), listeners(host, "u")
        comm.barrier()
        return found

    def own(number):
        return f"192.168.5.{number}", f"[fd05::{number}]"

    # The job's own port is in the range, and the two ranks of a host share no memory.
    settings = {"INTERFACE": "eno1", "PORTS": "29500 - 29502", "TRANSPORT": "tcp"}
    with placed_on(cluster.hosts, **{f"CLOSERANKS_{k}": v for k, v in settings.items()}):
        results = run_ranks(4, body)
    for number, (tcp, udp) in enumerate(results[:2], 1):
        assert tcp == [(address, port) for address in own(number) for port in ("29501", "29502")]
        assert set(udp) == {(each, "29500") for each in (f"10.77.0.{number}", *own(number))}


def test_too_few_ports_fail_every_rank_with_the_cause():
    def body(rank):
        os.environ["CLOSERANKS_PORTS"] = "21000"
        with pytest.raises(cr.Error, match="none of the 1 ports of CLOSERANKS_PORTS is free"):
            cr.init(timeout=20)

    with layout("abb"):
        run_ranks(3, body)


def test_containers_offer_the_addresses_that_are_forwarded_to_them(cluster):
    containers = []
    for number in (1, 2):
        machine, container = cluster.add_host(), cluster.add_host()
        cluster.plug(machine, "eth0", "main", f"10.77.0.{number}/24")
        cluster.plug(machine, "docker0", f"docker{number}", "172.17.0.1/16")
        cluster.plug(container, "eth0", f"docker{number}", "172.17.0.2/16")
        container.ip("route add default via 172.17.0.1")
        machine.run("tee /proc/sys/net/ipv4/ip_forward", stdin="1")
        rules = """table ip nat {
            chain leaving { type nat hook postrouting priority 100; oifname eth0 masquerade; }
            chain arriving {
                type nat hook prerouting priority -100
                iifname eth0 tcp dport { 21000, 29500 } dnat to 172.17.0.2
            }
        }
        """
        machine.run("nft -f -", stdin=rules)
        containers.append(container)

    def body(rank):
        os.environ["CLOSERANKS_INTERFACE"] = f"10.77.0.{rank + 1}"
        exchange(cr.init(timeout=20))

    with placed_on(containers, MASTER_ADDR="10.77.0.1", CLOSERANKS_PORTS="21000"):
        run_ranks(2, body)


def test_ranks_of_two_users_are_two_hosts():
    def body(rank):
        os.environ["CLOSERANKS_STORE"] = "tcp://127.0.0.1:29500"
        os.setuid(61000 + rank // 2)
        exchange(comm := cr.init(timeout=20))
        return comm.node

    with layout("aaa"):
        assert run_ranks(3, body) == [0, 0, 1]


def test_a_connection_to_the_store_is_kept_alive():
    def body(rank):
        while rank == 2 and "keepalive" not in hosts[1].run("ss -Htno dport = 29500"):
            time.sleep(0.01)
        cr.init(timeout=20).barrier()

    with layout("aba") as hosts:
        run_ranks(3, body, timeout=20)


def test_a_waiting_rank_leaves_the_stores_port_free():
    def body(rank):
        if rank == 1:
            with pytest.raises(cr.Timeout, match="Connection refused"):
                cr.init(timeout=0.2)
            hosts[0].run("tee /proc/sys/net/ipv4/ip_local_port_range", stdin="40000 41000")
        dialled.wait()
        cr.init(timeout=20).barrier()

    dialled = FORK.Barrier(3)
    with layout("aab") as hosts:
        # The only port that the kernel can give to a dial is the store's.
        hosts[0].run("tee /proc/sys/net/ipv4/ip_local_port_range", stdin="29500 29500")
        run_ranks(3, body)
