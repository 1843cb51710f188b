"""Scalar nodes that loop in other ways than a plain reduction: running totals and bisection."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tilewright.dtypes import DType
from tilewright.graph.scalar import Reduction, Scalar, Transform
from tilewright.indexing.expression import Index, Substitution, Symbol
from tilewright.indexing.maps import symbols_of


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
