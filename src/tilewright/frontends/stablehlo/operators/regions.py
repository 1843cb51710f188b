"""Reductions, scatters and sorting, whose regions are functions of scalars."""

from collections.abc import Callable

from tilewright.errors import Error
from tilewright.frontends.stablehlo.call import Call, translates
from tilewright.frontends.stablehlo.operators.linear import windows_of
from tilewright.frontends.stablehlo.sizes import sizes_in
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import folds, reductions, slices, sorting, updates, views
from tilewright.graph.ops.bits import total_order
from tilewright.graph.ops.complexes import Number, Parts
from tilewright.graph.ops.elementwise import cast, is_nan
from tilewright.graph.ops.slices import Addressing
from tilewright.graph.scalar import Apply, Scalar
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index

_Comparison = Callable[[sorting.Reader, sorting.Reader], Scalar]


def _widened(call: Call, values: list[Parts]) -> Parts:
    """A value for each result, in its type."""
    pairs = zip(values, call.operation.results.values(), strict=False)
    return tuple(x if x.dtype is result.dtype else cast(x, result.dtype) for parts, result in pairs for x in parts)


def _operands_and_initial(call: Call) -> tuple[Parts, Number]:
    initial = _widened(call, call.values[len(call.operation.results) :])
    return _widened(call, call.values), tuple(x.read([]) for x in initial)


@translates("reduce")
def _reduce(call: Call) -> Parts:
    xs, initial = _operands_and_initial(call)
    return folds.reduce(call.function(), initial, xs, call.attribute("dimensions"))


@translates("tilewright.softmax")
def _softmax(call: Call) -> Tensor:
    return reductions.softmax(call[0], [call.attribute("axis")])


@translates("reduce_window", "@stablehlo.dynamic_reduce_window")
def _reduce_window(call: Call) -> Parts:
    names = "window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding"
    taps, strides, spacings, dilations, padding = (
        call.sizes(name, position) for position, name in enumerate(names, 2 * len(call.operation.results))
    )
    xs, initial = _operands_and_initial(call)
    xs = tuple(slices.spread(x, [n - ONE for n in spacings], fill) for x, fill in zip(xs, initial, strict=True))
    windows = windows_of(taps, _constants(strides), _constants(dilations), padding)
    return folds.reduce_windows(call.function(), initial, xs, windows)


def _constants(steps: list[Index]) -> list[int]:
    if any(step.constant is None for step in steps):
        raise Error(f"strides and dilations must be constants, not {steps}")
    return [step.offset for step in steps]


@translates("select_and_scatter")
def _select_and_scatter(call: Call) -> Parts:
    xs, sources, fills = call.values
    taps, padding = call.sizes("window_dimensions", 3), call.sizes("padding", 3)
    windows, keeps = windows_of(taps, call.attribute("window_strides"), [], padding), call.function(0)
    places = folds.chosen_places(lambda *x: keeps(*x)[0], xs, windows)
    initial = tuple(fill.read([]) for fill in fills)
    return folds.add_at_places(call.function(1), initial, sources, places, windows, xs[0].shape)


@translates("scatter")
def _scatter(call: Call) -> Parts:
    numbers, count = call.attribute("scatter_dimension_numbers"), len(call.operation.results)
    fields = "update_window_dims", "inserted_window_dims", "input_batching_dims", "scatter_indices_batching_dims"
    addressing = Addressing(*map(numbers.get, (*fields, "scattered_dims_to_operand_dims", "index_vector_dim")))
    xs, new = _widened(call, call.values[:count]), _widened(call, call.values[count + 1 :])
    is_unique = call.attribute("unique_indices", False)
    return updates.scatter_windows(call.function(), xs, call[count], new, addressing, is_unique, call.label)


def _first_in_order(call: Call, xs: Parts, axis: int, count: Index, is_less: _Comparison) -> Parts:
    """Of each tensor, and last their positions."""
    assume_nonnegative(xs[0].shape[axis] - count, f"there are fewer than {count} elements to choose from")
    order = sorting.order_by(xs[0].shape, axis, is_less)
    order = order if count is order.shape[axis] else views.strided_slice(order, axis, ZERO, count)
    return *(views.take_along(x, order, axis, call.label) for x in xs), order


def _comparison(call: Call, values: list[Parts]) -> _Comparison:
    function = call.function()

    def is_less(*sides: sorting.Reader) -> Scalar:
        (result,) = function(*(read(x) for parts in values for read in sides for x in parts))
        if isinstance(result, Apply) and result.operation == "less" and result.operands[0].dtype.is_float:
            return result | (~is_nan(result.operands[0]) & is_nan(result.operands[1]))  # or it would be no order
        return result

    return is_less


@translates("sort")
def _sort(call: Call) -> Parts:
    axis = views.normalize_axis(call.attribute("dimension", -1), call.tensors[0].rank)
    return _first_in_order(call, call.tensors, axis, call.tensors[0].shape[axis], _comparison(call, call.values))[:-1]


@translates("@ApproxTopK")
def _approximate_top_k(call: Call) -> Parts:
    axis, is_less = call.attribute("mhlo.backend_config")["reduction_dim"], _comparison(call, call.values[:2])
    return _first_in_order(call, call.tensors[:2], axis, call.result_shape(4)[axis], is_less)[:-1]


@translates("chlo.top_k", "@mhlo.topk", "@stablehlo.dynamic_top_k")
def _top_k(call: Call) -> Parts:
    x, (count,) = call[0], sizes_in(call[1]) if call.values[1:] else call.result_shape(1)[-1:]
    return _first_in_order(call, (x,), x.rank - 1, count, lambda a, b: total_order(a(x)) > total_order(b(x)))
