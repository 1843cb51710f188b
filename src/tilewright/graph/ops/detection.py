"""Ops of object detectors. `name` labels errors and computed sizes."""

import functools
import itertools
import math
from collections.abc import Sequence

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops import control, reductions, selection, views
from tilewright.graph.ops.activations import clamp
from tilewright.graph.ops.arranging import move_axis, row, stack
from tilewright.graph.ops.elementwise import pointwise, widen
from tilewright.graph.ops.views import At
from tilewright.graph.ops.windows import Window
from tilewright.graph.scalar import Scalar, apply, cast, index_value, select
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, minimum
from tilewright.indexing.maps import linearize

_HUGE = 3e38  # a live box must outrank a suppressed one, whatever its score


def _corners(x: Tensor, outer: Sequence[Index | Scalar], point: Sequence[Scalar], name: str) -> list[Scalar]:
    """The terms of a linear interpolation at `point`, with zeros around the image."""
    terms = []
    for corner in itertools.product((0, 1), repeat=len(point)):
        place, weights = list(outer), []
        for coordinate, step, length in zip(point, corner, x.shape[len(outer) :], strict=True):
            whole = apply("floor", coordinate) + step
            place.append(inside := clamp(cast(whole, DType.INT64), 0, index_value(length - 1)))
            weights.append(select(cast(inside, whole.dtype).equals(whole), 1 - apply("abs", coordinate - whole), 0))
        terms.append(functools.reduce(Scalar.__mul__, weights, widen(views.lookup(x, place, name, wraps=False))))
    return terms


def deformed_patches(x: Tensor, offsets: Tensor, mask: Tensor | None, windows: Sequence[Window], name: str) -> Tensor:
    """[batch, channels, *taps, *outputs]: what each tap sees. The offsets are [batch, groups, taps, axes, *outputs]."""
    rank, taps = len(windows), [window.taps for window in windows]

    def element(at: At) -> Scalar:
        (image, channel), tap, output = at[:2], at[2 : 2 + rank], at[2 + rank :]
        owner = image, channel // (x.shape[1] // offsets.shape[1]), linearize(tap, taps)
        shifts = [widen(offsets.read([*owner, as_index(axis), *output])) for axis in range(rank)]
        places = map(Window.position, windows, output, tap)
        point = [cast(index_value(place), shift.dtype) + shift for place, shift in zip(places, shifts, strict=True)]
        value = functools.reduce(Scalar.__add__, _corners(x, at[:2], point, name))
        return cast(value if mask is None else value * widen(mask.read([*owner, *output])), x.dtype)

    return compute([*x.shape[:2], *taps, *offsets.shape[4:]], element)


def align_regions(
    x: Tensor,
    starts: Tensor,
    lengths: Tensor,
    images: Tensor,
    bins: Sequence[int],
    samples: int,
    averages: bool,
    name: str,
) -> Tensor:
    """[regions, channels, *bins]. Starts and lengths are [regions, axes]. With 0 `samples`, a bin takes one a pixel."""

    def step(at: At) -> Scalar:
        return lengths.read(at) / select(index_value(at[1]).equals(0), scalar.literal(bins[0], lengths.dtype), bins[1])

    steps = compute(lengths.shape, step)
    counts = pointwise(lambda step: scalar.literal(samples, step.dtype) if samples else apply("ceil", step), steps)
    greatest = reductions.reduce("maximum", counts, [0, 1], keep_axes=False)
    most = samples or control.read_size(pointwise(lambda n: cast(apply("maximum", n, 1), DType.INT64), greatest), name)
    loops, combiner = new_loops([most, most]), "add" if averages else "maximum"

    def sample(at: At, axis: int) -> tuple[Scalar, Scalar, Scalar, Scalar]:
        """Along one axis: the coordinate, whether it is near the image, whether the bin has it, and how many it has."""
        start, step, count = (part.read([at[0], as_index(axis)]) for part in (starts, steps, counts))
        indices = positions(loops)[axis], at[2 + axis], x.shape[2 + axis]
        number, cell, size = (cast(index_value(index), start.dtype) for index in indices)
        coordinate = start + cell * step + (number + 0.5) * step / count
        return clamp(coordinate, 0, size - 1), ~(coordinate < -1) & ~(coordinate > size), number < count, count

    def element(at: At) -> Scalar:
        point, near, taken, (rows, columns) = zip(sample(at, 0), sample(at, 1), strict=True)
        terms = _corners(x, [images.read(at[:1]), at[1]], point, name)
        value = select(near[0] & near[1], functools.reduce(functools.partial(apply, combiner), terms), 0)
        result = reductions.reduce_over(
            combiner, loops, select(taken[0] & taken[1], value, 0 if averages else -math.inf)
        )
        return cast(select((rows > 0) & (columns > 0), result / (rows * columns) if averages else result, 0), x.dtype)

    return compute([starts.shape[0], x.shape[1], *bins], element)


def suppress_overlaps(
    lows: Tensor, highs: Tensor, scores: Tensor, eligible: Tensor, most: Index, threshold: Scalar, name: str
) -> Tensor:
    """[chosen, 3]: the image, class and number of each box that overlaps no better one by more than `threshold`.

    Corners are [images, boxes, 2] and scores [images, classes, boxes]. Each turn picks one box for every class.
    """

    def overlap(image: Index, *boxes: Index | Scalar) -> Scalar:
        low, high = (
            [[views.lookup(side, [image, box, as_index(axis)], name) for axis in range(2)] for box in boxes]
            for side in (lows, highs)
        )
        areas = [(high[n][0] - low[n][0]) * (high[n][1] - low[n][1]) for n in range(2)]
        rows, columns = (
            apply("maximum", apply("minimum", high[0][n], high[1][n]) - apply("maximum", low[0][n], low[1][n]), 0)
            for n in range(2)
        )
        return rows * columns / (areas[0] + areas[1] - rows * columns)

    def turn(_: Index, state: list[Tensor]) -> control.Iteration:
        (alive,) = state
        ranked = pointwise(lambda live, score: select(live, apply("maximum", score, -_HUGE), -math.inf), alive, scores)
        best = reductions.position_of_extremum("maximum", ranked, 2, keep_axis=False, last=False)

        def survives(at: At) -> Scalar:
            chosen = best.read(at[:2])
            return alive.read(at) & ~chosen.equals(index_value(at[2])) & ~(overlap(at[0], at[2], chosen) > threshold)

        survivors = compute(scores.shape, survives)
        any_alive = reductions.reduce("maximum", alive, [2], keep_axes=False)
        picks = pointwise(lambda live, box: select(live, box, -1), any_alive, best)
        return control.Iteration([survivors], [picks], reductions.reduce("maximum", survivors, range(3), False))

    if scores.size is ZERO:
        return views.full([ZERO, 3 * ONE], scalar.literal(0, DType.INT64))
    _, (picks,) = control.loop(turn, [eligible], minimum(most, scores.shape[2]), None, [lows, highs, scores], name)
    picks = move_axis(picks, 0, 2)
    found = selection.true_positions(pointwise(lambda box: box > -1, picks), name)
    places, boxes = selection.coordinates(found, picks.shape), views.reshape(picks, [picks.size])
    return stack([row(places, 0), row(places, 1), views.take(boxes, found, 0, name)], 1)
