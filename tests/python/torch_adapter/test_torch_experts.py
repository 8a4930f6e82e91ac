"""Dispatch and combine on torch tensors, and their gradients, against dense code in one process."""

import ctypes
import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
import torch._dynamo  # checkpoint needs it, and each forked rank would take seconds to import it.
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import closeranks as cr
from closeranks.torch import moe
from ranks import run_joined

ROUTED, TOP_K, HIDDEN = 5, 3, 10
CASES = {
    "plain": {"placement": [[0], [0], [1], [2], [2]]},
    "replicas": {"placement": [[0, 1], [0, 1, 2], [1], [0, 2], [2]], "mask": (TOP_K,)},
    "shared": {"placement": [[2]] * 5 + [[0], [1]], "mask": ()},
    "dropped": {"placement": [[0], [], [1, 2], [], [2]], "mask": (TOP_K,)},
    "dropped and shared": {"placement": [[], [1], [], [1], [2], [], [0]]},
    "an idle rank": {"placement": [[0]] * 5, "tokens": (7, 0, 3)},
    "no tokens at all": {"placement": [[0], [0], [1], [2], [2]], "tokens": (0, 0, 0)},
    "bfloat16": {"placement": [[0, 1], [], [1], [2], [2], [0]], "dtype": torch.bfloat16},
}


def make_inputs(rank, tokens=(9, 4, 12), mask=None, dtype=torch.float32, **_):
    torch.manual_seed(rank)
    count = tokens[rank]
    return {
        "x": torch.randn(count, HIDDEN).to(dtype).requires_grad_(count > 0),
        "ids": torch.randint(-1, ROUTED, (count, TOP_K)),
        "weights": (torch.rand(count, TOP_K) + 0.1).to(dtype).requires_grad_(count > 0),
        "mask": None if mask is None else torch.rand(count, *mask) < 0.8,
        "probe": torch.randn(count, HIDDEN).to(dtype),
    }


def dense(matrices, placement, x, ids, weights, mask, probe):
    result = torch.zeros(x.shape)
    for token in range(len(x)):
        active = torch.ones(TOP_K, dtype=torch.bool) if mask is None else mask[token].expand(TOP_K)
        chosen = [k for k in range(TOP_K) if ids[token, k] >= 0 and active[k]]
        kept = [k for k in chosen if placement[ids[token, k]]]
        own = weights[token].float()
        terms = [(ids[token, k], own[k] * own[chosen].sum() / own[kept].sum()) for k in kept]
        terms += [(e, 1) for e in range(ROUTED, len(placement)) if chosen and placement[e]]
        for expert, weight in terms:
            result[token] += weight * torch.tanh(x[token].float() @ matrices[expert])
    if result.requires_grad:
        (result * probe).sum().backward()
    return result.to(x.dtype)


def spread(experts, matrices, x, ids, weights, mask, probe):
    batch = moe.dispatch(experts, x, ids, mask=mask, drop_missing=True)
    # Where there are no rows, these outputs have nothing to do with the dispatch.
    outputs = torch.empty(0, HIDDEN)
    if len(batch.rows):
        pieces = zip(batch.local_experts, batch.rows.split(batch.counts.tolist()), strict=True)
        outputs = torch.cat([torch.tanh(rows.float() @ matrices[e]) for e, rows in pieces])
    result = moe.combine(experts, outputs.to(x.dtype), batch, weights)
    (result * probe).sum().backward()
    return result


def gradient(tensor):
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def check_case(comm, case):
    placement = case["placement"]
    torch.manual_seed(99)
    matrices = (torch.randn(len(placement), HIDDEN, HIDDEN) / 4).requires_grad_()
    oracle_matrices = matrices.detach().requires_grad_()
    oracle_inputs = [make_inputs(rank, **case) for rank in range(comm.size)]
    expected = [dense(oracle_matrices, placement, **inputs) for inputs in oracle_inputs]

    experts = cr.Experts(comm, ROUTED, shared_experts=len(placement) - ROUTED, placement=placement)
    inputs = make_inputs(comm.rank, **case)
    tolerance = dict.fromkeys(("atol", "rtol"), 0.04 if "dtype" in case else 1e-5)
    assert_close(spread(experts, matrices, **inputs), expected[comm.rank], **tolerance)
    for name in ("x", "weights"):
        assert_close(gradient(inputs[name]), gradient(oracle_inputs[comm.rank][name]), **tolerance)
    assert_close(comm.all_reduce(gradient(matrices)), gradient(oracle_matrices), **tolerance)


