"""Scaled conversion to 8 bits."""

import dataclasses
import math
import operator
import sys
from collections import deque
from typing import Any, Generic

import numpy as np

from closeranks import _native
from closeranks._codecs import Array, checked_seed, dtype_name
from closeranks._errors import Mismatch
from closeranks._native import Communicator


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized(Generic[Array]):
    """What `quantize` returns. A value is its code times its scale.

    `codes` has the shape of the values and is uint8, or int8 in that format. `scales` has as many
    dimensions and is float32, or for "mx" uint8 in E8M0, where b stands for 2**(b - 127). `dtype`
    names the dtype of the values. Blocks start afresh after every `row_length` codes: that is the
    last extent, or after a gather along the last dimension the last extent of one rank's part.
    `column_length` is the same for the dimension before, and matters if a `block` has several rows.
    """

    codes: Array
    scales: Array
    format: str
    scaling: str
    dtype: str
    row_length: int
    block: tuple[int, int] | None = None
    column_length: int | None = None

    def dequantize(self, dtype: Any = None) -> Array:
        """The values, in their original dtype unless another is given."""
        scales: Any = self.scales
        if "e8m0" in (kind := str(getattr(scales, "dtype", ""))):
            scales = scales.view(sys.modules["torch"].uint8 if "torch" in kind else "uint8")
        return _native.dequantize(
            self.codes,
            scales,
            self.format,
            self.scaling,
            self.row_length,
            self.column_length,
            self.block,
            self.dtype,
            self.dtype if dtype is None else dtype_name(dtype),
        )

    def all_gather(self, comm: Communicator, dim: int = 0) -> "Quantized[Array]":
        """Join every rank's codes along `dim`, each with its own scales. Nothing is rounded again.

        All ranks must pass the same shape, format, scaling and dtype.
        """
        self._check_agreement(comm)
        codes = comm.all_gather(self.codes, dim)
        scales = comm.all_gather(self.scales, dim)
        rows = self.column_length or (1, 1, *self.codes.shape)[-2]  # type: ignore[attr-defined]
        return dataclasses.replace(self, codes=codes, scales=scales, column_length=rows)

    def _check_agreement(self, comm: Communicator) -> None:
        # The codes of different formats look alike to the communicator's own check.
        fields = ("format", "scaling", "dtype", "row_length", "block")
        own = np.array([[str(getattr(self, field)) for field in fields]], "S24")
        for field, passed in zip(fields, comm.all_gather(own).T.astype(str), strict=True):
            odd = [rank for rank, value in enumerate(passed) if value != passed[0]]
            if odd:
                who = ", ".join(f"rank {rank} passed {passed[rank]}" for rank in (0, *odd))
                raise Mismatch(
                    f"all_gather: the quantised tensors differ in {field}: {who}",
                    [comm.members[rank] for rank in odd],
                )


class DelayedScaling:
    """Scales one tensor by the largest magnitude, or amax, that it had in past steps.

    Pass it to `quantize` as `scaling`, and call `update` after each step. The scale leaves room for
    2**margin times the largest amax of the last `history` steps; finite values that still do not
    fit saturate. Until there is a history, each tensor is scaled by its own amax.
    """

    def __init__(self, history: int = 1024, margin: int = 0) -> None:
        if operator.index(history) < 1:
            raise ValueError(f"history is {history}, but must be at least 1")
        if not 0 <= operator.index(margin) < 128:
            raise ValueError(f"margin is {margin}, but must be from 0 to 127")
        self._history: deque[float] = deque(maxlen=int(history))
        self._headroom = 2.0**margin
        self._assumed_amax = 0.0
        self._step_amax = 0.0

    @property
    def history(self) -> list[float]:
        """The amax of each remembered step, oldest first."""
        return list(self._history)

    def update(self, comm: Communicator | None = None) -> None:
        """End a step. With `comm` this is a collective, which gives all its ranks one scale.

        A step is forgotten if it saw only zeros, or an Inf or NaN on any rank. If the collective
        fails nothing has changed, so it can be repeated after `shrink`.
        """
        amax, past = self._step_amax, 0.0
        kept = list(self._history)
        if comm is not None:
            # A newcomer's history is shorter, so the ranks pool what they remember too.
            recent = kept[1:] if len(kept) == self._history.maxlen else kept
            mine = [amax, max(kept, default=0.0), max(recent, default=0.0)]
            amax, past, still_past = comm.all_reduce(np.array(mine), op="max").tolist()
        self._step_amax = 0.0
        if 0 < amax < math.inf:
            self._history.append(amax)
            past = still_past if comm is not None else 0.0
        self._assumed_amax = max([past, *self._history]) * self._headroom

    def _observe(self, amax: float) -> None:
        self._step_amax = max(self._step_amax, math.inf if math.isnan(amax) else amax)


def quantize(
    x: Array,
    format: str,
    scaling: str | DelayedScaling = "tensor",
    *,
    target: float | None = None,
    seed: int | None = None,
    block: tuple[int, int] | None = None,
    scale_rounding: str | None = None,
) -> Quantized[Array]:
    """Scale float32, bfloat16 or float16 values and round them to "e4m3", "e5m2", "hif8" or "int8".

    `scaling` says which values share a scale: the whole "tensor", a "row" along the last dimension,
    a "block" of 128 in a row, or for "mx" 32 in a row, with the scale rounded up to a power of two.
    A row's last block may be short. The scale takes the largest finite magnitude to `target`, by
    default 448, 57344, 15 or 127. With a `seed`, rounding is stochastic.

    `block` gives "block" or "mx" another shape over the last two dimensions, such as (128, 128).
    `scale_rounding` makes each scale a power of two: "up" as for "mx", or by the rule of "ocp".

    Finite values stay finite. Inf and NaN stay non-finite and leave their neighbours alone, except
    in int8, where they make their scale NaN.
    """
    if isinstance(scaling, DelayedScaling):
        kind, assumed_amax = "tensor", scaling._assumed_amax
    else:
        kind, assumed_amax = scaling, 0.0
    codes, scales, dtype, row_length, column_length, amax = _native.quantize(
        x, format, kind, target, assumed_amax, checked_seed(seed), block, scale_rounding
    )
    if isinstance(scaling, DelayedScaling):
        scaling._observe(amax)
    if block is None:
        return Quantized(codes, scales, format, kind, dtype, row_length)
    shape = int(block[0]), int(block[1])
    return Quantized(codes, scales, format, kind, dtype, row_length, shape, column_length)
