"""Determinants, by elimination with partial pivoting. Axes before the last two are a batch."""

from collections.abc import Sequence

from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import control, views
from tilewright.graph.ops.elementwise import cast
from tilewright.graph.ops.reductions import position_of_extremum
from tilewright.graph.ops.views import At
from tilewright.graph.scalar import Scalar, apply, index_value, select
from tilewright.indexing.expression import Index


def determinant(x: Tensor, name: str) -> Tensor:
    def turn(k: Index, state: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        rest, product = state

        def size(at: At) -> Scalar:
            return select(index_value(at[-1]) < index_value(k), -1, apply("abs", rest.read([*at, k])))

        def leading(batch: At, column: Index) -> Scalar:
            return views.lookup(rest, [*batch, pivots.read(batch), column], name)

        def eliminated(at: At) -> Scalar:
            """Row `k` takes the place of the pivot's."""
            batch, is_pivot = at[:-2], index_value(at[-2]).equals(pivots.read(at[:-2]))
            own, first = (select(is_pivot, *(rest.read([*batch, n, c]) for n in (k, at[-2]))) for c in (at[-1], k))
            return own - select(first.equals(0), 0, first / leading(batch, k) * leading(batch, at[-1]))

        def factor(at: At) -> Scalar:
            return product.read(at) * select(pivots.read(at).equals(index_value(k)), leading(at, k), -leading(at, k))

        pivots = position_of_extremum("maximum", compute(x.shape[:-1], size), x.rank - 2, keep_axis=False, last=False)
        return [compute(x.shape, eliminated), compute(product.shape, factor)], []

    start = [cast(x, x.dtype.computed), views.full(x.shape[:-2], scalar.literal(1, x.dtype.computed))]
    return cast(control.scan(turn, start, x.shape[-1], [], name)[0][1], x.dtype)
