"""Operators on each element alone, with PyTorch's type promotion."""

import math
from collections.abc import Callable
from functools import partial

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.torch.call import TRANSLATORS, Call, translates
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import division, elementwise, special
from tilewright.graph.ops.elementwise import arithmetic, is_nan
from tilewright.graph.scalar import Scalar, apply, select

_ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    **{name: partial(apply, name) for name in ("ceil", "floor", "round")},
    "trunc": elementwise.truncate,
}
_UNARY: dict[str, Callable[[Scalar], Scalar]] = {
    **{name: partial(apply, name) for name in ("abs", "atan", "cos", "erf", "exp", "log", "sin", "sqrt", "tanh")},
    "acos": special.arc_cosine,
    "acosh": special.inverse_hyperbolic_cosine,
    "angle": lambda x: select(is_nan(x), x, scalar.cast(x < 0, x.dtype) * math.pi),
    "asin": special.arc_sine,
    "asinh": special.inverse_hyperbolic_sine,
    "atanh": special.inverse_hyperbolic_tangent,
    "bitwise_not": lambda x: apply("xor", x, -1),
    "cosh": special.hyperbolic_cosine,
    "exp2": lambda x: apply("power", 2, x),
    "expm1": special.exp_minus_one,
    "log10": lambda x: apply("log", x) / math.log(10),
    "log1p": special.log_one_plus,
    "log2": special.binary_logarithm,
    "neg": Scalar.__neg__,
    "reciprocal": lambda x: 1 / x,
    "relu": elementwise.relu,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "sigmoid": elementwise.sigmoid,
    "sign": lambda x: scalar.cast(x > 0, x.dtype) - scalar.cast(x < 0, x.dtype),
    "sinh": special.hyperbolic_sine,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
}
_BINARY: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    **dict.fromkeys(["__lshift__", "bitwise_left_shift"], elementwise.shift_left),
    **dict.fromkeys(["__rshift__", "bitwise_right_shift"], elementwise.shift_right),
    "atan2": special.angle,
    "bitwise_and": Scalar.__and__,
    "bitwise_or": Scalar.__or__,
    "bitwise_xor": partial(apply, "xor"),
    "copysign": elementwise.with_sign_of,
    "fmax": lambda x, y: select(is_nan(x) | (y > x), y, x),
    "fmin": lambda x, y: select(is_nan(x) | (y < x), y, x),
    "hypot": special.hypotenuse,
    "maximum": partial(apply, "maximum"),
    "minimum": partial(apply, "minimum"),
    "mul": lambda x, y: x & y if x.dtype is DType.BOOL else x * y,
}
_COMPARISONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "eq": Scalar.equals,
    "ge": lambda x, y: apply("less_equal", y, x),
    "gt": Scalar.__gt__,
    "le": partial(apply, "less_equal"),
    "lt": Scalar.__lt__,
    "ne": lambda x, y: ~x.equals(y),
}
_TESTS: dict[str, Callable[[Scalar], Scalar]] = {
    "isinf": lambda x: apply("abs", x).equals(math.inf) if x.dtype.is_float else scalar.FALSE,
    "isnan": is_nan,
    "signbit": elementwise.has_sign_bit,
}
_DIVISIONS = {"floor": division.floor_quotient, "trunc": division.truncated_quotient}
_REMAINDERS = {"fmod": division.truncated_remainder, "remainder": division.floor_remainder}


def _computed(call: Call, function: Callable[..., Scalar], *keys: str | int) -> Tensor:
    """In the result's type, except that a number beside 16-bit floats keeps its precision."""
    return arithmetic(function, *(call.operand(key, call.dtype.computed) for key in keys))


