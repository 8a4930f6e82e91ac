"""Times the 8-bit codecs on one thread, beside torch's CPU casts, ml_dtypes and en_dtypes."""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import closeranks as cr
from closeranks import _native

TORCH_TARGET = 2
ML_DTYPES_TARGET = 20
ROUNDS = 7
ROUND_SECONDS = 0.02
# The recipe and the role that use each format.
FORMATS = {
    "e4m3": ("hybrid", "weights"),
    "e5m2": ("hybrid", "gradients"),
    "hif8": ("hif8", "weights"),
}


def speeds(count: int, *calls: Callable[[], object]) -> list[float]:
    """Each call's best rate in 10^9 values a second. They take turns, to share any noise."""
    best = [float("inf")] * len(calls)
    for _ in range(ROUNDS):
        for index, call in enumerate(calls):
            end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                best[index] = min(best[index], time.perf_counter() - start)
    return [count / seconds / 1e9 for seconds in best]


def as_numpy(x: torch.Tensor) -> Any:
    if x.dtype != torch.bfloat16:
        return x.numpy()
    return x.view(torch.int16).numpy().view(importlib.import_module("ml_dtypes").bfloat16)


def report_encoding(x: torch.Tensor, format: str) -> bool:
    """Prints a row, and returns whether the targets are met."""
    name, role = FORMATS[format]
    recipe, array = cr.formats.Recipe(name), as_numpy(x)
    numpy_dtype, torch_dtype = recipe.dtype(role, "numpy"), recipe.dtype(role, "torch")
    # en_dtypes has no cast from ml_dtypes' bfloat16.
    source = array if np.can_cast(array.dtype, numpy_dtype, "unsafe") else array.astype("f4")
    ours, by_numpy, by_torch = speeds(
        len(x),
        lambda: cr.formats.encode(array, format),
        lambda: source.astype(numpy_dtype),
        lambda: x.to(torch_dtype),
    )
    row = f"{format:6} {array.dtype.name:9} {ours:10.2f} {by_numpy:9.3f} {ours / by_numpy:6.1f}x"
    if format == "hif8":
        print(row)
        return True
    met = ours >= TORCH_TARGET * by_torch and ours >= ML_DTYPES_TARGET * by_numpy
    print(f"{row} {by_torch:7.2f} {ours / by_torch:6.1f}x{'' if met else '  below target'}")
    return met


def report_scaled(x: torch.Tensor, format: str) -> None:
    array = as_numpy(x)
    q = cr.quantize(array, format, "block")
    rates = speeds(
        len(x),
        lambda: cr.quantize(array, format, "block"),
        lambda: cr.quantize(array, format, "block", seed=0),
        q.dequantize,
    )
    print(f"{format:6} {array.dtype.name:9}", *(f"{rate:10.2f}" for rate in rates))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2**20, help="values in each call")
    count = parser.parse_args().count
    if count < 1:
        parser.error("--count must be positive")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = [
        torch.randn(count).to(kind) for kind in (torch.float32, torch.bfloat16, torch.float16)
    ]
    isa = os.environ.get("CLOSERANKS_ISA") or _native.supported_isas()[0]
    print(f"10^9 values a second: {count} Gaussian values, {isa}, torch {torch.__version__}")
    print(f"\nEncoding. Targets: {ML_DTYPES_TARGET}x ml_dtypes and {TORCH_TARGET}x torch")
    print("format from      closeranks  *_dtypes           torch")
    met = [report_encoding(x, format) for format in FORMATS for x in inputs]
    print("\nIn blocks of 128")
    print("format from        quantize stochastic dequantize")
    for format in (*FORMATS, "int8"):
        for x in inputs:
            report_scaled(x, format)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
