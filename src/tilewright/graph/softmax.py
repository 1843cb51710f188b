"""What lets a softmax be computed a block at a time, while its maximum is still unknown.

The marked ops are ordinary ones that also remember their scores. Where `dispatch/chaining.py` keeps the scores on chip,
it writes them in terms of `Relative`; everywhere else the marks mean nothing.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.dtypes import DType
from tilewright.graph.ir import Structured, Tensor
from tilewright.graph.scalar import Scalar, Transform
from tilewright.indexing.expression import Substitution


@dataclass(eq=False)
class Relative(Scalar):
    """`exp(score - m)`, where m is the greatest score over the loops of the enclosing sum. Zero if m is -inf."""

    score: Scalar
    dtype = DType.FLOAT32

    @property
    def children(self) -> tuple[Scalar, ...]:
        return (self.score,)

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return Relative(transform(self.score))

    def __str__(self) -> str:
        return "relative"


class Part(enum.Enum):
    WEIGHTS = enum.auto()
    WEIGHTS_OR_ZEROS = enum.auto()  # a row of -inf gives zeros, not NaN
    PEAK = enum.auto()  # the greatest score
    TOTAL = enum.auto()  # of the relative weights


class Softmax(Structured):
    """`op`, which is that part of the softmax of `scores` along `axis`."""

    is_view = False

    def __init__(self, op: Tensor, part: Part, scores: Tensor, axis: int) -> None:
        assert isinstance(op, Structured)
        super().__init__(op.axes, op.body, op.name)
        self.part, self.scores, self.axis = part, scores, axis

    def remade(self, op: Structured, replaced: Callable[[Tensor], Tensor]) -> Structured:
        return Softmax(op, self.part, replaced(self.scores), self.axis)
