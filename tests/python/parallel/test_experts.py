"""dispatch and combine against a plain single-process reference, bit for bit."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import closeranks as cr
from clusters import layout
from expert_cases import expected_result, make_case, run_experts
from oracle import assert_same_bits
from ranks import run_joined


def expected_rows(case, placement, rank):
    """Replicas take turns, starting with that of the source's number."""
    by_expert = []
    for expert in (each for each, ranks in enumerate(placement) if rank in ranks):
        rows = []
        for source, x in enumerate(case.xs):
            tokens, _ = np.nonzero(case.active_ids(source) == expert)
            turns = source + np.arange(len(tokens)) * (expert < case.experts)
            rows.append(x[tokens[np.take(placement[expert], turns, mode="wrap") == rank]])
        by_expert.append(np.concatenate(rows))
    return by_expert


def check(comm, cases):
    """Two batches are in flight at a time."""
    me = comm.rank
    for pair in zip(cases[::2], cases[1::2], strict=True):
        layers = [cr.Experts(comm, case.experts, **case.options) for case in pair]
        dispatches = [
            layer.dispatch(case.xs[me], case.ids[me], mask=case.masks[me], async_op=True)
            for layer, case in zip(layers, pair, strict=True)
        ]
        combines = []
        for layer, case, work in zip(layers, pair, dispatches, strict=True):
            batch = work.wait()
            rows = expected_rows(case, layer.placement, me)
            assert batch.counts.tolist() == [len(each) for each in rows]
            assert_same_bits(batch.rows, np.concatenate([case.xs[me][:0], *rows]))
            everyone = np.concatenate([case.active_ids(rank).ravel() for rank in range(comm.size)])
            assert batch.load.tolist() == [
                (everyone == e).sum() for e in range(len(layer.placement))
            ]
            outputs = np.asfortranarray(run_experts(batch)) if me % 3 == 1 else run_experts(batch)
            combines.append(layer.combine(outputs, batch, case.weights[me], async_op=True))
        for case, work in zip(pair, combines, strict=True):
            expected = expected_result(case.xs[me], case.active_ids(me), case.weights[me])
            assert_same_bits(work.wait(), expected)


def placed(hosts, transport="auto"):
    alone = len(set(hosts)) == 1 and transport == "auto"
    return contextlib.nullcontext() if alone else layout(hosts, transport)


@pytest.mark.parametrize(
    ("hosts", "transport"),
    [
        *[(hosts, "auto") for hosts in ["a", "aa", "aaaaa", "aabb", "abaac"]],
        ("aaa", "tcp"),
        ("aab", "shm+ucx"),
    ],
)
def test_rows_and_sums_match_the_reference(hosts, transport):
    cases = [make_case(100 * len(hosts) + seed, len(hosts)) for seed in range(16)]
    with placed(hosts, transport):
        run_joined(len(hosts), lambda comm: check(comm, cases))


@pytest.mark.parametrize("isa", cr._native.supported_isas())
def test_eight_ranks_of_four_experts_at_hidden_7168(isa):
    cases = [
        make_case(seed, 8, experts=32, k=7, tokens=8, hidden=7168, plain=True) for seed in (1, 2)
    ]
    run_joined(8, lambda comm: check(comm, cases), env={"CLOSERANKS_ISA": isa})


