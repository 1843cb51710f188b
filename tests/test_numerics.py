"""Types, special values and accuracy, against NumPy."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from support import assert_all_close, assert_close, code_of, integers, normal, run

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, bfloat16, np.float32, np.float64]
SPECIAL = np.float32([0, -0.0, 1e-45, -1e-40, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 3e38, -3e38, np.inf, -np.inf, np.nan])
SAMPLES = 1 << 15

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:test_numerics")


def _any_bits(dtype, count, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def _uniform(low, high):
    return np.random.default_rng(1).uniform(low, high, SAMPLES).astype(np.float32)


def _worst_ulps(actual, exact):
    """Also checks that NaN, infinity and the sign of every result are right."""
    rounded = exact.astype(np.float32)
    finite, is_number = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(rounded[is_number]))
    return np.max(np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite])).astype(np.float64))


@pytest.mark.parametrize(
    ("op", "exact", "low", "high", "ulps"),
    [
        ("Exp", np.exp, -105, 90, 1.5),
        ("Log", np.log, 0.25, 4, 1.5),
        ("Tanh", np.tanh, -3, 3, 2),
        ("Erf", np.vectorize(math.erf), -4, 4, 2),
        ("Sqrt", np.sqrt, 0, 4, 0.5),
        ("Reciprocal", np.reciprocal, -4, 4, 0.5),
    ],
)
def test_accuracy_in_ulps(where, op, exact, low, high, ulps):
    x = np.concatenate([SPECIAL, _any_bits(np.float32, SAMPLES), _uniform(low, high)])
    assert _worst_ulps(run(where, lambda b, x: b.node(op, x), x)[0], exact(x.astype(np.float64))) <= ulps


def test_power_is_accurate_over_its_whole_range(where):
    bases = np.concatenate(
        [np.abs(_any_bits(np.float32, SAMPLES, seed=2)), np.random.default_rng(3).uniform(0.5, 2, SAMPLES)]
    )
    exponents = np.tile(_uniform(-104, 89), 2) / np.log(bases)
    special = np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))
    x, y = np.hstack([special, [bases, exponents]]).astype(np.float32)
    exact = np.power(x.astype(np.float64), y.astype(np.float64))
    assert _worst_ulps(run(where, lambda b, x, y: b.Pow(x, y), x, y)[0], exact) <= 4


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_at_their_own_width(where, dtype):
    limits = np.iinfo(dtype)
    x = np.concatenate([np.array([limits.min, limits.max], dtype), _any_bits(dtype, 35)])
    y = np.concatenate([np.array([-1, 1]).astype(dtype), _any_bits(dtype, 35, seed=1) >> limits.bits // 2 | 1])
    quotients = [
        abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) for a, b in zip(x.tolist(), y.tolist(), strict=True)
    ]
    expected = {
        "Add": x + y,
        "Mul": x * y,
        "Div": np.array([quotient % 2**64 for quotient in quotients], np.uint64).astype(dtype),
        "Max": np.maximum(x, y),
        "Less": x < y,
    }

    def function(b, x, y):
        return [*(b.node(op, x, y) for op in expected), b.Abs(x), b.ReduceMin(x, keepdims=0), b.ArgMax(x, keepdims=0)]

    assert_all_close(run(where, function, x, y), [*expected.values(), np.abs(x), x.min(), x.argmax()])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64])
def test_each_op_rounds_to_its_type(where, dtype):
    x, y = normal(5, 37, dtype=dtype), normal(37, dtype=dtype)
    outputs = run(where, lambda b, x, y: [b.Div(b.Add(b.Mul(x, y), x), y), b.Sqrt(b.Abs(x)), b.Less(x, y)], x, y)
    assert_all_close(outputs, [(x * y + x) / y, np.sqrt(np.abs(x)), x < y], tolerance=0)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_floats_accumulate_in_float32(where, dtype):
    x = np.ones((3, 4096), dtype)
    outputs = run(where, lambda b, x: [b.ReduceSum(x, [1]), b.MatMul(x, b.Transpose(x)), b.Softmax(x)], x)
    assert_all_close(outputs, [np.full((3, 1), 4096, dtype), np.full((3, 3), 4096, dtype), np.full_like(x, 2**-12)], 0)


@pytest.mark.parametrize("source", [np.bool_, *INTEGERS, *FLOATS])
def test_casts(where, source):
    """A float outside an integer type's range has no defined result."""
    x = (
        np.float32([0, 0.4, 0.5, 1, 2.7, 100.9, 127])
        if source in FLOATS
        else _any_bits(np.int64, 19) >> np.arange(19) * 3
    )
    x = np.append(x, x[:1] * 0).astype(source)
    types = [np.bool_, *INTEGERS, *FLOATS]
    outputs = run(where, lambda b, x: [b.Cast(x, to=code_of(dtype)) for dtype in types], x)
    assert_all_close(outputs, [x.astype(dtype) for dtype in types], tolerance=0)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrowing_rounds_to_even_and_keeps_special_values(where, dtype):
    ties = np.float32(1 + np.arange(64) * 2.0**-11)
    x = np.concatenate([SPECIAL, ties, -ties, _any_bits(np.float32, 2000)])
    (result,) = run(where, lambda b, x: b.Cast(b.Cast(x, to=code_of(dtype)), to=code_of(np.float32)), x)
    assert_close(result, x.astype(dtype).astype(np.float32), tolerance=0)


