"""Scaled quantisation: each scaling, awkward values and layouts, and its collectives."""

import dataclasses
import pickle
import random

import ml_dtypes
import numpy as np
import pytest

import closeranks as cr
import format_oracle as oracle
from closeranks.formats import DelayedScaling, decode, encode
from format_oracle import TARGETS, VALUE_DTYPES, assert_same
from layouts import Dlpack, Numpy, guarded_memory, random_layout
from ranks import run_joined, run_program

SCALINGS = ["tensor", "row", "block", "mx"]
each_format = pytest.mark.parametrize("format", TARGETS)


def gaussian(shape, dtype="f4", seed=0):
    """Neighbouring rows differ in size, so that a wrong scale shows."""
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape) * 10 ** rng.uniform(-2, 2, (*shape[:-1], 1))).astype(dtype)


@each_format
def test_each_scaling_against_the_oracle(isa, format):
    for shape in [(1,), (7, 1), (300, 3), (2, 3, 129), (40, 256), (2, 9001)]:
        for dtype in VALUE_DTYPES:
            for scaling in SCALINGS:
                x = gaussian(shape, dtype)
                x[shape[0] // 2 :][1:2] = 0
                codes, scales, values = oracle.quantize(x, format, scaling)
                q = cr.quantize(x, format, scaling)
                assert_same(q.scales, scales)
                assert_same(q.codes, codes)
                assert_same(q.dequantize("float32"), values)
                assert_same(q.dequantize(), values.astype(dtype))


@each_format
@pytest.mark.parametrize("block", [(128, 128), (32, 32), (32, 1), (1, 32), (3, 7), (500, 500)])
def test_blocks_of_any_shape_and_each_rounding_against_the_oracle(isa, format, block):
    kinds = [("block", "none"), ("block", "up"), ("block", "ocp"), ("mx", "up"), ("mx", "ocp")]
    shape = (2, 20, 23) if block == (3, 7) else (2, 130, 40 if 1 in block else 150)
    for (scaling, rounding), dtype in zip(kinds, VALUE_DTYPES * 2, strict=False):
        x = gaussian(shape, dtype)
        matrices = [oracle.quantize_blocks(each, format, block, rounding) for each in x]
        codes, scales, values = map(np.stack, zip(*matrices, strict=True))
        q = cr.quantize(x, format, scaling, block=block, scale_rounding=rounding)
        stored = q.scales.view(ml_dtypes.float8_e8m0fnu) if scaling == "mx" else q.scales
        assert_same(stored.astype("f4"), scales)
        assert_same(q.codes, codes)
        foreign = cr.formats.Quantized(q.codes, stored, format, scaling, "float32", shape[2], block)
        assert_same(foreign.dequantize(), values)


def test_ocp_clips_where_rounding_up_would_not():
    x = np.array([[480, 1], [511, 1], [512, 1], [0, 0], [1e-40, 0], [np.inf, 480]], "f4")
    q = cr.quantize(x, "e4m3", "mx", scale_rounding="ocp")
    assert q.scales.ravel().tolist() == [127, 127, 128, 0, 0, 127]
    assert q.dequantize()[:3, 0].tolist() == [448, 448, 512]
    assert not np.isfinite(q.dequantize()[5, 0])
    assert cr.quantize(x[3], "e4m3", "block", scale_rounding="up").scales.tolist() == [1]


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_ragged_tall_blocks_are_gathered_along_any_dim(dim):
    def own(rank):
        return cr.quantize(gaussian((2, 5, 9), seed=rank), "e4m3", "block", block=(2, 4))

    expected = np.concatenate([own(rank).dequantize() for rank in range(3)], dim)
    for whole in run_joined(3, lambda comm: own(comm.rank).all_gather(comm, dim).dequantize()):
        assert_same(whole, expected)


@pytest.mark.parametrize(
    ("scaling", "options", "message"),
    [
        ("row", {"block": (2, 2)}, "only 'block' and 'mx'"),
        ("block", {"block": (0, 2)}, "two positive numbers"),
        ("block", {"block": (2,)}, "two positive numbers"),
        ("mx", {"scale_rounding": "none"}, "must be up or ocp"),
        ("mx", {"scale_rounding": "down"}, "choose from none, up, ocp"),
    ],
)
def test_bad_blocks_and_roundings(scaling, options, message):
    with pytest.raises(ValueError, match=message):
        cr.quantize(gaussian((4, 4)), "e4m3", scaling, **options)


def test_mx_rounds_its_scale_up():
    x = np.array([[448], [np.nextafter(np.float32(448), np.float32(480))], [480], [0]], "f4")
    assert cr.quantize(x, "e4m3", "mx").scales.ravel().tolist() == [127, 128, 128, 0]


@each_format
@pytest.mark.parametrize("dtype", VALUE_DTYPES, ids=str)
def test_the_smallest_and_largest_values_survive(isa, format, dtype):
    limits = ml_dtypes.finfo(dtype)
    tiniest, largest = float(limits.smallest_subnormal), float(limits.max)
    maxima = [tiniest * n for n in (1, 3, 128, 190, 449, 640, 2**16, 2**24)] + [largest]
    x = (np.array(maxima)[:, None] * [1, -1]).astype(dtype)
    for scaling in ("row", "mx"):
        for seed in (None, 1):
            values = cr.quantize(x, format, scaling, seed=seed).dequantize()
            # E8M0 ends at 2**-127, so it cannot scale the tiniest values up.
            floor = 2.0**-127 if scaling == "mx" else 0
            np.testing.assert_allclose(values.astype("f8"), x.astype("f8"), 0.25, floor)


@each_format
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_a_non_finite_value_shows_and_spares_the_others(isa, format, special):
    for dtype in VALUE_DTYPES:
        for scaling, shared in zip(SCALINGS, [3 * 133, 133, 5, 5], strict=True):
            x = gaussian((3, 133), dtype)
            x[1, 130] = 0
            expected = cr.quantize(x, format, scaling).dequantize()
            x[1, 130] = special
            values = cr.quantize(x, format, scaling).dequantize()
            finite = np.isfinite(values)
            assert_same(
                values[1, 130], dtype.type(np.nan if format in ("e4m3", "int8") else special)
            )
            assert (~finite).sum() == (shared if format == "int8" else 1)
            assert_same(values[finite], expected[finite])


@each_format
def test_stochastic_rounding_is_unbiased_and_differs_between_rows(isa, format):
    x = np.tile(gaussian((45,)), (4000, 1))
    values = cr.quantize(x, format, "mx", seed=3).dequantize()
    five_sigma = 5 * np.ptp(values, axis=0) / 2 / np.sqrt(len(x))
    assert (np.abs(values.mean(axis=0, dtype="f8") - x[0]) <= five_sigma + 1e-4 * abs(x[0])).all()


@pytest.mark.parametrize("kind", [Numpy, Dlpack])
def test_strides_change_nothing(kind):
    rng = random.Random(0)
    for scaling in SCALINGS * 10:
        x = gaussian((3, 2, 37), rng.choice(["f4", "f2"]))
        layout = random_layout(rng, x.shape, x.dtype, kind)
        memory = guarded_memory(layout)
        layout.fill(memory, x)
        strided = kind.wrap(layout.view(memory))
        assert_same(encode(strided, "hif8", seed=1), encode(x, "hif8", seed=1))
        values = cr.quantize(strided, "e4m3", scaling).dequantize()
        assert_same(values, oracle.quantize(x, "e4m3", scaling)[2].astype(x.dtype))
    codes = oracle.ALL_CODES.reshape(16, 16).T
    assert_same(decode(kind.wrap(codes), "e4m3"), oracle.decode(codes, "e4m3"))


def test_an_array_of_another_library_comes_back_as_one():
    class Foreign(Dlpack):
        def __array_namespace__(self):
            return Foreign

        @staticmethod
        def from_dlpack(array):
            return Foreign(np.from_dlpack(array))

    x = gaussian((2, 40), "f2")
    q = cr.quantize(Foreign(x), "int8", "row")
    codes, scales, values = oracle.quantize(x, "int8", "row")
    for result, expected in [
        (q.codes, codes),
        (q.scales, scales),
        (q.dequantize("float32"), values),
    ]:
        assert type(result) is Foreign
        assert_same(np.from_dlpack(result), expected)


@pytest.mark.parametrize(
    ("shape", "scale_shapes"),
    [
        ((), [(), (), (), ()]),
        ((0,), [(1,), (1,), (0,), (0,)]),
        ((2, 0), [(1, 1), (2, 1), (2, 0), (2, 0)]),
        ((0, 130), [(1, 1), (0, 1), (0, 2), (0, 5)]),
    ],
)
def test_scalars_and_empty_arrays(shape, scale_shapes):
    x = np.full(shape, 448, np.float32)
    assert_same(decode(encode(x, "e4m3"), "e4m3"), x)
    for scaling, scale_shape in zip(SCALINGS, scale_shapes, strict=True):
        q = cr.quantize(x, "e4m3", scaling)
        assert_same(
            q.scales, np.full(scale_shape, np.uint8(127) if scaling == "mx" else np.float32(1))
        )
        assert_same(q.dequantize(), x)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_scales_that_do_not_fit_are_refused(scaling):
    q = cr.quantize(gaussian((3, 200)), "e4m3", scaling)
    with pytest.raises(ValueError, match="do not fit 600 codes"):
        dataclasses.replace(q, scales=np.ones((2, 1), "f4")).dequantize()
    with pytest.raises(TypeError, match="scales cannot be float64"):
        dataclasses.replace(q, scales=q.scales.astype("f8")).dequantize()


def test_torch_is_not_imported():
    run_program(
        1,
        """
        import sys, numpy, closeranks as cr
        cr.formats.Recipe("hif8").quantize(numpy.ones(3, "f2"), "weights").dequantize()
        assert not {"torch", "ml_dtypes"} & set(sys.modules)
        """,
    )


def test_delayed_scaling_follows_its_history():
    delayed = DelayedScaling(history=2, margin=1)

    def step(*values):
        q = cr.quantize(np.array(values, "f4"), "e5m2", delayed, target=28672)
        delayed.update()
        return q.scales.item() * 28672, q.dequantize().tolist()

    assert step(7, -3.5) == (7, [7, -3.5])
    assert step(1.75) == (14, [1.75])
    assert step(0) == (14, [0])
    assert step(-3e38, np.inf) == (14, [-28, np.inf])
    assert delayed.history == [7, 1.75]
    delayed = pickle.loads(pickle.dumps(delayed))
    assert step(0.875) == (14, [0.875])
    assert step(0.875) == (3.5, [0.875])


@each_format
def test_a_stale_scale_saturates(isa, format):
    delayed = DelayedScaling()
    cr.quantize(np.float32(TARGETS[format]), format, delayed)
    delayed.update()
    largest = oracle.magnitudes(format)[-1]
    values = cr.quantize(np.array([1e6, -3e38, 2], "f4"), format, delayed).dequantize()
    assert values.tolist() == [largest, -largest, 2]


def test_delayed_scaling_is_shared_by_a_group():
    def body(comm):
        delayed = DelayedScaling()
        for steps in ([1, 56, 3], [900, 2, np.nan], [4, 4, 5]):
            q = cr.quantize(np.float32(steps[comm.rank]), "e4m3", delayed)
            delayed.update(comm)
        return delayed.history, q.scales.item()

    assert run_joined(3, body) == [([56, 5], 0.125)] * 3


def test_gathering_keeps_the_scales_of_each_rank():
    def body(comm):
        for format, scaling in zip([*TARGETS] * 2, SCALINGS + SCALINGS[::-1], strict=True):
            parts = [gaussian((2, 3, 133), seed=rank) for rank in range(comm.size)]
            values = [oracle.quantize(part, format, scaling)[2] for part in parts]
            for dim in (0, 1, -1):
                once = cr.quantize(parts[comm.rank], format, scaling).all_gather(comm, dim)
                expected = np.concatenate(values, dim)
                assert_same(once.dequantize(), expected)
                for again in (0, 2):
                    twice = once.all_gather(comm, again)
                    assert_same(twice.dequantize(), np.concatenate([expected] * comm.size, again))

    run_joined(3, body)


def test_ranks_that_gather_different_formats_are_told():
    def body(comm):
        q = cr.quantize(np.ones(4, "f4"), ["e4m3", "hif8"][comm.rank])
        with pytest.raises(cr.Mismatch, match="format: rank 0 passed e4m3, rank 1 passed hif8"):
            q.all_gather(comm)
        with pytest.raises(cr.Mismatch):
            cr.quantize(np.ones((1 + comm.rank, 4), "f4"), "e4m3").all_gather(comm)
        return cr.quantize(np.float32(7 * comm.rank), "e4m3").all_gather(comm).dequantize().tolist()

    assert run_joined(2, body) == [[0, 7]] * 2


def test_a_rank_without_a_history_gets_the_delayed_scale_of_the_others():
    def body(comm):
        scaling, scales = cr.formats.DelayedScaling(history=2), []
        if comm.rank == 0:
            cr.quantize(np.float32([896]), "e4m3", scaling)
            scaling.update()
        for _ in range(3):
            scales.append(cr.quantize(np.float32([448]), "e4m3", scaling).scales.item())
            scaling.update(comm)
        return scales[1:]

    assert run_joined(2, body) == [[2, 1]] * 2


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "hif8", "int8"])
def test_an_mx_scale_that_would_overflow_is_capped(format):
    values = cr.quantize(np.float32([3e38, 1]), format, "mx", target=1).dequantize()
    assert values[0] == pytest.approx(3e38, rel=0.15)


def test_hifloat8s_own_dtype_decodes():
    values = np.float32([1.125, -20, 384])
    own = values.astype(cr.formats.Recipe("hif8").dtype("weights", "numpy"))
    assert np.array_equal(cr.formats.decode(own, "hif8"), values)
