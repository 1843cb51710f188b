"""Scalar nodes that loop in other ways than a plain reduction: with several values, running totals and bisection."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tilewright.dtypes import DType
from tilewright.graph.scalar import Reduce, Reduction, Scalar, Transform
from tilewright.indexing.expression import Index, Substitution, Symbol
from tilewright.indexing.maps import symbols_of


@dataclass(eq=False)
class Aggregate(Reduction):
    """One part of a reduction that carries several values (see `combiners`). A dispatch computes its parts together."""

    combiner: str
    loops: tuple[Symbol, ...]
    operands: tuple[Scalar, ...]
    part: int

    def __post_init__(self) -> None:
        self.dtype = self.operands[self.part].dtype

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.operands

    def over(self, loops: tuple[Symbol, ...], transform: Transform) -> Reduction:
        return Aggregate(self.combiner, loops, tuple(map(transform, self.operands)), self.part)


def reduced(combiner: str, loops: tuple[Symbol, ...], state: tuple[Scalar, ...]) -> tuple[Reduction, ...]:
    """Each value that the reduction of `state` carries."""
    if len(state) == 1:
        return (Reduce(combiner, loops, *state),)
    return tuple(Aggregate(combiner, loops, state, part) for part in range(len(state)))


def carried_with(node: Reduction) -> tuple[Reduction, ...]:
    """All the parts of its reduction."""
    return reduced(node.combiner, node.loops, node.operands) if isinstance(node, Aggregate) else (node,)


@dataclass(eq=False)
class Scan(Reduction):
    """A reduction that stops after iteration `last`. That must be an axis of the op, and as long as the loops."""

    combiner: str
    loops: tuple[Symbol, ...]
    operand: Scalar
    last: Index

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype

    @property
    def children(self) -> tuple[Scalar, ...]:
        return (self.operand,)

    def _inherited_symbols(self) -> frozenset[Symbol]:
        return self.operand.symbols | self.last.symbols

    def over(self, loops: tuple[Symbol, ...], transform: Transform) -> Reduction:
        return Scan(self.combiner, loops, transform(self.operand), self.last)

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return Scan(self.combiner, self.loops, transform(self.operand), self.last.substitute(values))


@dataclass(eq=False)
class Search(Scalar):
    """For how many values of `position` the condition holds, found by bisection: those must be the first ones."""

    position: Symbol
    condition: Scalar
    dtype = DType.INT64

    @property
    def children(self) -> tuple[Scalar, ...]:
        return (self.condition,)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return (self.condition.symbols | symbols_of([self.position.extent])) - {self.position}

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return Search(self.position, transform(self.condition))


@dataclass(eq=False)
class Recomputed(Scalar):
    """`value` where it is finite. Only elsewhere is the sum of `term` over `position` computed, to take its place."""

    value: Scalar
    position: Symbol
    term: Scalar
    dtype = DType.FLOAT32

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.value, self.term

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self._inherited_symbols() - {self.position}

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return Recomputed(transform(self.value), self.position, transform(self.term))

    def __str__(self) -> str:
        return f"or_sum_over_{self.position}"
