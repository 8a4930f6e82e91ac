"""The benchmark's random inputs, and the results that they must give."""

import importlib
import importlib.util
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from closeranks.cli.bench.cases import DTYPES, IN_PLACE, Case

_VALUE_BITS = 8

Integers = NDArray[np.int16]


class Trial:
    """One rank's arrays for a case.

    The data are integers so small that any sum of them is exact, so every backend must give the
    same result. Each rank works that out from the others' seeds, without communicating.
    """

    def __init__(self, case: Case, rank: int, ranks: int, *, as_tensors: bool) -> None:
        self.case = case
        self._rank = rank
        self._ranks = ranks
        self._piece = case.elements if case.collective in IN_PLACE else case.elements // ranks
        self._inputs = self._piece if case.collective.endswith("gather") else case.elements
        self._limit = max(2 ** min(_VALUE_BITS, DTYPES[case.dtype].exact_bits) // ranks, 1)
        self._as_tensors = as_tensors
        self._original = self._convert(self._input_of(rank))
        self.input = self._convert(np.zeros(self._inputs, np.int16))
        outputs = self._piece if case.collective.endswith("scatter") else case.elements
        in_place = case.collective in IN_PLACE
        self.output = self.input if in_place else self._convert(np.zeros(outputs, np.int16))

    def reset(self) -> None:
        if self.output is not self.input:
            self.output[...] = 2 ** (_VALUE_BITS + 1)  # which no result is
        self.input[...] = self._original

    @property
    def calls_per_reset(self) -> int:
        """Each sum in place multiplies the values by up to the number of ranks."""
        max_exponent = DTYPES[self.case.dtype].max_exponent
        grows = self.case.collective in ("all_reduce", "reduce") and self._ranks > 1
        if max_exponent is None or not grows:
            return sys.maxsize
        return int((max_exponent - math.log2(self._limit)) / math.log2(self._ranks))

    def expected(self, root: int) -> Any:
        """The output of one call after a reset, or None if this rank gets none."""
        collective = self.case.collective
        if collective in ("reduce", "gather") and self._rank != root:
            return None
        sources = [root] if collective in ("broadcast", "scatter") else range(self._ranks)
        part = slice(None)
        if collective in ("reduce_scatter", "all_to_all", "scatter"):
            part = slice(self._rank * self._piece, (self._rank + 1) * self._piece)
        parts = (self._input_of(source)[part].copy() for source in sources)
        return self._convert(sum(parts) if "reduce" in collective else np.concatenate([*parts]))

    def _input_of(self, rank: int) -> Integers:
        generator = np.random.default_rng([rank, self.case.elements])
        return generator.integers(-self._limit, self._limit, self._inputs, np.int16, endpoint=True)

    def _convert(self, values: Any) -> Any:
        dtype: Any = self.case.dtype
        if self._as_tensors or (dtype == "bfloat16" and not importlib.util.find_spec("ml_dtypes")):
            import torch

            return torch.from_numpy(values).to(getattr(torch, dtype))
        if dtype == "bfloat16":
            dtype = importlib.import_module("ml_dtypes").bfloat16
        return values.astype(dtype)
