"""all_reduce of sparse tensors, which DDP needs for sparse embeddings."""

import math

import torch

from closeranks._errors import Mismatch
from closeranks._native import Communicator


def all_reduce_sparse(
    communicator: Communicator, tensor: torch.Tensor, op: str, factor: float | None
) -> None:
    """Reduce densely over the union of the ranks' indices, which gives a dense call's bits."""
    own = tensor.detach().coalesce()
    sparse_shape = own.shape[: own.sparse_dim()]
    # A hash of integers is the same in every process.
    facts = torch.tensor([[own._nnz(), hash((*own.shape, own.sparse_dim()))]])
    counts, shapes = communicator.all_gather(facts).T.tolist()
    if others := [rank for rank, shape in enumerate(shapes) if shape != shapes[communicator.rank]]:
        raise Mismatch(
            f"all_reduce: the ranks disagree on shape: rank {communicator.rank} passed a sparse "
            f"tensor of {tuple(own.shape)}, and ranks {others} another"
        )

    steps = [math.prod(sparse_shape[dim + 1 :]) for dim in range(len(sparse_shape))]
    positions = (own.indices() * torch.tensor(steps, dtype=torch.int64)[:, None]).sum(0)
    union = torch.unique(communicator.all_gather(positions, splits=counts))
    values = own.values().new_zeros(len(union), *own.shape[own.sparse_dim() :])
    values[torch.searchsorted(union, positions)] = own.values()
    communicator.all_reduce(values, op, factor=factor, out=values)

    indices = torch.stack(torch.unravel_index(union, sparse_shape))
    with torch.no_grad():
        tensor.copy_(
            torch.sparse_coo_tensor(
                indices, values, own.shape, is_coalesced=True, check_invariants=False
            )
        )
