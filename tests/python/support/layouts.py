"""Puts arrays into guarded memory with awkward strides, and dresses them as each kind of array."""

from dataclasses import dataclass

import numpy as np

from oracle import BOOL, COMPLEX, INTEGERS, OPS, raw

GUARD_BYTES = 128
_NOISE = np.frombuffer(np.random.default_rng(0).bytes(65521), np.uint8)


@dataclass(frozen=True)
class Layout:
    shape: tuple
    dtype: np.dtype
    offset: int
    strides: tuple
    memory_bytes: int

    def view(self, memory):
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)

    def fill(self, memory, values):
        raw(self.view(memory))[...] = raw(values)


def random_layout(rng, shape, dtype, kind):
    """Dense, or any mix of transposed, sliced, reversed and unaligned that `kind` can express."""
    transposed, sliced, reverse, unaligned = (rng.random() < 0.25 for _ in range(4))
    order = list(reversed(range(len(shape))))
    if transposed:
        rng.shuffle(order)
    offset = GUARD_BYTES + dtype.itemsize * rng.randrange(4)
    if unaligned and kind is Numpy:
        offset += rng.randrange(1, 16)
    strides, span, start = [0] * len(shape), dtype.itemsize, offset
    for dim in order:
        stride = span * (rng.choice([1, 1, 2]) if sliced else 1)
        if sliced:
            stride += rng.randrange(2) * (1 if unaligned and kind is Numpy else dtype.itemsize)
        span = stride * max(shape[dim], 1)
        if reverse and kind is not Torch and rng.random() < 0.7:
            offset, stride = offset + span - stride, -stride
        strides[dim] = stride
    return Layout(shape, dtype, offset, tuple(strides), start + span + GUARD_BYTES)


def guarded_memory(*layouts):
    return np.resize(_NOISE, max(layout.memory_bytes for layout in layouts))


class Numpy:
    dtypes = (
        *OPS,
        *map(np.dtype, ["M8[ns]", "m8[s]", "S3", "U5", "u1,f8,i2", "V200", np.longdouble]),
    )

    @staticmethod
    def wrap(array):
        return array

    @staticmethod
    def unwrap(result, dtype):
        assert type(result) is np.ndarray
        return result


class Dlpack:
    """An array that offers nothing but DLPack."""

    dtypes = (*INTEGERS, *COMPLEX, BOOL, *map(np.dtype, ["f2", "f4", "f8"]))

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    @classmethod
    def wrap(cls, array):
        return cls(array)

    @staticmethod
    def unwrap(result, dtype):
        return np.from_dlpack(result)


class Torch:
    dtypes = tuple(OPS)

    @staticmethod
    def wrap(array):
        import torch

        dtype = getattr(torch, array.dtype.name)
        if array.dtype.isbuiltin == 1:
            return torch.from_numpy(array)
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)

    @staticmethod
    def unwrap(result, dtype):
        import torch

        assert result.dtype == getattr(torch, dtype.name)
        if dtype.isbuiltin == 1:
            return result.numpy()
        return result.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)
