"""Joins chains that compute the same product: attention and its statistics, or the gradients of its keys and values."""

from tilewright.dispatch.chain import MOST_PRODUCTS, WIDEST, Chain, fits
from tilewright.dispatch.ir import Call, Dispatch, buffer_of
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import extents, trip_count
from tilewright.targets import Target


def join_chains(calls: list[Call], target: Target) -> list[Call]:
    joined: list[Call] = []
    last_with: dict[tuple[Tensor, ...], Call] = {}
    for call in calls:
        if chain := call.dispatch.chain:
            sources = tuple(call.arguments[buffer_of(load)] for load in scalar.loads(chain.products[0]))
            if (earlier := last_with.get(sources)) and (both := _join(earlier, call, target)):
                first = joined.index(earlier)
                between = joined[first + 1 :]
                if call.reads.isdisjoint(x for other in (earlier, *between) for x in other.writes):
                    joined[first] = last_with[sources] = both
                    continue
                if earlier.writes.isdisjoint(x for other in (*between, call) for x in other.reads):
                    joined[first:], call = between, both
            last_with[sources] = call
        joined.append(call)
    return joined


def _in_common_order(chain: Chain) -> Loops:
    """The batch and the rows, in an order that does not depend on where the results go."""
    offsets = [load.map.indices[0] for load in scalar.loads(chain.products[0])]
    return tuple(sorted(chain.batch + chain.rows, key=lambda loop: [str(x.coefficient(loop)) for x in offsets]))


def _join(first: Call, second: Call, target: Target) -> Call | None:
    """Any pairing of loops with equal extents is right. It is kept if it makes the products the same."""
    first, second = sorted((first, second), key=lambda call: -len(call.dispatch.loops))
    ours, theirs = first.dispatch.chain, second.dispatch.chain
    assert ours
    assert theirs
    own = _in_common_order(ours) + (ours.columns if theirs.columns else ())
    other = _in_common_order(theirs) + theirs.columns
    if extents(own + ours.keys) != extents(other + theirs.keys):
        return None

    second = second.with_buffers_of(first)
    moved = second.dispatch.with_loops(own, dict(zip(other, own, strict=True)))
    dispatch = Dispatch(first.dispatch.loops, first.dispatch.results + moved.results)
    chain = dispatch.chain
    assert chain
    is_shared = len(chain.products) == max(len(ours.products), len(theirs.products)) <= MOST_PRODUCTS
    is_alike = (chain.batch, chain.rows) == (ours.batch, ours.rows) and chain.scores == ours.scores == theirs.scores
    if not is_shared or not is_alike or not (trip_count(chain.columns) * len(chain.sums)).is_below(WIDEST + 1):
        return None
    depths, widths = [x.loops[0].extent for x in chain.products], [trip_count(chain.columns)] * len(chain.sums)
    return first.merged(second, dispatch) if fits(target, chain.products[0].left.dtype, depths, widths) else None
