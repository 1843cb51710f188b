"""Split reduction. Workgroups cannot wait for each other, so one dispatch becomes two.

    out[i] = f(sum(k: x[i, k]))    ->    partial[s, i] = sum(share s of k: x[i, k])
                                         out[i] = f(sum(s: partial[s, i]))

Partial results keep the accumulator's type and are combined in a fixed order.
"""

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.formation import simplify_loops
from tilewright.dispatch.ir import Dispatch, Result, read
from tilewright.graph import scalar
from tilewright.graph.scalar import Reduce
from tilewright.indexing.expression import variable
from tilewright.indexing.maps import flat_position, trip_count


def can_split(dispatch: Dispatch) -> bool:
    nodes = scalar.reductions(*dispatch.values)
    return len(nodes) == 1 and (dispatch.contraction is not None or nodes[0].symbols >= set(dispatch.loops))


def split_reduction(dispatch: Dispatch, count: int) -> tuple[Dispatch, Dispatch]:
    (node,) = scalar.reductions(*dispatch.values)
    share, results = variable("share", count), trip_count(dispatch.loops)
    partial = Buffer("partial", node.dtype, results * count, Space.GLOBAL)
    offset = share * results + flat_position(dispatch.loops)
    total = Reduce(node.combiner, (share,), read(partial, offset))
    combine = dispatch.with_values(lambda value: scalar.replace(value, {node: total}))
    return Dispatch(dispatch.loops, (Result(partial, offset, node),), share), simplify_loops(combine)
