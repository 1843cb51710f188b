"""Parks the values of a costly function in the result's memory, so that a later pass over the row need not repeat it.

    out[i, j] = exp(x[i, j]) / sum(k: exp(x[i, k]))    ->    out[i, j] = exp(x[i, j])
                                                             out[i, j] = out[i, j] / sum(k: exp(x[i, k]))

The first store then shares its pass, and its value, with the sum.
"""

import dataclasses
from collections.abc import Iterator

from tilewright.arithmetic import TRANSCENDENTAL
from tilewright.dispatch.ir import Dispatch, Result
from tilewright.graph import scalar
from tilewright.graph.scalar import Apply, Reduce, Scalar
from tilewright.indexing.maps import extents


def park_functions(dispatch: Dispatch) -> Dispatch:
    results = []
    for result in dispatch.results:
        if function := next(_repeated_functions(dispatch, result), None):
            results.append(dataclasses.replace(result, value=function))
            result = dataclasses.replace(result, value=scalar.replace(result.value, {function: result.destination}))
        results.append(result)
    return dataclasses.replace(dispatch, results=tuple(results))


def _repeated_functions(dispatch: Dispatch, result: Result) -> Iterator[Scalar]:
    columns = tuple(loop for loop in dispatch.loops if loop not in dispatch.rows)
    if not columns or result.combiner or result.bounds or not result.offset.symbols.issuperset(columns):
        return
    for node in scalar.reductions(result.value):
        if isinstance(node, Reduce) and extents(node.loops) == extents(columns):
            term = scalar.substitute(node.operand, dict(zip(node.loops, columns, strict=True)))
            is_costly = isinstance(term, Apply) and term.operation in TRANSCENDENTAL
            fits = term.dtype is result.buffer.dtype and term.symbols.issuperset(columns)  # so no reduction holds it
            if is_costly and fits and term in result.value.descendants:
                yield term
