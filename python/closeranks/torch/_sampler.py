"""Makes a DistributedSampler raise once it would skip a lost rank's share, or repeat another's."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

_Item = TypeVar("_Item")

_initialise = DistributedSampler.__init__
_iterate = DistributedSampler.__iter__
_next_batch = _BaseDataLoaderIter.__next__
_changes = 0


def note_change() -> None:
    """The default group has other members now."""
    global _changes
    _changes += 1
    # Its workers have taken their indices already, perhaps all that the epoch has left.
    _BaseDataLoaderIter.__next__ = _checked_next_batch  # type: ignore[method-assign,assignment]
    if accelerate := sys.modules.get("accelerate.data_loader"):
        _date_accelerates_shards(accelerate)


@functools.cache
def _date_accelerates_shards(module: Any) -> None:
    """Those that exist by now have the class's date, which is before the first change."""

    def date(kind: Any) -> None:
        initialise, kind._closeranks_changes = kind.__init__, _changes - 1

        @functools.wraps(initialise)
        def initialise_and_date(shard: Any, *arguments: Any, **options: Any) -> None:
            initialise(shard, *arguments, **options)
            shard._closeranks_changes = _changes

        kind.__init__ = initialise_and_date

    date(module.BatchSamplerShard)
    date(module.IterableDatasetShard)


def _checked(sampler: Any, item: _Item) -> _Item:
    if getattr(sampler, "_closeranks_changes", _changes) != _changes:
        raise RuntimeError(
            f"this {type(sampler).__name__} was made before the members of its group changed, and "
            "would skip or repeat samples; build it again, and its DataLoader too"
        )
    return item


@functools.wraps(_initialise)
def _initialise_and_date(sampler: Any, *arguments: Any, **options: Any) -> None:
    _initialise(sampler, *arguments, **options)
    # A single replica in a larger job reads all the data on purpose.
    if sampler.num_replicas > 1 or (dist.is_initialized() and dist.get_world_size() == 1):
        sampler._closeranks_changes = _changes


@functools.wraps(_iterate)
def _checked_indices(sampler: Any) -> Iterator[Any]:
    return map(functools.partial(_checked, sampler), _iterate(sampler))


@functools.wraps(_next_batch)
def _checked_next_batch(batches: Any) -> Any:
    indices = batches._index_sampler
    for each in (indices, getattr(indices, "sampler", None), batches._dataset):
        _checked(each, None)
    return _next_batch(batches)


DistributedSampler.__init__ = _initialise_and_date  # type: ignore[method-assign,assignment]
DistributedSampler.__iter__ = _checked_indices  # type: ignore[method-assign]
