"""The calls that put a model's traffic on an 8-bit wire."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from closeranks._recipes import Recipe
from closeranks.torch._compressed_ddp import CompressingHook
from closeranks.torch._compressed_fsdp import AllGather, ReduceScatter
from closeranks.torch._registry import communicator

_WIRES = ("e4m3", "e5m2", "hif8", "int8", "hybrid")


def compress_ddp(
    model: DistributedDataParallel, wire: str | Recipe, *, error_feedback: bool = True
) -> None:
    """Average the model's gradients in 8 bits, as its communication hook. All ranks must call it.

    `wire` is a format ("e4m3", "e5m2", "hif8", "int8") or a recipe, such as "hybrid". With
    `error_feedback`, what rounding takes from one step is added to the next, at the cost of a
    float32 copy of the gradients. That is dropped where it is far larger than the next step's own
    rounding, so a spike that the program clips or skips does not come back.
    """
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"compress_ddp needs a DistributedDataParallel, not {type(model).__name__}")
    format = _format(wire, "gradients")
    communicator(model.process_group)  # Refuses another backend now, and not in backward().
    model.register_comm_hook(CompressingHook(model, format, error_feedback), CompressingHook.run)


def compress_all_gather(model: torch.nn.Module, wire: str | Recipe) -> None:
    """Gather the weights of all FSDP2 modules in `model` in 8 bits. All ranks must call it.

    `wire` is a format or a recipe. The shards that the optimiser updates keep their precision.
    """
    all_gather = AllGather(_format(wire, "weights"))
    for module in _sharded_modules(model):
        module.set_custom_all_gather(all_gather)


def compress_reduce_scatter(model: torch.nn.Module, wire: str | Recipe) -> None:
    """Reduce the gradients of all FSDP2 modules in `model` in 8 bits. All ranks must call it.

    `wire` is a format or a recipe. Only what goes to another host is rounded, and only once.
    """
    reduce_scatter = ReduceScatter(_format(wire, "gradients"))
    for module in _sharded_modules(model):
        module.set_custom_reduce_scatter(reduce_scatter)


def _format(wire: str | Recipe, role: str) -> str:
    if isinstance(wire, Recipe):
        return wire.format(role)
    if wire not in _WIRES:
        raise ValueError(f"unknown format or recipe {wire!r}; choose from {', '.join(_WIRES)}")
    # The other recipes are named after their only format.
    return Recipe(wire).format(role) if wire == "hybrid" else wire


def _sharded_modules(model: torch.nn.Module) -> list[Any]:
    from torch.distributed.fsdp import FSDPModule  # Too slow to import for every job.

    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not modules:
        raise ValueError("the model has no FSDP2 module; call fully_shard on it first")
    return modules
