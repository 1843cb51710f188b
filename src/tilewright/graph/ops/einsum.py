"""Products in index notation, taken two operands at a time from the left."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops.contractions import sum_of_products
from tilewright.graph.ops.elementwise import cast, common_type, widen
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.ops.views import At, broadcast_shape
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import ONE, ZERO, Index


class Term(NamedTuple):
    tensor: Tensor
    labels: Sequence[Hashable]  # one for each axis; a repeated one takes a diagonal


def sum_over_labels(terms: Sequence[Term], kept: Sequence[Hashable]) -> Term:
    """Of one term or the product of two, over the labels that are not kept. The result is not yet rounded."""
    extents: dict[Hashable, Index] = {}
    for x, labels in terms:
        for label, extent in zip(labels, x.shape, strict=True):
            (extents[label],) = broadcast_shape([extents.get(label, ONE)], [extent])
    kept = [label for label in dict.fromkeys(kept) if label in extents]
    summed = [label for label in extents if label not in kept]
    loops = new_loops(extents[label] for label in summed)

    def element(at: At) -> Scalar:
        place = dict(zip([*kept, *summed], (*at, *positions(loops)), strict=True))
        values = [
            x.read(ZERO if n is ONE else place[label] for label, n in zip(labels, x.shape, strict=True))
            for x, labels in terms
        ]
        if values[0].dtype is DType.BOOL:
            return reduce_over("or", loops, functools.reduce(Scalar.__and__, values))
        return sum_of_products(loops, *values) if values[1:] else reduce_over("add", loops, widen(values[0]))

    return Term(compute([extents[label] for label in kept], element), kept)


def _combine(terms: Sequence[Term], kept: Sequence[Hashable]) -> Term:
    dtype = common_type(*(x for x, _ in terms))
    result, labels = sum_over_labels(terms, kept)
    return Term(cast(result, dtype), labels)


def einsum(terms: Sequence[Term], output: Sequence[Hashable]) -> Tensor:
    def alone(number: int) -> Term:
        """What no other operand has is summed first, and what is needed stays a view."""
        others = {*output, *(label for n, term in enumerate(terms) if n != number for label in term.labels)}
        return _combine([terms[number]], [label for label in terms[number].labels if label in others])

    result = alone(0)
    for number in range(1, len(terms)):
        needed = [*output, *(label for term in terms[number + 1 :] for label in term.labels)]
        result = _combine([result, alone(number)], needed)
    return _combine([result], output).tensor
