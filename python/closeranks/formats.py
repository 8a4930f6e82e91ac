"""8-bit formats: FP8, HiFloat8 and int8, with the same bits on every CPU.

NumPy arrays, torch tensors and DLPack arrays of any strides go in, and the same kind comes out.
"""

from closeranks._codecs import decode, encode
from closeranks._quantize import DelayedScaling, Quantized
from closeranks._recipes import Recipe

__all__ = ["DelayedScaling", "Quantized", "Recipe", "decode", "encode"]
