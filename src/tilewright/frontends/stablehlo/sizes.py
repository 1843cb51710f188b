"""Reads a program's arithmetic on sizes as indices.

JAX does it in 32 bits, and writes a floor division out with signs, comparisons and choices. Any other comparison that
cannot be proved is assumed to come out as it does for large sizes; a call for which it does not is compiled again.
"""

import operator
from collections.abc import Callable

from tilewright.arithmetic import COMPARISONS
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops.rounding import sign, total_quotient, total_remainder
from tilewright.graph.scalar import Apply, Scalar, select
from tilewright.graph.sizes import assume_equal, assume_nonnegative, known_scalars
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, maximum, minimum

_LARGE = 5040


def _is_nonnegative(value: Index) -> bool:
    holds = bool(value.evaluate(dict.fromkeys(value.symbols, _LARGE)) >= 0)
    assume_nonnegative(value if holds else -value - 1, "")
    return holds


def _quotient(left: Index, right: Index) -> Index:
    """Rounded towards zero."""
    if not _is_nonnegative(right):
        return -_quotient(left, -right)
    return left // right if _is_nonnegative(left) else -(-left // right)


_OPERATIONS: dict[str, Callable[..., Index | bool]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "divide": _quotient,
    "minimum": minimum,
    "maximum": maximum,
    "abs": lambda x: maximum(x, -x),
    "less": lambda left, right: _is_nonnegative(right - left - 1),
    "less_equal": lambda left, right: _is_nonnegative(right - left),
    "equal": lambda left, right: _is_nonnegative(right - left) and _is_nonnegative(left - right),
}


def _floor_division(choice: Apply, index: Callable[[Scalar], Index]) -> Index | None:
    """The quotient or remainder that `choice` gives, if it corrects a truncated one in the way of `jnp.divmod`."""
    for node in scalar.walk(choice.operands[2]):
        if isinstance(node, Apply) and node.operation == "divide":
            left, right = node.operands
            quotient, rest = total_quotient(left, right), total_remainder(left, right)
            forms = {
                select(~sign(left).equals(sign(right)) & ~rest.equals(0), quotient - 1, quotient): operator.floordiv,
                select(~(rest < 0).equals(right < 0) & ~rest.equals(0), rest + right, rest): operator.mod,
            }
            if choice in forms and _is_nonnegative(index(right) - 1):
                return as_index(forms[choice](index(left), index(right)))
    return None


def _index(value: Scalar, known: dict[Scalar, Index]) -> Index:
    if value not in known:
        known[value] = as_index(_evaluate(value, lambda operand: _index(operand, known)))
    return known[value]


def _evaluate(value: Scalar, index: Callable[[Scalar], Index]) -> Index | bool:
    if found := scalar.index_of(value):
        return found
    if isinstance(value, Apply) and value.dtype in (DType.BOOL, DType.INT32, DType.INT64):
        first, *others = value.operands
        match value.operation, value.dtype is DType.BOOL:
            case "select", _:
                return _floor_division(value, index) or index(others[index(first) is ZERO])
            case "cast", False:
                return index(first)
            case "and", True:
                return index(first) is ONE and index(others[0]) is ONE
            case "or", True:
                return index(first) is ONE or index(others[0]) is ONE
            case "xor", True:
                return index(first) is not index(others[0])
            case operation, _ if operation in _OPERATIONS:
                return _OPERATIONS[operation](*map(index, value.operands))
    raise Error("a size must come from constants and input shapes by integer arithmetic, not from input data")


def sizes_in(x: Tensor) -> list[Index]:
    known: dict[Scalar, Index] = {}
    return [_index(value, known) for value in known_scalars(x)]


def size_if_known(x: Tensor) -> Index | None:
    try:
        return None if x.rank else sizes_in(x)[0]
    except (Error, RecursionError):
        return None


def distances(starts: Tensor, ends: Tensor) -> list[Index]:
    """They may be known though the starts are data."""

    def distance(start: Scalar, end: Scalar) -> Index:
        if isinstance(end, Apply) and end.operation == "add" and start in end.operands:
            return _index(end.operands[end.operands[0] is start], {})
        return _index(end, {}) - _index(start, {})

    return list(map(distance, known_scalars(starts), known_scalars(ends)))


def assume_true(condition: Tensor, problem: str) -> None:
    (value,) = known_scalars(condition)
    if isinstance(value, Apply) and value.operation in COMPARISONS:
        left, right = (_index(operand, {}) for operand in value.operands)
        if value.operation == "equal":
            assume_equal(left, right, problem)
        else:
            assume_nonnegative(right - left - (value.operation == "less"), problem)
    elif _index(value, {}) is ZERO:
        raise Error(problem)
