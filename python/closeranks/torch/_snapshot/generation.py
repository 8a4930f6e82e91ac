"""What one save leaves on a rank. A *part* is all that one rank has saved, without duplicates."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

_ALIGNMENT = 64


@dataclasses.dataclass
class Place:
    """Where a shard or a plain value is. Only shards have a shape."""

    part: int
    start: int = 0
    shape: torch.Size | None = None
    dtype: torch.dtype = torch.uint8


class Layout:
    """The same on all ranks: what a save holds, and in which part."""

    def __init__(
        self, plans: Sequence[SavePlan], members: list[int], aliases: Sequence[dict[str, str]]
    ) -> None:
        _require_same_shapes(plans)
        # The entries that every rank has, or a shard of.
        self.common = set.intersection(*({item.index.fqn for item in each.items} for each in plans))
        # An empty shard may have the offset of a real one, and would pass for its duplicate.
        plans = [SavePlan([item for item in plan.items if _has_data(item)]) for plan in plans]
        planner = DefaultSavePlanner(flatten_state_dict=False)
        plans, self.metadata = planner.create_global_plan(plans)
        self.owners = members
        self.places: dict[MetadataIndex, Place] = {}
        self.sizes = [0] * len(plans)
        by_first_name: dict[object, Place] = {}
        for part, plan in enumerate(plans):
            for item in plan.items:
                name, offset = item.index.fqn, item.index.offset
                place = Place(part, self.sizes[part])
                first = by_first_name.setdefault((aliases[part].get(name, name), offset), place)
                self.places[item.index] = first
                if first is place and (data := item.tensor_data):
                    place.shape, place.dtype = data.chunk.sizes, data.properties.dtype
                    self.sizes[part] += padded_size(place.shape, place.dtype)


def _has_data(item: WriteItem) -> bool:
    data = item.tensor_data
    return data is None or 0 not in data.chunk.sizes or 0 in data.size


def _require_same_shapes(plans: Sequence[SavePlan]) -> None:
    first: dict[str, tuple[int, str]] = {}
    for rank, plan in enumerate(plans):
        for item in plan.items:
            data = item.tensor_data
            here = f"{data.properties.dtype} {list(data.size)}" if data else "a plain value"
            other, there = first.setdefault(item.index.fqn, (rank, here))
            if here != there:
                raise ValueError(
                    f"{item.index.fqn!r} is {there} on rank {other}, but {here} on rank {rank}. "
                    "What differs between ranks needs a key for each rank"
                )


def padded_size(shape: Sequence[int], dtype: torch.dtype) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT


def allocate(size: int) -> Tensor:
    """NumPy asks for huge pages, which take a fraction of the time to touch first."""
    return torch.from_numpy(np.empty(size, np.uint8)) if size else torch.empty(0, dtype=torch.uint8)


def view(memory: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


@dataclasses.dataclass
class Part:
    memory: Tensor
    values: dict[str, bytes] = dataclasses.field(default_factory=dict)
    _views: dict[MetadataIndex, Tensor] = dataclasses.field(default_factory=dict)

    def shard(self, index: MetadataIndex, layout: Layout) -> Tensor:
        if (found := self._views.get(index)) is None:
            place = layout.places[index]
            found = view(self.memory, place.start, place.shape or (), place.dtype)
            self._views[index] = found
        return found


@dataclasses.dataclass
class Generation:
    number: int
    layout: Layout
    parts: dict[int, Part]  # Those that this rank holds.
