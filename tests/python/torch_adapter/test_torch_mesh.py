"""The autograd pairs against an unsharded model, and a mesh as a DeviceMesh."""

import functools

import pytest
import torch
import torch._dynamo  # DTensor would import it in every rank, which takes seconds.
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.functional import gelu, layer_norm

import closeranks as cr
from closeranks.torch import device_mesh, parallel
from ranks import run_joined
from torch_jobs import assert_equal, run_job

SHAPES = {"x": (6, 2, 9), "gain": (9,), "up": (9, 12), "down": (12, 9), "head": (9, 15)}


def leaves():
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()
        for name, shape in SHAPES.items()
    }


def unsharded(x, gain, up, down, head):
    return (x + gelu(layer_norm(x, [9], gain) @ up) @ down) @ head


def tensor_parallel(group, x, gain, up, down, head):
    hidden = gelu(parallel.copy(layer_norm(x, [9], gain), group) @ up)
    x = x + parallel.reduce(hidden @ down, group)
    return parallel.gather(parallel.copy(x, group) @ head, group)


def sequence_parallel(group, x, gain, up, down, head):
    x = parallel.scatter(x, group, dim=0)
    hidden = gelu(parallel.all_gather(layer_norm(x, [9], parallel.copy(gain, group)), group) @ up)
    x = x + parallel.reduce_scatter(hidden @ down, group)
    return parallel.gather(parallel.all_gather(x, group) @ head, group)


def derivatives(output, inputs):
    """The gradients of a loss, and those of a penalty on the first input's gradient."""
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return first, torch.autograd.grad(first[0].square().sum(), inputs)


@pytest.mark.parametrize("sharded", [tensor_parallel, sequence_parallel])
def test_pairs_give_the_unsharded_models_gradients(sharded):
    def body(comm):
        def own(name, tensor):
            dim = {"up": 1, "down": 0, "head": 1}.get(name)
            return tensor if dim is None else tensor.chunk(comm.size, dim)[comm.rank]

        whole = leaves()
        shards = {name: own(name, leaf).detach().requires_grad_() for name, leaf in whole.items()}
        expected, actual = unsharded(**whole), sharded(comm, **shards)
        torch.testing.assert_close(actual, expected)
        for found, wanted in zip(
            derivatives(actual, list(shards.values())),
            derivatives(expected, list(whole.values())),
            strict=True,
        ):
            torch.testing.assert_close(list(found), list(map(own, whole, wanted)))

    run_joined(3, body)


@pytest.mark.filterwarnings("ignore:no group was given")
def test_pairs_use_the_current_mesh_and_change_no_input():
    def body(comm):
        cr.Mesh(comm, tp=2, etp=1)
        x = torch.full((2, 4), comm.rank + 1, dtype=torch.bfloat16, requires_grad=True)
        assert parallel.reduce(x).unique().tolist() == [3]
        assert parallel.reduce(x, expert=True).unique().tolist() == [comm.rank + 1]
        gradient = x.detach().clone()
        parallel.copy(x).backward(gradient)
        assert x.grad.unique().tolist() == [3]
        assert x.unique().tolist() == gradient.unique().tolist() == [comm.rank + 1]

        x.grad = None
        parallel.all_gather(x, dim=-1).sum().backward()  # This gradient has strides of 0.
        assert x.grad.unique().tolist() == [2]
        scalar = torch.tensor(1.0, requires_grad=True)
        parallel.gather(scalar).backward(torch.tensor([5.0, 7.0]))
        assert scalar.grad.item() == [5, 7][comm.rank]
        for cut in (parallel.scatter, parallel.reduce_scatter):
            with pytest.raises(ValueError, match="3"):
                cut(torch.ones(3))

    run_joined(2, body)


