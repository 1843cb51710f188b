"""Joins chains that compute the same product: attention and its statistics, or the gradients of its keys and values."""

from tilewright.buffers import Buffer
from tilewright.dispatch.chain import MOST_PRODUCTS, WIDEST, Chain
from tilewright.dispatch.ir import Call, Dispatch, Result, buffer_of
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.scalar import Load, Scalar
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import extents, trip_count


def join_chains(calls: list[Call]) -> list[Call]:
    joined: list[Call] = []
    last_with: dict[tuple[Tensor, ...], Call] = {}
    for call in calls:
        if chain := call.dispatch.chain:
            sources = tuple(call.arguments[buffer_of(load)] for load in scalar.loads(chain.products[0]))
            if (earlier := last_with.get(sources)) and (both := _join(earlier, call)):
                first = joined.index(earlier)
                between = joined[first + 1 :]
                if _reads(call).isdisjoint(x for other in (earlier, *between) for x in _writes(other)):
                    joined[first] = last_with[sources] = both
                    continue
                if _writes(earlier).isdisjoint(x for other in (*between, call) for x in _reads(other)):
                    joined[first:], call = between, both
            last_with[sources] = call
        joined.append(call)
    return joined


def _reads(call: Call) -> set[Tensor]:
    return {call.arguments[buffer_of(load)] for load in scalar.loads(*call.dispatch.values)}


def _writes(call: Call) -> set[Tensor]:
    return {call.arguments[result.buffer] for result in call.dispatch.results}


def _in_common_order(chain: Chain) -> Loops:
    """The batch and the rows, in an order that does not depend on where the results go."""
    offsets = [load.map.indices[0] for load in scalar.loads(chain.products[0])]
    return tuple(sorted(chain.batch + chain.rows, key=lambda loop: [str(x.coefficient(loop)) for x in offsets]))


def _join(first: Call, second: Call) -> Call | None:
    """Any pairing of loops with equal extents is right. It is kept if it makes the products the same."""
    first, second = sorted((first, second), key=lambda call: -len(call.dispatch.loops))
    ours, theirs = first.dispatch.chain, second.dispatch.chain
    assert ours
    assert theirs
    own = _in_common_order(ours) + (ours.columns if theirs.columns else ())
    other = _in_common_order(theirs) + theirs.columns
    if extents(own + ours.keys) != extents(other + theirs.keys):
        return None

    buffers = {tensor: buffer for buffer, tensor in first.arguments.items()}
    for buffer, tensor in second.arguments.items():
        buffers.setdefault(tensor, Buffer(f"buffer{len(buffers)}", buffer.dtype, buffer.size, buffer.space))

    def shared(node: Scalar) -> Scalar:
        if isinstance(node, Load):
            return Load(buffers[second.arguments[buffer_of(node)]], node.map, node.lookups)
        return node

    moved = second.dispatch.with_loops(own, dict(zip(other, own, strict=True)))
    results = (
        Result(buffers[second.arguments[x.buffer]], x.offset, scalar.rewrite(x.value, shared)) for x in moved.results
    )
    dispatch = Dispatch(first.dispatch.loops, (*first.dispatch.results, *results))
    chain = dispatch.chain
    assert chain
    is_shared = len(chain.products) == max(len(ours.products), len(theirs.products)) <= MOST_PRODUCTS
    is_alike = (chain.batch, chain.rows) == (ours.batch, ours.rows) and chain.scores == ours.scores == theirs.scores
    if not is_shared or not is_alike or not (trip_count(chain.columns) * len(chain.sums)).is_below(WIDEST + 1):
        return None
    return Call(first.name, dispatch, {buffer: tensor for tensor, buffer in buffers.items()})