TRANSLATORS |= {
    **dict.fromkeys(_UNARY, lambda call: _computed(call, _UNARY[call.name], 0)),
    **dict.fromkeys(_BINARY, lambda call: _computed(call, _BINARY[call.name], 0, 1)),
    **dict.fromkeys(_TESTS, lambda call: arithmetic(_TESTS[call.name], call.x)),
    **dict.fromkeys(_REMAINDERS, lambda call: _rounded_division(call, _REMAINDERS[call.name])),
    **{
        f"logical_{name}": lambda call: _computed(call, partial(apply, call.name.removeprefix("logical_")), 0, 1)
        for name in ("and", "or", "xor")
    },
    "elu": lambda call: _computed(call, special.exponential_linear, 0, "alpha", "scale", "input_scale"),
    "floor_divide": lambda call: _rounded_division(call, division.floor_quotient),
    "gelu": lambda call: arithmetic(
        elementwise.gelu_by_tanh if call["approximate"] == "tanh" else elementwise.gelu, call.x
    ),
    "leaky_relu": lambda call: _computed(call, lambda x, slope: select(x > 0, x, x * slope), 0, 1),
    "logical_not": lambda call: _computed(call, Scalar.__invert__, 0),
    "prims::fma": lambda call: _computed(call, lambda x, y, addend: x * y + addend, 0, 1, 2),
    "tilewright::checked": lambda call: elementwise.pointwise(
        lambda x, condition: select(scalar.check(condition, call["message"]), x, 0), call.x, call["condition"]
    ),
    "where.self": lambda call: elementwise.where(
        call.operand(0, DType.BOOL), call.operand(1, call.dtype), call.operand(2, call.dtype)
    ),
}


@translates(*(f"{name}.default" for name in _ROUNDINGS))
def _round(call: Call) -> Tensor:
    return arithmetic(_ROUNDINGS[call.name], call.x) if call.dtype.is_float else call.x


@translates("round.decimals")
def _round_to_decimals(call: Call) -> Tensor:
    scale = 10.0 ** abs(call["decimals"])
    if call["decimals"] < 0:
        return arithmetic(lambda x: apply("round", x / scale) * scale, call.x)
    return arithmetic(lambda x: apply("round", x * scale) / scale, call.x)


@translates(*_COMPARISONS)
def _compare(call: Call) -> Tensor:
    dtype = call.promoted_type(0, 1)
    return arithmetic(_COMPARISONS[call.name], call.operand(0, dtype), call.operand(1, dtype))


@translates("add", "sub")
def _add(call: Call) -> Tensor:
    def combine(left: Scalar, right: Scalar, alpha: Scalar) -> Scalar:
        if left.dtype is DType.BOOL:
            return left | (right & alpha)
        scaled = right if alpha is scalar.literal(1, alpha.dtype) else right * alpha
        return left + scaled if call.name == "add" else left - scaled

    return _computed(call, combine, 0, 1, "alpha")


def _rounded_division(call: Call, function: Callable[[Scalar, Scalar, str], Scalar]) -> Tensor:
    """The result jumps, so the operands must be rounded to the result's type just as PyTorch rounds them."""
    return arithmetic(lambda x, y: function(x, y, call.name), call.operand(0, call.dtype), call.operand(1, call.dtype))


@translates("div", "true_divide")
def _divide(call: Call) -> Tensor:
    if mode := call["rounding_mode"]:
        if call.dtype is not call.dtype.computed:
            raise Error(f"a rounded quotient of {call.dtype} is not supported")
        return _rounded_division(call, _DIVISIONS[mode])
    return _computed(call, Scalar.__truediv__, 0, 1)


@translates("pow")
def _power(call: Call) -> Tensor:
    def power(base: Scalar, exponent: Scalar) -> Scalar:
        # PyTorch takes roots for these, which differ from the power at minus infinity.
        if call.overload == "Tensor_Scalar" and isinstance(exponent, scalar.Literal) and abs(exponent.value) == 0.5:
            return _UNARY["sqrt" if exponent.value > 0 else "rsqrt"](base)
        return elementwise.power(base, exponent)

    return _computed(call, power, 0, 1)


@translates("clamp", "hardtanh")
def _clamp(call: Call) -> Tensor:
    result, names = call.operand(0, call.dtype), ("min", "max") if call.name == "clamp" else ("min_val", "max_val")
    for name, operation in zip(names, ("maximum", "minimum"), strict=True):
        if call.has(name):
            result = arithmetic(partial(apply, operation), result, call.operand(name, call.dtype))
    return result
