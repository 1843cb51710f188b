"""Each family of StableHLO ops, against JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax_support import assert_trees_close, check, complex_normal
from support import integers, normal

import tilewright

SPECIAL = np.array([0, -0.0, 0.5, -0.5, 1.5, -2.5, 0.49999997, 8, 1e-20, -3e30, np.inf, -np.inf, np.nan], np.float32)
MATRIX, IMAGES = normal(5, 7), normal(2, 4, 7, 6)
DEFINITE = MATRIX @ MATRIX.T + np.eye(5, dtype=np.float32)
HERMITIAN = complex_normal(2, 4, 6) @ complex_normal(2, 4, 6).conj().swapaxes(1, 2)
WILD_INDICES = np.array([3, -9, 0, 3, 5, 2**31 - 1, 1], np.int32)


def each(*functions):
    return lambda *arguments: [function(*arguments) for function in functions]


def with_gradient(function):
    def both(*arguments):
        result, backward = jax.vjp(function, *arguments)
        return result, backward(jnp.sin(jnp.arange(result.size, dtype=result.dtype)).reshape(result.shape))

    return both


def convolution(strides, padding, **options):
    return with_gradient(partial(lax.conv_general_dilated, window_strides=strides, padding=padding, **options))


def solves(matrix, b):
    settings = [
        (True, True, False, False),
        (True, False, True, True),
        (False, True, True, False),
        (False, False, False, True),
    ]
    names = "left_side", "lower", "transpose_a", "conjugate_a"
    return [lax.linalg.triangular_solve(matrix, b, **dict(zip(names, x, strict=True))) for x in settings]


CASES = {
    "roundings": (
        each(
            jnp.sign, lax.round, jnp.rint, jnp.isfinite, partial(lax.reduce_precision, exponent_bits=5, mantissa_bits=3)
        ),
        SPECIAL,
    ),
    "expanded functions": (
        each(lax.lgamma, lax.digamma, lax.erfc, lax.bessel_i1e, jnp.cbrt, jnp.tan),
        np.abs(MATRIX) + 0.1,
    ),
    "bit casts": (
        each(
            lambda x: lax.bitcast_convert_type(x, np.uint8),
            lambda x: lax.bitcast_convert_type(x.astype(np.float16), np.int32),
        ),
        normal(3, 2),
    ),
    "complex functions": (
        each(jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.sqrt, jnp.sin, jnp.cos, jnp.tan, jnp.tanh, jnp.abs, jnp.sign),
        complex_normal(9),
    ),
    "complex pairs": (
        each(jnp.divide, jnp.power, jnp.maximum, jnp.matmul, jnp.not_equal),
        complex_normal(3, 3),
        complex_normal(3, 3, seed=1),
    ),
    "complex reductions": (each(jnp.sum, jnp.prod, jnp.cumprod, jnp.sort, jnp.arcsinh), complex_normal(19)),
    "transforms": (
        each(jnp.fft.fft2, jnp.fft.ifft, partial(jnp.fft.irfft, n=7), jnp.fft.irfft2),
        complex_normal(3, 70),
    ),
    "prime transform": (jnp.fft.rfft, normal(2, 67)),
    "products": (
        each(
            partial(jnp.einsum, "abcd,adcb->ab"),
            partial(jnp.einsum, "abcd,eDcb->Dade"),
            lambda x, y: (x > 0)[0, 0] @ (y > 0)[0, :, 0],
        ),
        IMAGES,
        normal(2, 6, 7, 4),
    ),
    "wider product": (
        partial(jnp.dot, preferred_element_type=np.int32),
        *(integers(-128, 128, 4, 4, seed=n, dtype=np.int8) for n in (0, 1)),
    ),
    "strided convolution": (convolution((2, 3), "SAME"), IMAGES, normal(3, 4, 3, 2)),
    "grouped convolution": (
        convolution((2, 1), [(2, -1), (0, 3)], feature_group_count=2, rhs_dilation=(1, 2)),
        IMAGES,
        normal(6, 2, 2, 3),
    ),
    "transposed convolution": (
        convolution((1, 1), [(1, 2), (0, 0)], lhs_dilation=(2, 3), dimension_numbers=("NHWC", "HWIO", "NHWC")),
        IMAGES,
        normal(3, 2, 6, 5),
    ),
    "pooling": (
        with_gradient(lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 2), "SAME")),
        IMAGES.round(),
    ),
    "dilated windows": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 3), (2, 1), [(1, 0), (2, 2)], (2, 1), (1, 2)),
        MATRIX,
    ),
    "scans": (each(jnp.cumsum, partial(lax.cummax, reverse=True), partial(lax.cumlogsumexp, reverse=True)), normal(37)),
    "extrema": (
        each(partial(jnp.argmax, axis=1), partial(jnp.argmin, axis=0)),
        np.where(MATRIX > 1, np.nan, MATRIX.round()),
    ),
    "any reducer": (
        lambda x: lax.reduce(x, np.int32(0), lax.bitwise_xor, (0, 2)),
        integers(0, 999, 19, 2, 17, dtype=np.int32),
    ),
    "sorting": (
        each(
            jnp.sort, partial(jnp.argsort, descending=True), partial(lax.top_k, k=5), lambda x: jnp.lexsort((x, x > 0))
        ),
        SPECIAL,
    ),
    "approximate top": (partial(lax.approx_min_k, k=2, reduction_dimension=0), MATRIX),
    "padding": (lambda x: lax.pad(x, x[0, 0], [(-1, 2, 1), (3, -2, 2)])[::2, ::-3], MATRIX),
    "windows at data": (
        lambda x, at: [
            (lax.dynamic_slice(x, (i, at[0]), (2, 3)), lax.dynamic_update_slice(x, -x[:2, :3], (at[0], i)))
            for i in at[1::2]
        ],
        MATRIX,
        WILD_INDICES,
    ),
    "gathers": (
        each(
            lambda x, i: x[i],
            lambda x, i: jnp.take(x, i, 1),
            lambda x, i: jnp.take_along_axis(x, i[None], 0, mode="clip"),
        ),
        MATRIX,
        WILD_INDICES,
    ),
    "scatters": (
        lambda x, i: [
            x.at[i].add(i[:, None] * x[0]),
            x.at[:, i].max(0.5),
            x.at[i[1:], 2:4].set(7),
            x.at[i].apply(jnp.sin),
        ],
        MATRIX,
        WILD_INDICES,
    ),
    "scattered windows": (
        with_gradient(lambda x: jax.vmap(lambda row, i: lax.dynamic_slice(row, (i,), (3,)))(x, WILD_INDICES[:5])),
        MATRIX,
    ),
    "overhanging windows": (
        lambda x, i: lax.scatter_add(x[0], i[:, None], x.T[:, :3], lax.ScatterDimensionNumbers((1,), (), (0,))),
        MATRIX,
        WILD_INDICES,
    ),
    "complex scatters": (
        lambda x, i: [x.at[i].multiply(1 + 2j), x.at[i[1:]].multiply(2j, unique_indices=True)],
        complex_normal(5, 2),
        WILD_INDICES,
    ),
    "factorizations": (
        each(jnp.linalg.cholesky, jnp.linalg.inv, lambda x: jnp.linalg.cholesky(x.at[3, 3].set(0))),
        DEFINITE,
    ),
    "complex factorizations": (lambda x: [jnp.linalg.cholesky(x), solves(x, x)], HERMITIAN),
    "loops": (
        lambda x: [
            with_gradient(lambda y: lax.scan(lambda total, row: (jnp.tanh(total + row), total @ x.T), x[0], y)[1])(x),
            lax.fori_loop(0, 3, lambda i, y: y.at[2 - i].set(y[i] + 1), x),
            lax.fori_loop(0, 3, lambda i, y: lax.dynamic_update_slice(y, x[:1, :4] * i, (i, 0)), x),
            lax.while_loop(lambda y: y.sum() < 99, lambda y: lax.fori_loop(0, 2, lambda i, z: z + x * x * i, y), x),
        ],
        MATRIX,
    ),
    "branches": (
        lambda x, at: [
            (lax.switch(i, [jnp.sin, jnp.abs, lambda y: y * x], x), lax.cond(i > 0, jnp.exp, jnp.cos, x))
            for i in at[:3]
        ],
        MATRIX,
        WILD_INDICES,
    ),
    "random numbers": (lambda seed: jax.random.normal(jax.random.key(seed), (3, 5)), np.int32(7)),
}
SIMULATED = "complex pairs", "strided convolution", "pooling", "windows at data", "scatters", "sorting", "branches"


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    check(*CASES[name], target="cpu")


@pytest.mark.parametrize("name", SIMULATED)
def test_on_the_gpu(name, gpu):
    check(*CASES[name], **gpu)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint64])
def test_integer_ops_have_a_value_for_every_argument(dtype):
    limits = np.iinfo(dtype)
    values = np.array(
        [limits.min, limits.max, 0, 1, 5, limits.bits - 1, limits.bits, limits.max * (not limits.min) or -1], dtype
    )
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    counts = (
        lambda x, _, count=count: count(x) for count in (lax.population_count, lax.clz, lax.bitwise_not, lax.sign)
    )
    with jax.enable_x64():
        check(each(lax.div, lax.rem, *shifts, *counts), *np.meshgrid(values, values), target="cpu")


def test_float64_keeps_its_precision():
    x = np.abs(normal(9, dtype=np.float64)) + 0.1
    with jax.enable_x64():
        results = tilewright.jit(each(lax.lgamma, jnp.cbrt, jnp.fft.fft), target="cpu")(x)
        assert_trees_close(results, [scipy.special.gammaln(x), np.cbrt(x), np.fft.fft(x)])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.complex64, np.bool_, np.uint8])
@pytest.mark.parametrize("count", [0, 1, 13, 130])
def test_constants_keep_their_bits(dtype, count):
    constant = np.resize(SPECIAL if dtype in (jnp.bfloat16, np.complex64) else [0, 1, 200], count).astype(dtype)
    check(lambda: constant, tolerance=0, target="cpu")
