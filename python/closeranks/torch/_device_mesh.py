"""A mesh as torch's DeviceMesh, for DTensor and FSDP."""

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from closeranks._mesh import Mesh


def device_mesh(mesh: Mesh, device_type: str = "cpu", *, expert: bool = False) -> DeviceMesh:
    """Return the dense grid of `mesh`, or the experts', as a DeviceMesh. A collective.

    Its four dims have the names of the axes, slowest first. Its groups are torch's own, on the
    backend of the default group, whose ranks the mesh must have in the same order.
    """
    if not dist.is_initialized():
        raise ValueError("device_mesh: call torch.distributed.init_process_group first")
    everyone = mesh["tp-cp-dp-pp"]
    ranks = everyone.all_gather(np.array([dist.get_rank()])).tolist()
    if ranks != list(range(dist.get_world_size())):
        raise ValueError(
            f"device_mesh: the mesh must have all {dist.get_world_size()} ranks of torch's default "
            f"group in their order, but it has {ranks}"
        )
    names, extents = zip(*reversed(mesh._layout.grid(bool(expert))), strict=True)
    grid = torch.arange(len(ranks), device="cpu").reshape(extents)
    return DeviceMesh(device_type, grid, mesh_dim_names=names)
