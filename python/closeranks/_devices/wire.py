"""The 8-bit blocks of the native wire codec, made and read on a device.

It needs no 8-bit float type there: rounding is a search in tables that the native codec fills.
"""

from typing import Any, NamedTuple

import numpy as np

from closeranks import _codecs
from closeranks._devices.backend import DeviceBackend

BLOCK = 128
_SCALE_BYTES = 4
_TARGETS = {"e4m3": 448, "e5m2": 57344, "hif8": 15, "int8": 127}
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


class Codec(NamedTuple):
    """Arrays on the device. Even the target is one, or dividing by it would be approximated."""

    target: Any
    power_above_target: Any
    # The least magnitude that rounds to each of the format's magnitudes after 0. The last is Inf.
    thresholds: Any
    # The code for each number of thresholds reached, and then the same for negative values.
    codes: Any
    # None in a format without NaN, where the scale takes its place.
    nan_code: Any
    values: Any


def codec(backend: DeviceBackend, format: str) -> Codec:
    if format not in backend.codecs:
        tables = (None if table is None else backend.constant(table) for table in _tables(format))
        backend.codecs[format] = Codec(*tables)
    made: Codec = backend.codecs[format]
    return made


def _tables(format: str) -> Codec:
    def codes_of(values: Any) -> Any:
        if format == "int8":
            return np.rint(np.nan_to_num(values, posinf=0, neginf=0)).astype(np.int8).view(np.uint8)
        return _codecs.encode(values, format)

    every_code: Any = np.arange(256, dtype=np.uint8)
    if format == "int8":
        values = every_code.view(np.int8).astype(np.float32)
    else:
        values = _codecs.decode(every_code, format)
    infinity = np.array([np.inf], np.float32)
    magnitudes = np.unique(np.abs(values[np.isfinite(values) & (values >= 0)]))
    ties = (magnitudes[:-1] + magnitudes[1:]) / 2
    rounds_up = codes_of(ties) == codes_of(magnitudes[1:])
    thresholds = np.where(rounds_up, ties, np.nextafter(ties, infinity))
    magnitudes = np.concatenate([magnitudes, infinity])
    target = _TARGETS[format]
    return Codec(
        np.array([target], np.float32),
        np.array([2 ** target.bit_length()], np.float32),
        np.concatenate([thresholds, infinity]),
        codes_of(np.concatenate([magnitudes, -magnitudes])),
        None if format == "int8" else codes_of(np.array([np.nan], np.float32)),
        values,
    )


def _scales(backend: DeviceBackend, codec: Codec, amax: Any) -> Any:
    library = backend.library
    scales = backend.divide(amax, codec.target)
    # A subnormal scale that was rounded down would push amax out of range. Every target is the
    # difference of two powers of two, so this compares scales * target with amax exactly.
    power = codec.power_above_target
    too_small = scales * power - amax < scales * (power - codec.target)
    next_up = (scales.view(library.int32) + 1).view(library.float32)
    scales = library.where(too_small & (scales < _SMALLEST_NORMAL), next_up, scales)
    return library.where(scales == 0, 1.0, scales)


def encode(backend: DeviceBackend, codec: Codec, flat: Any) -> Any:
    """The bytes of whole blocks: for each its float32 scale, and then its codes."""
    library = backend.library
    blocks = backend.cast(flat, "float32").reshape(-1, BLOCK)
    finite = library.isfinite(blocks)
    magnitudes = library.abs(blocks)
    amax = library.amax(library.where(finite, magnitudes, 0.0), axis=1, keepdims=True)
    scales = _scales(backend, codec, amax)
    scaled = library.where(library.isnan(blocks), 0.0, backend.divide(magnitudes, scales))
    reached = library.searchsorted(codec.thresholds, scaled, side="right")
    negatives_from = codec.thresholds.shape[0] + 1
    codes = codec.codes[library.where(library.signbit(blocks), reached + negatives_from, reached)]
    if codec.nan_code is None:
        scales = library.where(finite.all(axis=1, keepdims=True), scales, float("nan"))
    else:
        codes = library.where(library.isnan(blocks), codec.nan_code, codes)
    return library.concatenate([scales.view(library.uint8), codes], 1).reshape(-1)


def decode(backend: DeviceBackend, codec: Codec, packed: Any) -> Any:
    """In float32."""
    library = backend.library
    blocks = packed.reshape(-1, _SCALE_BYTES + BLOCK)
    scales = blocks[:, :_SCALE_BYTES].view(library.float32)
    unscaled = codec.values[backend.cast(blocks[:, _SCALE_BYTES:], "int32")]
    values = unscaled * scales
    kept_finite = library.clip(values, -_LARGEST_FLOAT, _LARGEST_FLOAT)
    return library.where(library.isfinite(unscaled), kept_finite, values).reshape(-1)