def test_a_token_crosses_to_another_host_once():
    def sent_bytes():
        with open("/sys/class/net/eth0/statistics/tx_bytes") as counter:
            return int(counter.read())

    def body(comm):
        tokens = 64 if comm.rank == 0 else 0
        x = np.random.default_rng(0).random((tokens, 4096), np.float32)
        before = sent_bytes()
        batch = cr.Experts(comm, 8).dispatch(x, np.tile(np.arange(2, 8), (tokens, 1)))
        comm.barrier()
        return (sent_bytes() - before) / (64 * 4096 * 4), len(batch.rows)

    with layout("abbb"):
        results = run_joined(4, body)
    assert 1 <= results[0][0] < 1.2 and [rows for _, rows in results] == [0, 128, 128, 128]


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_8_bit_rows_do_not_depend_on_the_placement(hosts):
    case = make_case(5, 3, experts=6, k=3, tokens=40, hidden=300, plain=True)

    def body(comm):
        alone = comm.split(comm.rank)

        def on_wire(rows):
            return np.stack([alone.all_gather(row, wire="hif8") for row in rows])

        x, ids, weights = (each[comm.rank] for each in (case.xs, case.ids, case.weights))
        for placement in (None, [[2]] * 6):
            experts = cr.Experts(comm, 6, placement=placement)
            batch = experts.dispatch(x, ids, wire="hif8")
            result = experts.combine(run_experts(batch), batch, weights, wire="hif8")
            assert_same_bits(result, expected_result(x, ids, weights, on_wire))

        decoded = experts.dispatch(x.astype(np.float32), ids, wire="e4m3")
        kept = experts.dispatch(x.astype(np.float32), ids, wire="e4m3", keep_quantized=True)
        assert decoded.scales is None and kept.scales.shape == (len(kept.rows), 3)
        values = kept.rows.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        assert np.array_equal(values * kept.scales.repeat(128, 1)[:, :300], decoded.rows)
        signed = experts.dispatch(-np.ones_like(x), ids, wire="int8", keep_quantized=True)
        assert signed.rows.dtype == np.int8 and (signed.rows == -127).all()

    with placed(hosts):
        run_joined(3, body)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_mistakes_are_named_and_hang_nobody(transport):
    def body(comm):
        experts, other = cr.Experts(comm, 4), cr.Experts(comm, 4)
        x, ids, weights = np.ones((3, 8), np.float32), np.array([[0, 3]] * 3), np.ones((3, 2))
        stale = experts.dispatch(x, ids)
        experts.rebalance()
        first, second = experts.dispatch(x, ids), experts.dispatch(x, ids)
        foreign = other.dispatch(x, ids)
        good = {
            "dispatch": {"x": x, "expert_ids": ids},
            "combine": {"outputs": first.rows, "batch": first, "weights": weights},
        }
        for call, wrong, error, message in [
            ("dispatch", {"expert_ids": ids + 1}, ValueError, r"expert_ids\[0, 1\] is 4, but must"),
            ("dispatch", {"expert_ids": ids * 1.0}, TypeError, "must be int32 or int64"),
            ("dispatch", {"x": x[:2]}, ValueError, "x has 2 tokens, but expert_ids has 3"),
            ("dispatch", {"x": x[0]}, ValueError, r"shape \(tokens, hidden\), not \(8,\)"),
            ("dispatch", {"x": x.astype(float)}, TypeError, "not float64"),
            ("dispatch", {"mask": np.ones(2, bool)}, ValueError, "mask must have the shape"),
            ("dispatch", {"keep_quantized": True}, ValueError, "only with a wire format"),
            ("dispatch", {"x": x[:, :4]}, cr.Mismatch, "hidden size: rank 0 passed 8; rank 1"),
            ("dispatch", {"expert_ids": ids[:, :1]}, cr.Mismatch, "top-k"),
            (
                "combine",
                {"outputs": first.rows[1:]},
                ValueError,
                r"which is \(6, 8\), not \(5, 8\)",
            ),
            ("combine", {"weights": weights[:, :1]}, ValueError, "weights must have the shape"),
            ("dispatch", {"active": None}, TypeError, "cannot be called with"),
            ("combine", {"batch": None}, TypeError, "batch must be what dispatch returned"),
            ("combine", {"batch": stale}, ValueError, "stale"),
            ("combine", {"batch": foreign}, ValueError, "another Experts object"),
            ("combine", {"batch": second}, cr.Mismatch, "disagree on batch"),
        ]:
            with pytest.raises(error if comm.rank else cr.Mismatch, match=message):
                getattr(experts, call)(**good[call] | (wrong if comm.rank else {}))
        combine = cr._native.combine_as_weighted if comm.rank else cr.Experts.combine
        with pytest.raises(cr.Mismatch, match=r"rank 1 passed \S+ in a backward pass"):
            combine(experts, first.rows, first, weights)
        with pytest.raises(cr.Mismatch, match="disagree on placement"):
            cr.Experts(comm, 4, placement=[[comm.rank]] * 4).dispatch(x, ids)
        with pytest.raises(cr.Mismatch, match="rank 1 has another num_experts, replicas"):
            cr.Experts(comm, 4, replicas=1 + comm.rank).rebalance()
        with pytest.raises(cr.Mismatch, match="a newcomer must start from one in which no expert"):
            cr.Experts(comm, 4, placement=[[comm.rank]] * 4).rebalance()
        for options, message in [
            ({"replicas": 3}, "3 replicas need as many ranks"),
            ({"shared_expert_ranks": 1}, "1 shared ranks do not divide among 0"),
            ({"placement": [[0]] * 3}, "lists 3 experts, not 4"),
            ({"placement": [[0, 0]] * 4}, "expert 0 twice"),
            ({"placement": [[2]] * 4}, "a rank of expert 0"),
        ]:
            with pytest.raises(ValueError, match=message):
                cr.Experts(comm, 4, **options)
        assert np.array_equal(experts.combine(**good["combine"]), 2 * x)

    run_joined(2, body, env={"CLOSERANKS_TRANSPORT": transport})
