"""What a reduction must give, bit for bit, computed with NumPy alone."""

import ml_dtypes
import numpy as np


def _dtypes(library, names):
    return [np.dtype(getattr(library, name)) for name in names.split()]


FLOAT8 = _dtypes(ml_dtypes, "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz")
FLOATS = [*_dtypes(np, "float64 float32 float16"), np.dtype(ml_dtypes.bfloat16), *FLOAT8]
COMPLEX = _dtypes(np, "complex64 complex128")
INTEGERS = _dtypes(np, "int8 int16 int32 int64 uint8 uint16 uint32 uint64")
BOOL = np.dtype(bool)

OPS = {
    **dict.fromkeys(FLOATS, ("sum", "avg", "prod", "min", "max", "premul_sum")),
    **dict.fromkeys(COMPLEX, ("sum", "avg", "prod", "premul_sum")),
    **dict.fromkeys(INTEGERS, ("sum", "avg", "prod", "min", "max", "and", "or", "xor")),
    BOOL: ("sum", "prod", "min", "max", "and", "or", "xor"),
}

# On bool, NumPy's add and multiply are OR and AND.
_EXACT = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def tree(combine, leaves):
    if len(leaves) == 1:
        return leaves[0]
    half = 1
    while 2 * half < len(leaves):
        half *= 2
    return combine(tree(combine, leaves[:half]), tree(combine, leaves[half:]))


def _minimum(a, b):
    return np.where(np.isnan(a) | (a < b) | ((a == b) & np.signbit(a)), a, b)


def _maximum(a, b):
    return -_minimum(-a, -b)


def _complex_product(left, right):
    (a, b), (c, d) = left, right
    return np.stack([a * c - b * d, a * d + b * c])


def _reduce_floats(leaves, op, factors, multiply=np.multiply):
    accumulator = leaves[0].dtype.type
    if op == "premul_sum":
        leaves = [leaf * accumulator(factor) for leaf, factor in zip(leaves, factors, strict=True)]
    result = tree({"prod": multiply, "min": _minimum, "max": _maximum}.get(op, np.add), leaves)
    return result / accumulator(len(leaves)) if op == "avg" else result


def _reduce_flat(inputs, op, factors):
    dtype = inputs[0].dtype
    if dtype in FLOATS:
        accumulator = np.float64 if dtype == np.float64 else np.float32
        return _reduce_floats([x.astype(accumulator) for x in inputs], op, factors).astype(dtype)
    if dtype in COMPLEX:
        parts = [np.stack([x.real, x.imag]) for x in inputs]
        result = np.empty_like(inputs[0])
        result.real, result.imag = _reduce_floats(parts, op, factors, _complex_product)
        return result
    if op == "avg":
        total = sum(x.astype(object if dtype.itemsize == 8 else np.int64) for x in inputs)
        return (np.sign(total) * (abs(total) // len(inputs))).astype(dtype)
    return tree(_EXACT[op], inputs)


def reduce(inputs, op, factors=None):
    with np.errstate(all="ignore"):
        return _reduce_flat([x.ravel() for x in inputs], op, factors).reshape(inputs[0].shape)


def raw(array):
    """A view whose elements compare and copy as plain bytes."""
    return array.view(f"V{array.dtype.itemsize}")


def assert_same_bits(actual, expected, *, any_nan=False):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if raw(actual).tobytes() == raw(expected).tobytes():
        return
    actual, expected = actual.flatten(), expected.flatten()
    if actual.dtype in COMPLEX:
        actual, expected = actual.view(actual.real.dtype), expected.view(actual.real.dtype)
    wrong = raw(actual) != raw(expected)
    if any_nan and actual.dtype in FLOATS:
        with np.errstate(all="ignore"):
            wrong &= ~(np.isnan(actual) & np.isnan(expected))
    where = np.flatnonzero(wrong)[:4]
    assert not wrong.any(), f"{wrong.sum()} differ; at {where}: {actual[where]}, {expected[where]}"
