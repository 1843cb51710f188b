"""Some elements of a driver line's results, in float64. It shares nothing with the compiler's graph.

A sample is a grid: a few positions along each axis, always the first and the last among them. Its elements then share
their operands, so that thousands cost little more than one. A small result is covered whole.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.dtypes import Array
from tilewright.frontends.miopen.problems import Axis, Convolution, MatrixProduct, Problem

_READ_BUDGET = 1 << 22  # elements of one operand, for one result
_MOST_ROWS, _MOST_COLUMNS = 4096, 256
_LEAST_PER_AXIS = 3
_CHUNK = 1 << 18  # elements that stay in the cache while every tap reads them


@dataclass(frozen=True)
class Sample:
    """The elements at `np.ix_(*positions)` of a logical result. Each is a sum of at most `terms` terms."""

    positions: tuple[Array, ...]
    moments: Array  # the sums, and the sums of the terms' squares
    terms: int

    def plus(self, addend: Array) -> "Sample":
        return Sample(self.positions, self.moments + _moments(addend), self.terms + 1)


def sample_results(problem: Problem, inputs: Mapping[str, Array], seed: int = 0) -> dict[str, Sample]:
    """`inputs` are logical: channels first, and matrices not transposed."""
    generator = np.random.default_rng(seed)
    if isinstance(problem, MatrixProduct):
        return {"output": _matrix_product(problem, inputs, generator)}
    return {name: _convolution_result(problem, name, inputs, generator) for name in problem.outputs}


def _moments(values: Array) -> Array:
    """Values and their squares along a new first axis, so that one product of arrays gives both sums."""
    result = np.empty((2, *values.shape))
    result[0] = values
    np.square(result[0], out=result[1])
    return result


def _choose(shape: Sequence[int], most: int, generator: np.random.Generator) -> list[Array]:
    """Positions along each axis: at most `most` combinations, unless that leaves only the corners."""
    count = _LEAST_PER_AXIS
    while count < max(shape) and math.prod(min(extent, count + 1) for extent in shape) <= most:
        count += 1

    def along(extent: int) -> Array:
        if extent <= count:
            return np.arange(extent)
        return np.sort([0, extent - 1, *(1 + generator.choice(extent - 2, count - 2, replace=False))])

    return list(map(along, shape))


def _matrix_product(problem: MatrixProduct, inputs: Mapping[str, Array], generator: np.random.Generator) -> Sample:
    most = _READ_BUDGET // problem.depth
    batch, rows = _choose((problem.batch, problem.rows), min(most, _MOST_ROWS), generator)
    [columns] = _choose((problem.columns,), min(most // len(batch), _MOST_COLUMNS), generator)
    a, b = (np.array(inputs[name], copy=None, ndmin=3) for name in "ab")
    moments = _moments(a[batch[:, None], rows]) @ _moments(b[batch[:, None], :, columns]).mT
    moments *= _moments(np.full((1, 1, 1), problem.alpha))
    if problem.batch == 1:
        sample = Sample((rows, columns), moments[:, 0], problem.depth)
    else:
        sample = Sample((batch, rows, columns), moments, problem.depth)
    if problem.beta:
        return sample.plus(problem.beta * inputs["c"][np.ix_(*sample.positions)].astype(np.float64))
    return sample


def _convolution_result(
    problem: Convolution, name: str, inputs: Mapping[str, Array], generator: np.random.Generator
) -> Sample:
    if name == "bias_gradient":
        return _channel_sums(inputs["output_gradient"], generator)
    if name == "weight_gradient":
        pair = inputs["input"], inputs["output_gradient"]
        return _correlation(problem, *(pair if problem.transposed else pair[::-1]), generator)
    forward = name == "output"
    source = inputs["input" if forward else "output_gradient"]
    space = problem.outputs[name].shape[2:]
    sample = _filtered(problem, source, inputs["weight"], space, forward == problem.transposed, generator)
    if forward and problem.has_bias:
        return sample.plus(inputs["bias"][sample.positions[1]].reshape(1, -1, *[1] * len(space)))
    return sample


def _in_groups(array: Array, axis: int, groups: int) -> Array:
    return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])


def _channel_numbers(groups: Array, channels: Array, per_group: int) -> Array:
    return np.ravel(groups[:, None] * per_group + channels)


def _source_positions(axis: Axis, positions: Array, tap: int, size: int, spreads: bool) -> tuple[Array, Array]:
    """Which of `positions` read the source through this tap, and where."""
    shift = tap * axis.dilation - axis.padding
    source, rest = np.divmod(positions - shift, axis.stride) if spreads else (positions * axis.stride + shift, 0)
    inside = np.flatnonzero((rest == 0) & (source >= 0) & (source < size))
    return inside, source[inside]


def _filtered(
    problem: Convolution,
    source: Array,
    weight: Array,
    space: Sequence[int],
    spreads: bool,
    generator: np.random.Generator,
) -> Sample:
    """A plain convolution or, if it `spreads`, its adjoint."""
    source, weight = _in_groups(source, 1, problem.groups), _in_groups(weight, 0, problem.groups)
    weight = weight.swapaxes(1, 2) if spreads else weight  # [group, result channel, source channel, *taps]
    terms = math.prod(weight.shape[2:])
    groups, channels = _choose(weight.shape[:2], min(_READ_BUDGET // terms, _MOST_COLUMNS), generator)
    most_pixels = min(_READ_BUDGET // (terms * len(groups)), _MOST_ROWS)
    images, *pixels = _choose((problem.batch, *space), most_pixels, generator)

    filters = weight[groups[:, None], channels]
    source = np.moveaxis(source, (1, 2), (0, -1))  # [group, image, *space, source channel]
    moments = np.zeros((2, len(groups), len(images), *map(len, pixels), len(channels)))
    for taps in np.ndindex(*weight.shape[3:]):
        per_axis = zip(problem.axes, pixels, taps, source.shape[2:-1], strict=True)
        inside, read = zip(*(_source_positions(*along, spreads) for along in per_axis), strict=True)
        values = _moments(source[np.ix_(groups, images, *read)])
        products = values.reshape(2, len(groups), -1, values.shape[-1]) @ _moments(filters[..., *taps]).mT
        moments[:, :, :, *np.ix_(*inside)] += products.reshape(*values.shape[:-1], len(channels))
    moments = np.moveaxis(moments, (1, -1), (2, 3)).reshape(2, len(images), -1, *map(len, pixels))
    return Sample((images, _channel_numbers(groups, channels, weight.shape[1]), *pixels), moments, terms)


def _overlap(axis: Axis, tap: int, narrow_size: int, wide_size: int) -> tuple[slice, slice]:
    inside, read = _source_positions(axis, np.arange(narrow_size), tap, wide_size, spreads=False)
    if not inside.size:
        return slice(0), slice(0)
    return slice(inside[0], inside[-1] + 1), slice(read[0], read[-1] + 1, axis.stride)


def _batch_chunks(images: int, elements_per_image: int) -> Iterator[slice]:
    step = max(1, _CHUNK // elements_per_image)
    return (slice(start, start + step) for start in range(0, images, step))


def _correlation(problem: Convolution, narrow: Array, wide: Array, generator: np.random.Generator) -> Sample:
    """The weight gradient. `narrow` has the shape of a plain convolution's result, and `wide` that of its input."""
    narrow, wide = (np.moveaxis(_in_groups(x, 1, problem.groups), 0, 2) for x in (narrow, wide))
    terms, longest = math.prod(narrow.shape[2:]), max(math.prod(x.shape[2:]) for x in (narrow, wide))
    most = min(_READ_BUDGET // longest, _MOST_COLUMNS)
    groups, filters = _choose(narrow.shape[:2], most, generator)
    [channels] = _choose(wide.shape[1:2], most // len(groups), generator)
    width = len(groups) * max(len(filters), len(channels))
    taps = _choose(problem.weight.shape[2:], 16 * _READ_BUDGET // (terms * width), generator)
    overlaps = [
        [_overlap(axis, tap, narrow_size, wide_size) for tap in chosen]
        for axis, chosen, narrow_size, wide_size in zip(
            problem.axes, taps, narrow.shape[3:], wide.shape[3:], strict=True
        )
    ]

    def correlate(images: slice) -> Array:
        left, right = (
            _moments(narrow[groups[:, None], filters, images]),
            _moments(wide[groups[:, None], channels, images]),
        )
        sums = []
        for overlap in itertools.product(*overlaps):
            inside, read = zip(*overlap, strict=True)
            rows, columns = (x.reshape(*x.shape[:3], -1) for x in (left[..., *inside], right[..., *read]))
            sums.append(rows @ columns.mT)
        return np.stack(sums, axis=-1)

    moments = functools.reduce(np.add, map(correlate, _batch_chunks(problem.batch, width * longest // problem.batch)))
    positions = _channel_numbers(groups, filters, narrow.shape[1]), channels, *taps
    return Sample(positions, moments.reshape(2, *map(len, positions)), terms)


def _channel_sums(gradient: Array, generator: np.random.Generator) -> Sample:
    terms = gradient.size // gradient.shape[1]
    [channels] = _choose(gradient.shape[1:2], _READ_BUDGET // terms, generator)
    moments = _moments(gradient.swapaxes(0, 1)[channels])
    return Sample((channels,), moments.reshape(2, len(channels), -1).sum(-1), terms)
