"""Outages in init, at a link's first use, in close, and while a newcomer waits."""

import os
import threading
import time

import numpy as np
import pytest

import closeranks as cr
from clusters import layout, new_cluster
from growing import run_growing
from launching import wait_until
from network_faults import RESET, firewall, reset_connections
from ranks import FOREVER, FORK, interrupt_once_asleep, placed_on, run_joined, run_ranks


def connections(host):
    return host.run("ss -tnH state established")


@pytest.mark.parametrize("encrypt", ["0", "1"])
@pytest.mark.parametrize("at", [0, 1])
def test_a_reset_while_ranks_wait_in_init_is_no_death(encrypt, at):
    def body(rank):
        for _ in range(3 if rank == 2 else 0):
            wait_until(lambda: connections(hosts[0]))
            time.sleep(0.1)  # Or most resets would hit the handshake, which was always tried again.
            reset_connections(hosts[at], [hosts[1 - at]])
        return cr.init(timeout=FOREVER).all_reduce(np.array(rank + 1))

    with layout("abc") as hosts:
        assert run_ranks(3, body, env={"CLOSERANKS_ENCRYPT": encrypt}) == [6] * 3


def test_a_store_that_stays_out_of_reach_is_named_with_the_cause():
    def body(rank):
        if rank == 1:
            with pytest.raises(cr.RankFailure, match=r"store broke \(.*(reset|abort)"):
                cr.init(timeout=FOREVER)
            return failed.set()
        if rank == 0:
            threading.Thread(target=cr.init, daemon=True).start()
            return failed.wait()
        wait_until(lambda: connections(hosts[0]))
        time.sleep(0.5)
        with firewall(hosts[0], [hosts[1]], RESET):
            reset_connections(hosts[1], [hosts[0]])
            return failed.wait()

    failed = FORK.Event()
    with layout("abc") as hosts:
        run_ranks(3, body, env={"CLOSERANKS_HEARTBEAT": "1"})


def test_a_brief_fault_does_not_move_a_late_link_to_another_network():
    def body(comm):
        x = np.arange(100_000)
        if comm.rank == 1:
            assert hosts[4].ipv4 not in connections(hosts[1])
            with firewall(hosts[4], [hosts[1]], RESET), firewall(hosts[1], [hosts[4]], RESET):
                sending = comm.send(x, 4, async_op=True)
                blocked.set()
                time.sleep(0.5)
            sending.wait()
            assert "192.168.9." not in connections(hosts[1])
        if comm.rank == 4:
            blocked.wait()
            comm.recv(got := np.empty_like(x), 1)
            assert (got == x).all()
        comm.barrier()

    blocked = FORK.Event()
    with new_cluster(6) as cluster, placed_on(hosts := cluster.hosts):
        for number, host in enumerate(hosts, 1):
            cluster.plug(host, "mgmt0", "mgmt", f"192.168.9.{number}/24")
        run_joined(6, body)


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
def test_close_does_not_outlast_a_long_outage(ending):
    def body(comm):
        comm.barrier()
        if comm.rank == 1:
            return closed.wait()
        with firewall(hosts[1], hosts[:1]):
            comm.send(np.arange(3), 1)
            if ending == "timeout":
                with pytest.raises(cr.Timeout):
                    comm.barrier(timeout=0.1)
                comm.close()
            else:
                interrupt_once_asleep()
                with pytest.raises(KeyboardInterrupt):
                    comm.close()
        return closed.set()

    closed = FORK.Event()
    with layout("ab") as hosts:
        run_joined(2, body, env={"CLOSERANKS_HEARTBEAT": "1000"})


def test_a_newcomer_is_admitted_once_it_can_be_dialled():
    def founder(comm):
        with (
            firewall(hosts[1], hosts[:1], RESET, only_dials=True),
            pytest.raises(cr.Timeout, match=r"could not be dialled: .*refused"),
        ):
            blocked.set()
            comm.grow(1, timeout=3)
        return comm.grow(1).all_reduce(np.array(1))

    def newcomer(_):
        blocked.wait()
        return cr.init().all_reduce(np.array(2))

    blocked = FORK.Event()
    with layout("ab") as hosts:
        env = {"CLOSERANKS_HEARTBEAT": "1"}
        assert run_growing(1, 1, founder, newcomer, hosts=hosts, env=env) == [3, 3]


def test_one_ranks_refusal_to_encrypt_reaches_the_others():
    def body(rank):
        if rank == 1:
            os.environ["CLOSERANKS_TRANSPORT"] = "ucx"
        with pytest.raises((cr.Error, ValueError), match="UCX"):
            cr.init(timeout=FOREVER)

    with layout("ab"):
        run_ranks(2, body, env={"CLOSERANKS_ENCRYPT": "1"})
