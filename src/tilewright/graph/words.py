"""Narrow elements side by side in 32 bits, as the dot-product instructions of CPUs take them.

In words, a contraction of bytes is just like one of floats, with a quarter of the depth:

    contract(k: a[i, k], b[k, j])    ->    contract(w: word(n: a[i, 4*w + n]), word(n: b[4*w + n, j]))
"""

from dataclasses import dataclass
from functools import cached_property

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Scalar, Transform
from tilewright.indexing.expression import Substitution, Symbol, as_index, ceil_divide, variable
from tilewright.indexing.maps import Bound, open_bounds


@dataclass(eq=False)
class Word(Scalar):
    """The `operand` at each `position`, the first in the lowest bits."""

    position: Symbol
    operand: Scalar
    dtype = DType.UINT32

    @property
    def children(self) -> tuple[Scalar, ...]:
        return (self.operand,)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.operand.symbols - {self.position}

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return Word(self.position, transform(self.operand))

    def spelled_out(self) -> Scalar:
        """By shifts, for elements that do not lie side by side already."""
        bits = 8 * self.operand.dtype.bytes
        word: Scalar | None = None
        for number in range(self.position.extent.offset):
            element = scalar.substitute(self.operand, {self.position: as_index(number)})
            part = scalar.cast(scalar.bitcast(element, DType(f"uint{bits}")), self.dtype)
            word = word | scalar.apply("shift_left", part, bits * number) if word else part
        assert word
        return word

    def __str__(self) -> str:
        return f"word_over_{self.position}"


def word_loop(loop: Symbol, dtype: DType) -> Symbol:
    return variable(f"{loop}w", ceil_divide(loop.extent, elements_in_word(dtype)))


def elements_in_word(dtype: DType) -> int:
    return Word.dtype.bytes // dtype.bytes


def in_words(value: Scalar, loop: Symbol) -> Word:
    """`value` in terms of the `word_loop`. Zeros fill the last word."""
    position = variable("in_word", elements_in_word(value.dtype))
    at = word_loop(loop, value.dtype) * position.extent + position
    return Word(position, scalar.masked(scalar.substitute(value, {loop: at}), open_bounds([Bound(at, loop.extent)])))
