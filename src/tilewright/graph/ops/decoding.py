"""What a decoder does with the positions of its tokens. Tensors are [batch, heads, length, depth]."""

from collections.abc import Callable, Sequence

from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import scatters, views
from tilewright.graph.ops.elementwise import widen
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Scalar, index_value, select
from tilewright.graph.sizes import assume_equal, assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, maximum
from tilewright.indexing.maps import Bound

Position = Callable[[At], Scalar]  # of an element's token, in its sequence


def rotate(x: Tensor, tables: Sequence[Tensor], position: Position, interleaves: bool, owner: str) -> Tensor:
    """Turn pairs of the first features by the angles whose cosines and sines the tables have for each position."""
    pairs = tables[0].shape[1]
    assume_equal(tables[1].shape[1], pairs, "the cosines and the sines must have one shape")
    assume_nonnegative(x.shape[3] - 2 * pairs, f"{pairs} pairs do not fit in a head of {x.shape[3]}")

    def element(at: At) -> Scalar:
        turned = [Bound(feature := at[3], 2 * pairs)]
        pair, side = (feature // 2 % pairs, feature % 2) if interleaves else (feature % pairs, feature // pairs % 2)
        cosine, sine = (widen(views.lookup(table, [position(at), pair], owner, wraps=False)) for table in tables)
        partner = widen(x.read([*at[:3], 2 * pair + 1 - side if interleaves else pair + (1 - side) * pairs]))
        value = widen(x.read(at)) * cosine + select(scalar.within([Bound(side, ONE)]), -partner, partner) * sine
        return select(scalar.within(turned), scalar.cast(value, x.dtype), x.read(at))

    return compute(x.shape, element)


def append_to_cache(past: Tensor | None, new: Tensor, starts: Tensor, length: Index, owner: str) -> Tensor:
    """Each sequence keeps its past up to its start, then has the new tokens, and then zeros up to `length` or more."""
    kept = past.shape[2] if past else ZERO

    def old(at: At) -> Scalar:
        value = past.read(at, [Bound(at[2], kept)]) if past else scalar.literal(0, new.dtype)
        return select(index_value(at[2]) < starts.read(at[:1]), value, 0)

    def place(at: At) -> list[Index | Scalar]:
        return [*at[:2], scatters.checked(starts.read(at[:1]) + index_value(at[2]), cache, 2, owner, False), at[3]]

    cache = compute(with_axis(new.shape, 2, maximum(kept, length)), old)
    return scatters.scatter(None, cache, new, place)
