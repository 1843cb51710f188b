"""Reads a program's arithmetic on sizes as indices.

JAX does it in 32 bits, and writes a floor division out with signs, comparisons and choices. Any other comparison that
cannot be proved is assumed to come out as it does for large sizes; a call for which it does not is compiled again.
"""

from tilewright.arithmetic import COMPARISONS
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops.rounding import sign, total_quotient, total_remainder
from tilewright.graph.scalar import Apply, Scalar, select
from tilewright.graph.size_arithmetic import SizeReader, UnknownSizeError
from tilewright.graph.sizes import assume_equal, assume_nonnegative, known_scalars
from tilewright.indexing.expression import ONE, ZERO, Index

_LARGE = 5040


class _Reader(SizeReader):
    def is_positive(self, index: Index) -> Index:
        if index.variables:
            raise UnknownSizeError
        holds = index.evaluate(dict.fromkeys(index.symbols, _LARGE)) > 0
        assume_nonnegative(index - 1 if holds else -index, "")
        return ONE if holds else ZERO

    def operand(self, value: Scalar) -> Index:
        return self(value)  # a huge one is only ever compared or chosen

    def read(self, value: Scalar) -> Index:
        is_choice = isinstance(value, Apply) and value.operation == "select"
        return (is_choice and self._floor_division(value)) or super().read(value)

    def _floor_division(self, choice: Scalar) -> Index | None:
        """The quotient or remainder that `choice` gives, if it corrects a truncated one as `jnp.divmod` does."""
        for node in scalar.walk(choice.children[2]):
            if isinstance(node, Apply) and node.operation == "divide" and not node.dtype.is_float:
                left, right = node.operands
                quotient, rest = total_quotient(left, right), total_remainder(left, right)
                is_rounded = ~rest.equals(0)
                forms = {
                    select(~sign(left).equals(sign(right)) & is_rounded, quotient - 1, quotient): Index.__floordiv__,
                    select(~(rest < 0).equals(right < 0) & is_rounded, rest + right, rest): Index.__mod__,
                }
                if choice in forms and self.is_positive(self(right)) is ONE:
                    return forms[choice](self(left), self(right))
        return None


def _size(value: Scalar) -> Index:
    if (size := _Reader().if_known(value)) is None:
        raise Error("a size must come from constants and input shapes by integer arithmetic, not from input data")
    return size


def sizes_in(x: Tensor) -> list[Index]:
    return list(map(_size, known_scalars(x)))


def size_if_known(x: Tensor) -> Index | None:
    try:
        return None if x.rank else sizes_in(x)[0]
    except (Error, RecursionError):
        return None


def distances(starts: Tensor, ends: Tensor) -> list[Index]:
    """They may be known though the starts are data."""

    def distance(start: Scalar, end: Scalar) -> Index:
        if isinstance(end, Apply) and end.operation == "add" and start in end.operands:
            return _size(end.operands[end.operands[0] is start])
        return _size(end) - _size(start)

    return list(map(distance, known_scalars(starts), known_scalars(ends)))


def assume_true(condition: Tensor, problem: str) -> None:
    (value,) = known_scalars(condition)
    if isinstance(value, Apply) and value.operation in COMPARISONS:
        left, right = map(_size, value.operands)
        if value.operation == "equal":
            assume_equal(left, right, problem)
        else:
            assume_nonnegative(right - left - (value.operation == "less"), problem)
    elif _size(value) is ZERO:
        raise Error(problem)
