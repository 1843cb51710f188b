"""Index expressions, maps and loop nests against brute force."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from tilewright.indexing.expression import (
    ZERO,
    as_index,
    ceil_divide,
    exclusive_or,
    maximum,
    minimum,
    recombine,
    round_up,
    size,
    variable,
)
from tilewright.indexing.loops import Nest, Run, divisions
from tilewright.indexing.maps import Bound, IndexMap, delinearize, flat_position, linearize, row_major_strides

N, M = size("n"), size("m")
VARIABLES = variable("i", 6), variable("j", N), variable("k", M * 2)
SEEDS = range(20)
ROUNDS = 60


def _points(sizes):
    """Every value of the variables at each pair of sizes, as one array for each symbol."""
    rows = [(n, m, *at) for n, m in sizes for at in itertools.product(range(6), range(n), range(2 * m))]
    return dict(zip((N, M, *VARIABLES), np.array(rows).T, strict=True))


POINTS = _points(itertools.product([1, 2, 3, 7], [1, 2, 5]))
# Without variables, sizes may be zero.
SIZE_POINTS = dict(zip((N, M), np.array(list(itertools.product(range(9), repeat=2))).T, strict=True))


def _divisor(generator, points):
    """Positive at every point."""
    n, m = points[N], points[M]
    options = [(as_index(c), c) for c in (1, 2, 3, 4, 6, 8, 12)]
    options += [(N + 1, n + 1), (N * 2 + M + 2, 2 * n + m + 2), (maximum(N - 2, 1), np.maximum(n - 2, 1))]
    if points is POINTS:
        options += [(N, n), (M * 2, 2 * m), (N * M, n * m), (N * 6, 6 * n), (ceil_divide(N, 2), -(-n // 2))]
    return generator.choice(options)


def _expression(generator, points, depth=4):
    """An index, and its values worked out with plain integers."""
    if depth == 0 or generator.random() < 0.1:
        if generator.random() < 0.2:
            return as_index(constant := generator.randint(-7, 7)), np.full_like(points[N], constant)
        return (symbol := generator.choice(list(points))), points[symbol]
    index, values = _expression(generator, points, depth - 1)
    kind = generator.choice(["+", "+", "-", "*", "scale", "scale", "//", "//", "%", "%", "min", "max", "xor"])
    if kind == "scale":
        factor, numbers = _divisor(generator, points)
        sign = generator.choice([1, 1, -1])
        return index * factor * sign, values * numbers * sign
    if kind in ("//", "%"):
        divisor, numbers = _divisor(generator, points)
        function = operator.floordiv if kind == "//" else operator.mod
        return function(index, divisor), function(values, numbers)
    other, numbers = _expression(generator, points, generator.randrange(depth))
    if kind == "xor":
        return exclusive_or(index % 8, other % 6), (values % 8) ^ (numbers % 6)
    if kind in ("min", "max"):
        symbolic, numeric = (minimum, np.minimum) if kind == "min" else (maximum, np.maximum)
        return symbolic(index, other), numeric(values, numbers)
    function = {"+": operator.add, "-": operator.sub, "*": operator.mul}[kind]
    return function(index, other), function(values, numbers)


def _expressions(seed, points=POINTS):
    generator = random.Random(seed)
    return [_expression(generator, points) for _ in range(ROUNDS)]


@pytest.mark.parametrize("points", [POINTS, SIZE_POINTS], ids=["variables", "sizes"])
@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_proofs(seed, points):
    for index, values in _expressions(seed, points):
        assert np.all(index.evaluate(points) == values), index
        assert np.all(recombine(index).evaluate(points) == values), index
        assert np.all(values % index.alignment == 0 if index.alignment else values == 0), index
        assert not index.is_nonnegative or values.min() >= 0, index
        assert not (index - int(values.min()) - 1).is_nonnegative, index
        assert not index.is_below(int(values.max())), index
        if index.range:
            least, greatest = index.range
            assert not least.variables | greatest.variables
            assert np.all((least.evaluate(points) <= values) & (values <= greatest.evaluate(points))), index


@pytest.mark.parametrize("seed", SEEDS)
def test_stride_is_the_step_everywhere(seed):
    for (index, values), loop in itertools.product(_expressions(seed), VARIABLES):
        if (stride := index.stride(loop)) is not None:
            at_zero = index.evaluate({**POINTS, loop: 0})
            assert np.all(at_zero + stride.evaluate(POINTS) * POINTS[loop] == values), index


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution_commutes_with_evaluation(seed):
    generator = random.Random(seed)
    for index, _ in _expressions(seed):
        loop = generator.choice(VARIABLES)
        replacement, values = _expression(generator, POINTS, 2)
        expected = index.evaluate({**POINTS, loop: values % loop.extent.evaluate(POINTS)})
        assert np.all(index.substitute({loop: replacement % loop.extent}).evaluate(POINTS) == expected), index


def test_division_cancels_by_ranges():
    i, j, k = VARIABLES
    assert (i * N + j) // N is i
    assert (i * N + j) % N is j
    assert ((i * N + j) * M * 2 + k) // (N * M * 2) is i
    assert recombine(k // 8 * 8 + k % 8) is k
    assert recombine(k // 8 % 4 * 8 + k % 8) is k % 32
    assert round_up(N * 16, 8) is N * 16
    assert (i + 1).is_within(7)
    assert not (i + 1).is_within(6)


def test_a_divisor_of_zero_does_not_raise():
    assert (N * M // M).evaluate({N: 0, M: 0}) == 0
    assert (N // M).evaluate({N: 0, M: 0}) == 0


def _shape(generator):
    return [generator.choice([1, 2, 3, 4, 6, 7]) for _ in range(generator.randint(1, 4))]


def _loops(shape):
    return tuple(variable(f"v{axis}", extent) for axis, extent in enumerate(shape))


def _iterations(loops, sizes=None):
    shape = [loop.extent.evaluate(sizes) for loop in loops]
    return {**(sizes or {}), **dict(zip(loops, np.indices(shape).reshape(len(shape), -1), strict=True))}


def _listed(index, points, count):
    return np.broadcast_to(index.evaluate(points), count).tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_reshaping_an_index_matches_numpy(seed):
    generator = random.Random(seed)
    numbers = _shape(generator)
    shape = [N if number == 7 else as_index(number) for number in numbers]
    order = generator.sample(range(len(shape)), len(shape))
    loops, other = _loops(shape), [shape[axis] for axis in order]
    digits = delinearize(linearize(loops, shape), other)
    count, points = math.prod(numbers), _iterations(loops, {N: 7})
    expected = np.unravel_index(np.arange(count), [numbers[axis] for axis in order])
    assert [_listed(digit, points, count) for digit in digits] == [digit.tolist() for digit in expected]
    flat = IndexMap(digits).flatten(row_major_strides(other))
    assert _listed(flat.indices[0], points, count) == list(range(count))


@pytest.mark.parametrize("seed", SEEDS)
def test_bounds_keep_their_meaning(seed):
    generator = random.Random(seed)
    for index, values in _expressions(seed):
        extent, numbers = _divisor(generator, POINTS)
        bound, holds = Bound(index, extent), (values >= 0) & (values < numbers)
        assert np.all(bound.evaluate(POINTS) == holds)
        assert not bound.always_holds or holds.all(), bound
        assert not bound.never_holds or not holds.any(), bound
        at_zero = IndexMap((index,), (bound,)).substitute({VARIABLES[0]: ZERO})
        kept = at_zero.bounds[0].evaluate(POINTS) if at_zero.bounds else True
        assert np.all(kept == bound.evaluate({**POINTS, VARIABLES[0]: 0})), bound


@pytest.mark.parametrize("seed", range(60))
def test_a_reshaped_nest_visits_the_same_elements_in_order(seed):
    generator = random.Random(seed)
    shape = [generator.choice([2, 3, 6, 12, 20]) for _ in range(generator.randint(1, 3))]
    loops, count = _loops(shape), math.prod(shape)
    chosen, divisor = generator.choice(loops), generator.choice([2, 3, 4])
    options = [chosen // divisor * 100 + chosen % divisor, flat_position(loops[::-1]), flat_position(loops[:-1])]
    indices = list(dict.fromkeys([flat_position(loops), *generator.sample(options, generator.randint(0, 2))]))
    nest = Nest(loops, indices).split_digits().merge_contiguous()
    before, after = _iterations(loops), _iterations(nest.loops)
    for old, new in zip(indices, nest.indices, strict=True):
        assert _listed(new, after, count) == _listed(old, before, count)
        assert _listed(old.substitute(nest.values), after, count) == _listed(old, before, count)


def test_a_nest_loses_its_divisions_and_contiguous_loops():
    row, column = _loops([N, 96])
    split = Nest([row, column], [column // 32 + column % 32 * 3]).split_digits()
    assert [loop.extent for loop in split.loops] == [N, as_index(3), as_index(32)]
    assert not any(divisions(split.indices))
    assert [loop.extent for loop in Nest([row, column], [row * 96 + column]).merge_contiguous().loops] == [N * 96]


@pytest.mark.parametrize("seed", range(40))
def test_a_padded_run_takes_each_iteration_once(seed):
    generator = random.Random(seed)
    numbers = _shape(generator)
    run = Run(_loops([N if number == 7 else number for number in numbers]), generator.choice([1, 4, 5]))
    count = run.extent.evaluate({N: 7}) + 3
    position = variable("position", count)
    points = {N: 7, position: np.arange(count)}
    inside = np.all([bound.evaluate(points) for bound in run.bounds(position)], axis=0)
    visited = np.array([_listed(value, points, count) for value in run.values(position).values()]).T
    assert list(map(tuple, visited[inside])) == list(np.ndindex(*numbers))
