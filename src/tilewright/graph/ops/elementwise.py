"""Ops on each element alone."""

import functools
import math
from collections.abc import Callable

from tilewright.arithmetic import TRANSCENDENTAL
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute, origin_of
from tilewright.graph.ops.views import At, broadcast_indices, broadcast_shape
from tilewright.graph.scalar import Apply, Literal, Scalar, apply, select

_LARGEST_MULTIPLIED_POWER = 8
_OF_FLOATS = TRANSCENDENTAL | {"sqrt", "floor", "ceil", "round"}
_OF_BITS = frozenset({"and", "or", "xor"})
_OF_NUMBERS = frozenset({"add", "subtract", "multiply", "divide", "negate", "abs"})


def pointwise(function: Callable[..., Scalar], *operands: Tensor) -> Tensor:
    """`function` of the operands' elements as they are stored, with broadcasting."""

    def element(at: At) -> Scalar:
        return function(*(operand.read(broadcast_indices(operand.shape, at)) for operand in operands))

    return compute(broadcast_shape(*(operand.shape for operand in operands)), element)


def arithmetic(function: Callable[..., Scalar], *operands: Tensor) -> Tensor:
    """Like `pointwise`, for operands of one type. 16-bit floats are computed in float32 and rounded once."""
    dtype = common_type(*operands)

    def widened(*values: Scalar) -> Scalar:
        result = function(*map(widen, values))
        for node in scalar.walk(result):
            if isinstance(node, Apply):
                require_operation(node.operation, node.dtype)
        return scalar.cast(result, dtype) if result.dtype is dtype.computed else result

    return pointwise(widened, *operands)


def in_float64(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
    """For a function whose terms cancel. Its result has the type of its first scalar."""

    def widened(*arguments: object, **options: object) -> Scalar:
        dtype = next(x.dtype for x in arguments if isinstance(x, Scalar))
        wide = (scalar.cast(x, DType.FLOAT64) if isinstance(x, Scalar) else x for x in arguments)
        return scalar.cast(function(*wide, **options), dtype)

    return widened


def require_operation(operation: str, dtype: DType) -> None:
    if operation in _OF_FLOATS:
        is_defined = dtype.is_float
    elif operation in _OF_BITS:
        is_defined = not dtype.is_float
    else:
        is_defined = dtype is not DType.BOOL or operation not in _OF_NUMBERS
    if not is_defined:
        advice = DType.BOOL if operation in _OF_BITS else DType.FLOAT32
        raise Error(f"{operation} of {dtype} is not supported; cast to {advice} first")


def require_floats(x: Tensor) -> None:
    if not x.dtype.is_float:
        raise Error(f"{x.name!r} is {x.dtype}; cast it to float32 first")


def common_type(*operands: Tensor) -> DType:
    types = list(dict.fromkeys(operand.dtype for operand in operands))
    if len(types) > 1:
        raise Error(f"the operands are {' and '.join(map(str, types))}; cast them to one type")
    return types[0]


def widen(value: Scalar) -> Scalar:
    return scalar.cast(value, value.dtype.computed)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return pointwise(lambda value: scalar.cast(value, dtype), x)


def where(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    common_type(chosen, otherwise)
    if condition.dtype is not DType.BOOL:
        raise Error(f"the condition is {condition.dtype}; it must be bool")
    return pointwise(select, condition, chosen, otherwise)


def divide(left: Scalar, right: Scalar, owner: str) -> Scalar:
    """`owner` names the op in the error that an integer division by zero raises."""
    if left.dtype.is_float:
        return left / right
    message = f"integer division by zero{origin_of(right)}, in {owner}"
    return left / select(scalar.check(~right.equals(0), message), right, 1)


def power(base: Scalar, exponent: Scalar) -> Scalar:
    if isinstance(exponent, Literal) and float(exponent.value) in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return functools.reduce(Scalar.__mul__, [base] * int(exponent.value))
    return apply("power", base, exponent) if base.dtype.is_float else _integer_power(base, exponent)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """It wraps as products do. A negative power is truncated, so only those of 1 and -1 are not zero."""
    result, square = select(exponent < 0, scalar.cast(apply("abs", base).equals(1), base.dtype), 1), base
    for bit in range(8 * base.dtype.bytes - base.dtype.is_signed):
        is_clear = apply("and", apply("shift_right", exponent, bit), 1).equals(0)
        result, square = select(is_clear, result, result * square), square * square
    return result


def _is_shift_count(count: Scalar) -> Scalar:
    return ~(count < 0) & (count < 8 * count.dtype.bytes)


def shift_left(x: Scalar, count: Scalar) -> Scalar:
    """A negative count, or one beyond the width, shifts all bits out."""
    return select(_is_shift_count(count), apply("shift_left", x, select(_is_shift_count(count), count, 0)), 0)


def shift_right(x: Scalar, count: Scalar) -> Scalar:
    """A signed type shifts in copies of its sign. A negative count, or one beyond the width, shifts all bits out."""
    shifted = apply("shift_right", x, select(_is_shift_count(count), count, 8 * x.dtype.bytes - 1))
    return shifted if x.dtype.is_signed else select(_is_shift_count(count), shifted, 0)


def relu(x: Scalar) -> Scalar:
    return apply("maximum", x, 0)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (apply("exp", -x) + 1)


def log_one_plus(x: Scalar) -> Scalar:
    """For finite `x`. The quotient makes up for what rounding `1 + x` loses."""
    rounded = x + 1
    return select(rounded.equals(1), x, apply("log", rounded) * (x / (rounded - 1)))


def gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def gelu_by_tanh(x: Scalar) -> Scalar:
    return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def is_nan(x: Scalar) -> Scalar:
    return ~x.equals(x)


def truncate(x: Scalar) -> Scalar:
    return select(x < 0, apply("ceil", x), apply("floor", x))


def has_sign_bit(x: Scalar) -> Scalar:
    return (scalar.bitcast(x, DType(f"int{8 * x.dtype.bytes}")) if x.dtype.is_float else x) < 0


def with_sign_of(magnitude: Scalar, x: Scalar) -> Scalar:
    return select(has_sign_bit(x), -apply("abs", magnitude), apply("abs", magnitude))
