"""When the experts' calls read their arguments, and what they do with memory."""

import contextlib
import resource
from pathlib import Path

import numpy as np
import pytest

import closeranks as cr
from clusters import layout
from ranks import run_joined

MIB = 2**20


def bytes_of(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@contextlib.contextmanager
def short_of_memory(applies):
    before = resource.getrlimit(resource.RLIMIT_AS)
    if applies:
        resource.setrlimit(resource.RLIMIT_AS, (bytes_of("VmSize") + 16 * MIB, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def placed(hosts):
    return contextlib.nullcontext() if len(set(hosts)) == 1 else layout(hosts)


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_ids_masks_and_weights_are_read_in_their_turn(hosts):
    def body(comm):
        def after_filling(call, *arguments):
            """Rank 1 fills them only once rank 0 has started its call."""
            outs = [np.zeros_like(values) for values in arguments]
            if comm.rank == 1:
                comm.recv(np.empty(1), 0)
            for values, out in zip(arguments, outs, strict=True):
                comm.broadcast(values, 1, out=out, async_op=True)
            work = call(*outs)
            if comm.rank == 0:
                comm.send(np.ones(1), 1)
            return work.wait()

        experts = cr.Experts(comm, 4)
        x = np.array([[1], [2], [3]], np.float32) + 10 * comm.rank
        batch = after_filling(
            lambda ids, mask: experts.dispatch(x, ids, mask=mask, async_op=True),
            np.array([[3], [1], [2]]),
            np.array([True, True, False]),
        )
        assert batch.load.tolist() == [0, comm.size, 0, comm.size]
        result = after_filling(
            lambda weights: experts.combine(batch.rows, batch, weights, async_op=True),
            np.array([[2.0], [4.0], [8.0]]),
        )
        assert result.tolist() == (x * [[2], [4], [0]]).tolist()

        def bad_on_rank_0(ids):
            x = np.ones(ids.shape, np.float32)
            return experts.dispatch(x, ids % 4 if comm.rank else ids, async_op=True)

        # The ranks check on each other before they swap a long table.
        for tokens in (3, 40_000):
            ids = np.zeros((tokens, 1), np.int64)
            ids[2] = 4
            with pytest.raises(cr.Mismatch if comm.rank else ValueError, match=r"\[2, 0\] is 4"):
                after_filling(bad_on_rank_0, ids)
        # With no call before it, a bad id is found at once.
        with pytest.raises(cr.Mismatch if comm.rank else ValueError):
            bad_on_rank_0(ids).wait() if comm.rank else bad_on_rank_0(ids)
        assert bad_on_rank_0(ids % 4).wait().load[0] == comm.size * len(ids)

    with placed(hosts):
        run_joined(len(hosts), body)


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_a_rank_that_runs_out_of_memory_fails_the_call_and_nothing_else(hosts):
    def body(comm):
        def fails_for_rank_1(name, call):
            with (
                pytest.raises(cr.Error, match=f"^{name}: rank 1 ran out of memory") as raised,
                short_of_memory(comm.rank == 1),
            ):
                call()
            assert raised.value.members == [1]
            return type(raised.value)

        def rows(count, hidden):
            return np.broadcast_to(np.arange(hidden, dtype=np.float32), (count, hidden))

        def ids(count, expert):
            return np.broadcast_to(np.int32(expert), (count, 1))

        # Each needs more than the 64 MiB that malloc may have reserved already.
        experts = cr.Experts(comm, comm.size)
        many, sends = 20_000_000, comm.rank == 0
        x, to_rank_1 = rows(1100 * sends, 16384), ids(1100 * sends, 1)
        own = many * (comm.rank == 1)
        idle = experts.dispatch(rows(2000, 1), ids(2000, -1))
        crowd = cr.Experts(comm, 2**20)
        kinds = [
            fails_for_rank_1("dispatch", lambda: experts.dispatch(x, to_rank_1)),
            fails_for_rank_1("dispatch", lambda: experts.dispatch(rows(own, 1), ids(own, 0))),
            fails_for_rank_1(
                "combine",
                lambda: experts.combine(rows(0, 16384), idle, rows(2000, 1), async_op=True).wait(),
            ),
            fails_for_rank_1("rebalance", crowd.rebalance),
        ]
        batch = experts.dispatch(x, to_rank_1)
        assert len(batch.rows) == 1100 * (comm.rank == 1) and (batch.rows == rows(1, 16384)).all()
        assert crowd.dispatch(rows(1, 1), ids(1, 5)).load[5] == comm.size
        assert comm.shrink().size == comm.size
        return kinds

    with placed(hosts):
        results = run_joined(len(hosts), body, env={"CLOSERANKS_ELASTIC": "1"})
    assert all(kinds == results[0] for kinds in results)


def test_spare_rows_are_capped_and_go_with_the_communicator():
    def body(comm):
        def batch_of(mib):
            x = np.broadcast_to(np.float32(1), (mib, MIB // 4))
            batch = experts.dispatch(x, np.full((mib, 1), 0))
            return batch, batch.rows.ctypes.data

        def mapped(address):
            maps = Path("/proc/self/maps").read_text().splitlines()
            ranges = ([int(end, 16) for end in line.split()[0].split("-")] for line in maps)
            return any(low <= address < high for low, high in ranges)

        # malloc maps each of these by itself.
        experts = cr.Experts(comm, 1)
        batches, addresses = zip(*[batch_of(mib) for mib in (80, 80, 80)], strict=True)
        del batches
        assert sum(map(mapped, addresses)) == 2
        last, address = batch_of(70)
        assert address in addresses
        comm.close()
        assert [mapped(each) for each in addresses] == [each == address for each in addresses]
        del last
        assert not mapped(address)

    run_joined(1, body)


def test_a_few_tokens_among_many_experts():
    def body(comm):
        count = 30_000
        experts = cr.Experts(comm, count, replicas=2)
        ids = np.array([[count - 1, 7], [7, 12_345], [7, -1]])
        x = np.array([[1], [2], [3]], np.float32) + 10 * comm.rank
        batch = experts.dispatch(x, ids)
        chosen = [7, 12_345, count - 1]
        assert batch.load.nonzero()[0].tolist() == batch.counts.nonzero()[0].tolist() == chosen
        assert batch.load[chosen].tolist() == (2 * batch.counts[chosen]).tolist() == [6, 2, 2]
        return batch.rows.ravel().tolist()

    assert run_joined(2, body) == [[1, 3, 12, 2, 1], [2, 11, 13, 12, 11]]


def test_many_experts_are_rebalanced_with_the_fewest_loads():
    def body(comm):
        count = 40_000
        before = [[0], [0, 1], [1, 2], []] * (count // 4)
        experts = cr.Experts(comm, count, replicas=2, placement=before)
        loaded = experts.rebalance()
        assert all(len(ranks) == 2 for ranks in experts.placement)
        return len(experts.local_experts), len(loaded)

    # No rank holds more than its share, so only the copies that are lacking must be loaded.
    assert run_joined(4, body) == [(20_000, 0), (20_000, 0), (20_000, 10_000), (20_000, 20_000)]
