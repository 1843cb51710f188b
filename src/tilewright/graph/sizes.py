"""Reasoning about sizes while a graph is built.

What cannot be proved about symbolic sizes is *assumed*. A call that breaks an assumption compiles the model again
for its own sizes, where the same code either finds another reading (a size of 1 that broadcasts) or reports the
error with real numbers.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from tilewright.errors import Error
from tilewright.graph import limits, scalar
from tilewright.graph.ir import Constant, Structured, Tensor, tensor_of
from tilewright.graph.scalar import Check, Load, Scalar
from tilewright.indexing.expression import ONE, Index, as_index
from tilewright.indexing.maps import IndexMap

_assumptions: ContextVar[list[Index]] = ContextVar("assumptions")


@contextlib.contextmanager
def collect_assumptions() -> Iterator[list[Index]]:
    token = _assumptions.set([])
    try:
        yield _assumptions.get()
    finally:
        _assumptions.reset(token)


def assume_nonnegative(value: Index, problem: str) -> None:
    if value.is_below(0):
        raise Error(problem)
    if not value.is_nonnegative and value not in _assumptions.get():
        _assumptions.get().append(value)


def assume_equal(left: Index, right: Index, problem: str) -> Index:
    """The simpler of two sizes that must agree."""
    assume_nonnegative(left - right, problem)
    assume_nonnegative(right - left, problem)
    return min(left, right, key=lambda extent: (extent.constant is None, len(extent.text)))


def known_scalars(tensor: Tensor) -> list[Scalar]:
    """The elements of a small tensor, worked out as far as they can be before the model is called."""
    if tensor.size.constant is None:
        raise Error(f"the length of {tensor.name!r} decides a rank, so it must not depend on a dynamic size")
    limits.LIST.check(tensor.size.constant, f"the list {tensor.name!r}")
    results: dict[Scalar, Scalar] = {}

    def resolve(node: Scalar) -> Scalar:
        if node not in results:
            results[node] = inline(node.rebuild(resolve, {}))
        return results[node]

    def inline(node: Scalar) -> Scalar:
        if isinstance(node, Check) and (divisor := _nonzero_size(node.condition)):
            assume_nonnegative(divisor - ONE, node.message)
            return scalar.TRUE
        if not isinstance(node, Load):
            return node
        found = {symbol: index for symbol, value in node.lookups if (index := scalar.index_of(value))}
        at, source = node.map.substitute(found), tensor_of(node)
        if any(index.constant is None for index in at.indices):
            return node
        if scalar.within(at.bounds) is scalar.FALSE:
            return scalar.literal(0, node.dtype)
        if isinstance(source, Constant) and not at.bounds:
            return scalar.literal(source.array[tuple(index.offset for index in at.indices)], node.dtype)
        return resolve(source.element(at)) if isinstance(source, Structured) else node

    shape = [extent.offset for extent in tensor.shape]
    return [resolve(Load(tensor, IndexMap(tuple(map(as_index, at))), ())) for at in np.ndindex(*shape)]


def _nonzero_size(condition: Scalar) -> Index | None:
    """The size that `condition` tests for being other than zero, if that is what it does."""
    sizes = [node for node in scalar.walk(condition) if isinstance(node, scalar.IndexValue)]
    return sizes[0].index if sizes and condition is ~sizes[0].equals(0) else None
