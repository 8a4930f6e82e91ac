"""Unscaled conversion between floats and 8-bit codes."""

import operator
from typing import Any, TypeVar

import numpy as np

from closeranks import _native

Array = TypeVar("Array")


def encode(x: Array, format: str, *, saturate: bool = False, seed: int | None = None) -> Array:
    """The uint8 codes of float32, bfloat16 or float16 values in "e4m3", "e5m2" or "hif8".

    Rounding is to nearest, with ties to even in e4m3 and e5m2 and away from zero in hif8. With a
    `seed` it is stochastic: unbiased, and decided by the seed and each value's row-major index.
    What is too large becomes Inf, or NaN in e4m3, which has no Inf. With `saturate` it becomes the
    largest finite value, as Inf does. NaN stays NaN.
    """
    return _native.encode(x, format, bool(saturate), checked_seed(seed))


def decode(codes: Array, format: str, dtype: Any = "float32") -> Array:
    """The values of `codes`, which are uint8 or the format's own float8 dtype.

    `dtype` is float32, bfloat16 or float16, by name or as a framework's object. Each holds every
    code exactly.
    """
    if isinstance(codes, np.ndarray) and format == "hif8" and codes.dtype.name == "hifloat8":
        return _native.decode(codes.view(np.uint8), format, dtype_name(dtype))  # type: ignore[return-value]
    return _native.decode(codes, format, dtype_name(dtype))


def checked_seed(seed: int | None) -> int | None:
    if seed is None:
        return None
    seed = operator.index(seed)
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed is {seed}, but must be from 0 to 2**64 - 1")
    return seed


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)