def test_pairs_send_both_ways_in_the_wire_format():
    def body(comm):
        def own(seed, rows):
            return torch.randn(rows, 256, generator=torch.Generator().manual_seed(seed + comm.rank))

        def total(x):
            return comm.all_reduce(x, wire="e5m2")

        def join(x):
            return comm.all_gather(x, wire="e5m2")

        def sum_and_cut(x):
            return comm.reduce_scatter(x, wire="e5m2")

        def cut(x):
            return x.chunk(2)[comm.rank]

        pairs = {
            parallel.copy: (torch.clone, total),
            parallel.reduce: (total, torch.clone),
            functools.partial(parallel.scatter, dim=0): (cut, join),
            functools.partial(parallel.gather, dim=0): (join, cut),
            parallel.all_gather: (join, sum_and_cut),
            parallel.reduce_scatter: (sum_and_cut, join),
        }
        assert not torch.equal(join(own(0, 4)), comm.all_gather(own(0, 4)))
        for call, (forward, backward) in pairs.items():
            x = own(0, 4).requires_grad_()
            y = call(x, comm, wire="e5m2")
            y.backward(gradient := own(2, len(y)))
            assert torch.equal(y, forward(x.detach()))
            assert torch.equal(x.grad, backward(gradient))
            with pytest.raises(ValueError, match="e9m9"):
                call(x, comm, wire="e9m9")

    run_joined(2, body)


def test_a_backward_call_pairs_only_with_its_own_kind():
    def body(comm):
        a, b = (torch.tensor([1.0, 2.0], requires_grad=True) for _ in range(2))
        first = comm.rank == 0
        with pytest.raises(cr.Mismatch, match=r"rank 0 made the backward call .* a plain call"):
            (parallel.copy(a if first else a.detach(), comm) + b).sum().backward()
            comm.all_reduce(b.grad)
        with pytest.raises(cr.Mismatch, match=r"rank 0 made the backward .* 1 made the backward"):
            [parallel.copy(x, comm) for x in (a, b)][comm.rank].sum().backward()

        if first:
            parallel.scatter(a, comm)
        a.grad = None
        total = parallel.reduce(a * (comm.rank + 1), comm)
        (parallel.copy(total, comm) * torch.tensor([1.0, 5.0])).sum().backward()
        assert a.grad.tolist() == [2 * (comm.rank + 1), 10 * (comm.rank + 1)]

    run_joined(2, body)


@pytest.mark.parametrize("backend", ["closeranks", "gloo"])
def test_device_mesh_has_the_same_groups(backend):
    def body(rank):
        comm = cr.init()
        mesh = cr.Mesh(comm, tp=2, ep=4, etp=1, order="dp-ep-tp")
        dense, experts = device_mesh(mesh), device_mesh(mesh, expert=True)
        assert dense.mesh_dim_names == ("pp", "cp", "tp", "dp")
        assert sorted(experts.mesh_dim_names) == ["edp", "ep", "etp", "pp"]
        for converted in (dense, experts):
            for axis in converted.mesh_dim_names:
                group = converted.get_group(axis)
                assert dist.get_backend(group) == backend
                assert dist.get_process_group_ranks(group) == mesh[axis].members
                assert converted.get_local_rank(axis) == mesh[axis].rank

        whole = torch.arange(8.0).reshape(4, 2)
        spread = distribute_tensor(whole, dense["tp", "dp"], [Shard(0), Replicate()])
        assert_equal(mesh["tp"].all_gather(spread.to_local()), whole)
        assert_equal(spread.full_tensor(), whole)

        for other in (comm.split(rank // 2), comm.split(0, key=-rank)):
            with pytest.raises(ValueError, match="all 4 ranks of torch's default group"):
                device_mesh(cr.Mesh(other))
        comm.barrier()

    run_job(4, body, backend=backend)


def test_device_mesh_needs_torchs_default_group():
    def body(comm):
        with pytest.raises(ValueError, match="init_process_group"):
            device_mesh(cr.Mesh(comm))

    run_joined(1, body)
