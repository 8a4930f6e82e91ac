"""Unscaled encoding and decoding, exhaustively and on each instruction set."""

import sys
import types

import ml_dtypes
import numpy as np
import pytest

import closeranks as cr
import format_oracle as oracle
from closeranks import _native
from closeranks.formats import Recipe, decode, encode
from format_oracle import ALL_CODES, BFLOAT16, FLOAT_FORMATS, VALUE_DTYPES, assert_same

each_format = pytest.mark.parametrize("format", FLOAT_FORMATS)
ALL_HALVES = np.arange(2**16, dtype=np.uint16)


def exhaustive_inputs():
    """Every 16-bit float, and the fp32 values on and around each bfloat16.

    No format has more than 3 mantissa bits, so every value and every midpoint is a bfloat16.
    """
    offsets = np.array([-(2**15), -2, -1, 0, 1, 2]).astype(np.uint32)
    around = (ALL_HALVES.astype(np.uint32) << 16)[:, None] + offsets
    return ALL_HALVES.view("f2"), ALL_HALVES.view(BFLOAT16), around.view("f4")


@each_format
def test_every_input_encodes_as_the_reference_does(isa, format):
    for x in exhaustive_inputs():
        assert_same(encode(x, format), oracle.encode(x, format))


@each_format
def test_saturation_clips_all_but_nan(isa, format):
    largest = oracle.magnitudes(format)[-1]
    for x in exhaustive_inputs():
        with np.errstate(invalid="ignore"):
            wide = x.astype("f4")
            clipped = np.where(np.abs(wide) > largest, np.copysign(largest, wide), wide)
        assert_same(encode(x, format, saturate=True), oracle.encode(clipped, format))


@each_format
@pytest.mark.parametrize("dtype", VALUE_DTYPES, ids=str)
def test_every_code_decodes_as_the_reference_does(isa, format, dtype):
    with np.errstate(invalid="ignore"):
        expected = oracle.decode(ALL_CODES, format).astype(dtype)
    assert_same(decode(ALL_CODES, format, dtype), expected)


@each_format
def test_stochastic_rounding_picks_a_neighbour_without_bias(isa, format):
    steps = oracle.magnitudes(format)
    below, above, draws = steps[:-1, None], steps[1:, None], 4000
    for sign, share in [(1, 0.0), (1, 0.125), (-1, 0.5), (-1, 0.8)]:
        x = np.broadcast_to(sign * (below + share * (above - below)), (len(below), draws))
        rounded = sign * decode(encode(x, format, seed=7), format)
        assert ((rounded == below) | (rounded == above)).all()
        five_sigma = 5 * np.sqrt(share * (1 - share) / draws)
        assert np.abs((rounded == above).mean(axis=1) - share).max() <= five_sigma


@each_format
@pytest.mark.parametrize("saturate", [False, True])
def test_stochastic_rounding_overflows_only_as_nearest_does(isa, format, saturate):
    x = ALL_HALVES.view(BFLOAT16)
    with np.errstate(invalid="ignore"):
        beyond = x[~(np.abs(x.astype("f4")) < oracle.magnitudes(format)[-1])]
    nearest = encode(beyond, format, saturate=saturate)
    assert_same(encode(beyond, format, saturate=saturate, seed=1), nearest)


@each_format
def test_stochastic_codes_depend_on_seed_and_index_alone(format, monkeypatch):
    x = np.random.default_rng(0).standard_normal(5003, np.float32)
    codes = encode(x, format, seed=2**64 - 1)
    for name in _native.supported_isas():
        monkeypatch.setenv("CLOSERANKS_ISA", name)
        for count in (1, 21, 5003):
            assert_same(encode(x[:count], format, seed=2**64 - 1), codes[:count])
    # Two independent roundings of a uniform fraction differ a third of the time.
    differing = encode(x, format, seed=0) != encode(x, format, seed=1)
    assert differing.mean() == pytest.approx(1 / 3, abs=0.03)


def test_float8_arrays_are_codes_too():
    assert_same(decode(ALL_CODES.view(FLOAT_FORMATS["e5m2"]), "e5m2"), decode(ALL_CODES, "e5m2"))


X = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "choose from e4m3, e5m2, hif8, int8", lambda: encode(X, "none")),
        (ValueError, "int8 needs a scale", lambda: encode(X, "int8")),
        (ValueError, "seed is -1", lambda: encode(X, "e4m3", seed=-1)),
        (TypeError, "not float64", lambda: encode(np.ones(3), "e4m3")),
        (TypeError, "x must be a NumPy array", lambda: encode([1.0], "e4m3")),
        (TypeError, "codes cannot be float32", lambda: decode(X, "hif8")),
        (TypeError, "float8_e5m2", lambda: decode(X.astype(ml_dtypes.float8_e5m2), "e4m3")),
        (TypeError, "not float64", lambda: decode(ALL_CODES, "e4m3", float)),
        (ValueError, "unknown scaling 'column'", lambda: cr.quantize(X, "e4m3", "column")),
        (ValueError, "from 1 to 448", lambda: cr.quantize(X, "e4m3", target=449)),
        (ValueError, "from 1 to 127", lambda: cr.quantize(X, "int8", target=np.nan)),
        (ValueError, "history is 0", lambda: cr.formats.DelayedScaling(history=0)),
        (ValueError, "margin is -1", lambda: cr.formats.DelayedScaling(margin=-1)),
        (ValueError, "unknown recipe 'fp4'", lambda: Recipe("fp4")),
        (ValueError, "unknown role 'bias'", lambda: Recipe("e4m3").format("bias")),
        (ValueError, "unknown framework", lambda: Recipe("e4m3").dtype("weights", "mlx")),
    ],
)
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_the_instruction_set_is_a_checked_setting(monkeypatch):
    monkeypatch.setenv("CLOSERANKS_ISA", "avx2" if "neon" in _native.supported_isas() else "neon")
    with pytest.raises(ValueError, match="CLOSERANKS_ISA"):
        encode(X, "e4m3")


@pytest.mark.parametrize(
    ("name", "formats", "targets"),
    [
        ("e4m3", ["e4m3", "e4m3", "e4m3"], [448, 448, 448]),
        ("hybrid", ["e4m3", "e4m3", "e5m2"], [448, 448, 57344]),
        ("hif8", ["hif8", "hif8", "hif8"], [15, 15, 224]),
    ],
)
def test_recipes(name, formats, targets):
    recipe, x = Recipe(name), np.array([0.25, -2, 1], np.float32)
    roles = ["activations", "weights", "gradients"]
    for role, format, target in zip(roles, formats, targets, strict=True):
        assert (recipe.format(role), recipe.target(role)) == (format, target)
        codes = recipe.quantize(x, role).codes.view(recipe.dtype(role, "numpy"))
        assert codes.astype("f4").tolist() == [target / 8, -target, target / 2]


def test_only_hifloat8_needs_explicit_dtypes_on_an_npu(monkeypatch):
    assert Recipe("hybrid").npu_matmul_arguments() == {}
    hifloat8 = object()
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(hifloat8=hifloat8))
    recipe = Recipe("hif8")
    assert recipe.npu_matmul_arguments() == {"x1_dtype": hifloat8, "x2_dtype": hifloat8}
    assert recipe.npu_matmul_arguments(True) == {"x_dtype": hifloat8, "weight_dtype": hifloat8}
