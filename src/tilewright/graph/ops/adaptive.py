"""Pooling to a given size. Of `count` windows over `length` pixels, number `i` covers those that touch its share:

floor(i * length / count) <= pixel < ceil((i + 1) * length / count)
"""

import functools
import math
from collections.abc import Callable, Sequence

from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops.elementwise import cast, require_floats, widen
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.ops.views import At
from tilewright.graph.ops.windows import place_of_maximum
from tilewright.graph.scalar import Scalar, select
from tilewright.indexing.expression import ZERO, Index, Symbol, ceil_divide, product
from tilewright.indexing.maps import Bound, linearize


class _Overlaps:
    """Loops over the cells of `x` that touch one cell of another grid. The relation is the same in both directions."""

    def __init__(self, x: Tensor, grid: Sequence[Index]) -> None:
        self.x, self.grid, self.space = x, grid, x.shape[x.rank - len(grid) :]
        self.shape = (*x.shape[: -len(grid)], *grid)
        self.loops: tuple[Symbol, ...] = new_loops(
            length // count if length % count is ZERO else length // count + 2
            for length, count in zip(self.space, grid, strict=True)
        )

    def _ranges(self, at: At) -> list[tuple[Index, Index]]:
        cells = zip(at[-len(self.grid) :], self.space, self.grid, strict=True)
        return [(i * length // count, ceil_divide((i + 1) * length, count)) for i, length, count in cells]

    def count(self, at: At) -> Scalar:
        cells = product(end - start for start, end in self._ranges(at))
        return scalar.cast(scalar.index_value(cells), self.x.dtype.computed)

    def cell(self, at: At) -> list[Index]:
        return [start + step for (start, _), step in zip(self._ranges(at), positions(self.loops), strict=True)]

    def touches(self, at: At) -> Scalar:
        pairs = zip(self.cell(at), self._ranges(at), strict=True)
        return functools.reduce(Scalar.__and__, (scalar.index_value(i) < scalar.index_value(r[1]) for i, r in pairs))

    def read(self, tensor: Tensor, at: At) -> Scalar:
        return widen(tensor.read([*at[: -len(self.grid)], *self.cell(at)], map(Bound, self.cell(at), self.space)))

    def reduce(self, combiner: str, counts: Callable[[At], Scalar], fill: float) -> Tensor:
        return compute(
            self.shape, lambda at: reduce_over(combiner, self.loops, select(counts(at), self.read(self.x, at), fill))
        )


def average_pool(x: Tensor, counts: Sequence[Index]) -> Tensor:
    require_floats(x)
    pixels = _Overlaps(x, counts)
    totals = pixels.reduce("add", pixels.touches, 0)
    return compute(totals.shape, lambda at: scalar.cast(totals.read(at) / pixels.count(at), x.dtype))


def average_pool_gradient(gradient: Tensor, x: Tensor, rank: int) -> Tensor:
    pixels = _Overlaps(x, gradient.shape[-rank:])
    shares = compute(gradient.shape, lambda at: widen(gradient.read(at)) / pixels.count(at))
    windows = _Overlaps(shares, x.shape[-rank:])
    return cast(windows.reduce("add", windows.touches, 0), gradient.dtype)


def max_pool(x: Tensor, counts: Sequence[Index]) -> tuple[Tensor, Tensor]:
    """The maxima, and their places in the flattened image."""
    require_floats(x)
    pixels, again = _Overlaps(x, counts), _Overlaps(x, counts)  # each reduction has loops of its own
    maxima = pixels.reduce("maximum", pixels.touches, -math.inf)

    def place(at: At) -> Scalar:
        value, largest = again.read(x, at), maxima.read(at)
        return place_of_maximum(again.loops, value, again.cell(at), again.space, again.touches(at), largest)

    return cast(maxima, x.dtype), compute(maxima.shape, place)


def max_pool_gradient(gradient: Tensor, places: Tensor, space: Sequence[Index]) -> Tensor:
    windows = _Overlaps(gradient, space)

    def won(at: At) -> Scalar:
        return windows.read(places, at).equals(scalar.index_value(linearize(at[-len(space) :], space)))

    return cast(windows.reduce("add", won, 0), gradient.dtype)
