"""Ops that make or move elements. An op and its dynamic form share a translator."""

from tilewright.frontends.stablehlo.call import Call, partwise, translates
from tilewright.frontends.stablehlo.sizes import assume_true, distances, size_if_known, sizes_in
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Tensor
from tilewright.graph.ops import complexes, slices, views
from tilewright.graph.ops.complexes import Parts
from tilewright.graph.ops.slices import Addressing
from tilewright.indexing.expression import ZERO, as_index


@translates("constant")
def _constant(call: Call) -> list[Tensor]:
    array, shape = call.attribute("value"), call.result_shape(0)
    parts = [array[..., part] for part in range(call.result.parts)]
    return [Constant(x, "") if x.ndim else views.full(shape, scalar.literal(x, call.result.dtype)) for x in parts]


@translates("iota", "dynamic_iota")
def _iota(call: Call) -> Parts:
    real = slices.coordinate(call.result_shape(0), call.attribute("iota_dimension"), call.result.dtype)
    return complexes.with_parts((real,), call.result.parts)


@translates("get_dimension_size")
def _get_dimension_size(call: Call) -> Tensor:
    return views.full([], scalar.index_value(call.tensors[0].shape[call.attribute("dimension")]))


@translates("@shape_assertion")
def _shape_assertion(call: Call) -> Parts:
    problem = call.attribute("error_message", "an assertion about shapes fails").split(" Please see")[0]
    for number, x in enumerate(call.tensors[1:]):
        problem = problem.replace(f"{{{number}}}", str(*sizes_in(x)))
    assume_true(call[0], problem)
    return ()


@translates("broadcast_in_dim", "dynamic_broadcast_in_dim")
@partwise
def _broadcast_in_dim(call: Call) -> Tensor:
    return slices.broadcast_to_axes(call[0], call.result_shape(1), call.attribute("broadcast_dimensions"))


@translates("reshape", "dynamic_reshape")
@partwise
def _reshape(call: Call) -> Tensor:
    return views.reshape(call[0], call.result_shape(1))


@translates("transpose")
@partwise
def _transpose(call: Call) -> Tensor:
    return views.transpose(call[0], call.attribute("permutation"))


@translates("reverse")
@partwise
def _reverse(call: Call) -> Tensor:
    return views.flip(call[0], call.attribute("dimensions"))


@translates("concatenate")
@partwise
def _concatenate(call: Call) -> Tensor:
    return views.concatenate(call.tensors, call.attribute("dimension"))


@translates("pad", "dynamic_pad")
@partwise
def _pad(call: Call) -> Tensor:
    fill = call[1].read([])
    spread = slices.spread(call[0], call.sizes("interior_padding", 4), fill)
    return views.pad(spread, call.sizes("edge_padding_low", 2), call.sizes("edge_padding_high", 3), fill)


@translates("slice")
@partwise
def _slice(call: Call) -> Tensor:
    return slices.box(call[0], *(call.sizes(name, 1) for name in ("start_indices", "limit_indices", "strides")))


@translates("real_dynamic_slice")
@partwise
def _real_dynamic_slice(call: Call) -> Tensor:
    sizes = distances(call[1], call[2])
    starts = [call[1].read([as_index(axis)]) for axis in range(len(sizes))]
    known = [size_if_known(views.full([], start)) for start in starts]
    window = slices.window_at(
        call[0], [scalar.index_value(n) if n else x for n, x in zip(known, starts, strict=True)], sizes
    )
    return slices.box(window, [ZERO] * len(sizes), sizes, sizes_in(call[3]))


@translates("dynamic_slice")
@partwise
def _dynamic_slice(call: Call) -> Tensor:
    return slices.window_at(call[0], [start.read([]) for start in call.tensors[1:]], call.sizes("slice_sizes", 1))


@translates("dynamic_update_slice")
@partwise
def _dynamic_update_slice(call: Call) -> Tensor:
    return slices.replace_window(call[0], call[1], [start.read([]) for start in call.tensors[2:]])


@translates("gather", "dynamic_gather")
@partwise
def _gather(call: Call) -> Tensor:
    fields = "offset_dims", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims"
    numbers = call.attribute("dimension_numbers")
    addressing = Addressing(*map(numbers.get, (*fields, "start_index_map", "index_vector_dim")))
    return slices.gather_windows(call[0], call[1], addressing, call.sizes("slice_sizes", 2))