def test_results_and_gradients_match_dense_code():
    def body(comm):
        for name, case in CASES.items():
            try:
                check_case(comm, case)
            except AssertionError as error:
                raise AssertionError(name) from error

    run_joined(3, body)


def test_tensors_come_out_as_they_go_in():
    def body(comm):
        experts = cr.Experts(comm, 2)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for count in (0, 3 * comm.rank):
                x = torch.arange(count * 130.0).reshape(130, count).T.to(dtype)
                ids = torch.zeros(count, 1, dtype=torch.int32)
                batch = experts.dispatch(x, ids, async_op=True).wait()
                assert batch.rows.dtype == dtype
                assert batch.counts.tolist() == [len(batch.rows)]
                result = experts.combine(batch.rows, batch, torch.full((count, 1), 2.0))
                assert_close(result, 2 * x, rtol=0, atol=0)
                coded = experts.dispatch(x, ids, wire="e4m3", keep_quantized=True)
                assert (coded.rows.dtype, coded.rows.shape) == (torch.uint8, batch.rows.shape)
                assert (coded.scales.dtype, coded.scales.size(1)) == (torch.float32, 2)

    run_joined(2, body)


def test_wire_leaves_gradients_exact_and_a_graph_frees_its_rows():
    def body(comm):
        experts = cr.Experts(comm, 2)
        x = torch.randn(4, 128, requires_grad=True)
        batch = moe.dispatch(experts, x, torch.tensor([[0, 1]] * 4), wire="int8")
        result = moe.combine(experts, batch.rows, batch, torch.full((4, 2), 0.3), wire="int8")
        assert 0 < (result - 0.6 * x).abs().max() < 0.05
        result.sum().backward()
        assert_close(x.grad, torch.full_like(x, 0.6))

        gc.disable()
        storage = weakref.ref(batch.rows.untyped_storage())
        del batch, result
        assert storage() is None

    run_joined(2, body)


def test_bad_arguments_raise_on_every_rank():
    def body(comm):
        experts = cr.Experts(comm, 2)
        x, ids, weights = torch.randn(2, 4), torch.tensor([[0], [1]]), torch.ones(2, 1)
        odd = comm.rank == 0
        with pytest.raises(TypeError if odd else cr.Mismatch):
            moe.dispatch(experts, x.numpy() if odd else x, ids)
        batch, plain = moe.dispatch(experts, x, ids), experts.dispatch(x, ids)
        with pytest.raises(TypeError if odd else cr.Mismatch):
            moe.combine(experts, batch.rows, plain if odd else batch, weights)
        result = moe.combine(experts, batch.rows, batch, weights)
        assert_close(result, x)
        comm.shrink()
        with pytest.raises(ValueError, match="stale"):
            result.sum().backward()

    run_joined(2, body)


def test_checkpointing_frees_the_dispatched_rows():
    layers, tokens, hidden, top_k = 12, 256, 1024, 8  # A layer's input is 1 MiB, and its rows 8.

    def resident_mib():
        return (
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
        )

    def body(comm):
        ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed blocks go back at once.
        experts = cr.Experts(comm, top_k)

        def layer(x):
            batch = moe.dispatch(experts, x, torch.arange(top_k).repeat(tokens, 1))
            weights = torch.full((tokens, top_k), 1 / top_k)
            return moe.combine(experts, batch.rows.tanh(), batch, weights)

        y = torch.randn(tokens, hidden, requires_grad=True)
        checkpoint(layer, y, use_reentrant=False).sum().backward()
        before = resident_mib()
        for _ in range(layers):
            y = checkpoint(layer, y, use_reentrant=False)
        return resident_mib() - before

    assert max(run_joined(2, body)) < 4 * layers
