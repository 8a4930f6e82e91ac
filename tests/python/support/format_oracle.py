"""The 8-bit formats and their scaling, from ml_dtypes, en_dtypes and plain NumPy."""

import en_dtypes
import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
VALUE_DTYPES = [np.dtype("f4"), BFLOAT16, np.dtype("f2")]
FLOAT_FORMATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "hif8": en_dtypes.hifloat8,
}
TARGETS = {"e4m3": 448, "e5m2": 57344, "hif8": 15, "int8": 127}
ALL_CODES = np.arange(256, dtype=np.uint8)


def encode(x, format):
    if format == "int8":
        return np.rint(x).astype(np.int8)
    with np.errstate(all="ignore"):
        return x.astype(np.float32).astype(FLOAT_FORMATS[format]).view(np.uint8)


def decode(codes, format):
    with np.errstate(all="ignore"):
        return codes.view(FLOAT_FORMATS.get(format, np.int8)).astype(np.float32)


def magnitudes(format):
    """Every finite one, ascending."""
    values = np.arange(128, dtype="f4") if format == "int8" else decode(ALL_CODES, format)
    return np.unique(np.abs(values[np.isfinite(values)]))


def quantize(x, format, scaling, target=None):
    """The codes, the scales and the float32 result, for finite values of ordinary size."""
    target = np.float32(target or TARGETS[format])
    rows = x.astype(np.float32).reshape(-1, x.size if scaling == "tensor" else x.shape[-1])
    size = {"block": 128, "mx": 32}.get(scaling, rows.shape[1])
    amax = np.maximum.reduceat(np.abs(rows), range(0, rows.shape[1], size), axis=1)
    if scaling == "mx":
        with np.errstate(divide="ignore"):
            exponents = np.maximum(np.ceil(np.log2(amax.astype("f8") / target)), -127)
        scales, stored = np.exp2(exponents).astype("f4"), (exponents + 127).astype(np.uint8)
    else:
        scales = stored = np.where(amax == 0, np.float32(1), amax / target)
    each = np.repeat(scales, size, axis=1)[:, : rows.shape[1]]
    codes = encode(rows / each, format)
    shape = (1,) * x.ndim if scaling == "tensor" else (*x.shape[:-1], -1)
    values = decode(codes, format) * each
    return codes.reshape(x.shape), stored.reshape(shape), values.reshape(x.shape)


def quantize_blocks(x, format, block, rounding):
    """The codes, the float32 scales and the result for a matrix, one block at a time."""
    target, largest = np.float32(TARGETS[format]), magnitudes(format)[-1]
    shape = [-(-extent // side) for extent, side in zip(x.shape, block, strict=True)]
    codes, scales = np.empty(x.shape, encode(x[:0], format).dtype), np.empty(shape, "f4")
    values = np.empty(x.shape, "f4")
    for at in np.ndindex(*shape):
        box = tuple(slice(i * side, (i + 1) * side) for i, side in zip(at, block, strict=True))
        amax = np.abs(given := x[box].astype("f4")).max()
        if rounding == "ocp":  # Section 6.3 of OCP's MX specification.
            scale = 2.0 ** (np.floor(np.log2(float(amax))) - np.floor(np.log2(target)))
        elif rounding == "up":  # Transformer Engine clears the mantissa of the multiplier.
            scale = 1 / ((target / amax).view("u4") & np.uint32(0xFF800000)).view("f4")
        else:
            scale = amax / target
        scales[at] = scale
        codes[box] = encode(np.clip(given / scales[at], -largest, largest), format)
        values[box] = decode(codes[box], format) * scales[at]
    return codes, scales, values


def assert_same(actual, expected):
    """Bit for bit, except that all NaNs are alike."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (actual.view(bits) != expected.view(bits)) & ~(
            np.isnan(actual) & np.isnan(expected)
        )
    assert not wrong.any(), (
        f"at {np.argwhere(wrong)[:4]}: {actual[wrong][:4]}, not {expected[wrong][:4]}"
    )
