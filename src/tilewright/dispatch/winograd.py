"""3x3 convolutions of stride 1 on a CPU, with 16 products for each 2x2 results in place of 36 (Winograd's F(2x2, 3x3)).

Along one axis, four pixels `d` and three taps `g` give two results:

    m0 = (d0 - d2) * g0                    y0 = m1 + m2 + m0
    m1 = (d1 + d2) * (g1 + g0 + g2) / 2    y1 = m1 - m2 + m3
    m2 = (d1 - d2) * (g1 - g0 - g2) / 2
    m3 = (d1 - d3) * -g2

With both axes, that is a batch of 16 contractions over the channels, which combine the pixels as they pack them. The
error is about that of the plain sum. Differences of infinities would make NaN, so a result that is not finite is
computed again, plainly.
"""

import functools
from collections.abc import Callable

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.folds import Recomputed
from tilewright.graph.ir import Constant, Graph, Structured, Tensor, new_loops, stored
from tilewright.graph.scalar import Contract, Load, Scalar, apply
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, ceil_divide, maximum, minimum, variable
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import Bound, open_bounds, trip_count

_LEAST_CHANNELS = 64  # on either side; with fewer, moving the four times as many sums takes what was saved
_LEAST_PIXELS = 128  # with fewer, fetching the larger weights does


def shorten_convolutions(graph: Graph) -> Graph:
    return graph.transform(lambda op: _shortened(op) or op)


def _sliding_axis(op: Structured, image: Load, tap: Symbol) -> Symbol | None:
    """The one that the image meets only in a sum with the tap."""
    indices = *image.map.indices, *(bound.position for bound in image.map.bounds)
    strides = [index.stride(tap) for index in indices]
    alike = (axis for axis in op.axes if [index.stride(axis) for index in indices] == strides)
    return next(alike, None) if all(strides) and tap in image.symbols and tap.extent.constant == 3 else None


def _shortened(op: Structured) -> Tensor | None:
    match op.body:
        case Contract((*taps, channel), Load(_, _, ()) as image, Load(Constant(), _, ()) as weight) if len(taps) == 2:
            down, across = (_sliding_axis(op, image, tap) for tap in taps)
        case _:
            return None
    if not down or not across or down is across or not weight.symbols.isdisjoint((down, across)):
        return None
    filters = tuple(axis for axis in op.axes if axis in weight.symbols)
    counts = channel.extent.constant, trip_count(x for x in filters if x not in image.symbols).constant
    is_small = min(n or 0 for n in counts) < _LEAST_CHANNELS or trip_count((down, across)).is_below(_LEAST_PIXELS)
    is_static = not any(x.is_size or x.extent.constant is None for x in weight.symbols)
    if is_small or not is_static or image.dtype is not DType.FLOAT32:
        return None

    terms, tiles = new_loops([4, 4]), new_loops(ceil_divide(axis.extent, 2) for axis in (down, across))

    def pixel(*within: Index) -> Scalar:
        places = {axis: tile % tile.extent * 2 + n for axis, tile, n in zip((down, across), tiles, within, strict=True)}
        inside = open_bounds(Bound(place, axis.extent + 2) for axis, place in places.items())
        return scalar.restrict(scalar.substitute(image, places | dict.fromkeys(taps, ZERO)), inside)

    others = [axis for axis in op.axes if axis not in (down, across, *filters)]
    pixels = _along_both(_combine_pixels, terms, pixel)
    weights = _along_both(_combine_taps, terms, lambda *at: scalar.substitute(weight, dict(zip(taps, at, strict=True))))
    sums = stored(Contract((channel,), pixels, weights), (*others, *tiles, *terms, *filters), op.name)

    def term(*numbers: Index) -> Scalar:
        return scalar.substitute(sums, dict(zip((*terms, *tiles), (*numbers, down // 2, across // 2), strict=True)))

    depth = Run((*taps, channel))
    position, value = variable("term", depth.extent), _along_both(_combine_terms, (down % 2, across % 2), term)
    direct = scalar.substitute(image * weight, depth.values(position))
    return Structured(op.axes, Recomputed(value, position, direct), op.name)


def _along_both(
    combine: Callable[[Index, Callable[[Index], Scalar]], Scalar], at: tuple[Index, ...], read: Callable[..., Scalar]
) -> Scalar:
    return combine(at[0], lambda down: combine(at[1], functools.partial(read, down)))


def _sign(is_positive: Bound) -> Scalar:
    return scalar.select(scalar.within([is_positive]), scalar.literal(1, DType.FLOAT32), -1)


def _combine_pixels(term: Index, pixel: Callable[[Index], Scalar]) -> Scalar:
    return apply("fma", _sign(Bound(term - 1, ONE)), pixel(maximum(term, 2)), pixel(minimum(term, 1)))


def _combine_taps(term: Index, tap: Callable[[Index], Scalar]) -> Scalar:
    """Packing computes this at compile time."""
    first, middle, last = (tap(ONE * number) for number in range(3))
    mixed = (middle + _sign(Bound(term, ONE * 2)) * (first + last)) * 0.5
    end = scalar.select(scalar.within([Bound(term, ONE)]), first, -last)
    return scalar.select(scalar.within([Bound(term - 1, ONE * 2)]), mixed, end)


def _combine_terms(result: Index, term: Callable[[Index], Scalar]) -> Scalar:
    return apply("fma", _sign(Bound(result, ONE)), term(ONE * 2), term(ONE)) + term(result * 3)
