"""The helpers that cut, join and reshape sharded tensors."""

import warnings

import numpy as np
import pytest
import torch

import closeranks as cr
from closeranks.sharding import fold, gather_flat, group_name, split_flat, tensor_parallel_group
from ranks import run_joined, run_ranks

KINDS = pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])


def numbers(kind, *shape):
    return kind(np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape))


@KINDS
def test_split_and_gather(kind):
    def body(comm):
        x = numbers(kind, 2, 3, 2)
        own = list(range(4 * comm.rank, 4 * comm.rank + 4))
        view, copy = split_flat(x, comm), split_flat(x, comm, copy=True)
        assert type(view) is type(copy) is type(x)
        assert view.tolist() == copy.tolist() == own
        x += 100
        assert view.tolist() == [value + 100 for value in own]
        assert gather_flat(copy, comm).tolist() == list(range(12))
        assert gather_flat(copy.reshape(2, 2), comm).tolist() == list(range(12))

        turned = numbers(kind, 2, 3).T
        with pytest.raises(ValueError, match="pass copy=True"):
            split_flat(turned, comm)
        assert gather_flat(split_flat(turned, comm, copy=True), comm).tolist() == [0, 3, 1, 4, 2, 5]
        assert gather_flat(split_flat(numbers(kind, 0, 5), comm), comm).shape == (0,)

        with pytest.raises(ValueError, match=r"14 = 3 \* 4 \+ 2"):
            split_flat(numbers(kind, 7, 2), comm, copy=True)
        with pytest.raises(cr.Mismatch):
            gather_flat(numbers(kind, 1 + comm.rank), comm)
        with pytest.raises(TypeError, match="not list"):
            split_flat([1, 2, 3], comm)
        with pytest.raises(TypeError, match="must be a Communicator"):
            split_flat(x, "tp")

    run_joined(3, body)


@KINDS
def test_fold(kind):
    x = numbers(kind, 2, 3, 4, 5)
    shapes = [(120,), (24, 5), (6, 4, 5), (2, 3, 4, 5), (1, 2, 3, 4, 5)]
    views = [fold(x, ndim) for ndim in range(1, 6)]
    x += 1
    assert [view.shape for view in views] == shapes
    assert all(view.reshape(-1).tolist() == list(range(1, 121)) for view in views)
    assert fold(numbers(kind, 2, 3, 0)).shape == (6, 0)
    assert fold(numbers(kind)).shape == (1, 1)
    assert fold(x[..., 1:3]).tolist() == [[5 * row + 2, 5 * row + 3] for row in range(24)]
    with pytest.raises(ValueError, match=r"no view as \(16, 5\)"):
        fold(x[:, :2])
    with pytest.raises(ValueError, match="ndim must be from 1"):
        fold(x, 0)


def test_the_default_group_is_the_current_meshs_and_rank_0_warns_once():
    def body(rank):
        x = np.arange(8)
        assert tensor_parallel_group() is tensor_parallel_group(expert=True) is None
        comm = cr.init()
        with pytest.raises(ValueError, match="no current"):
            split_flat(x)
        earlier = cr.Mesh(comm)
        mesh = cr.Mesh(comm, tp=2, etp=4)
        earlier.close()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert tensor_parallel_group(comm) is comm
            assert not caught
            assert split_flat(x).tolist() == x.reshape(2, 4)[rank % 2].tolist()
            assert split_flat(x, expert=True).tolist() == [2 * rank, 2 * rank + 1]
            assert gather_flat(x[rank:][:1]).tolist() == x.reshape(4, 2)[rank // 2].tolist()
            assert gather_flat(x[rank:][:1], expert=True).tolist() == [0, 1, 2, 3]
            assert tensor_parallel_group() is mesh["tp"]
            assert group_name(expert=True) == group_name(mesh["etp"]) != group_name()
        return [warning.filename for warning in caught]

    assert run_ranks(4, body) == [[__file__], [], [], []]


def test_communicators_of_the_same_ranks_have_different_names():
    def body(comm):
        groups = [comm, cr.init(), comm.split(0), comm.split(0)]
        names = [group_name(group) for group in groups]
        groups.append(comm.shrink())
        assert group_name(comm) == names[0]
        return [*names, group_name(groups[-1])]

    first, second = run_joined(2, body)
    assert first == second
    assert len({*first, *run_joined(1, body)[0]}) == 10
