"""A product of tiles by fused multiply-adds, where no matrix instruction serves."""

from collections.abc import Callable

from tilewright.graph import scalar
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import Index, ceil_divide, variable
from tilewright.tile.ir import Assign, Fragment, Loop

Reader = Callable[[Index, Index], Scalar]  # of a row or a column, and the depth


def multiply_add(accumulator: Fragment, left: Reader, right: Reader, depth: Index, unroll: int) -> Loop:
    row, column = (at % at.extent for at in accumulator.layout.coordinates)
    assert depth.range
    block = variable("k", ceil_divide(depth.range[1], unroll))
    total: Scalar = accumulator
    for offset in range(unroll):
        k = block * unroll + offset
        total = scalar.apply(
            "fma", scalar.cast(left(row, k), total.dtype), scalar.cast(right(column, k), total.dtype), total
        )
    return Loop(block, depth // unroll, (Assign(accumulator, total),))
