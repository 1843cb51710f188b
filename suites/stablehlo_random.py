"""Draws the settings of StableHLO's many-sided ops at random, and compares each result with JAX's.

python suites/stablehlo_random.py [--count 100] [--seed 0] [FAMILY ...]
"""

import argparse
import sys
from functools import partial

import jax
import numpy as np
from jax import lax

import tilewright


class Draw:
    def __init__(self, *seed):
        self.generator = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.generator.integers(low, high + 1))

    def numbers(self, count, low, high):
        return tuple(self.number(low, high) for _ in range(count))

    def order(self, count):
        return tuple(map(int, self.generator.permutation(count)))

    def padding(self, count, low):
        return [self.numbers(2, low, 3) for _ in range(count)]

    def array(self, shape, may_be_complex=True):
        """Small whole numbers, so that sums are exact and ties are many."""
        real, imaginary = self.generator.integers(-4, 5, (2, *shape))
        is_complex = may_be_complex and self.number(0, 3) == 0
        return np.asarray(real + 1j * imaginary, np.complex64) if is_complex else np.asarray(real, np.float32)


def convolution(draw):
    rank, groups, is_of_batch = draw.number(1, 3), draw.number(1, 3), draw.number(0, 1)
    batch, channels, filters = draw.numbers(3, 1, 3)
    images = [batch * groups, channels] if is_of_batch else [batch, channels * groups]
    orders = [draw.order(rank + 2) for _ in range(3)]
    x = draw.array([*images, *draw.numbers(rank, 3, 7)]).transpose(np.argsort(orders[0]))
    weight = draw.array([filters * groups, channels, *draw.numbers(rank, 1, 3)], False).transpose(np.argsort(orders[1]))
    strides, spacings, dilations = (draw.numbers(rank, 1, draw.number(1, 3)) for _ in range(3))
    counts = (1, groups) if is_of_batch else (groups, 1)
    padding, rest = draw.padding(rank, -1), (dilations, lax.ConvDimensionNumbers(*orders), *counts)

    def function(x, weight):
        return lax.conv_general_dilated(x, weight, strides, padding, spacings, *rest)

    def reference(x, weight):
        """Op by op, as XLA's own convolution is wrong for some negative padding."""
        amounts = {axis: (*pair, n - 1) for axis, pair, n in zip(orders[0][2:], padding, spacings, strict=True)}
        padded = lax.pad(x, x.dtype.type(0), [amounts.get(axis, (0, 0, 0)) for axis in range(x.ndim)])
        return lax.conv_general_dilated(padded, weight, strides, "VALID", None, *rest)

    function.reference = reference
    return function, x, weight.astype(x.dtype)


def product(draw):
    batch, summed, rows, columns = (draw.numbers(draw.number(0, 2), 0, 6) for _ in range(4))
    arrays, places = [], []
    for free in rows, columns:
        places.append(draw.order(len(batch + summed + free)))
        arrays.append(draw.array(batch + summed + free).transpose(np.argsort(places[-1])))
    numbers = [x[len(batch) : len(batch + summed)] for x in places], [x[: len(batch)] for x in places]
    return partial(lax.dot_general, dimension_numbers=numbers), *(x.astype(np.result_type(*arrays)) for x in arrays)


def windows(draw):
    rank = draw.number(1, 3)
    taps, strides, spacings, dilations = (draw.numbers(rank, 1, draw.number(1, 4)) for _ in range(4))
    padding = draw.padding(rank, 0)
    initial, combine = [(0.0, lax.add), (-np.inf, lax.max), (-np.inf, jax.numpy.logaddexp)][draw.number(0, 2)]

    def function(x):
        pooled, backward = jax.vjp(lambda y: lax.reduce_window(y, np.inf, lax.min, taps, strides, padding), x)
        return lax.reduce_window(x, initial, combine, taps, strides, padding, spacings, dilations), backward(pooled)

    return function, draw.array(draw.numbers(rank, 1, 7), False)


def indexing(draw):
    """A gather with its gradient, which is a scatter."""
    shape, points = draw.numbers(draw.number(1, 4), 1, 5), draw.numbers(draw.number(0, 2), 0, 4)
    axes = draw.order(len(shape))
    batch, others = axes[: draw.number(0, len(shape) > 1)], axes[1:] or axes
    collapsed, indexed = sorted(others[: draw.number(0, len(others))]), others[draw.number(0, len(others) - 1) :]
    sizes = [1 if axis in (*batch, *collapsed) else draw.number(1, n) for axis, n in enumerate(shape)]
    indices = draw.generator.integers(-1, 5, (*points, *(shape[axis] for axis in batch), len(indexed)), np.int32)
    spanned = len(shape) - len(batch) - len(collapsed)
    offsets = sorted(draw.order(indices.ndim - 1 + spanned)[:spanned])
    numbers = lax.GatherDimensionNumbers(tuple(offsets), tuple(collapsed), indexed, batch, (len(points),) * len(batch))
    mode = ["clip", "fill"][draw.number(0, 1)]

    def function(x, indices):
        gathered, backward = jax.vjp(lambda y: lax.gather(y, indices, numbers, sizes, mode=mode, fill_value=1), x)
        return gathered, backward(gathered)

    return function, draw.array(shape), indices


def transform(draw):
    x = draw.array([draw.number(1, 3), draw.number(1, 9), draw.number(1, 300)])
    kinds = jax.numpy.fft.fft2, jax.numpy.fft.ifft, lambda x: jax.numpy.fft.rfft2(x.real)
    return [*kinds, partial(jax.numpy.fft.irfft, n=draw.number(2, 300))][draw.number(0, 3)], x


FAMILIES = {family.__name__: family for family in (convolution, product, windows, indexing, transform)}


def agrees(actual, expected):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    expected = np.asarray(expected)
    return np.allclose(actual, expected, 1e-5, 1e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=0), True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    options, failures = parser.parse_args(), 0
    for name in options.families:
        right = 0
        for seed in range(options.seed, options.seed + options.count):
            function, *arguments = FAMILIES[name](Draw(seed))
            expected = getattr(function, "reference", jax.jit(function))(*arguments)
            try:
                outcome = jax.tree.all(jax.tree.map(agrees, tilewright.jit(function)(*arguments), expected)) or "wrong"
            except Exception as error:
                outcome = repr(error)
            right += outcome is True
            if outcome is not True:
                print(f"{name} --seed {seed}: {outcome}", flush=True)
        print(f"{name}: {right} of {options.count} right", flush=True)
        failures += options.count - right
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
