"""Branches, loops and sizes that depend on data, built straight from the op library."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, normal

import tilewright
from tilewright import api, devices
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Graph, Input
from tilewright.graph.ops import contractions, control, reductions, views
from tilewright.graph.ops.elementwise import arithmetic
from tilewright.graph.scalar import Scalar
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import ONE, as_index, size
from tilewright.pipeline import Options


def build(where, function, *declared):
    """Each input is declared as a type and then its sizes, where a string is dynamic."""

    def import_graph(sizes):
        def extent(n):
            return size(n) if isinstance(n, str) and n not in sizes else as_index(sizes.get(n, n))

        inputs = tuple(Input(f"x{n}", DType(t), tuple(map(extent, shape))) for n, (t, *shape) in enumerate(declared))
        with collect_assumptions() as assumptions:
            outputs = {f"y{n}": y for n, y in enumerate(function(*inputs))}
        return Graph(inputs, outputs, assumptions)

    target, device = devices.resolve(where["target"], where.get("device"))
    return api.build_model(import_graph, Options(target, simulated=device == "sim"), device)


def total(x):
    return reductions.reduce("add", x, range(x.rank), False)


def times(x, factor):
    return arithmetic(lambda value: value * factor, x)


def is_below(x, limit):
    return arithmetic(lambda value: value < limit, x)


def iota(count):
    return views.sequence(count, scalar.literal(0, DType.INT64), scalar.literal(1, DType.INT64))


def test_arms_may_differ_in_size_and_only_one_runs(where):
    def function(selector, x, index):
        doubled = times(x, 2)
        arms = [
            lambda: [doubled, doubled],
            lambda: [views.concatenate([doubled, x], 0), x],
            lambda: [views.take(x, index, 0, "take"), times(doubled, 5)],
        ]
        return [*control.branch(selector, arms, [doubled], "case"), times(doubled, 3)]

    model, x = build(where, function, ["int32"], ["float32", "n"], ["int64", 1]), normal(5)
    for selector, index, expected in [
        (0, 9, [2 * x, 2 * x]),
        (1, 9, [np.concatenate([2 * x, x]), x]),
        (-4, 3, [x[3:4], 10 * x]),
        (7, 1, [x[1:2], 10 * x]),
    ]:
        for pair in zip(model(selector, x, [index]), [*expected, 6 * x], strict=True):
            assert_close(*pair)
    with pytest.raises(tilewright.Error, match=r"an index .* is out of range.* in take"):
        model(2, x, [9])
    assert_close(model(0, x[:2], [0])[0], 2 * x[:2])


def test_state_may_grow_trade_places_or_stay(where):
    def function(x, y, kept):
        def body(state):
            grown, first, second, same = state
            return [views.concatenate([grown, arithmetic(Scalar.__add__, first, same)], 0), second, first, same]

        return control.while_loop(lambda state: is_below(total(state[0]), 20), body, [x, x, y, kept], [], "loop")

    model = build(where, function, ["int64", 1], ["int64", 1], ["int64", 1])
    assert [y.tolist() for y in model([1], [5], [1])] == [[1, 2, 6, 2, 6, 2, 6], [1], [5], [1]]
    assert [y.tolist() for y in model([30], [5], [1])] == [[30], [30], [5], [1]]


def test_a_scan_stacks_its_results(where):
    weight = normal(8, 8) / 3

    def function(xs, start):
        scaled = times(xs, 0.5)

        def step(number, state):
            row = views.reshape(views.strided_slice(scaled, 0, number, ONE), start.shape)
            following = arithmetic(Scalar.__add__, contractions.matmul(state[0], Constant(weight)), row)
            return [following], [following, total(state[0])]

        (last,), stacks = control.scan(step, [start], xs.shape[0], [scaled], "scan")
        return [last, *stacks]

    model, start = build(where, function, ["float32", "steps", 2, 8], ["float32", 2, 8]), normal(2, 8)
    for steps in 9, 0, 3:
        xs, states = normal(steps, 2, 8), [start]
        for row in xs:
            states.append(states[-1] @ weight + row / 2)
        expected = states[-1], np.stack(states)[1:], np.stack(states)[:-1].sum((1, 2))
        for pair in zip(model(xs, start), expected, strict=True):
            assert_close(*pair)


def collatz(n):
    def body(state):
        value, steps = state
        is_odd = arithmetic(lambda v: (v & scalar.literal(1, v.dtype)).equals(1), value)
        arms = [lambda: [arithmetic(lambda v: v / 2, value)], lambda: [arithmetic(lambda v: v * 3 + 1, value)]]
        return [*control.branch(is_odd, arms, [], "parity"), arithmetic(lambda v: v + 1, steps)]

    start = [n, Constant(np.array(0))]
    return control.while_loop(lambda state: arithmetic(lambda v: v > 1, state[0]), body, start, [], "collatz")[1:]


def test_a_branch_inside_a_loop_from_several_threads(where):
    model = build(where, collatz, ["int64"])
    with ThreadPoolExecutor(4) as threads:
        assert [int(y[0]) for y in threads.map(model, [1, 6, 7, 3])] == [0, 8, 16, 7]


def test_computed_sizes_that_break_an_assumption_get_their_own_code(where):
    def function(counts, x):
        return [arithmetic(Scalar.__add__, iota(control.read_size(total(counts), "count")), x)]

    model = build(where, function, ["int64", 2], ["int64", "n"])
    assert model([1, 2], [10, 20, 30])[0].tolist() == [10, 21, 32]
    assert model([1, 0], [10, 20, 30])[0].tolist() == [10, 20, 30]
    with pytest.raises(tilewright.Error, match=r"@count\[0\] = 2 \(cannot broadcast"):
        model([1, 1], [10, 20, 30])


def test_a_computed_size_that_is_negative_or_too_large(where):
    def function(shape):
        return [views.full(control.read_sizes(shape, "shape"), scalar.literal(1, DType.INT8))]

    model = build(where, function, ["int64", 3])
    with pytest.raises(tilewright.Error, match="negative size"):
        model([2, -1, 3])
    with pytest.raises(tilewright.Error, match=r"memory|elements; the limit"):
        model([2**30, 2**30, 16])
    assert model([2, 0, 3])[0].shape == (2, 0, 3)
    assert model([2, 1, 3])[0].tolist() == [[[1] * 3]] * 2
