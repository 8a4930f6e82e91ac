"""Where experts are, and what becomes of them when ranks go."""

import itertools
import os
import random
import signal

import numpy as np
import pytest

import closeranks as cr
from expert_cases import expected_result, make_case, run_experts
from oracle import assert_same_bits
from ranks import run_joined

ELASTIC = {"CLOSERANKS_ELASTIC": "1"}


def lose(comm, victim):
    comm.barrier()
    if comm.rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(cr.RankFailure):
        comm.barrier()
    return comm.shrink()


def test_the_default_placement_and_its_numbering_are_ascends():
    def body(comm):
        experts = cr.Experts(comm, 12, shared_experts=1, shared_expert_ranks=2)
        assert experts.placement == [[2 + expert // 2] for expert in range(12)] + [[0, 1]]
        assert experts.elastic_numbering(comm.elastic_info(12, 2)) == list(range(12))
        own_id = np.full((1, 1), comm.rank, np.float32)
        comm = lose(comm, 3)
        assert experts.elastic_numbering(comm.elastic_info(12, 2)) == [0, 1, *range(4, 12)]
        with pytest.raises(
            ValueError, match=r"20 routed experts on 5 ranks, but .* holds \[0, 1\]"
        ):
            experts.elastic_numbering(comm.elastic_info(24, 2))
        return experts.dispatch(own_id, np.array([[11]])).rows.ravel().tolist()

    results = run_joined(8, body, env=ELASTIC, may_die=[3])
    assert results[:2] == [[0, 2, 5, 7], [1, 4, 6]]


def test_survivors_use_the_replicas_and_then_restore_them():
    case = make_case(3, 4, experts=8, k=3, tokens=20, hidden=50, plain=True)

    def body(comm):
        x, ids, weights = (each[comm.rank] for each in (case.xs, case.ids, case.weights))
        experts = cr.Experts(comm, 8, replicas=2)
        loaded = []
        for victim in (0, 1):
            before = set(experts.local_experts)
            comm = lose(comm, victim)
            for rebalances in (True, False):
                batch = experts.dispatch(x, ids)
                result = experts.combine(run_experts(batch), batch, weights)
                assert_same_bits(result, expected_result(x, ids, weights))
                if rebalances:
                    loaded.append(experts.rebalance())
            assert set(loaded[-1]) == set(experts.local_experts) - before
            assert all(len(ranks) == 2 for ranks in experts.placement)
        return experts.local_experts

    results = run_joined(4, body, env=ELASTIC, may_die=[0, 2])
    assert results[1::2] == [list(range(8))] * 2


def test_an_expert_with_no_replica_raises_or_is_dropped():
    def body(comm):
        experts = cr.Experts(comm, 3)
        comm = lose(comm, 1)
        x = np.arange(12, dtype=np.float32).reshape(4, 3) + comm.rank
        ids = np.array([[0, 2, -1], [1, 0, 2], [1, -1, -1], [2, 0, -1]])
        weights = np.array([[0.5, 0.25, 9], [0.5, 0.125, 0.375], [1, 9, 9], [1, 2, 9]])
        if comm.rank == 0:
            ids[ids == 1] = -1
        with pytest.raises(cr.Error, match="expert 1, of which no replica is left"):
            experts.dispatch(x, ids)
        with pytest.raises(cr.Error, match="no replica is left"):
            experts.dispatch(x, ids, async_op=True).wait()
        batch = experts.dispatch(x, ids, drop_missing=True)
        result = experts.combine(run_experts(batch), batch, weights)
        if comm.rank == 1:
            ids[ids == 1], weights[1] = -1, [0, 0.25, 0.75]
        assert_same_bits(result, expected_result(x, ids, weights))
        return batch.dropped.tolist()

    assert run_joined(3, body, env=ELASTIC, may_die=[1])[::2] == [[], [1, 2]]


def loads(before, after):
    return sum(len(set(new) - set(old)) for old, new in zip(before, after, strict=True))


def is_even(placement, size):
    held = [sum(rank in ranks for ranks in placement) for rank in range(size)]
    return max(held) - min(held) <= 1


def test_rebalancing_loads_no_more_than_the_best_of_all_placements():
    rng = random.Random(0)
    size, cases = 4, []
    for _ in range(60):
        count, replicas = rng.randint(1, 5), rng.randint(1, 3)
        before = [rng.sample(range(size), rng.randint(0, 3)) for _ in range(count)]
        every = itertools.product(itertools.combinations(range(size), replicas), repeat=count)
        cases.append(
            (before, replicas, min(loads(before, each) for each in every if is_even(each, size)))
        )

    def body(comm):
        for before, replicas, fewest in cases:
            experts = cr.Experts(comm, len(before), replicas=replicas, placement=before)
            experts.rebalance()
            after = experts.placement
            assert is_even(after, size) and {len(ranks) for ranks in after} == {replicas}
            assert loads(before, after) == fewest, (before, after)

    run_joined(size, body)


def test_a_rank_that_holds_nothing_takes_over_a_shared_expert():
    def body(comm):
        # Rank 3 stands for a newcomer, which knows no placement.
        known = [[1], [1], [2], [2], [0], []] if comm.rank < 3 else [[]] * 6
        experts = cr.Experts(comm, 4, shared_experts=2, placement=known)
        return experts.rebalance(), experts.placement

    after = [[1], [1], [2], [2], [0], [3]]
    assert run_joined(4, body) == [([], after)] * 3 + [([5], after)]


def test_rebalancing_keeps_the_replicas_of_a_given_placement():
    def body(comm):
        experts = cr.Experts(comm, 3, placement=[[0, 1], [1, 2], [0, 2]])
        return experts.rebalance(), experts.placement

    assert run_joined(3, body) == [([], [[0, 1], [1, 2], [0, 2]])] * 3