def test_float64_rounds_to_float16_once(where):
    near_ties = (1 + np.arange(1, 16, 2) * 2.0**-11)[:, None] + [-(2.0**-40), 0, 2.0**-40]
    x = np.concatenate([near_ties.ravel(), -near_ties.ravel(), SPECIAL, [1e300, 1e-300, 65520 - 1e-9]])
    assert_close(run(where, lambda b, x: b.Cast(x, to=code_of(np.float16)), x)[0], x.astype(np.float16), tolerance=0)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_the_mean_of_integers_does_not_wrap(where, dtype):
    x = np.full((2, 256), np.iinfo(dtype).max, dtype)
    assert_close(run(where, lambda b, x: b.ReduceMean(x, [1]), x)[0], x[:, :1])


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float32])
def test_padding_never_wins_a_max_pool(where, dtype):
    x = np.array([[[0, 0, 1, 0]]], dtype) if dtype is np.bool_ else np.array([[[-128, -128, -3, -9]]], dtype)
    assert_close(run(where, lambda b, x: b.MaxPool(x, kernel_shape=[2], pads=[1, 1]), x)[0], x[..., [0, 0, 2, 2, 3]])


def _with_special_values(*shape):
    x = normal(*shape)
    x[0, -1], x[1, 0], x[2, 5], x[3], x[4, [2, 9]] = np.nan, np.inf, -np.inf, -np.inf, np.nan
    return x


def test_nan_and_infinity_pass_through(where):
    x = _with_special_values(7, 37)

    def function(b, x):
        reduced = [b.node(op, x, [axis], keepdims=0) for op in ("ReduceMax", "ReduceMin") for axis in (0, 1)]
        return [*reduced, b.Relu(x), b.Clip(x, -1.0, 1.0), b.Sigmoid(x), b.Softmax(x), b.LogSoftmax(x)]

    shifted = x - x.max(1, keepdims=True)
    total = np.exp(shifted).sum(1, keepdims=True)
    expected = [x.max(0), x.max(1), x.min(0), x.min(1), np.maximum(x, 0), x.clip(-1, 1), 1 / (1 + np.exp(-x))]
    assert_all_close(run(where, function, x), [*expected, np.exp(shifted) / total, shifted - np.log(total)])


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_padding_a_tile_adds_no_nan(where, dtype):
    x, y = _with_special_values(7, 37).astype(dtype), np.abs(normal(37, 19)).astype(dtype)
    expected = (x.astype(np.float32)[:, :, None] * y.astype(np.float32)).sum(1).astype(dtype)
    assert_close(run(where, lambda b, x, y: b.MatMul(x, y), x, y)[0], expected)


def test_padding_stays_zero_after_fusion(where):
    x = np.abs(normal(5, 6))
    (result,) = run(where, lambda b, x: b.MatMul(b.Pad(b.Add(x, 1.0), [1, 1, 0, 2]), normal(9, 4)), x)
    assert_close(result, np.pad(x + 1, [(1, 0), (1, 2)]) @ normal(9, 4))


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("length", [37, 150_001])
def test_positions_of_extrema_follow_numpy(where, length, last):
    x = _with_special_values(6, length)
    x[5, [3, -2]], x[5, [4, -7]] = 9, -9

    def function(b, x):
        return [b.node(op, x, axis=1, keepdims=0, select_last_index=last) for op in ("ArgMax", "ArgMin")]

    expected = [length - 1 - find(x[:, ::-1], 1) if last else find(x, 1) for find in (np.argmax, np.argmin)]
    assert_all_close(run(where, function, x), expected)


def test_log_softmax_keeps_a_small_log_probability(where):
    x = np.float32([[0, -18, -18], [-40, 0, -50], [2, 2, -1], [-5, -9, 0]])
    shifted = (x - x.max(1, keepdims=True)).astype(np.float64)
    exact = shifted - np.log1p(np.exp(np.sort(shifted)[:, :-1]).sum(1, keepdims=True))
    np.testing.assert_allclose(run(where, lambda b, x: b.LogSoftmax(x), x)[0], exact, rtol=1e-6)


def test_layer_norm_survives_a_large_mean(where):
    x = integers(-8, 8, 3, 64, dtype=np.float32) + 10_000
    centered = x.astype(np.float64) - x.mean(1, np.float64, keepdims=True)
    expected = centered / np.sqrt(centered.var(1, keepdims=True) + 1e-5)
    (result,) = run(where, lambda b, x: b.LayerNormalization(x, np.ones(64, np.float32)), x)
    assert_close(result, expected.astype(np.float32))


@pytest.mark.parametrize("name", ["Gelu", "Sigmoid", "Tanh"])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_activations_rounded_to_16_bits_are_within_an_ulp(gpu, name, dtype):
    """The GPU takes short cuts there. GELU's tail cancels in float32 too, so it also has an absolute limit."""
    x = np.concatenate([np.linspace(-9, 9, 4090), [np.inf, np.nan, 3e4, -3e4, 0, 1e-4]]).astype(dtype)
    wide = x.astype(np.float64)
    with np.errstate(all="ignore"):
        gelu = wide * np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2
        expected = {"Gelu": gelu, "Sigmoid": 1 / (1 + np.exp(-wide)), "Tanh": np.tanh(wide)}[name]
    (actual,) = run(gpu, lambda b, x: b.node(name, x), x)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=float(finfo(dtype).eps), atol=1e-6)
