"""Reductions that front ends spell out, and that have a cheaper form."""

import math

from tilewright.dispatch.ir import Dispatch
from tilewright.graph import scalar
from tilewright.graph.folds import reduced
from tilewright.graph.ops.reductions import is_long
from tilewright.graph.scalar import Apply, Check, IndexValue, Literal, Reduce, Scalar, select
from tilewright.indexing.expression import ZERO, variable
from tilewright.indexing.maps import Bound, extents, trip_count


def pick_one_hot(node: Scalar) -> Scalar:
    """A sum that a comparison with its own loop leaves one term of, as in a loss and its gradient, is a gather.

    reduce(add, k: select(k == label[i], f(i, k), 0))    ->    select(0 <= label[i] < n, f(i, label[i]), 0)
    """
    match node:
        case Reduce("add", (loop,), Apply("select", _, (Apply("equal", _, sides), term, Literal() as zero))) if (
            zero.value == 0 and IndexValue(loop) in sides
        ):
            label = sides[sides[0] is IndexValue(loop)]
            if loop in label.symbols or any(isinstance(x, Check) and loop in x.symbols for x in scalar.walk(term)):
                return node
            is_inside, found = (
                ~(label < 0) & (label < scalar.index_value(loop.extent)),
                variable(f"{loop}_found", loop.extent),
            )
            term = scalar.restrict(scalar.substitute(term, {loop: found}), (Bound(ZERO, loop.extent),))
            term = scalar.with_lookups(term, ((found, select(is_inside, label, 0)),))
            return node if found in term.symbols else select(is_inside, term + 0, 0)
    return node


def exponentials_in_one_pass(dispatch: Dispatch, is_cpu: bool) -> Dispatch:
    """The maximum m of a long row and its sum of exp(x - m) are found together."""
    known: dict[Scalar, Scalar] = {}
    for node in scalar.reductions(*dispatch.values):
        match node:
            case Reduce("add", loops, Apply("exp", _, (Apply("subtract", _, (x, Reduce("maximum", own, y) as peak)),))):
                is_alike = is_long(trip_count(loops), is_cpu) and extents(own) == extents(loops)
                if is_alike and scalar.substitute(y, dict(zip(own, loops, strict=True))) is x:
                    top, rest = reduced("exponentials", own, (y, scalar.literal(0, y.dtype)))
                    known |= {peak: top, node: select(top.equals(-math.inf), math.nan, rest + 1)}
    return dispatch.with_values(lambda value: scalar.replace(value, known))
