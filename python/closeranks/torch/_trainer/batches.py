"""Deals each step's micro-batches to however many ranks there are."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


class SharedBatches:
    """A batch sampler under which a step has the same `per_step` micro-batches at any size.

    All ranks must run equally many, so a rank that has none left repeats one as padding.
    """

    def __init__(self, loader: Any, seed: int, per_step: int, rank: int, size: int) -> None:
        """`loader` is the one that Accelerate has prepared."""
        self._whole = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        if isinstance(loader.dataset, IterableDataset) or not hasattr(self._whole, "sampler"):
            raise ValueError(
                "an elastic Trainer needs a dataset with indices, and no batch_rebalance, "
                "in order to share out a lost rank's samples"
            )
        is_prepared = getattr(loader, "_is_accelerate_prepared", hasattr(loader, "base_dataloader"))
        if not is_prepared or isinstance(self._whole.sampler, DistributedSampler):
            raise ValueError(
                "an elastic Trainer shares out the samples itself, so get_train_dataloader must "
                "return accelerator.prepare() of a loader over all of them"
            )
        self._seed, self._per_step, self._rank, self._size = seed, per_step, rank, size
        self._epoch = 0
        self.accumulation = math.ceil(per_step / size)
        self.first_step = 0  # Of the next epoch that begins.

    def loader_like(self, loader: Any) -> DataLoader[Any]:
        names = "collate_fn num_workers pin_memory persistent_workers prefetch_factor timeout"
        names += " worker_init_fn multiprocessing_context"
        options = {name: getattr(loader, name) for name in names.split()}
        return DataLoader(loader.dataset, batch_sampler=self, **options)

    def begin_epoch(self, epoch: int, first_step: int) -> None:
        self._epoch, self.first_step = epoch, first_step

    def count_in(self, step: int) -> int:
        """The micro-batches that all ranks have together in this step of an epoch."""
        return min(self._per_step, len(self._whole) - step * self._per_step)

    def own_in(self, step: int) -> int:
        """How many of this rank's micro-batches in the step come before its padding."""
        return len(range(self._rank, self.count_in(step), self._size))

    def __len__(self) -> int:
        steps, rest = divmod(len(self._whole), self._per_step)
        return steps * self.accumulation + math.ceil(rest / self._size)

    def __iter__(self) -> Iterator[list[int]]:
        if hasattr(self._whole.sampler, "set_epoch"):
            self._whole.sampler.set_epoch(self._epoch)
        # Some samplers draw from torch's generator, which differs on a newcomer.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed + self._epoch)
            batches = list(self._whole)
        for start in range(self.first_step * self._per_step, len(batches), self._per_step):
            step = batches[start : start + self._per_step]
            for index in range(
                self._rank, math.ceil(len(step) / self._size) * self._size, self._size
            ):
                yield step[min(index, len(step) - 1)]
