"""Reads a model's integer arithmetic on sizes as indices. Conditions count as 0 and 1."""

import operator
from collections.abc import Callable

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Structured, Tensor, positions
from tilewright.graph.scalar import Apply, Load, Scalar
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, maximum, minimum
from tilewright.indexing.maps import IndexMap

_OPERATIONS: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "minimum": minimum,
    "maximum": maximum,
    "abs": lambda x: maximum(x, -x),
}
_FAR = 2**30  # exporters write "no limit" as a huge number, with which arithmetic may wrap around


class UnknownSizeError(Exception):
    pass


class SizeReader:
    """It reads only the operands that decide a result."""

    def __init__(self) -> None:
        self._known: dict[Scalar, Index] = {}

    def __call__(self, value: Scalar) -> Index:
        if value not in self._known:
            self._known[value] = self.read(value)
        return self._known[value]

    def if_known(self, value: Scalar) -> Index | None:
        try:
            return self(value)
        except (UnknownSizeError, RecursionError):  # so long a chain of ops is left to the kernels
            return None

    def is_positive(self, index: Index) -> Index:
        return minimum(maximum(index, 0), 1)

    def operand(self, value: Scalar) -> Index:
        if abs((index := self(value)).offset) >= _FAR:
            raise UnknownSizeError
        return index

    def read(self, value: Scalar) -> Index:
        if found := scalar.index_of(value):
            return found
        match value:
            case Load(Structured() as op, at, ()) if not at.bounds:
                return self(op.element(at))
            case Apply(operation, DType.BOOL, operands):
                return self._condition(operation, *operands)
            case Apply(operation, DType.INT64, operands):
                return self._integer(operation, *operands)
            case Apply(operation, DType.INT32, operands) if span := (
                index := self._integer(operation, *operands)
            ).range:
                assume_nonnegative(2**31 - 1 - span[1], f"{index} does not fit int32")
                return index
        raise UnknownSizeError

    def _integer(self, operation: str, first: Scalar, *others: Scalar) -> Index:
        if operation == "cast":
            return self.operand(first)
        if operation == "select":
            return self._choice(first, *others)
        if operation == "divide":
            return self._quotient(self.operand(first), self.operand(others[0]))
        if operation not in _OPERATIONS:
            raise UnknownSizeError
        return _OPERATIONS[operation](*map(self.operand, (first, *others)))

    def _condition(self, operation: str, first: Scalar, *others: Scalar) -> Index:
        if operation == "select":
            return self._choice(first, *others)
        if operation in ("and", "or"):
            return self._choice(first, *((*others, scalar.FALSE) if operation == "and" else (scalar.TRUE, *others)))
        if operation not in ("cast", "equal", "less", "less_equal", "xor"):
            raise UnknownSizeError
        gap = (self.operand(others[0]) if others else ZERO) - self.operand(first)
        if operation in ("less", "less_equal"):
            return self.is_positive(gap + (operation == "less_equal"))
        differ = self.is_positive(gap) + self.is_positive(-gap)
        return 1 - differ if operation == "equal" else differ

    def _choice(self, condition: Scalar, chosen: Scalar, otherwise: Scalar) -> Index:
        if (holds := self(condition)).constant is not None:
            return self.operand(chosen if holds is ONE else otherwise)
        return self.operand(otherwise) + holds * (self.operand(chosen) - self.operand(otherwise))

    def _quotient(self, left: Index, right: Index) -> Index:
        """Rounded towards zero."""
        left_sign, right_sign = (2 * self.is_positive(x + 1) - 1 for x in (left, right))
        if left_sign.symbols or right_sign.symbols or right.variables or right is ZERO:
            raise UnknownSizeError
        return left * left_sign // (right * right_sign) * left_sign * right_sign


def size_of(value: Scalar) -> Index | None:
    return SizeReader().if_known(value)


def assume_steps_below(indices: Tensor, extent: Index, problem: str) -> None:
    """If the indices count in steps, as the positions of a sequence do, the sizes alone tell whether they fit."""
    if not isinstance(indices, Structured) or indices.size is ZERO:
        return
    index = size_of(indices.element(IndexMap(positions(indices.axes))))
    if index and index.range and all(index.stride(x) for x in index.variables):
        assume_nonnegative(extent - 1 - index.range[1], problem)
