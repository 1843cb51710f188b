"""The first few elements of a sorted axis, without sorting all of it.

The best k elements lie in the k blocks whose own best are best. So the blocks are ranked first, and then the elements
of those k alone. That sorts about 2 sqrt(k n) elements instead of n. On a CPU, where launches are cheap, each of the
two is ranked in the same way again.
"""

import math

from tilewright.arithmetic import identity_of
from tilewright.graph import scalar
from tilewright.graph.hints import is_for_cpu
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import views
from tilewright.graph.ops.arranging import merge_axes
from tilewright.graph.ops.elementwise import arithmetic, is_nan, pointwise
from tilewright.graph.ops.reductions import reduce
from tilewright.graph.ops.sorting import sorting_order
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Scalar, index_value, select
from tilewright.indexing.expression import ZERO, Index, as_index, ceil_divide, maximum, minimum

_SHORTEST_BLOCK, _DYNAMIC_BLOCK = 4, 64


def _best_of_blocks(blocks: Tensor, axis: int, descending: bool) -> Tensor:
    if descending or not blocks.dtype.is_float:
        return reduce("maximum" if descending else "minimum", blocks, [axis], keep_axes=False)
    least = reduce("minimum", arithmetic(lambda x: select(is_nan(x), math.inf, x), blocks), [axis], keep_axes=False)
    is_all_nan = reduce("minimum", arithmetic(is_nan, blocks), [axis], keep_axes=False)
    return pointwise(lambda flag, value: select(flag, math.nan, value), is_all_nan, least)


def _first_sorted(x: Tensor, axis: int, count: Index, descending: bool) -> Tensor:
    return views.strided_slice(sorting_order(x, axis, descending), axis, ZERO, count)


def leading_order(x: Tensor, axis: int, count: Index, descending: bool, owner: str) -> Tensor:
    """The first `count` positions of `sorting_order`."""
    length = x.shape[axis]
    block = math.isqrt(length.constant // count.constant) if length.constant and count.constant else _DYNAMIC_BLOCK
    if block < _SHORTEST_BLOCK or ZERO in (length, count):
        return _first_sorted(x, axis, count, descending)

    def leading(part: Tensor, count: Index) -> Tensor:
        if is_for_cpu.get() and part.shape[axis].constant and count.constant:
            return leading_order(part, axis, count, descending, owner)
        return _first_sorted(part, axis, count, descending)

    blocks, none = ceil_divide(length, block), [ZERO] * x.rank
    if is_for_cpu.get() and count.is_below(_DYNAMIC_BLOCK):
        blocks = maximum(blocks, count)  # then the number of candidates does not depend on the length
    last = (
        math.nan
        if x.dtype.is_float and not descending
        else identity_of("maximum" if descending else "minimum", x.dtype)
    )
    padded = views.pad(x, none, with_axis(none, axis, blocks * block - length), scalar.literal(last, x.dtype))
    bests = _best_of_blocks(
        views.reshape(padded, with_axis(x.shape, axis, blocks, as_index(block))), axis + 1, descending
    )
    chosen = leading(bests, minimum(count, blocks))
    in_place = sorting_order(chosen, axis, descending=False)  # so that ties keep their order
    chosen = views.take_along(chosen, in_place, axis, owner)

    def position(at: At) -> Scalar:
        return chosen.read(with_axis(at, axis + 1)) * block + index_value(at[axis + 1])

    candidates = merge_axes(compute(with_axis(chosen.shape, axis, chosen.shape[axis], as_index(block)), position), axis)
    return views.take_along(candidates, leading(views.take_along(padded, candidates, axis, owner), count), axis, owner)
