"""Calls on arrays that live on a device, for any framework, and their right answers."""

import contextlib
import glob
import random
import warnings

import ml_dtypes
import numpy as np
import pytest

import cases
import oracle
from layouts import Torch
from oracle import assert_same_bits

GPUS = len(glob.glob("/dev/nvidia[0-9]*"))
# On "cpu" the engines are Gloo and XLA's CPU runtime.
PLATFORMS = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not GPUS, reason="there is no NVIDIA GPU")),
]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
WIRES = ("e4m3", "e5m2", "hif8", "int8")


def torch_converters(device):
    return (
        lambda array: Torch.wrap(array.copy()).to(device),
        lambda tensor, dtype: Torch.unwrap(tensor.cpu(), np.dtype(dtype)),
    )


def movements(size, dtypes, number):
    for index in range(number):
        collective = ("all_gather", "all_to_all", "broadcast", "all_gather")[index % 4]
        rng = random.Random(f"{size}/{index}")
        count = rng.choice([0, 1, 30, 200, 200, 1000])
        yield cases.make_case(f"device/{index}", size, collective, rng.choice(dtypes), count)


def reductions(size, pairs):
    """Of small whole numbers, so that the order in which an engine adds them does not show."""
    for index, (dtype, op) in enumerate(pairs):
        collective = ("all_reduce", "reduce_scatter", "reduce_scatter")[index % 3]
        seed, dtype = f"device/{dtype}/{op}", np.dtype(dtype)
        case = cases.make_case(seed, size, collective, dtype, 60, op)
        generator = np.random.default_rng(index)
        step = size if op == "avg" else 1
        case.inputs = [
            np.asarray(step * generator.integers(1, 6, x.shape)).astype(dtype) for x in case.inputs
        ]
        factors = [rank - 1.5 if op == "premul_sum" else None for rank in range(size)]
        for arguments, factor in zip(case.arguments, factors, strict=True):
            arguments["factor"] = factor
        total = oracle.reduce(case.inputs, op, factors)
        case.expected = [total] * size
        if collective == "reduce_scatter":
            dim = case.arguments[0]["dim"]
            splits = case.arguments[0]["splits"]
            case.expected = np.split(total, np.cumsum(splits)[:-1] if splits else size, dim)
        yield case


def check(comm, listed, to_device, to_host):
    """Some calls are asynchronous, on different ranks for each, and several are pending at once."""
    started = []
    for case in listed:
        async_op = random.Random(f"{case.seed}/{comm.rank}").random() < 0.5
        x = to_device(case.inputs[comm.rank])
        returned = getattr(comm, case.collective)(x, **case.arguments[comm.rank], async_op=async_op)
        started.append((case, x, returned, async_op))
    for case, x, returned, async_op in started:
        result = returned.wait() if async_op else returned
        try:
            assert result.device == x.device
            expected = case.expected[comm.rank]
            assert_same_bits(to_host(result, expected.dtype), expected)
            assert_same_bits(to_host(x, expected.dtype), case.inputs[comm.rank])
        except AssertionError as error:
            raise AssertionError(f"{case.seed}: {case.collective} {case.arguments}") from error


def awkward_floats(rank, rows, dtype, subnormals=True):
    """Rows of 192, so that blocks of 128 straddle them and the last may be short."""
    generator = np.random.default_rng(rank)
    values = generator.standard_normal((rows, 192)) * 2.0 ** generator.integers(-18, 1, (rows, 192))
    blocks = values.reshape(-1)[: 7 * 128].reshape(7, 128)
    limits = ml_dtypes.finfo(dtype)
    blocks[0, :5] = [np.nan, np.inf, -np.inf, 0.0, -0.0]
    blocks[1] = 0
    blocks[2] = generator.uniform(-1, 1, 128) * float(limits.max)
    blocks[2, 0] = float(limits.max)
    # Ties, in blocks whose scale is 1 for one format each.
    for block, target in zip(blocks[3:6], (448, 15, 127), strict=True):
        block[:] = np.arange(-64, 64) / (16 if target < 127 else 2 if target == 127 else 1)
        block[0] = target
    if subnormals:
        blocks[6] = generator.integers(-900, 900, 128) * float(limits.smallest_subnormal)
    return values.astype(dtype)


def check_wire(comm, wire, dtype, to_device, to_host, *, subnormals=True, uneven=False):
    """The same call on a NumPy array is the oracle, since it runs the native codec."""
    rows = [5 + (2 * rank if uneven else 0) for rank in range(comm.size)]
    x = awkward_floats(comm.rank, rows[comm.rank], dtype, subnormals)
    arguments = {"splits": rows} if uneven else {"dim": -1}
    gathered = comm.all_gather(to_device(x), wire=wire, **arguments)
    expected = comm.all_gather(x, wire=wire, **arguments)
    assert_same_bits(to_host(gathered, dtype), expected, any_nan=True)


@contextlib.contextmanager
def staging_notices():
    """Yields a list, which in the end holds the text of each warning about staging."""
    notices = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield notices
    notices += [str(each.message) for each in caught if "host memory" in str(each.message)]
