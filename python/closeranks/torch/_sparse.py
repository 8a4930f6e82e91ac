"""all_reduce of sparse tensors, which DDP needs for sparse embeddings."""

import functools
import math
from collections.abc import Sequence
from datetime import timedelta

import numpy as np
import torch

from closeranks._errors import Mismatch
from closeranks._native import Collective, Communicator, run_flat

# No call of the program has this dtype, so none can pair with the first call here.
_SHAPE = np.dtype([("shape of a sparse tensor", np.int64)])


def all_reduce_sparse(
    communicator: Communicator,
    tensor: torch.Tensor,
    op: str,
    factor: float | None,
    timeout: timedelta | None = None,
    others: Sequence[torch.Tensor] = (),
) -> None:
    """Reduce densely over the union of the ranks' indices, which gives a dense call's bits.

    This rank's `others` are added first, and get the result too.
    """
    own, tensors = tensor, (tensor, *others)
    # A hash of integers is the same in every process.
    shape = np.array([hash((*own.shape, own.sparse_dim()))], _SHAPE)
    gathered = np.empty(communicator.size, _SHAPE)
    run_flat(communicator, Collective.all_gather, shape, gathered, False, timeout=timeout)
    shapes = gathered.tolist()
    if unlike := [rank for rank, shape in enumerate(shapes) if shape != shapes[communicator.rank]]:
        raise Mismatch(
            f"all_reduce: the ranks disagree on shape: rank {communicator.rank} passed a sparse "
            f"tensor of {tuple(own.shape)}, and ranks {unlike} another"
        )

    # The calls before this one have ended only now.
    own = functools.reduce(torch.add, (each.detach() for each in tensors)).coalesce()
    counts = communicator.all_gather(torch.tensor([own._nnz()])).tolist()
    sparse_shape = own.shape[: own.sparse_dim()]
    steps = [math.prod(sparse_shape[dim + 1 :]) for dim in range(len(sparse_shape))]
    positions = (own.indices() * torch.tensor(steps, dtype=torch.int64)[:, None]).sum(0)
    union = torch.unique(communicator.all_gather(positions, splits=counts))
    values = own.values().new_zeros(len(union), *own.shape[own.sparse_dim() :])
    values[torch.searchsorted(union, positions)] = own.values()
    communicator.all_reduce(values, op, factor=factor, out=values)

    indices = torch.stack(torch.unravel_index(union, sparse_shape))
    result = torch.sparse_coo_tensor(
        indices, values, own.shape, is_coalesced=True, check_invariants=False
    )
    with torch.no_grad():
        for each in tensors:
            each.copy_(result)
