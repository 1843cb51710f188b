"""Discrete Fourier transforms along one axis, as contractions with small matrices of roots of unity.

A length `rows * columns` takes transforms of length `rows`, a twist, and transforms of length `columns` (Cooley and
Tukey). A long prime length becomes a convolution, which transforms of a power of two compute (Bluestein).
"""

import math

import numpy as np

from tilewright.dtypes import Array
from tilewright.graph import limits, scalar
from tilewright.graph.ir import Constant, Tensor, compute
from tilewright.graph.ops import complexes, views
from tilewright.graph.ops.arranging import move_axis
from tilewright.graph.ops.complexes import Parts, compute_parts, read
from tilewright.graph.ops.elementwise import arithmetic
from tilewright.graph.ops.products import Pairing, contract
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Scalar, select
from tilewright.indexing.expression import ONE, ZERO, as_index
from tilewright.indexing.maps import Bound

_LONGEST_DIRECT = 64


def _roots(steps: Array, length: int, like: Parts) -> Parts:
    """`exp(-2 pi i * steps / length)`, exact at the quarter turns."""
    roots = np.exp(-2j * np.pi * (steps % length) / length)
    roots = np.where(4 * steps % length == 0, np.round(roots), roots)
    return tuple(Constant(part.astype(like[0].dtype.numpy)) for part in (roots.real, roots.imag))


def _times(x: Parts, factors: Parts, axis: int) -> Parts:
    """The axes of `factors` are those of `x` from `axis` on."""
    return compute_parts(
        x[0].shape, lambda at: complexes.multiply(read(factors, at[axis : axis + factors[0].rank]), read(x, at))
    )


def _reshaped(x: Parts, axis: int, count: int, *extents: int) -> Parts:
    shape = x[0].shape
    return tuple(views.reshape(part, [*shape[:axis], *map(as_index, extents), *shape[axis + count :]]) for part in x)


def _resized(x: Parts, axis: int, length: int) -> Parts:
    none, zero = [ZERO] * x[0].rank, scalar.literal(0, x[0].dtype)
    return tuple(views.pad(part, none, with_axis(none, axis, length - part.shape[axis]), zero) for part in x)


def _direct(x: Parts, axis: int, length: int) -> Parts:
    matrix, last = _roots(np.outer(range(length), range(length)), length, x), x[0].rank - 1
    parts = complexes.bilinear(lambda left, right: contract(left, right, Pairing([axis], [0])), x, matrix)
    return tuple(move_axis(part, last, axis) for part in parts)


def _by_convolution(x: Parts, axis: int, length: int) -> Parts:
    limits.TRANSFORM.check(padded := 1 << (2 * length - 2).bit_length(), f"padded, a Fourier transform of {length}")
    squares = np.arange(length) ** 2
    distances = np.minimum(np.arange(padded), padded - np.arange(padded))
    chirp, response = _roots(squares, 2 * length, x), _roots(-(distances**2), 2 * length, x)
    spectrum = transform(_resized(_times(x, chirp, axis), axis, padded), axis, padded)
    convolved = inverse(_times(spectrum, transform(response, 0, padded), axis), axis, padded)
    return _times(_resized(convolved, axis, length), chirp, axis)


def transform(x: Parts, axis: int, length: int) -> Parts:
    """`x` may be real, and has `length` elements along the axis."""
    limits.TRANSFORM.check(length, "a Fourier transform")
    if length <= _LONGEST_DIRECT:
        return _direct(x, axis, length)
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if rows == 1:
        return _by_convolution(x, axis, length)
    columns = length // rows
    x = transform(_reshaped(x, axis, 1, rows, columns), axis, rows)
    x = transform(_times(x, _roots(np.outer(range(rows), range(columns)), length, x), axis), axis + 1, columns)
    return _reshaped(tuple(move_axis(part, axis + 1, axis) for part in x), axis, 2, length)


def inverse(x: Parts, axis: int, length: int) -> Parts:
    """Swapping the parts before and after a transform turns it the other way."""
    return tuple(arithmetic(lambda value: value / length, part) for part in transform(x[::-1], axis, length)[::-1])


def transform_of_real(x: Tensor, axis: int, length: int) -> Parts:
    """The first half, from which the other follows."""
    return _resized(transform((x,), axis, length), axis, length // 2 + 1 if length else 0)


def inverse_to_real(half: Parts, axis: int, length: int) -> Tensor:
    """Each element also stands for its mirror image, unless it is its own."""

    def doubled(part: Tensor) -> Tensor:
        def element(at: At) -> Scalar:
            is_paired = scalar.within([Bound(at[axis] - ONE, as_index((length - 1) // 2))])
            return select(is_paired, part.read(at) * 2, part.read(at))

        return compute(part.shape, element)

    return inverse(_resized(tuple(map(doubled, half)), axis, length), axis, length)[0]
