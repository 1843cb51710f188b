"""Sampling images at the points of a grid, and the gradients of that.

Images are [batch, channels, *space]. A grid is [batch, *points, len(space)]: it names the last axis first, and runs
from -1 to 1 over the image.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import scatters, views
from tilewright.graph.ops.elementwise import cast, widen
from tilewright.graph.ops.polynomials import polynomial
from tilewright.graph.ops.reductions import reduce
from tilewright.graph.ops.views import At
from tilewright.graph.scalar import Scalar, apply, select
from tilewright.indexing.expression import ONE, Index, as_index

_A = -0.75  # of Keys's cubic kernel
# For each tap, its distance from the pixel before the point, and its weight as a polynomial of the point's own.
_KERNELS: dict[str, dict[int, list[float]]] = {
    "nearest": {0: [1]},
    "linear": {0: [1, -1], 1: [0, 1]},
    "cubic": {
        -1: [0, _A, -2 * _A, _A],
        0: [1, 0, -_A - 3, _A + 2],
        1: [0, -_A, 2 * _A + 3, -_A - 2],
        2: [0, 0, _A, -_A],
    },
}


class _Tap(NamedTuple):
    pixel: Scalar  # always inside the image
    is_inside: Scalar
    weight: Scalar
    slope: Scalar  # of the weight, along the grid's coordinate


@dataclass(frozen=True)
class Sampling:
    kernel: str  # nearest, linear or cubic
    padding: str  # zeros, border or reflection
    aligns_corners: bool  # whether -1 and 1 are the centres of the outer pixels, and not their edges

    def _padded(self, position: Scalar, last: Scalar) -> tuple[Scalar, Scalar]:
        """Where a position reads, and the derivative of that."""
        slope: Scalar = scalar.literal(1, position.dtype)
        if self.padding == "reflection":
            margin = 0 if self.aligns_corners else 0.5
            period = (last + 2 * margin) * 2
            mirrored = position + margin - apply("round", (position + margin) / period) * period
            position = select(period.equals(0), 0, apply("abs", mirrored) - margin)
            slope = select(mirrored < 0, -slope, slope)
        if self.padding != "zeros":
            slope = select((position > 0) & (position < last), slope, 0)
            position = select(position > 0, select(position > last, last, position), 0)
        return position, slope

    def taps(self, grid: Tensor, point: At, axis: int, extent: Index) -> Iterator[_Tap]:
        """What a point reads along one axis of space."""
        coordinate = widen(grid.read([*point, grid.shape[-1] - 1 - axis]))
        last = scalar.cast(scalar.index_value(extent - 1), coordinate.dtype)
        slope = (last if self.aligns_corners else last + 1) * 0.5
        position = (coordinate + 1) * slope if self.aligns_corners else (coordinate + 1) * slope - 0.5
        if self.kernel != "cubic":  # which pads each tap instead
            position, bend = self._padded(position, last)
            slope = slope * bend
        base = apply("round" if self.kernel == "nearest" else "floor", position)
        for distance, weight in _KERNELS[self.kernel].items():
            pixel = self._padded(base + distance, last)[0] if self.kernel == "cubic" else base + distance
            is_inside = (pixel > -0.5) & (pixel < last + 0.5)
            yield _Tap(
                scalar.cast(select(is_inside, apply("round", pixel), 0), DType.INT64),
                is_inside,
                polynomial(weight, position - base),
                polynomial([n * c for n, c in enumerate(weight)][1:] or [0], position - base) * slope,
            )


def _weighted(value: Scalar, corner: Sequence[_Tap], derived_axis: int | None = None) -> Scalar:
    factors = (tap.slope if axis == derived_axis else tap.weight for axis, tap in enumerate(corner))
    is_inside = functools.reduce(Scalar.__and__, (tap.is_inside for tap in corner))
    return select(is_inside, value * functools.reduce(Scalar.__mul__, factors), 0)


def _interpolate(x: Tensor, grid: Tensor, how: Sampling, owner: str, derived_axis: int | None = None) -> Tensor:
    def element(at: At) -> Scalar:
        def term(corner: Sequence[_Tap]) -> Scalar:
            pixel = views.lookup(x, [*at[:2], *(tap.pixel for tap in corner)], owner, wraps=False)
            return _weighted(widen(pixel), corner, derived_axis)

        taps = (how.taps(grid, (at[0], *at[2:]), axis, extent) for axis, extent in enumerate(x.shape[2:]))
        return functools.reduce(Scalar.__add__, map(term, itertools.product(*taps)))

    return compute([*x.shape[:2], *grid.shape[1:-1]], element)


def sample(x: Tensor, grid: Tensor, how: Sampling, owner: str) -> Tensor:
    return cast(_interpolate(x, grid, how, owner), x.dtype)


def grid_gradient(gradient: Tensor, x: Tensor, grid: Tensor, how: Sampling, owner: str) -> Tensor:
    def along(axis: int) -> Tensor:
        slopes = _interpolate(x, grid, how, owner, axis)
        products = compute(slopes.shape, lambda at: slopes.read(at) * widen(gradient.read(at)))
        return views.reshape(reduce("add", products, [1], keep_axes=False), [*grid.shape[:-1], ONE])

    return views.concatenate([along(axis) for axis in reversed(range(x.rank - 2))], grid.rank - 1)


def image_gradient(gradient: Tensor, x: Tensor, grid: Tensor, how: Sampling) -> Tensor:
    """One scatter, whose updates begin with an axis of taps for each axis of space."""
    rank = x.rank - 2

    def corner(at: At) -> Iterator[_Tap]:
        for axis, extent in enumerate(x.shape[2:]):
            chosen, *others = how.taps(grid, (at[rank], *at[rank + 2 :]), axis, extent)
            for number, other in enumerate(others, 1):
                is_other = scalar.index_value(at[axis]).equals(number)
                chosen = _Tap(*(select(is_other, *pair) for pair in zip(other, chosen, strict=True)))
            yield chosen

    def place(at: At) -> list[Index | Scalar]:
        return [*at[rank : rank + 2], *(select(tap.is_inside, tap.pixel, -1) for tap in corner(at))]

    shape = [*[as_index(len(_KERNELS[how.kernel]))] * rank, *gradient.shape]
    updates = compute(shape, lambda at: _weighted(widen(gradient.read(at[rank:])), list(corner(at))))
    return scatters.scatter("add", views.full(x.shape, scalar.literal(0, updates.dtype)), updates, place)
