"""Keeps the tensors in a flat buffer from sharing a scale on an 8-bit wire."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

# On the wire, this many values share a scale, counted from the start of each rank's piece.
BLOCK = 128


class BlockLayout:
    """Tensors that lie end to end along the last dim, and the same with each on a new block."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self.block_counts: list[int] = []
        self.length = self.padded_length = 0
        # Where a run of tensors with no gap begins, without and with padding, and its length.
        self._runs: list[list[int]] = []
        for length in lengths:
            if not self._runs or self._runs[-1][2] % BLOCK:
                self._runs.append([self.length, self.padded_length, 0])
            self._runs[-1][2] += length
            self.block_counts.append(-(-length // BLOCK))
            self.length += length
            self.padded_length += self.block_counts[-1] * BLOCK

    @property
    def has_gaps(self) -> bool:
        return len(self._runs) > 1

    def pad(self, flat: Tensor, dtype: torch.dtype | None = None, multiple: int = 1) -> Tensor:
        """A copy with zeros in the gaps, and at the end up to a `multiple` of blocks."""
        length = self.padded_length + -self.padded_length % (multiple * BLOCK)
        padded = flat.new_zeros((*flat.shape[:-1], length), dtype=dtype)
        for run, padded_run in self._pairs(flat, padded):
            padded_run.copy_(run)
        return padded

    def unpad(self, padded: Tensor, flat: Tensor) -> Tensor:
        for run, padded_run in self._pairs(flat, padded):
            run.copy_(padded_run)
        return flat

    def _pairs(self, flat: Tensor, padded: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        if flat.shape[-1] != self.length:
            raise RuntimeError(
                f"torch's buffer has {flat.shape[-1]} values, but its tensors have {self.length}"
            )
        for start, padded_start, length in self._runs:
            yield flat.narrow(-1, start, length), padded.narrow(-1, padded_start, length)
