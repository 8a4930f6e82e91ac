"""Links outlast the faults of a network, and say what went wrong when they cannot."""

import contextlib
import errno
import os
import threading
import time

import numpy as np
import pytest

import closeranks as cr
from clusters import layout, new_cluster
from launching import wait_until
from network_faults import DROP, RESET, firewall, reset_connections
from ranks import FORK, placed_on, run_joined


def ramp(rank, count):
    return np.arange(count, dtype=np.int64) * 3 + rank


def test_resets_in_the_middle_of_calls_change_no_bit():
    def keep_resetting():
        for _ in range(12):
            reset_connections(hosts[0], hosts[2:3])
            time.sleep(0.01)

    def body(comm):
        resets = threading.Thread(target=keep_resetting)
        if comm.rank == 0:
            resets.start()
        count, partner = 600_000, comm.rank ^ 2
        while comm.all_reduce(np.array([int(resets.is_alive())])):
            assert (comm.all_reduce(ramp(comm.rank, count)) == 4 * ramp(0, count) + 6).all()
            got = np.empty(count, np.int64)
            sending = comm.send(ramp(comm.rank, count), partner, async_op=True)
            comm.recv(got, partner)
            sending.wait()
            assert (got == ramp(partner, count)).all()

    with layout("aabb") as hosts:
        run_joined(4, body, patience=20)


def test_a_rank_that_exits_during_an_outage_still_delivers_its_last_message():
    def body(comm):
        if comm.rank == 0:
            blocked.wait()
            comm.send(ramp(7, 10), 1)
            sent.set()
            comm.close()
            return
        with firewall(hosts[1], hosts[:1]):
            blocked.set()
            sent.wait()
            reset_connections(hosts[1], hosts[:1])
            time.sleep(0.3)
        got = np.empty(10, np.int64)
        comm.recv(got, 0)
        assert (got == ramp(7, 10)).all()

    blocked, sent = FORK.Event(), FORK.Event()
    with layout("ab") as hosts:
        run_joined(2, body, patience=20)


def test_a_link_that_stays_down_is_no_death_and_the_error_quotes_errno():
    def body(comm):
        with contextlib.ExitStack() as fault:
            comm.barrier()
            if comm.rank == 1:
                fault.enter_context(firewall(hosts[1], hosts[:1], RESET))
            blocked.wait()
            with pytest.raises(cr.RankFailure) as caught:
                while True:
                    comm.barrier()
            blocked.wait()
        return str(caught.value)

    blocked = FORK.Barrier(2)
    with layout("ab") as hosts:
        errors = run_joined(2, body, env={"CLOSERANKS_HEARTBEAT": "1"}, timeout=30)
    assert not any("died" in error for error in errors), errors
    assert "the link to rank 1 is down" in errors[0]
    assert f"Connection reset by peer, errno {errno.ECONNRESET}" in errors[0]
    assert f"Connection refused, errno {errno.ECONNREFUSED}" in errors[0]


@pytest.mark.parametrize("verdict", [RESET, DROP], ids=["rejects", "drops"])
def test_a_rank_that_cannot_be_dialled_is_asked_to_dial(verdict):
    def body(comm):
        # The receiver has no reason of its own to dial until the send has ended.
        if comm.rank == 1:
            comm.send(ramp(1, 10), 3)
            sent.set()
        if comm.rank == 3:
            assert sent.wait(20)
            got = np.empty(10, np.int64)
            comm.recv(got, 1)
            assert (got == ramp(1, 10)).all()
        assert (np.arange(4) == comm.all_to_all(np.full((4, 50_000), comm.rank)).T).all()

    sent = FORK.Event()
    with layout("aabb") as hosts, firewall(hosts[2], hosts[:1], verdict, only_dials=True):
        run_joined(4, body, patience=20)


def test_data_that_keeps_moving_is_a_sign_of_life():
    def body(comm):
        x = ramp(comm.rank, 150_000)
        comm.broadcast(x)
        if comm.rank == 0:
            hosts[0].run("tc qdisc add dev eth0 root tbf rate 4mbit burst 8k latency 50ms")
        start = time.monotonic()
        assert (comm.broadcast(ramp(comm.rank, 150_000)) == ramp(0, 150_000)).all()
        return time.monotonic() - start

    with layout("ab") as hosts:
        assert min(run_joined(2, body, env={"CLOSERANKS_HEARTBEAT": "1"})) > 1.5


def test_many_dead_ends_do_not_use_up_the_heartbeat(tmp_path):
    with new_cluster() as cluster:
        for number in (1, 2):
            host = cluster.add_host()
            cluster.plug(
                host, "a0", f"island{number}", *(f"10.1.{n}.{number}/24" for n in range(30))
            )
            cluster.plug_eth0(host)
        # Neither the store nor a subnet tells which address works.
        with placed_on(cluster.hosts, CLOSERANKS_STORE=tmp_path.as_uri(), CLOSERANKS_HEARTBEAT="5"):
            assert run_joined(2, lambda comm: comm.all_reduce(np.ones(1)).item()) == [2, 2]


def keeps_two_connections_alive(host):
    sockets = host.run("ss -Htno state established").splitlines()
    return len(sockets) == 2 and all("keepalive" in line for line in sockets)


def test_both_connections_of_an_idle_link_are_kept_alive(tmp_path):
    def body(comm):
        comm.barrier()
        wait_until(lambda: keeps_two_connections_alive(hosts[comm.rank]), limit=10)
        comm.barrier()

    with layout("ab") as hosts:
        run_joined(2, body, env={"CLOSERANKS_STORE": tmp_path.as_uri()})


def test_a_death_is_known_without_heartbeats_after_the_link_has_resumed():
    def body(comm):
        if comm.rank == 0:
            reset_connections(hosts[0], hosts[1:])
        comm.barrier()
        comm.barrier()
        if comm.rank == 1:
            # Data may flow again before the liveness connection is back.
            wait_until(lambda: all(map(keeps_two_connections_alive, hosts)))
            os._exit(0)
        with pytest.raises(cr.RankFailure, match="rank 1 died"):
            comm.barrier()

    with layout("ab") as hosts:
        run_joined(2, body, env={"CLOSERANKS_HEARTBEAT": "1000"}, may_die=[1], timeout=20)
