"""Scatters, scans, sorts and searches."""

import numpy as np
import pytest
from graphs import check, compiled, graph_of
from ml_dtypes import bfloat16
from support import assert_close, integers, normal

import tilewright
from tilewright.graph.ops import scans, scatters, sorting
from tilewright.indexing.expression import as_index

UFUNCS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def _put_rows(combiner):
    return lambda x, rows, updates: scatters.put_coordinates(combiner, x, {0: rows}, updates, "put")


@pytest.mark.parametrize("combiner", UFUNCS)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_updates_of_one_place_are_combined(where, combiner, dtype):
    x, updates = (normal(n, 20).astype(dtype) for n in (7, 30))
    rows, expected = integers(-7, 7, 30), x.copy()
    UFUNCS[combiner].at(expected, rows, updates)
    check(where, _put_rows(combiner), x, rows, updates, expected=[expected], dynamic=dtype is np.int8)


def test_the_last_duplicate_wins_on_a_cpu():
    x, rows, updates = normal(3, 200), integers(0, 3, 5000), normal(5000, 200)
    expected = np.stack([updates[rows == row][-1] for row in range(3)])
    check({"target": "cpu"}, _put_rows(None), x, rows, updates, expected=[expected])


@pytest.mark.parametrize("combiner", [None, "add"])
def test_a_gpu_scatters_in_order_when_asked(gpu, combiner):
    arrays = (
        normal(3, 40),
        integers(0, 3, 200),
        normal(200, 40) * np.float32(10) ** integers(-4, 5, 200, 1, dtype=np.float32),
    )
    graph = graph_of(_put_rows(combiner), *arrays)
    model = compiled(gpu, graph, deterministic=True)
    np.testing.assert_array_equal(model(*arrays)[0], compiled({"target": "cpu"}, graph)(*arrays)[0])
    assert model.program.launches[-1].kernel.workgroup_count.constant == 1


def test_16_bit_sums_accumulate_in_float32(where):
    x, rows, updates = np.zeros((2, 8), bfloat16), np.ones(1024, np.int64), np.ones((1024, 8), bfloat16)
    check(where, _put_rows("add"), x, rows, updates, expected=[(x + np.array([[0], [1024]])).astype(bfloat16)])


@pytest.mark.parametrize("axis", [0, 1])
def test_each_element_goes_to_its_own_place(where, axis):
    x, updates, indices = normal(9, 40), normal(9, 40, seed=1), np.argsort(normal(9, 40, seed=2), axis)[:6, :33]
    expected = x.copy()
    np.put_along_axis(expected[:6] if axis else expected[:, :33], indices, updates[:6, :33], axis)
    check(where, lambda *x: scatters.put_along(None, *x, axis, "put"), x, indices, updates, expected=[expected])


def test_a_mean_may_forget_the_old_value(where):
    x, points, updates = np.float32([5, 6, 7]), np.array([0, 2, 0]), np.float32([1, 2, 4])
    expected = [np.float32([2.5, 6, 2])]
    check(where, lambda *x: scatters.put_along("mean", *x, 0, "put", False), x, points, updates, expected=expected)


def test_an_update_out_of_range_is_dropped(where):
    def put(x, points, updates):
        return scatters.scatter("add", x, updates, lambda at: [points.read(at)])

    arrays = np.float32([5, 6, 7]), np.array([-1, 2, 3, 1 << 40]), np.float32([1, 2, 4, 8])
    check(where, put, *arrays, expected=[np.float32([5, 6, 9])])


def test_a_checked_update_out_of_range_is_an_error(where):
    arrays = normal(3, 4), np.array([[0, 4]]), normal(1)
    model = compiled(where, graph_of(lambda *x: scatters.put_points(None, *x, "put"), *arrays))
    with pytest.raises(tilewright.Error, match=r"out of range; use -4 to 3 .axis 1 .* in put"):
        model(*arrays)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (-1, 2), (3, -2)])
def test_edges_get_the_gradients_of_their_copies(where, before, after):
    gradient, expected = normal(before + 4 + after, 3), np.zeros((4, 3), np.float32)
    np.add.at(expected, np.clip(np.arange(len(gradient)) - before, 0, 3), gradient)
    sizes = as_index(before), as_index(4)
    check(where, lambda x: scatters.edge_padding_gradient(x, 0, *sizes), gradient, expected=[expected])


@pytest.mark.parametrize(
    ("shape", "axis", "dynamic"),
    [((5, 37), 1, True), ((3, 1500), 1, False), ((300, 12), 0, False), ((9000,), 0, False), ((5000,), 0, True)],
)
def test_running_sums(where, shape, axis, dynamic):
    x = integers(-9, 9, *shape, dtype=np.int32)
    check(where, lambda x: scans.scan("add", x, axis), x, expected=[x.cumsum(axis, np.int32)], dynamic=dynamic)


def test_running_extrema_pass_nan_on_and_give_the_last_position(where):
    x = np.float32([1, 3, 2, 3, np.nan, 9])
    expected = [np.maximum.accumulate(x), np.array([0, 1, 1, 3, 4, 4])]
    check(where, lambda x: scans.running_extremum("maximum", x, 0), x, expected=expected)


def test_running_log_sum_exp_takes_extremes(where):
    x = np.float32([[-np.inf, -np.inf, -500, 0, 1, 500], [0, np.inf, np.inf, 1, np.nan, 0]])
    with np.errstate(invalid="ignore"):
        check(where, lambda x: scans.running_log_sum_exp(x, 1), x, expected=[np.logaddexp.accumulate(x, 1)])


@pytest.mark.parametrize(("shape", "axis", "dynamic"), [((2, 70), 1, True), ((530,), 0, False), ((9, 4), 0, False)])
def test_sorting_is_stable_with_nan_last(where, shape, axis, dynamic):
    x = integers(0, 20, *shape, dtype=np.float32)
    x[x == 7] = np.nan
    expected = [np.argsort(x, axis, kind="stable")]
    check(where, lambda x: sorting.sorting_order(x, axis, False), x, expected=expected, dynamic=dynamic)


def test_a_long_sort_by_two_keys():
    def order(first, second):
        def is_less(left, right):
            return (left(first) < right(first)) | (left(first).equals(right(first)) & (left(second) > right(second)))

        return sorting.order_by(first.shape, 0, is_less)

    first, second = integers(0, 99, 100_003), integers(0, 99, 100_003, seed=1)
    (actual,) = compiled({"target": "cpu"}, graph_of(order, first, second))(first, second)
    assert_close(actual, np.lexsort([-second, first]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_insertion_points(where, side):
    row, values = np.sort(integers(0, 30, 64, dtype=np.float32)), np.float32([-1, 0, 7, 7.5, 29, 30, np.nan])
    expected = [np.searchsorted(row, values, side)]
    check(
        where,
        lambda *x: sorting.insertion_points(*x, side == "right"),
        row,
        values,
        expected=expected,
        dynamic=side == "left",
    )
