"""Running totals along an axis."""

from tilewright.graph import scalar
from tilewright.graph.combiners import combine
from tilewright.graph.folds import Scan
from tilewright.graph.ir import Tensor, compute, new_loops
from tilewright.graph.ops.elementwise import is_nan, pointwise, require_floats, require_operation, widen
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Scalar, select
from tilewright.indexing.expression import ONE, ZERO, ceil_divide, product
from tilewright.indexing.maps import Bound

_BLOCK = 4096
_MANY_ROWS = 512  # enough to keep any target busy with whole rows


def scan(combiner: str, x: Tensor, axis: int) -> Tensor:
    """Each element combined with those before it. 16-bit floats give float32."""
    require_operation(combiner, x.dtype.computed)
    length, rows = x.shape[axis].constant, product(with_axis(x.shape, axis)).constant
    is_long = rows is not None if length is None else length > 2 * _BLOCK
    return _in_blocks(combiner, x, axis) if is_long and (rows or 0) < _MANY_ROWS else _in_rows(combiner, x, axis)


def _in_rows(combiner: str, x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] in (ZERO, ONE):
        return pointwise(widen, x)
    loops = new_loops([x.shape[axis]])
    return compute(x.shape, lambda at: Scan(combiner, loops, widen(x.read(with_axis(at, axis, *loops))), at[axis]))


def _in_blocks(combiner: str, x: Tensor, axis: int) -> Tensor:
    """Blocks are scanned side by side, and then each takes in the total of those before it."""
    length = x.shape[axis]
    count = ceil_divide(length, _BLOCK)

    def blocked(at: At) -> Scalar:
        position = at[axis] * _BLOCK + at[axis + 1]
        return x.read((*at[:axis], position, *at[axis + 2 :]), [Bound(position, length)])

    def element(at: At) -> Scalar:
        block, before = at[axis] // _BLOCK, [Bound(at[axis] // _BLOCK - 1, count)]
        own = blocks.read(with_axis(at, axis, block, at[axis] % _BLOCK))
        (total,) = combine(combiner, [(totals.read(with_axis(at, axis, block - 1), before),), (own,)])
        return select(scalar.within(before), total, own)

    blocks = _in_rows(combiner, compute(with_axis(x.shape, axis, count, ONE * _BLOCK), blocked), axis + 1)
    ends = compute(
        with_axis(x.shape, axis, count), lambda at: blocks.read(with_axis(at, axis, at[axis], ONE * _BLOCK - 1))
    )
    totals = _in_rows(combiner, ends, axis)
    return compute(x.shape, element)


def running_extremum(combiner: str, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The scan, and the last position at which each of its values was met."""
    extrema = scan(combiner, x, axis)

    def record(at: At) -> Scalar:
        value = widen(x.read(at))
        return select(value.equals(extrema.read(at)) | is_nan(value), scalar.index_value(at[axis]), 0)

    return extrema, scan("maximum", compute(x.shape, record), axis)


def running_log_sum_exp(x: Tensor, axis: int) -> Tensor:
    require_floats(x)
    require_operation("exp", x.dtype.computed)
    return scan("log_add_exp", x, axis)
